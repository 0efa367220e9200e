// Builds one table for each list that the API gives.

import { sparkline } from "./charts.js";
import { html } from "./dom.js";
import { count, counted, detail, figure, shortHex } from "./format.js";
import {
  accountLink, amount, badge, code, jobLink, quiet, table, unknown, when,
} from "./parts.js";

const JOB_STATES = {
  open: ["Hiring", "busy"],
  running: ["Running", "busy"],
  paused: ["Paused", "warning"],
  done: ["Done", "good"],
  failed: ["Failed", "bad"],
  cancelled: ["Cancelled"],
};
const LEASE_STATES = {
  open: ["Open", "busy"],
  finished: ["Finished", "good"],
  slashed: ["Slashed", "bad"],
  expired: ["Expired", "warning"],
};
const PAYMENT_KINDS = {
  stake: "Stake added",
  unstake: "Stake withdrawn",
  escrow: "Budget escrowed",
  bond: "Bond locked",
  pay: "Pay",
  fee: "Verifier's fee",
  compensation: "Slashed, to the job",
  burn: "Slashed, burned",
  surplus: "Unused advance, burned",
  unbond: "Bond freed",
  refund: "Refund",
  claim: "Claimed",
};

const text = (name, show) => ({ name, show });
const number = (name, show) => ({ name, show, isNumber: true });
const money = (name, read) => ({ name, show: (row) => amount(read(row)), isMoney: true });
const ofJob = text("Job", (row) => (row.job ? jobLink(row.job, row.job_name) : quiet("–")));
const ofMiner = text("Miner", (row) => accountLink(row.miner));
const transaction = text("Transaction", (row) =>
  html("span", { class: "hex quiet whole", title: row.transaction },
    detail.isExact ? row.transaction : shortHex(row.transaction)));

export function jobState({ progress, escrow, hand_off: handOff }) {
  if (progress?.state === "done" && handOff?.is_held) return badge("Ready to fetch", "warning");
  const onChain = escrow === "open" ? ["Open", "busy"] : ["Closed"];
  return html("span", { class: "badges" },
    badge(...(progress ? JOB_STATES[progress.state] : onChain)), handOff && badge("Handed off"));
}

// Shows a job's progress. A model's stages work for as long as they are called, so they have no end.
export function advance({ rounds, rounds_done, inputs, inputs_done, inputs_failed, tasks }) {
  if (!rounds && !inputs) return { noun: "Tasks", figures: count(tasks), phrase: counted(tasks, "task") };
  const [noun, done, total] = rounds ? ["Rounds", rounds_done, rounds] : ["Inputs", inputs_done, inputs];
  return {
    noun,
    figures: `${count(done)} of ${count(total)}`,
    phrase: `${count(done)} of ${counted(total, rounds ? "round" : "input")}`,
    bar: html("progress", { max: total, value: done, "aria-label": `${noun} done` }),
    failures: inputs_failed > 0 && html("strong", { class: "bad" }, `${count(inputs_failed)} failed`),
  };
}

function advanceCell(progress) {
  const { bar, phrase, failures } = advance(progress);
  return html("span", { class: "beside" }, bar, phrase, failures);
}

function loss(progress) {
  const curve = progress?.curve.filter((score) => "loss" in score.metrics) ?? [];
  if (!curve.length) return unknown();
  return html("span", { class: "beside" }, sparkline(curve), figure(curve.at(-1).metrics.loss));
}

export function jobsTable(jobs, ifEmpty) {
  const anyPosted = jobs.some((job) => job.progress);
  return table("Jobs", [
    text("Job", (job) => jobLink(job.id, job.progress?.name)),
    text("State", jobState),
    !anyPosted && text("Poster", (job) => accountLink(job.poster)),
    anyPosted && text("Progress", (job) => (job.progress ? advanceCell(job.progress) : unknown())),
    jobs.some((job) => job.progress?.rounds) && text("Loss", (job) => loss(job.progress)),
    number("Shards", (job) => count(job.shards)),
    money("Spent", (job) => job.spent),
    money("Budget", (job) => job.budget),
    number("Opened", (job) => when(job.opened)),
  ], jobs, ifEmpty);
}

