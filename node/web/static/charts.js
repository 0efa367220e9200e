// Charts are placed in percent, so they fit any width and their text keeps its size.

import { html, svg } from "./dom.js";
import { count, figure, moment, percent, shortAmount, shownAmount, sum, token } from "./format.js";

const at = (share) => `${(100 * share).toFixed(2)}%`;

// `levels` (up the chart) and `marks` (across it) are lists of [share of the axis, text].
function frame(label, levels, marks, drawing, spots) {
  const longest = Math.max(...levels.map(([, text]) => text.length));
  return html("div", { class: `chart ${longest > 9 ? "widest" : longest > 5 ? "wide" : ""}` },
    svg("svg", { role: "img", "aria-label": label },
      levels.map(([share, text]) => [
        svg("line", { class: "rule", x2: "100%", y1: at(1 - share), y2: at(1 - share) }),
        svg("text", { class: "level", x: -8, y: at(1 - share), dy: 4 }, text),
      ]),
      marks.map(([share, text]) => svg("text", { class: "mark", x: at(share), y: "100%", dy: 20 }, text)),
      drawing, spots));
}

// Shows `text` above the chart while the pointer is over its strip.
function spot(from, to, text, marker) {
  return svg("g", { class: "spot" },
    svg("rect", { x: at(from), width: at(to - from), height: "100%" }), marker,
    svg("text", { x: "100%", y: -10 }, text));
}

// Shows the chart's numbers as a table, for readers who cannot see it or use a pointer.
function numbers(headings, rows) {
  return html("details", null, html("summary", null, "Numbers"),
    html("div", { class: "numbers", tabindex: 0 }, html("table", null,
      html("thead", null, html("tr", null, headings.map((name) => html("th", null, name)))),
      html("tbody", null, rows.map((row) =>
        html("tr", null, row.map((cell) => html("td", null, cell))))))));
}

function roundTicks(low, high, finest) {
  const rough = Math.max((high - low) / 4, finest) || 1;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((each) => each >= rough);
  const first = Math.floor(low / step);
  const length = Math.max(1, Math.ceil(high / step) - first) + 1;
  return Array.from({ length }, (_, index) => (first + index) * step);
}

function polyline(points) {
  return points.map(([x, y]) => `${(100 * x).toFixed(2)},${(100 - 100 * y).toFixed(2)}`).join(" ");
}

const stretched = (attributes, ...shapes) =>
  svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", ...attributes }, shapes);

export const showMetric = (metric) => (metric === "accuracy" ? percent : figure);

export function curveChart(curve, metric, isGrowing) {
  const scores = curve.filter((score) => metric in score.metrics);
  const [values, show] = [scores.map((score) => score.metrics[metric]), showMetric(metric)];
  const up = roundTicks(Math.min(...values), Math.max(...values), Math.abs(values.at(-1)) / 200);
  const last = Math.max(1, scores.at(-1).step * (isGrowing ? 1.15 : 1));
  const height = (value) => (value - up[0]) / (up.at(-1) - up[0]);
  const points = scores.map((score, index) => [score.step / last, height(values[index])]);
  const dot = ([x, y], kind) => svg("circle", { class: kind, cx: at(x), cy: at(1 - y), r: 4 });
  const between = (index) => (points[index - 1][0] + points[index][0]) / 2;
  const floor = [[points.at(-1)[0], 0], [points[0][0], 0]];
  return html("figure", { class: metric === "loss" ? "first" : "second" },
    frame(
      `Held-out ${metric}, from ${show(values[0])} to ${show(values.at(-1))}`,
      up.map((value) => [height(value), show(value)]),
      roundTicks(0, last, 1).filter((step) => step <= last).map((step) => [step / last, count(step)]),
      [stretched(null,
        svg("polygon", { class: "area", points: polyline([...points, ...floor]) }),
        svg("polyline", { class: "line", points: polyline(points) })),
      dot(points.at(-1), "end")],
      points.map((point, index) => spot(
        index ? between(index) : 0, index + 1 < points.length ? between(index + 1) : 1,
        `Step ${count(scores[index].step)}: ${show(values[index])}`, dot(point)))),
    html("figcaption", null, "By steps on each shard"),
    numbers(["Step", metric], scores.map((score, index) => [count(score.step), show(values[index])])));
}

export function sparkline(curve) {
  const values = curve.map((score) => score.metrics.loss);
  const low = Math.min(...values);
  const [span, last] = [Math.max(...values) - low || 1, curve.at(-1).step || 1];
  const points = curve.map((score, index) => [score.step / last, (values[index] - low) / span]);
  return stretched({ class: "sparkline first", "aria-hidden": "true" },
    svg("polyline", { class: "line", points: polyline(points) }));
}

function roundAmounts(most) {
  const rough = (most + 3n) / 4n;
  const power = 10n ** BigInt(String(rough).length - 1);
  const step = [1n, 2n, 5n, 10n].map((factor) => factor * power).find((each) => each >= rough);
  const ticks = [0n];
  while (ticks.at(-1) < most) ticks.push(ticks.at(-1) + step);
  return ticks;
}

// Draws earnings, which must not all be zero. `range` says which times to mark, and how.
export function earningsChart(periods, range) {
  const totals = periods.map((period) => sum([period.pay, period.fees]));
  const up = roundAmounts(totals.reduce((most, each) => (each > most ? each : most)));
  const height = (units) => Number((BigInt(units) * 10_000n) / up.at(-1)) / 10_000;
  const width = 1 / periods.length;
  const bar = (index, kind, base, units) => svg("rect", {
    class: `bar ${kind}`, x: at((index + 0.14) * width), width: at(0.72 * width),
    y: at(1 - height(base) - height(units)), height: at(height(units)),
  });
  const start = (period) => moment(period.start, range.long);
  const total = (name, kind, key) => html("span", { class: `key ${kind}` },
    `${name} ${shownAmount(sum(periods.map((period) => period[key])))}`);
  return html("figure", null,
    frame(
      `${shortAmount(sum(totals))} ${token.symbol} earned in ${range.about}`,
      up.map((units) => [height(units), shortAmount(units)]),
      periods.flatMap((period, index) => (index < periods.length - 1 && range.isMarked(period.start)
        ? [[(index + 0.5) * width, moment(period.start, range.short)]] : [])),
      periods.map(({ pay, fees }, index) => [bar(index, "first", 0, pay), bar(index, "second", pay, fees)]),
      periods.map((period, index) => spot(index * width, (index + 1) * width,
        `${start(period)}: ${shortAmount(totals[index])} ${token.symbol}`))),
    html("figcaption", null, total("Miners' pay", "first", "pay"), total("Fees", "second", "fees")),
    numbers(["From", `Pay, ${token.symbol}`, `Fees, ${token.symbol}`],
      periods.filter((_, index) => totals[index]).map((period) =>
        [start(period), shownAmount(period.pay), shownAmount(period.fees)])));
}
