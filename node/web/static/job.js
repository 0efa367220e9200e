// Shows one job. What its poster must know or do comes first, in sentences.

import { ask } from "./api.js";
import { curveChart, showMetric } from "./charts.js";
import { html } from "./dom.js";
import { count, counted, duration, shortHex, sum } from "./format.js";
import {
  accountLink, amount, card, empty, facts, hasMoney, heading, notice, pager, pair, quiet,
  sentence, table, tile, tiles, verbatim, when,
} from "./parts.js";
import { advance, jobState, leasesTable, paymentsTable } from "./tables.js";

const SHOWN_CHEATS = 5;
const isActive = (progress) => ["open", "running"].includes(progress.state);
const isPositive = (units) => hasMoney() && BigInt(units) > 0n;

// A coordinator wrote the reasons of the jobs that it ran, and must not make them look like advice.
const reason = (found, text) => (found.hand_off ? verbatim(text) : sentence(text));

function locked(found) {
  if (!hasMoney()) return null;
  if (found.escrow === "unseen") return "The books show no escrow for it. ";
  if (!isPositive(found.in_escrow)) return "Nothing is locked in its escrow. ";
  const owed = BigInt(found.spent) - sum([found.paid, found.fees]);
  return [amount(found.in_escrow), " is locked in its escrow",
    owed > 0n && [", of which ", amount(String(owed)), " is owed for work done"], ". "];
}

function stateNotice(found) {
  const { state, error, pause_reason: paused, next_steps: steps } = found.progress;
  const advice = steps && html("span", { class: "advice" }, sentence(steps));
  const why = [paused, error].filter(Boolean).map((text) => [reason(found, text), " "]);
  if (state === "paused") return notice("warning", "The job is paused.", why, locked(found), advice);
  if (error) return notice("bad", state === "failed" ? "The job failed." : "The job has stopped.", why, advice);
  return advice && notice("warning", "The job has ended, and has not been fetched.", advice);
}

function handOffNotice({ hand_off: { coordinator, is_held: isHeld, asked }, progress, escrow }) {
  const who = coordinator ? ["the verifier ", accountLink(coordinator)] : "one of its verifiers";
  if (!isHeld) {
    const isTakenBack = isHeld === false && escrow === "open";
    return notice("plain", "Handed off.", "The job was given to ", who,
      isTakenBack ? ", and its poster has taken it back." : ".");
  }
  return notice("busy", "Handed off.", "The job is with ", who, ", which coordinates it. ",
    progress && ["Its state, counts and scores are that verifier's word until the job is fetched.",
      asked !== null && [" It was last asked ", when(asked), "."]]);
}

function cheatNotice({ miner, compensation, burned }) {
  const bond = String(sum([compensation, burned]));
  return notice("bad", "A cheat was caught.", "A replay proved a result of ", accountLink(miner), " false. ",
    isPositive(bond)
      ? ["It lost its bond of ", amount(bond), ", and was paid nothing from that result on."]
      : "Its lease was ended, and its work from that result on does not count.");
}

function refundNotice(found) {
  const isSettled = !isPositive(found.in_escrow);
  return notice("good", "Refund.", amount(found.refunded), " was credited back to ", accountLink(found.poster),
    ". That is the budget of ", amount(found.budget),
    isPositive(found.compensation) && [" and ", amount(found.compensation), " from slashed bonds"],
    ", less ", amount(String(sum([found.paid, found.fees]))), " of pay and fees",
    !isSettled && [" and ", amount(found.in_escrow), " that its open leases still reserve"], ".");
}

function notices(found, slashes) {
  return [
    found.progress && stateNotice(found),
    found.progress?.warnings.map((warning) => html("p", { class: "notice warning" }, sentence(warning))),
    found.hand_off && handOffNotice(found),
    slashes.items.map(cheatNotice),
    slashes.next !== null && notice("bad", "More cheats were caught.", "The leases below show each of them."),
    isPositive(found.refunded) && refundNotice(found),
  ];
}

export function curve(progress, metric) {
  if (!progress.curve.some((score) => metric in score.metrics)) return empty("No score yet.");
  return curveChart(progress.curve, metric, isActive(progress));
}

