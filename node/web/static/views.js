// Each view of the network returns a title and what to show under it.

import { ask } from "./api.js";
import { html } from "./dom.js";
import { earningsCard } from "./earnings.js";
import { count, counted } from "./format.js";
import { curve } from "./job.js";
import {
  accountLink, amount, card, choices, code, hasMoney, heading, jobLink, lookUpForm, more, pager, pair,
  quiet, tile, tiles, unknown,
} from "./parts.js";
import { jobState, jobsTable, leasesTable, minersTable, slashesTable } from "./tables.js";

const SCOPES = { all: "All", open: "Open", posted: "Posted here" };
const noJobs = (which) => [`There is no ${which}. Post one with `, code("tensorbid job submit"), "."];

// Picks the training job that this home is running, or else the last that it posted.
async function featuredJob() {
  const { items } = await ask("jobs", { scope: "posted", limit: 5 });
  const trained = items.filter((each) => each.progress.curve.length);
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
        `${count(network.jobs)} opened so far, ${counted(network.open_leases, "open lease")}`),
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
    html("div", { class: "split" },
      heading("Jobs", "Only jobs posted here show a name and progress, which only a poster knows."),
      lookUpForm("jobs", "A job's id, or the start of it")),
    card("Newest first", choices("Which jobs", "scope", scope, SCOPES, { page: null }),
      jobsTable(page.items, noJobs(which)), pager("page", page)),
  ]];
}

export async function miners(network, { options }) {
  const page = await ask("miners", { cursor: options.page });
  const { committee, threshold } = network;
  return ["Miners", [
    heading("Miners", "Hardware, arithmetic and price are each miner's own word. Its record comes from the ledger."),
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
      checks.proved !== null && tile("Replays proved", count(checks.proved), "with the tasks' witness keys"),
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
