import { withQuery } from "./place.js";

const PATIENCE_MS = 15_000;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  // The API begins a complaint with the name of a parameter, which the page's reader never saw.
  get reason() {
    return this.message.replace(/^\w+: (.)/, (_, first) => first.toUpperCase());
  }
}

export class Unreachable extends Error {}

export class NoSuchPage extends Error {}

export async function ask(path, options = {}) {
  let response, answer;
  try {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    response = await fetch(withQuery(`api/v1/${path}`, options), { signal });
    answer = await response.json();
  } catch {
    if (!response || response.ok) throw new Unreachable();
  }
  const isOffList = response.ok ? answer.items?.length === 0 : answer?.error?.startsWith("cursor: ");
  if (options.cursor !== undefined && isOffList) throw new NoSuchPage();
  if (!response.ok) throw new Refusal(response.status, answer?.error ?? "The dashboard failed.");
  return answer;
}
