// What the page's parts share. Text goes into the page only as text nodes: workers choose their own names.

export const MARKS = {
  lost: ["✕", "worker lost"],
  left: ["▼", "worker left"],
  join: ["▲", "worker joined"],
  checkpoint: ["◆", "checkpoint"],
  restore: ["↺", "resume or rollback"],
};

export const $ = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
export const count = (value) => (value == null ? "–" : compact.format(value));
export const clock = (seconds) => new Date(1000 * seconds).toLocaleTimeString([], { hour12: false });

// A link may bring the token after a #, which browsers do not send.
const linked = new URLSearchParams(location.hash.slice(1)).get("token");
if (linked) {
  sessionStorage.token = linked;
  history.replaceState(null, "", location.pathname);
}

export async function ask(path, options = {}) {
  const headers = { ...options.headers, Authorization: `Bearer ${encodeURIComponent(sessionStorage.token ?? "")}` };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) $("login").hidden = false;
  return response;
}

$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.token = $("token").value.trim();
  $("login").hidden = true;
});
