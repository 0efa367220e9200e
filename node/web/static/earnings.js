import { ask } from "./api.js";
import { earningsChart } from "./charts.js";
import { card, choices, empty, hasMoney } from "./parts.js";
import { here } from "./place.js";

const DAY = 86_400;
const CLOCK = { hour: "numeric", minute: "2-digit" };
const DATE = { month: "short", day: "numeric" };
const RANGES = {
  "1h": { step: 120, periods: 30, about: "the last hour", short: CLOCK, long: CLOCK },
  "24h": { step: 3600, periods: 24, about: "the last day", short: CLOCK, long: CLOCK },
  "7d": { step: DAY / 4, periods: 28, about: "the last week", short: DATE, long: { ...DATE, ...CLOCK } },
  "30d": { step: DAY, periods: 30, about: "the last 30 days", short: DATE, long: DATE },
  "1y": { step: 7 * DAY, periods: 52, about: "the last year", short: DATE, long: { dateStyle: "medium" } },
};

// The end of the period that holds now, by the reader's own clock.
function periodEnd(step) {
  const [now, unit] = [new Date(), Math.min(step, DAY)];
  const offset = 60 * now.getTimezoneOffset();
  return (Math.floor((now / 1000 - offset) / unit) + 1) * unit + offset;
}

// By default, the shortest range that holds everything earned `since`, up to a month.
export async function earningsCard(since, account) {
  if (!hasMoney()) return null;
  if (since === null) return card("Earnings", null, empty("Nothing has been earned yet."));
  const holdsAll = ({ step, periods }) => periodEnd(step) - step * periods <= since;
  const names = Object.keys(RANGES);
  const chosen = names.find((name) => name === here().options.range)
    ?? names.find((name) => name === "30d" || holdsAll(RANGES[name]));
  const { step, periods, about } = RANGES[chosen];
  const earned = await ask("earnings", { account, step, periods, until: periodEnd(step) });
  return card("Earnings",
    choices("Range of time", "range", chosen, Object.fromEntries(names.map((name) => [name, name]))),
    earned.periods.some(({ pay, fees }) => BigInt(pay) || BigInt(fees))
      ? earningsChart(earned.periods, RANGES[chosen])
      : empty(`Nothing was earned in ${about}.`));
}
