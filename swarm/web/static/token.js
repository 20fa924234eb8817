// The swarm's token: asking for it, checking it, and sending it. Only a token that was found right is kept.
import { $, changeView, element, update } from "./page.js";

const CHECK_MILLISECONDS = 10000;
let returnFocusTo;

export const hasToken = () => Boolean(sessionStorage.token);
export const forgetToken = () => sessionStorage.removeItem("token");

export function ask(path, options = {}, token = sessionStorage.token ?? "") {
  return fetch(path, { ...options, headers: { Authorization: `Bearer ${encodeURIComponent(token)}` } });
}

// Shows the form within `place`. Those who may see the page are also told the command that prints the token.
export function offerLogin(place, command) {
  if ($("login").parentNode !== place) place.append($("login"));
  $("login").hidden = false;
  const code = (text) => element("code", "", text);
  const hint = command
    ? ["The chat needs the swarm's token, or an API key. On the coordinator's machine, this prints the token: ", code(command)]
    : [
      "This page needs the swarm's token. On the coordinator's machine, ", code("cat FOLDER/http.token"),
      " prints it. FOLDER ends the line that the swarm printed as it started: ", code("the invites are in FOLDER"),
    ];
  update($("token-hint"), ...hint);
}

export function closeLogin() {
  $("login").hidden = true;
}

// Moves the focus to the form, and back to `field` once the token is right.
export function focusLogin(field) {
  returnFocusTo = field;
  $("token").focus({ preventScroll: true });
  $("login").scrollIntoView({ block: "center" });
}

// Where the page itself needs no token, an API key is good enough for the chat.
async function isRight(token) {
  const options = { signal: AbortSignal.timeout(CHECK_MILLISECONDS) };
  const response = await ask("api/state?incidents=0&scalar=", options, token);
  if (response.status === 401) return false;
  return (await response.json()).has_token || (await ask("v1/models", options, token)).ok;
}

async function take(token) {
  $("token-error").textContent = "";
  let problem = "";
  try {
    if (!(await isRight(token))) problem = "That token is not right.";
  } catch {
    problem = "The swarm does not answer, so the token cannot be checked.";
  }
  $("token-error").textContent = problem;
  $("token").ariaInvalid = Boolean(problem);
  if (problem) return $("token").select();
  sessionStorage.token = token;
  const hadFocus = $("login").contains(document.activeElement);
  $("token").value = "";
  closeLogin();
  if (hadFocus) (returnFocusTo ?? $("message")).focus();
  returnFocusTo = undefined;
  changeView({});
}

// A link may bring the token after a #, which browsers do not send.
export async function takeLinkedToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token === null) return;
  history.replaceState(null, "", location.pathname);
  await take(token);
}

addEventListener("hashchange", takeLinkedToken);
$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  take($("token").value.trim());
});