function curves(progress) {
  const last = progress.curve.at(-1)?.metrics ?? {};
  const metrics = ["loss", ...("accuracy" in last ? ["accuracy"] : [])];
  return pair(metrics.map((metric) => card(`Held-out ${metric}`,
    metric in last && html("strong", { class: "latest" }, showMetric(metric)(last[metric])),
    curve(progress, metric))));
}

function aboutBudget({ escrow, max_cost: most }) {
  if (escrow === "unseen") return "the books show no escrow";
  return most === null ? "what is not spent goes back" : ["it costs at most ", amount(most)];
}

function jobTiles(found) {
  const { progress } = found;
  const { noun, figures, bar, failures } = progress ? advance(progress) : {};
  return tiles(
    progress && tile(noun, figures, bar && [bar, failures]),
    progress && tile(progress.rounds ? "Training time" : "Running time", duration(progress.train_seconds),
      `on ${counted(found.shards, "shard")}`),
    hasMoney() && tile("Spent", amount(found.spent),
      progress ? "pay and fees earned so far" : "as settled on the chain"),
    hasMoney() && tile("Budget", amount(found.budget), aboutBudget(found)));
}

function audits({ checks, progress, hand_off: handOff }) {
  if (!checks) return progress ? "No replay has been reported." : "Only its poster checks their proofs of replays.";
  const { tasks, proved, unproved } = checks;
  if (handOff?.is_held) {
    return `The coordinator says that ${count(unproved)} of ${counted(tasks, "task")} were replayed. `
      + "The proofs are checked when the job is fetched.";
  }
  return ["Verifiers have proved with witness keys that they replayed ",
    html("strong", null, `${count(proved)} of ${counted(tasks, "task")}`), ".",
    unproved > 0 && ` They report ${count(unproved)} more, whose proofs this home has not checked.`];
}

function committeeCard(found, network) {
  const role = ({ address }) => [
    address === found.hand_off?.coordinator ? "Verifier and coordinator" : "Verifier",
    !network.committee.includes(address) && quiet(", not in the network's present committee"),
  ];
  return card("Committee", quiet(`${found.threshold} of ${found.committee.length} must agree`),
    html("p", { class: "about audits" }, audits(found)),
    table("Committee", [
      { name: "Member", show: (member) => accountLink(member.address) },
      { name: "Role", show: role },
      { name: "Fees from this job", show: (member) => amount(member.fees), isMoney: true },
    ], found.committee, "The job names no verifier."));
}

function jobFacts(found) {
  const money = hasMoney() && found.escrow !== "unseen";
  return facts(
    ["Poster", accountLink(found.poster)],
    ["Opened", when(found.opened)],
    found.escrow === "open" && ["Deadline", when(found.deadline)],
    found.progress && ["Kind", found.progress.kind],
    ["Shards", count(found.shards)],
    money && ["Paid to miners", amount(found.paid)],
    money && ["Verifiers' fees", amount(found.fees)],
    money && ["Compensation", amount(found.compensation)],
    money && ["Refunded", amount(found.refunded)],
    money && ["In escrow", amount(found.in_escrow)]);
}

export async function job(network, { name, options }) {
  const found = await ask(`jobs/${encodeURIComponent(name)}`);
  const [leases, slashes, payments] = await Promise.all([
    ask("leases", { job: found.id, cursor: options.leases }),
    ask("slashes", { job: found.id, limit: SHOWN_CHEATS }),
    hasMoney() && ask("payments", { job: found.id, cursor: options.payments, limit: 10 }),
  ]);
  const { progress } = found;
  const title = progress?.name || `Job ${shortHex(found.id)}`;
  return [title, [
    heading(verbatim(title), html("span", { class: "hex whole" }, found.id), jobState(found)),
    html("div", { class: "stack" }, notices(found, slashes)),
    jobTiles(found),
    progress?.rounds > 0 && (progress.curve.length > 0 || isActive(progress)) && curves(progress),
    !progress && card("Progress", null,
      empty("This job was posted elsewhere. Its name and its progress stay with its poster.")),
    card("Leases", null, leasesTable(leases.items, "job", "No miner has been hired."), pager("leases", leases)),
    committeeCard(found, network),
    card("Details", null, jobFacts(found)),
    payments && card("Payments", null, paymentsTable(payments.items, "job"), pager("payments", payments)),
  ]];
}
