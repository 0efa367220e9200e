// Shows the view that the address bar names, and refreshes it.

import { account } from "./accounts.js";
import { Refusal, Unreachable, ask } from "./api.js";
import { html, update } from "./dom.js";
import { count, token } from "./format.js";
import { empty, hasMoney, heading, sentence, when } from "./parts.js";
import { here, withQuery } from "./place.js";
import { audits, job, jobs, miners, overview } from "./views.js";

const REFRESH_MS = 2000;
const SECTIONS = new Map([
  ["", { label: "Overview", list: overview }],
  ["jobs", { label: "Jobs", list: jobs, one: job }],
  ["miners", { label: "Miners", list: miners }],
  ["audits", { label: "Audits", list: audits }],
  ["accounts", { label: "Wallet", list: account, one: account, isMoney: true }],
]);

const element = (id) => document.getElementById(id);
let turn = 0;
let timer;
let shownPath;

const notice = (tone, title, ...text) =>
  html("p", { class: `notice ${tone}` }, html("strong", null, title), " ", text);

const failure = (title, message) =>
  [title, [heading(title), empty(sentence(message), " ", html("a", { href: "#/" }, "Go to the overview."))]];

function showPulse(tone, text, detail) {
  update(element("pulse"), html("span", { class: `pulse ${tone}` }, text), detail);
}

function showSections(current) {
  const shown = [...SECTIONS].filter(([, section]) => hasMoney() || !section.isMoney);
  update(element("sections"), shown.map(([name, { label }]) =>
    html("a", { href: `#/${name}`, "aria-current": name === current && "page" }, label)));
}

function showStatus({ chain, verifiers, block, head, ...network }) {
  const [ledger, entry] = hasMoney() ? ["chain", "block"] : ["ledger", "entry"];
  const reached = block === null ? null : `${entry} ${count(block)}`;
  update(element("notices"),
    chain.state === "down" && notice("bad", `The ${ledger} cannot be read.`,
      reached ? `This is what the books held at ${reached}` : "The books are empty",
      chain.answered !== null && [", ", when(chain.answered)], ". ", sentence(chain.error)),
    head !== null && notice("busy", `Reading the ${ledger}.`, "Figures are incomplete until that is done."),
    network.unread_blocks > 0 && notice("busy", "Reading the network's history.",
      `${count(network.unread_blocks)} blocks are left, so totals, records and older jobs are incomplete.`),
    verifiers.state === "down" && notice("warning", "Who is online is not known.", sentence(verifiers.error)));
  if (head !== null) showPulse("busy", "Catching up", `${count(block ?? 0)} of ${count(head)}`);
  else if (chain.state === "up") showPulse("good", "Live", reached);
  else if (chain.state === "down") showPulse("bad", "Stale", reached);
  else showPulse("busy", "Connecting", reached);
  update(element("deployment"), hasMoney() ? `Chain ${network.chain_id}, market ` : "Private network ",
    html("span", { class: "hex whole" }, network.market));
}

function showUnreachable() {
  showPulse("bad", "Disconnected");
  update(element("notices"), notice("bad", "The dashboard does not answer.",
    sentence("Start it again with `tensorbid dashboard`. This page keeps trying.")));
}

function showView(place, [title, content]) {
  const [main, isNew] = [element("content"), place.path !== shownPath];
  document.title = `${title} · Tensorbid`;
  showSections(place.section);
  if (isNew) main.replaceChildren();
  update(main, content);
  if (isNew && shownPath !== undefined) {
    scrollTo(0, 0);
    main.querySelector("h1").focus({ preventScroll: true });
  }
  shownPath = place.path;
}

async function load(place, isCurrent) {
  try {
    const network = await ask("network");
    Object.assign(token, network.token);
    if (isCurrent()) showStatus(network);
    const view = SECTIONS.get(place.section)?.[place.name ? "one" : "list"];
    return view ? await view(network, place) : failure("Not found", "There is no such page.");
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    if (error.status < 500) return failure("Not found", error.message);
    showPulse("bad", "Failing");
    return failure("Cannot read the books", error.message);
  }
}

async function refresh() {
  const [place, mine] = [here(), ++turn];
  const isCurrent = () => mine === turn;
  clearTimeout(timer);
  try {
    const view = await load(place, isCurrent);
    if (isCurrent()) showView(place, view);
  } catch (error) {
    if (!(error instanceof Unreachable)) throw error;
    if (isCurrent()) showUnreachable();
  } finally {
    if (isCurrent() && !document.hidden) timer = setTimeout(refresh, REFRESH_MS);
  }
}

function lookUp(event) {
  event.preventDefault();
  const address = element("address").value.trim();
  location.hash = /^\w+$/.test(address) ? `#/accounts/${address}` : withQuery("#/accounts", { address });
}

function showTopOfList(event) {
  const card = event.target.closest(".pager a")?.closest(".card");
  if (card?.getBoundingClientRect().top < 0) card.scrollIntoView();
}

addEventListener("click", showTopOfList);
addEventListener("hashchange", refresh);
addEventListener("submit", lookUp);
document.addEventListener("visibilitychange", refresh);
element("skip").addEventListener("click", () => element("content").focus());
refresh();
