// A small chat with the served model, through the same routes as any other client.
import { $, ask, element } from "./page.js";

const turns = [];
let running;

// Yields the text of each server-sent event.
async function* deltas(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = ""; // The start of an event whose end has not come yet.
  while (true) {
    const { value, done } = await reader.read();
    if (done) return;
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") continue;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk.choices[0].delta.content ?? "";
    }
  }
}

async function checked(answer) {
  const response = await answer;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function send(text) {
  const question = { role: "user", content: text };
  const reply = element("p", "assistant");
  $("turns").append(element("p", "user", text), reply);
  running = new AbortController();
  $("send").textContent = "Stop";
  try {
    const { data } = await (await checked(ask("v1/models"))).json();
    const chosen = $("chat-model").value || data[0].id;
    $("chat-model").replaceChildren(...data.map(({ id }) => new Option(id, id, false, id === chosen)));
    $("chat-model").hidden = data.length < 2;
    const body = JSON.stringify({ model: chosen, messages: [...turns, question], temperature: 0.6, stream: true });
    const response = await checked(ask("v1/chat/completions", { method: "POST", body, signal: running.signal }));
    for await (const delta of deltas(response)) {
      reply.append(delta);
      $("turns").scrollTop = $("turns").scrollHeight;
    }
    turns.push(question, { role: "assistant", content: reply.textContent });
  } catch (error) {
    if (error.name !== "AbortError") reply.append(element("span", "pill failed", error.message));
    $("message").value ||= text;
  }
  running = undefined;
  $("send").textContent = "Send";
}

$("chat-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = $("message").value.trim();
  if (running) return running.abort();
  $("message").value = "";
  if (text) send(text);
});

$("clear").addEventListener("click", () => {
  running?.abort();
  turns.length = 0;
  $("turns").replaceChildren();
});