export function presence(miner, network) {
  if (miner.listing) return badge("Online", "good");
  return badge(network.miners_online === null ? "Unknown" : "Offline");
}

export const record = ({ finished, slashed }) =>
  html("span", null, `${count(finished)} finished`,
    slashed > 0 && [", ", html("strong", { class: "bad" }, `${count(slashed)} slashed`)]);

export const memory = (listing) => `${(listing.memory / 2 ** 30).toFixed(1)} GiB`;
export const speed = (listing) => `${count(Math.round(listing.speed / 1e9))} GFLOP/s`;

export const devices = ({ devices: names, ranks }) =>
  names.join(", ") + (ranks > 1 ? ` (${ranks} ranks)` : "");

export const arithmeticClass = ({ name, is_replayable: isReplayable }) =>
  html("span", { class: "badges" }, html("bdi", { class: "name" }, name),
    !isReplayable && badge("Verifiers lack it", "warning"));

export function minersTable(miners, network) {
  const listed = (show) => (miner) => (miner.listing ? show(miner.listing) : unknown());
  const price = listed((listing) => amount(listing.price));
  return table("Miners", [
    text("Miner", (miner) => accountLink(miner.address)),
    text("State", (miner) => presence(miner, network)),
    text("Record", record),
    text("Device", listed((listing) => html("span", { class: "name" }, devices(listing)))),
    text("Arithmetic", listed(({ classes: [first] }) => (first ? arithmeticClass(first) : "None"))),
    number("Memory", listed(memory)),
    number("Speed", listed(speed)),
    { name: "Price of 10¹² ops", show: price, isMoney: true },
    money("Stake", (miner) => miner.stake),
  ], miners, network.miners_online === null
    ? "No miner has a record yet, and the verifiers have not said who is online."
    : ["No miner is online. Start one with ", code("tensorbid node run"), "."]);
}

function replayed({ tasks, replayed: made, differed, proved }) {
  if (made === null) return unknown();
  return html("span", null, tasks === null ? count(made) : `${count(made)} of ${count(tasks)}`,
    made > 0 && differed === null && quiet(proved >= made ? ", proved" : ", reported"),
    differed > 0 && [", ", html("strong", { class: "bad" }, `${count(differed)} differed`)]);
}

// `within` names the column that would be the same in every row.
export function leasesTable(leases, within, ifEmpty) {
  return table("Leases", [
    within !== "miner" && ofMiner,
    within === "miner" && ofJob,
    text("State", (lease) => html("span", { class: "badges" },
      badge(...LEASE_STATES[lease.state]), lease.is_inexact && badge("Inexact"))),
    !within && ofJob,
    text("Tasks replayed", replayed),
    number("Units accepted", (lease) => (lease.state === "open" ? unknown() : count(lease.sound_units))),
    money("Paid", (lease) => lease.paid),
    money("Bond", (lease) => lease.bond),
    number("Hired", (lease) => when(lease.opened)),
  ], leases, ifEmpty);
}

export function slashesTable(slashes) {
  return table("Slashes", [
    ofMiner,
    ofJob,
    transaction,
    money("Advanced to the job", (slash) => slash.compensation),
    money("Burned", (slash) => slash.burned),
    number("When", (slash) => when(slash.time)),
  ], slashes, "No miner has been slashed.");
}

export function paymentsTable(payments, within) {
  return table("Payments", [
    text("Kind", (payment) => PAYMENT_KINDS[payment.kind]),
    money("Amount", (payment) => payment.amount),
    within === "job" ? text("Account", (payment) => accountLink(payment.account)) : ofJob,
    transaction,
    number("When", (payment) => when(payment.time)),
  ], payments, "No tokens have moved.");
}
