// Builds the elements that all views share.

import { html } from "./dom.js";
import { detail, exactAmount, fromNow, moment, shortHex, shownAmount, token } from "./format.js";
import { changed, here } from "./place.js";

export const hasMoney = () => token.address !== null;

export const quiet = (...text) => html("span", { class: "quiet" }, text);

export const unknown = () => html("span", { class: "quiet", title: "Not known here" }, "–");

export const badge = (text, tone = "plain") => html("span", { class: `badge ${tone}` }, text);

export const empty = (...text) => html("p", { class: "empty" }, text);

export const code = (text) => html("code", null, text);

// Messages mark commands with backticks.
export const sentence = (text) => text.split("`").map((part, at) => (at % 2 ? code(part) : part));

// Shows text that a peer or a user wrote. It cannot mark a command, or reorder what follows it.
export const verbatim = (text) => html("bdi", null, text);

export const notice = (tone, title, ...text) =>
  html("p", { class: `notice ${tone}` }, html("strong", null, title), " ", text);

export function amount(units, show = shownAmount) {
  const attributes = { class: BigInt(units) ? "amount" : "amount zero", value: units };
  return html("data", { ...attributes, title: `${exactAmount(units)} ${token.symbol}` },
    show(units), " ", html("small", null, token.symbol));
}

export function when(seconds) {
  const stamp = new Date(seconds * 1000).toJSON();
  // A stranger's deadline may lie beyond the last date that there is.
  if (stamp === null) return "never";
  return html("time", { datetime: stamp, title: moment(seconds) },
    (detail.isExact ? moment : fromNow)(seconds));
}

export const accountLink = (address) =>
  html("a", { class: "hex", href: `#/accounts/${address}`, title: address }, shortHex(address));

export function jobLink(job, name) {
  return html("a", { class: "job", href: `#/jobs/${job}`, title: name || job },
    html("span", { class: name ? "hex quiet" : "hex" }, shortHex(job)),
    name && html("bdi", { class: "name" }, name));
}

export function heading(title, about, ...beside) {
  return html("div", { class: "heading" },
    html("div", { class: "titles" }, html("h1", { tabindex: -1 }, title), beside),
    about && html("p", null, about));
}

export function card(title, beside, ...content) {
  return html("section", { class: "card" },
    html("header", null, html("h2", null, title), beside), content);
}

export const pair = (...cards) => html("div", { class: "pair" }, cards);

export const more = (href, text) => html("a", { class: "more", href }, text);

export const tile = (name, value, about) =>
  html("div", null, html("dt", null, name), html("dd", { class: "value" }, value),
    html("dd", { class: "detail" }, about));

export const tiles = (...items) => html("dl", { class: "tiles" }, items);

export function facts(...rows) {
  return html("dl", { class: "facts" }, rows.filter(Boolean).map(([name, value]) =>
    html("div", null, html("dt", null, name), html("dd", null, value))));
}

// Builds a form that opens what is typed, as a name within `section`.
export function lookUpForm(section, label, typed, fault) {
  return html("form", { class: "lookup", role: "search", "data-section": section },
    html("label", { for: "typed" }, label),
    html("input", {
      id: "typed", value: typed, placeholder: "0x…", required: true, maxlength: 100,
      autocomplete: "off", autocapitalize: "off", spellcheck: "false",
      "aria-invalid": fault && "true", "aria-describedby": fault && "fault",
    }),
    html("button", null, "Look up"),
    fault && html("p", { id: "fault", class: "bad", role: "alert" }, fault));
}

// Builds links that set one option, and clear the options that `resets` names.
export function choices(label, option, chosen, names, resets = {}) {
  return html("nav", { class: "choices", "aria-label": label },
    Object.entries(names).map(([value, name]) => html("a", {
      href: changed({ ...resets, [option]: value }),
      "aria-current": value === chosen && "true",
    }, name)));
}

// A phone lays rows out as a grid, which removes their implied roles, so the roles are stated.
export function table(label, columns, rows, ifEmpty) {
  if (!rows.length) return empty(ifEmpty);
  const shown = columns.filter((column) => column && (hasMoney() || !column.isMoney));
  const kind = (column) => (column.isMoney || column.isNumber) && "number";
  const head = (column) =>
    html("th", { role: "columnheader", scope: "col", class: kind(column) }, column.name);
  const cell = (column, row) =>
    html("td", { role: "cell", class: kind(column), "data-name": column.name }, column.show(row));
  return html("div", { class: "scroller" }, html("table", { role: "table", "aria-label": label },
    html("thead", { role: "rowgroup" }, html("tr", { role: "row" }, shown.map(head))),
    html("tbody", { role: "rowgroup" }, rows.map((row) =>
      html("tr", { role: "row" }, shown.map((column) => cell(column, row)))))));
}

// `option` holds the list's cursor.
export function pager(option, page) {
  const isLater = here().options[option] !== undefined;
  return (isLater || page.next !== null) && html("nav", { class: "pager", "aria-label": "Pages" },
    html("a", { href: isLater && changed({ [option]: null }) }, "First page"),
    html("a", { href: page.next !== null && changed({ [option]: page.next }) }, "Next page"));
}
