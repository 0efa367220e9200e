// One view serves any address, be it a wallet, a miner, a verifier or a poster.

import { Refusal, ask } from "./api.js";
import { html } from "./dom.js";
import { earningsCard } from "./earnings.js";
import { counted, exactAmount, shortHex, sum } from "./format.js";
import {
  accountLink, amount, badge, card, code, facts, hasMoney, heading, lookUpForm, pager, tile, tiles,
} from "./parts.js";
import {
  arithmeticClass, devices, jobsTable, leasesTable, memory, paymentsTable, presence, record, speed,
} from "./tables.js";

function lookUp(typed, fault) {
  const about = "Paste any address, or the start of it, to see what it can claim. No key is needed.";
  return ["Wallet", [heading("Wallet", about), lookUpForm("accounts", "Address", typed, fault)]];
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

function minerCard({ miner, miner_pay: pay, ...found }, network) {
  const { listing } = miner;
  return card("Profile", presence(miner, network), facts(
    ["Record", record(miner)],
    listing && ["Device", `${devices(listing)}, ${memory(listing)}`],
    listing && ["Speed", speed(listing)],
    listing && ["Runs", listing.kinds.join(", ")],
    listing && hasMoney() && ["Price of 10¹² ops", amount(listing.price)],
    pay && hasMoney() && ["Paid to the wallet", accountLink(pay.wallet)],
    hasMoney() && BigInt(found.slashed) > 0n && ["Lost to slashes", amount(found.slashed)]),
  listing && html("dl", { class: "about" }, html("dt", null, "Arithmetic classes"),
    listing.classes.map((each) => html("dd", null, arithmeticClass(each)))));
}

function payTile(pay) {
  if (!pay) return tile("Earned as a miner", amount("0"), "it has not been hired");
  return tile("Earned as a miner", amount(pay.earned),
    `on ${pay.is_partial ? "its newest " : ""}${counted(pay.leases, "lease")}`);
}

// The wallet may be other miners' too, so its amounts are named as its own.
const walletTile = (wallet) => tile("Its wallet can claim", amount(wallet.claimable),
  BigInt(wallet.pending) > 0n ? [amount(wallet.pending), " more is pending"] : [amount(wallet.claimed), " claimed"]);

export async function account(network, { name, options }) {
  const typed = name ?? network.node?.wallet;
  if (!typed) return lookUp("");
  let found;
  try {
    found = await ask(`accounts/${encodeURIComponent(typed)}`);
  } catch (error) {
    if (!(error instanceof Refusal) || error.status >= 500) throw error;
    return lookUp(typed, /^\w+$/.test(typed) ? error.reason : "That is not an address, which is 0x and 40 hex digits.");
  }
  const { address, miner, miner_pay: pay } = found;
  const wallet = hasMoney() && pay && pay.wallet !== address && await ask(`accounts/${pay.wallet}`);
  const earner = wallet && found.earning_since === null ? wallet : found;
  const page = (path, filter) => ask(path, { [filter]: address, cursor: options[path], limit: 10 });
  const [earnings, leases, jobs, payments] = await Promise.all([
    earner.earning_since !== null && earningsCard(earner.earning_since, earner.address,
      earner === wallet ? ["Earnings of its wallet ", accountLink(wallet.address)] : undefined),
    page("leases", "miner"), page("jobs", "poster"), hasMoney() && page("payments", "account"),
  ]);
  const role = miner ? "Miner" : found.is_verifier ? "Verifier" : "Wallet";
  const holds = (...keys) => hasMoney() && sum(keys.map((key) => found[key])) > 0n;
  const paysElsewhere = miner && !holds("earned", "refunded", "vouchered", "pending");
  return [`${role} ${shortHex(address)}`, [
    html("div", { class: "split" },
      heading(role, html("span", { class: "hex whole" }, address),
        [network.node?.wallet, network.node?.address].includes(address) && badge("This node")),
      hasMoney() && lookUpForm("accounts", "Another address")),
    hasMoney() && !paysElsewhere && claimCard(found),
    tiles(
      hasMoney() && miner && payTile(pay),
      wallet && walletTile(wallet),
      holds("earned") && tile("Earned", amount(found.earned), "pay and fees"),
      holds("earned", "refunded") && tile("Claimed", amount(found.claimed), "already paid out"),
      holds("escrowed") && tile("Escrowed", amount(found.escrowed), [amount(found.refunded), " refunded"]),
      holds("stake", "bonded") && tile("Free stake", amount(found.stake), "can be withdrawn"),
      holds("stake", "bonded") && tile("Bonded", amount(found.bonded), "locked by open leases")),
    miner && minerCard(found, network),
    earnings,
    leases.items.length > 0 && card("Leases", null,
      leasesTable(leases.items, "miner"), pager("leases", leases)),
    jobs.items.length > 0 && card("Jobs posted", null, jobsTable(jobs.items), pager("jobs", jobs)),
    payments && card("Payments", null, paymentsTable(payments.items), pager("payments", payments)),
  ]];
}
