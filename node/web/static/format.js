// Amounts arrive as strings of base units, and are only ever read as BigInt.

const LOCALE = "en";
const relative = new Intl.RelativeTimeFormat(LOCALE);
const SPANS = [["year", 31_536_000], ["day", 86_400], ["hour", 3600], ["minute", 60]];

export const token = { symbol: "", decimals: 0, address: null };

// The reader can ask for all digits and whole dates, which otherwise only a pointer reveals.
export const detail = { isExact: false };

// Formats an amount with all of its digits, so that it can be typed into a command.
export function exactAmount(units) {
  const [whole, fraction] = split(units);
  return join(String(whole), fraction);
}

// Keeps four significant digits, or two decimals if that is more, and never rounds up.
export function shortAmount(units) {
  const [whole, fraction] = split(units);
  const digits = whole ? Math.max(2, 4 - String(whole).length) : fraction.search(/[1-9]|$/) + 4;
  return join(whole.toLocaleString(LOCALE), fraction.slice(0, digits));
}

export const shownAmount = (units) => (detail.isExact ? exactAmount : shortAmount)(units);

function split(units) {
  const one = 10n ** BigInt(token.decimals);
  return [BigInt(units) / one, String(BigInt(units) % one).padStart(token.decimals, "0")];
}

function join(whole, fraction) {
  const digits = fraction.replace(/0+$/, "");
  return digits ? `${whole}.${digits}` : whole;
}

export const sum = (amounts) => amounts.reduce((total, amount) => total + BigInt(amount), 0n);

export const count = (number) => number.toLocaleString(LOCALE);

export const counted = (number, one, many = `${one}s`) =>
  `${count(number)} ${number === 1 ? one : many}`;

export function figure(number) {
  const isPlain = number === 0 || (Math.abs(number) >= 1e-4 && Math.abs(number) < 1e6);
  const notation = isPlain ? "standard" : "scientific";
  return number.toLocaleString(LOCALE, { maximumSignificantDigits: 4, notation });
}

export const percent = (share) =>
  share.toLocaleString(LOCALE, { style: "percent", maximumFractionDigits: 1 });

// Commands print this much of an id or an address, and accept it back.
export const shortHex = (hex) => hex.slice(0, 10);

export function duration(seconds) {
  if (seconds < 59.5) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const [whole, minutes] = [Math.round(seconds), Math.round(seconds / 60)];
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

export function moment(seconds, parts = { dateStyle: "medium", timeStyle: "medium" }) {
  return new Date(seconds * 1000).toLocaleString(undefined, parts);
}

export function fromNow(seconds) {
  const ahead = seconds - Date.now() / 1000;
  const [unit, length] = SPANS.find(([, each]) => Math.abs(ahead) >= each) ?? [];
  return unit ? relative.format(Math.trunc(ahead / length), unit) : "just now";
}
