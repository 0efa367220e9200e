import { ask } from "./api.js";
import { earningsChart } from "./charts.js";
import { card, choices, empty, hasMoney } from "./parts.js";
import { here } from "./place.js";

const DAY = 86_400;
const CLOCK = { hour: "numeric", minute: "2-digit" };
const DATE = { month: "short", day: "numeric" };
const RANGES = {
  "1h": { step: 60, periods: 60, mark: 15, about: "the last hour", short: CLOCK, long: CLOCK },
  "24h": { step: 3600, periods: 24, mark: 6, about: "the last day", short: CLOCK, long: CLOCK },
  "7d": { step: DAY / 4, periods: 28, mark: 8, about: "the last week", short: DATE, long: { ...DATE, ...CLOCK } },
  "30d": { step: DAY, periods: 30, mark: 7, about: "the last 30 days", short: DATE, long: DATE },
  "1y": { step: 7 * DAY, periods: 52, mark: 13, about: "the last year", short: DATE, long: { dateStyle: "medium" } },
};

// Returns how many whole steps lie before a moment, in the reader's own time zone.
const offset = () => 60 * new Date().getTimezoneOffset();
const stepsTo = (seconds, step) => Math.floor((seconds - offset()) / step);

function periodEnd(step) {
  const unit = Math.min(step, DAY);
  return (stepsTo(Date.now() / 1000, unit) + 1) * unit + offset();
}

// The card's default range is the shortest, up to a month, that holds all earnings `since`.
export async function earningsCard(since, account, title = "Earnings") {
  if (!hasMoney()) return null;
  if (since === null) return card(title, null, empty("Nothing has been earned yet."));
  const holdsAll = ({ step, periods }) => periodEnd(step) - step * periods <= since;
  const names = Object.keys(RANGES);
  const chosen = names.find((name) => name === here().options.range)
    ?? names.find((name) => name === "30d" || holdsAll(RANGES[name]));
  const { step, periods, mark, about } = RANGES[chosen];
  const isMarked = (start) => stepsTo(start, step) % mark === 0;
  const earned = await ask("earnings", { account, step, periods, until: periodEnd(step) });
  return card(title,
    choices("Range of time", "range", chosen, Object.fromEntries(names.map((name) => [name, name]))),
    earned.periods.some(({ pay, fees }) => BigInt(pay) || BigInt(fees))
      ? earningsChart(earned.periods, { ...RANGES[chosen], isMarked })
      : empty(`Nothing was earned in ${about}.`));
}
