// A small chat with the served model, through the same routes as any other client.
import { $, element } from "./page.js";
import { ask, closeLogin, focusLogin, forgetToken, hasToken, offerLogin } from "./token.js";

const LONG_QUESTION = 200; // A question of more characters scrolls within its own box.
const NEAR_END_PIXELS = 8;

// Each exchange has a `question` and a `reply`, and perhaps the model's `reasoning`, and a `note` or an `error`.
let exchanges = JSON.parse(sessionStorage.exchanges ?? "[]");
let running; // This aborts the reply that is being written.
let queued = []; // These messages are sent in turn when that reply ends.
let modelsToken; // The list of models was fetched with this token.
let tokenCommand;

const isUnanswered = ({ reply, error }) => Boolean(error) && !reply;

function save() {
  try {
    sessionStorage.exchanges = JSON.stringify(exchanges);
  } catch {
    $("chat-status").textContent = "The conversation is too long to outlast a reload.";
  }
}

function scrollToEnd() {
  $("turns").scrollTop = $("turns").scrollHeight;
}

// Makes a change to the conversation, and stays at its end unless the user has scrolled up.
function following(change) {
  const { scrollTop, scrollHeight, clientHeight } = $("turns");
  change();
  if (scrollHeight - scrollTop - clientHeight <= NEAR_END_PIXELS) scrollToEnd();
}

function showEnding(box, exchange) {
  if (exchange.note) box.append(element("p", "dim small note", exchange.note));
  if (exchange.error) box.append(element("p", "error", exchange.error));
  if (isUnanswered(exchange)) box.append(element("p", "dim small", "This question is left out of the conversation."));
}

function showReasoning(box, text) {
  if (!box.querySelector(".reasoning")) box.prepend(element("p", "reasoning dim small", element("b", "", "Reasoning: ")));
  box.querySelector(".reasoning").append(text);
}

// Returns the box of the reply.
function showExchange(exchange) {
  const isLong = exchange.question.length > LONG_QUESTION;
  const question = element("div", isLong ? { class: "user long", tabindex: 0 } : "user", exchange.question);
  const box = element("div", "assistant", element("p", "text", exchange.reply));
  if (exchange.reasoning) showReasoning(box, exchange.reasoning);
  $("turns").hidden = false;
  $("turns").append(question, box);
  return box;
}

// Yields the choice of each server-sent event.
async function* choices(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = ""; // The start of an event whose end has not come yet.
  while (true) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The reply was cut off.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk.choices[0];
    }
  }
}

async function checked(answer) {
  const response = await answer;
  if (response.ok) return response;
  if (response.status === 401) {
    forgetToken();
    throw new Error("The token is no longer right.");
  }
  const body = await response.json().catch(() => ({}));
  throw new Error(body.error?.message ?? `The server answered with status ${response.status}.`);
}

async function loadModels(signal) {
  const { data } = await (await checked(ask("v1/models", { signal }))).json();
  const chosen = $("chat-model").value || sessionStorage.model;
  $("chat-model").replaceChildren(...data.map(({ id }) => new Option(id, id, false, id === chosen)));
  $("chat-model").hidden = data.length < 2;
}

function messagesBefore(question) {
  const turns = exchanges.filter((exchange) => !isUnanswered(exchange)).flatMap((exchange) => [
    { role: "user", content: exchange.question },
    { role: "assistant", content: exchange.reply },
  ]);
  return [...turns, { role: "user", content: question }];
}

async function receive(messages, exchange, box) {
  const { signal } = running;
  await loadModels(signal);
  const body = JSON.stringify({ model: $("chat-model").value, messages, temperature: 0.6, stream: true });
  const response = await checked(ask("v1/chat/completions", { method: "POST", body, signal }));
  let isAtLimit = false;
  for await (const { delta, finish_reason } of choices(response)) {
    isAtLimit = finish_reason === "length";
    if (delta.reasoning_content) {
      exchange.reasoning += delta.reasoning_content;
      following(() => showReasoning(box, delta.reasoning_content));
    }
    if (!delta.content) continue;
    exchange.reply += delta.content;
    following(() => box.querySelector(".text").append(delta.content));
  }
  exchange.note = isAtLimit ? "The reply reached the length limit." : exchange.reply ? "" : "The reply is empty.";
}

function showQueued() {
  const messages = queued.map((question) => `“${question}”`).join(", ");
  $("chat-status").textContent = messages && `${messages} will be sent when the reply ends.`;
}

function setRunning(controller) {
  running = controller;
  if (!running && document.activeElement === $("stop")) $("message").focus();
  $("stop").hidden = !running;
  $("turns").ariaBusy = Boolean(running);
  showQueued();
}

async function send(question) {
  const messages = messagesBefore(question);
  const exchange = { question, reply: "", reasoning: "", note: "Stopped." }; // The note stands unless the reply gets to its end.
  exchanges.push(exchange);
  const box = showExchange(exchange);
  setRunning(new AbortController());
  scrollToEnd();
  $("chat").scrollIntoView({ block: "nearest" });
  try {
    await receive(messages, exchange, box);
  } catch (error) {
    if (!running.signal.aborted) {
      exchange.note = "";
      exchange.error = error instanceof TypeError ? "The swarm does not answer." : error.message;
    }
  }
  following(() => showEnding(box, exchange));
  setRunning(undefined);
  save();
  if (exchange.error) showFailure(exchange);
  else if (queued.length) send(queued.shift());
}

function showFailure(exchange) {
  // What was queued goes back into the field, as it would fail too, or lack this turn as its context.
  const typed = $("message").value;
  const unsent = [isUnanswered(exchange) && !typed && exchange.question, ...queued.splice(0), typed];
  $("message").value = unsent.filter(Boolean).join(" ");
  showQueued();
  scrollToEnd();
  $("chat").scrollIntoView({ block: "nearest" });
  if (!hasToken()) askForToken();
}

function askForToken() {
  offerLogin($("chat-login"), tokenCommand);
  focusLogin($("message"));
}

function submit() {
  const question = $("message").value.trim();
  if (!question) return;
  if (!hasToken()) return askForToken();
  $("message").value = "";
  if (!running) return send(question);
  queued.push(question);
  showQueued();
}

export function showChat(swarm) {
  const wasHidden = $("chat").hidden;
  $("chat").hidden = swarm.kind !== "serving";
  if ($("chat").hidden) return closeLogin();
  if (wasHidden) scrollToEnd();
  tokenCommand = swarm.token_command;
  if (!hasToken()) return offerLogin($("chat-login"), tokenCommand);
  if (modelsToken !== sessionStorage.token) {
    modelsToken = sessionStorage.token;
    loadModels().catch(() => {}); // The next message tries again, and shows what is wrong.
  }
}

for (const exchange of exchanges) showEnding(showExchange(exchange), exchange);
addEventListener("pagehide", save);
$("chat-model").addEventListener("change", () => sessionStorage.setItem("model", $("chat-model").value));
$("chat-form").addEventListener("submit", (event) => {
  event.preventDefault();
  submit();
});
$("stop").addEventListener("click", () => running?.abort());
$("clear").addEventListener("click", () => {
  queued = [];
  running?.abort();
  exchanges = [];
  save();
  $("turns").replaceChildren();
  $("turns").hidden = true;
});
