// One view serves any address, be it a wallet, a miner, a verifier or a poster.

import { Refusal, ask } from "./api.js";
import { html } from "./dom.js";
import { earningsCard } from "./earnings.js";
import { counted, exactAmount, shortHex, sum } from "./format.js";
import {
  accountLink, amount, badge, card, code, facts, hasMoney, heading, pager, tile, tiles,
} from "./parts.js";
import {
  jobsTable, leasesTable, memory, paymentsTable, presence, record, speed,
} from "./tables.js";

function lookUp(typed, fault) {
  const about = "Paste any address to see what it can claim. No key is needed.";
  return ["Wallet", [heading("Wallet", about), form("Address", typed, fault)]];
}

function form(label, typed, fault) {
  return html("form", { class: "lookup", role: "search" },
    html("label", { for: "address" }, label),
    html("input", {
      id: "address", value: typed, placeholder: "0x…", required: true, maxlength: 100,
      autocomplete: "off", autocapitalize: "off", spellcheck: "false",
      "aria-invalid": fault && "true", "aria-describedby": fault && "fault",
    }),
    html("button", null, "Look up"),
    fault && html("p", { id: "fault", class: "bad", role: "alert" }, fault));
}

function claimCard(found) {
  return html("section", { class: "card claim" },
    html("h2", null, found.unseen_leases ? "Can claim now, at least" : "Can claim now"),
    html("p", { class: "value" }, amount(found.claimable, exactAmount)),
    BigInt(found.vouchered) > 0n && html("p", null,
      amount(found.vouchered), " of it is vouched for on open leases."),
    BigInt(found.pending) > 0n && html("p", { class: "pending" },
      amount(found.pending, exactAmount), " more is pending, and is paid when its leases close."),
    found.unseen_leases > 0 && html("p", null,
      `Only its node knows what ${counted(found.unseen_leases, "open lease")} will add. `,
      code("tensorbid rewards show"), " there counts that too."),
    html("p", { class: "quiet" }, BigInt(found.claimable) > 0n
      ? ["To collect it, run ", code("tensorbid rewards claim"), " on its node."]
      : "Pay is credited here when a lease is settled."));
}

function minerCard({ miner, ...found }, lastLease, network) {
  const { listing } = miner;
  return card("Profile", presence(miner, network), facts(
    ["Record", record(miner)],
    listing && ["Device", `${listing.device}, ${memory(listing)}`],
    listing && ["Speed", speed(listing)],
    listing && hasMoney() && ["Price of 10¹² ops", amount(listing.price)],
    lastLease && hasMoney() && ["Paid to the wallet", accountLink(lastLease.wallet)],
    hasMoney() && BigInt(found.slashed) > 0n && ["Lost to slashes", amount(found.slashed)]));
}

export async function account(network, { name, options }) {
  const typed = options.address ?? name ?? network.node?.wallet;
  if (!typed) return lookUp("");
  let found;
  try {
    found = await ask(`accounts/${encodeURIComponent(typed)}`);
  } catch (error) {
    if (!(error instanceof Refusal) || error.status >= 500) throw error;
    const reason = error.status === 400 && error.message.replace(/^address: /, "");
    return lookUp(typed, reason || "That is not an address, which is 0x and 40 hex digits.");
  }
  const { address, miner, earning_since: since } = found;
  const page = (path, filter) => ask(path, { [filter]: address, cursor: options[path], limit: 10 });
  const [earnings, leases, jobs, payments] = await Promise.all([
    since !== null && earningsCard(since, address),
    page("leases", "miner"), page("jobs", "poster"), hasMoney() && page("payments", "account"),
  ]);
  const role = miner ? "Miner" : found.is_verifier ? "Verifier" : "Wallet";
  const holds = (...keys) => hasMoney() && sum(keys.map((key) => found[key])) > 0n;
  const paysElsewhere = miner && !holds("earned", "refunded", "vouchered", "pending");
  return [`${role} ${shortHex(address)}`, [
    html("div", { class: "split" },
      heading(role, html("span", { class: "hex whole" }, address),
        [network.node?.wallet, network.node?.address].includes(address) && badge("This node")),
      hasMoney() && form("Another address")),
    hasMoney() && !paysElsewhere && claimCard(found),
    tiles(
      holds("earned") && tile("Earned", amount(found.earned), "pay and fees"),
      holds("earned", "refunded") && tile("Claimed", amount(found.claimed), "already paid out"),
      holds("escrowed") && tile("Escrowed", amount(found.escrowed), [amount(found.refunded), " refunded"]),
      holds("stake", "bonded") && tile("Free stake", amount(found.stake), "can be withdrawn"),
      holds("stake", "bonded") && tile("Bonded", amount(found.bonded), "locked by open leases")),
    miner && minerCard(found, leases.items[0], network),
    earnings,
    leases.items.length > 0 && card("Leases", null,
      leasesTable(leases.items, "miner"), pager("leases", leases)),
    jobs.items.length > 0 && card("Jobs posted", null, jobsTable(jobs.items), pager("jobs", jobs)),
    payments && card("Payments", null, paymentsTable(payments.items), pager("payments", payments)),
  ]];
}
