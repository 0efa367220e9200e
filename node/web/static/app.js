// Shows the view that the address bar names, and refreshes it.

import { account } from "./accounts.js";
import { NoSuchPage, Refusal, Unreachable, ask } from "./api.js";
import { html, update } from "./dom.js";
import { count, detail, token } from "./format.js";
import { job } from "./job.js";
import { empty, hasMoney, heading, notice, sentence, when } from "./parts.js";
import { here, withQuery } from "./place.js";
import { drawAndRestore } from "./scrolling.js";
import { audits, jobs, miners, overview } from "./views.js";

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
let turnedList;

const failure = (title, message, href = "#/", way = "Go to the overview.") =>
  [title, [heading(title), empty(sentence(message), " ", html("a", { href }, way))]];

function showPulse(tone, text, reached) {
  update(element("pulse"), html("span", { class: `pulse ${tone}` }, text), reached);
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
  const isRestored = drawAndRestore(() => {
    if (isNew) main.replaceChildren();
    update(main, content);
  });
  if (isNew && shownPath !== undefined) {
    if (!isRestored) scrollTo(0, 0);
    main.querySelector("h1").focus({ preventScroll: true });
  }
  if (turnedList?.getBoundingClientRect().top < 0) turnedList.scrollIntoView();
  [shownPath, turnedList] = [place.path, null];
}

async function load(place, isCurrent) {
  try {
    const network = await ask("network");
    Object.assign(token, network.token);
    if (isCurrent()) showStatus(network);
    const view = SECTIONS.get(place.section)?.[place.name ? "one" : "list"];
    return view ? await view(network, place) : failure("Not found", "There is no such page.");
  } catch (error) {
    if (error instanceof NoSuchPage) {
      const first = withQuery(`#/${place.path}`, { scope: place.options.scope });
      return failure("No such page", "This list does not have that page.", first, "Go to its first page.");
    }
    if (!(error instanceof Refusal)) throw error;
    if (error.status < 500) return failure("Not found", error.reason);
    if (isCurrent()) {
      showPulse("bad", "Failing");
      for (const id of ["notices", "deployment"]) update(element(id));
    }
    return failure("Nothing can be shown", error.message);
  }
}

async function refresh() {
  const [place, mine] = [here(), ++turn];
  const isCurrent = () => mine === turn;
  clearTimeout(timer);
  detail.isExact = element("exact").checked;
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
  const [typed, path] = [element("typed").value.trim(), `#/${event.target.dataset.section}`];
  location.hash = /^\w+$/.test(typed) ? `${path}/${typed}` : withQuery(path, { typed });
}

function noteTurnedList(event) {
  turnedList = event.target.closest(".pager a[href]")?.closest(".card");
}

addEventListener("click", noteTurnedList);
addEventListener("hashchange", refresh);
addEventListener("submit", lookUp);
document.addEventListener("visibilitychange", refresh);
element("exact").addEventListener("change", refresh);
element("skip").addEventListener("click", () => element("content").focus());
refresh();
