// Each view of the network returns a title and what to show under it.

import { ask } from "./api.js";
import { curveChart, showMetric } from "./charts.js";
import { html } from "./dom.js";
import { earningsCard } from "./earnings.js";
import { count, counted, duration, shortHex } from "./format.js";
import {
  accountLink, amount, card, choices, code, empty, facts, hasMoney, heading, jobLink, more, pager,
  pair, quiet, sentence, tile, tiles, unknown, when,
} from "./parts.js";
import {
  advance, jobState, jobsTable, leasesTable, minersTable, paymentsTable, slashesTable,
} from "./tables.js";

const SCOPES = { all: "All", open: "Open", posted: "Posted here" };
const noJobs = (which) => [`There is no ${which}. Post one with `, code("tensorbid job submit"), "."];

function curve(progress, metric) {
  if (!progress.curve.some((score) => metric in score.metrics)) return empty("No score yet.");
  return curveChart(progress.curve, metric, ["open", "running"].includes(progress.state));
}

// Picks the training job that this home is running, or else the last that it posted.
async function featuredJob() {
  const { items } = await ask("jobs", { scope: "posted", limit: 5 });
  const trained = items.filter((each) => each.progress.rounds);
  const found = trained.find((each) => each.progress.state === "running") ?? trained[0];
  if (!found) return null;
  const job = await ask(`jobs/${found.id}`);
  return card(["Loss of ", jobLink(job.id, job.progress.name)], jobState(job), curve(job.progress, "loss"));
}

export async function overview(network) {
  const [earnings, featured, jobs, miners] = await Promise.all([
    earningsCard(network.earning_since), featuredJob(),
    ask("jobs", { limit: 5 }), ask("miners", { limit: 5 }),
  ]);
  const online = network.miners_online;
  return ["Overview", [
    heading("Overview"),
    tiles(
      tile("Miners online", online === null ? unknown() : count(online),
        hasMoney() && [amount(network.staked), " staked"]),
      tile("Open jobs", count(network.open_jobs),
        `${count(network.jobs)} in all, ${counted(network.open_leases, "open lease")}`),
      hasMoney() && tile("Paid to miners", amount(network.paid), [amount(network.fees), " in fees"]),
      tile("Slashes", count(network.slashes),
        hasMoney() ? [amount(network.slashed), " forfeited"] : `of ${counted(network.leases, "lease")}`)),
    pair(featured, earnings),
    card("Latest jobs", more("#/jobs", "All jobs"), jobsTable(jobs.items, noJobs("job yet"))),
    card("Miners", more("#/miners", "All miners"), minersTable(miners.items, network)),
  ]];
}

export async function jobs(_network, { options }) {
  const scope = Object.hasOwn(SCOPES, options.scope) ? options.scope : "all";
  const page = await ask("jobs", { scope, cursor: options.page });
  const which = { all: "job yet", open: "open job", posted: "job from this machine" }[scope];
  return ["Jobs", [
    heading("Jobs", "Only a job's poster knows its name and its progress, so only jobs posted here show them."),
    card("Newest first", choices("Which jobs", "scope", scope, SCOPES, { page: null }),
      jobsTable(page.items, noJobs(which)), pager("page", page)),
  ]];
}

function curves(progress) {
  const last = progress.curve.at(-1)?.metrics ?? {};
  const metrics = ["loss", ...("accuracy" in last ? ["accuracy"] : [])];
  return pair(metrics.map((metric) => card(`Held-out ${metric}`,
    metric in last && html("strong", { class: "latest" }, showMetric(metric)(last[metric])),
    curve(progress, metric))));
}

function advanceTile(progress) {
  const { noun, figures, bar, failures } = advance(progress);
  return tile(noun, figures, bar && [bar, failures]);
}

