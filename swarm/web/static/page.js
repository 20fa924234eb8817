// What the page's parts share. Text goes into the page only as text nodes: it may be a worker's, a user's or the model's.

export const SYMBOLS = { incident: "✕", lost: "✕", left: "▼", join: "▲", checkpoint: "◆", restore: "↺", eval: "●" };

export const $ = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter((child) => child));
  return node;
}

// `attributes` may be just the class. Children that are empty or false are left out.
export function element(tag, attributes, ...children) {
  const all = typeof attributes === "string" ? { class: attributes } : attributes;
  return fill(document.createElement(tag), all, children);
}

export function shape(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export const symbol = (kind) => element("span", { class: `symbol ${kind}`, "aria-hidden": true }, SYMBOLS[kind] ?? "•");

function isSelected(text) {
  const selection = getSelection();
  return [selection.anchorNode, selection.focusNode].includes(text) && !selection.isCollapsed;
}

function makeEqual(node, wanted) {
  if (node.isEqualNode(wanted)) return;
  if (node.nodeType === Node.TEXT_NODE) {
    if (!isSelected(node)) node.data = wanted.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) node.setAttribute(name, value);
  update(node, ...wanted.childNodes);
}

// Does as `replaceChildren`, but changes only what differs, so that the selection and the focus stay.
// A child with a `data-key` is found again wherever it has moved to.
export function update(parent, ...children) {
  const wanted = children.filter((child) => child).map((child) => (child instanceof Node ? child : new Text(child)));
  const keyOf = (node) => node?.dataset?.key;
  const wantedKeys = new Set(wanted.map(keyOf));
  const byKey = new Map();
  for (const child of [...parent.children].filter(keyOf)) {
    if (wantedKeys.has(keyOf(child))) byKey.set(keyOf(child), child);
    else child.remove();
  }
  let next = parent.firstChild;
  for (const child of wanted) {
    const isAlike = next?.nodeName === child.nodeName && keyOf(next) === keyOf(child);
    const kept = isAlike ? next : byKey.get(keyOf(child));
    byKey.delete(keyOf(child));
    if (isAlike) next = next.nextSibling;
    else parent.insertBefore(kept ?? child, next);
    if (kept) makeEqual(kept, child);
  }
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const grouped = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const significant = new Intl.NumberFormat("en", { maximumSignificantDigits: 5 });
const timeOfDay = new Intl.DateTimeFormat([], { timeStyle: "medium", hourCycle: "h23" });
const dayAndTime = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });

export const count = (value) => (value == null ? "–" : compact.format(value));
export const whole = grouped.format;
export const plural = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (share) => (share == null ? "–" : `${(100 * share).toFixed(share > 0 && share < 0.1 ? 1 : 0)}%`);
export const clock = (seconds) => timeOfDay.format(1000 * seconds);

export function precise(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  return size >= 1e9 || (size > 0 && size < 1e-4) ? value.toExponential(3) : significant.format(value);
}

export function moment(seconds) {
  const isToday = new Date(1000 * seconds).toDateString() === new Date().toDateString();
  return isToday ? clock(seconds) : dayAndTime.format(1000 * seconds);
}

// The incidents' sentences come with `name_duration`, which gives the same words.
export function duration(seconds) {
  if (seconds < 90) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${(seconds / 3600).toFixed(1)} h` : `${(seconds / 86400).toFixed(1)} days`;
}

// What the user has chosen to see. `changeView` has the page fetch and draw it.
export const view = { window: null, incidents: 3, scalar: "", wholeTables: new Set() };

export function changeView(changes) {
  Object.assign(view, changes);
  dispatchEvent(new Event("viewchange"));
}
