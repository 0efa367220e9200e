import { withQuery } from "./place.js";

const PATIENCE_MS = 15_000;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export class Unreachable extends Error {}

export async function ask(path, options = {}) {
  let response, answer;
  try {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    response = await fetch(withQuery(`api/v1/${path}`, options), { signal });
    answer = await response.json();
  } catch {
    if (!response || response.ok) throw new Unreachable();
  }
  if (!response.ok) throw new Refusal(response.status, answer?.error ?? "The dashboard failed.");
  return answer;
}