function jobFacts(found) {
  const money = hasMoney() && found.escrow !== "unseen";
  return facts(
    ["Poster", accountLink(found.poster)],
    ["Opened", when(found.opened)],
    found.escrow !== "closed" && ["Deadline", when(found.deadline)],
    found.progress && ["Kind", found.progress.kind],
    ["Shards", count(found.shards)],
    money && ["Paid to miners", amount(found.paid)],
    money && ["Verifiers' fees", amount(found.fees)],
    money && ["Compensation", amount(found.compensation)],
    money && ["Refunded", amount(found.refunded)],
    money && ["In escrow", amount(found.in_escrow)]);
}

export async function job(_network, { name, options }) {
  const found = await ask(`jobs/${encodeURIComponent(name)}`);
  const [leases, payments] = await Promise.all([
    ask("leases", { job: found.id, cursor: options.leases }),
    hasMoney() && ask("payments", { job: found.id, cursor: options.payments, limit: 10 }),
  ]);
  const { progress } = found;
  const title = progress?.name || `Job ${shortHex(found.id)}`;
  return [title, [
    heading(html("bdi", null, title), html("span", { class: "hex whole" }, found.id), jobState(found)),
    progress?.error && html("p", { class: "notice bad" }, sentence(progress.error)),
    progress?.warnings.map((warning) => html("p", { class: "notice warning" }, sentence(warning))),
    tiles(
      progress && advanceTile(progress),
      progress && tile(progress.rounds ? "Training time" : "Running time", duration(progress.train_seconds),
        `on ${counted(found.shards, "shard")}`),
      hasMoney() && tile("Spent", amount(found.spent),
        progress ? "pay and fees earned so far" : "as settled on the chain"),
      hasMoney() && tile("Budget", amount(found.budget), found.max_cost === null
        ? "what is not spent goes back" : ["it costs at most ", amount(found.max_cost)])),
    progress?.rounds > 0 && curves(progress),
    !progress && card("Progress", null,
      empty("This job was posted elsewhere. Its name and its progress stay with its poster.")),
    card("Leases", null, leasesTable(leases.items, "job", "No miner has been hired."), pager("leases", leases)),
    card("Details", null, jobFacts(found)),
    payments && card("Payments", null, paymentsTable(payments.items, "job"), pager("payments", payments)),
  ]];
}

export async function miners(network, { options }) {
  const page = await ask("miners", { cursor: options.page });
  const { committee, threshold } = network;
  return ["Miners", [
    heading("Miners", "Hardware and price are each miner's own word. Its record comes from the ledger."),
    card("Online first, cheapest first", null, minersTable(page.items, network), pager("page", page)),
    card("Verifiers", quiet(`${threshold} of ${committee.length} must agree`),
      html("ul", { class: "list" }, committee.map((address) => html("li", null, accountLink(address))))),
  ]];
}

export async function audits(network, { options }) {
  const [slashes, checks] = await Promise.all([
    ask("slashes", { cursor: options.slashes, limit: 10 }), ask("audits", { cursor: options.leases }),
  ]);
  const source = checks.source === "verifier" ? "by this verifier" : "in jobs posted here";
  return ["Audits", [
    heading("Audits", "Verifiers replay a secret sample of tasks. A miner whose result differs is slashed."),
    tiles(
      tile("Tasks replayed", count(checks.replayed), source),
      checks.differed !== null && tile("Replays that differed", count(checks.differed), source),
      tile("Slashes", count(network.slashes), `of ${counted(network.leases, "lease")} on the network`),
      hasMoney() && tile("Bonds forfeited", amount(network.slashed), "paid to jobs, or burned")),
    card("Slashes", null, slashesTable(slashes.items), pager("slashes", slashes)),
    card("Spot checks", quiet(source), leasesTable(checks.items, null, checks.source === "verifier"
      ? "No miner has been hired yet."
      : ["No job posted here has hired a miner. To see a verifier's audits, start the dashboard with its ",
        code("--config"), "."]), pager("leases", checks)),
  ]];
}
