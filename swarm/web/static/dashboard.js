// Asks for the swarm's state every second, and draws it.
import { draw } from "./chart.js";
import "./chat.js";
import { $, MARKS, ask, clock, count, element } from "./page.js";

const QUIET_SECONDS = 60; // After this long without news in its output, a run may have died.
const KEYS_SHOWN = 50;
const percent = (share) => (share == null ? "–" : `${(100 * share).toFixed(share > 0 && share < 0.1 ? 1 : 0)}%`);
const gib = (bytes) => (bytes / 2 ** 30).toFixed(1);
const range = ([first, end]) => (end > first + 1 ? `${first}–${end - 1}` : `${first}`);
const symbol = (kind) => element("span", `symbol ${kind}`, MARKS[kind]?.[0] ?? "•");

function duration(seconds) {
  if (seconds < 90) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${(seconds / 3600).toFixed(1)} h` : `${count(seconds / 86400)} days`;
}

function showState(name, text = name) {
  Object.assign($("state"), { className: `pill ${name}`, textContent: text });
}

function header(swarm) {
  const isRunning = ["training", "serving", "starting"].includes(swarm.state);
  const silence = swarm.now - (swarm.time ?? swarm.now);
  if (isRunning && !swarm.live && silence > QUIET_SECONDS) showState("quiet", `no news for ${duration(silence)}`);
  else if (isRunning && swarm.missing && swarm.state !== "starting") showState("waiting", "waiting for workers");
  else showState(swarm.state);
  $("model").textContent = swarm.model ?? "";
  document.title = `${swarm.state} · ${swarm.model ?? "swarm"}`;
  Object.assign($("progress"), { hidden: !swarm.steps, max: swarm.steps || 1, value: swarm.step });
  const left = swarm.seconds_left ? ` · ${duration(swarm.seconds_left)} left` : "";
  const step = swarm.step.toLocaleString("en");
  const steps = swarm.steps.toLocaleString("en");
  $("progress-text").textContent = swarm.steps ? `step ${step} of ${steps}${left}` : "";
}

function tiles(swarm) {
  const workers = [`${swarm.workers.length}`, `workers · ${swarm.totals.lost ?? 0} lost so far`];
  const shown = swarm.kind === "serving"
    ? [
      [`${swarm.sessions}`, "open sessions"],
      [swarm.latency ? `${count(1000 * swarm.latency)} ms` : "–", "compute for a token"],
      [`${swarm.blocks - swarm.missing} of ${swarm.blocks}`, "blocks held"],
      workers,
    ]
    : [
      [swarm.loss?.toFixed(4) ?? "–", swarm.eval_loss ? `loss · held out ${swarm.eval_loss.toFixed(4)}` : "loss"],
      [count(swarm.tokens_per_second), "tokens a second"],
      [percent(swarm.mfu), "model FLOPs utilisation"],
      workers,
      [duration(swarm.lost_seconds), "lost to failures"],
      [swarm.checkpoint ? `step ${swarm.checkpoint}` : "none", "newest checkpoint"],
    ];
  $("tiles").replaceChildren(
    ...shown.map(([value, label]) => element("div", "card", element("b", "", value), element("span", "", label))),
  );
}

function map(swarm) {
  const cell = (className, [first, end], row, ...children) => {
    const made = element("div", className, ...children);
    made.style.gridArea = `${row} / ${first + 1} / auto / ${end + 1}`;
    made.title = made.textContent;
    return made;
  };
  // Each stage is [first block, end, capacity in tokens a second].
  const stages = swarm.stages.length ? swarm.stages : [[0, swarm.blocks, 0]];
  const spans = swarm.workers.flatMap((worker) => worker.blocks.map((span) => [span, worker]));
  const isHeld = ([first]) => spans.some(([span]) => span[0] <= first && first < span[1]);
  const slowest = stages.reduce((a, b) => (b[2] < a[2] ? b : a));
  const isKnown = stages.length > 1 && slowest[2] > 0;
  const cells = stages.map((stage) => {
    if (!isHeld(stage)) return cell("stage missing", stage, 1, `${range(stage)} · no worker`);
    const rate = stage[2] ? ` · ${count(stage[2])} tokens/s` : "";
    const risk = swarm.risks?.find(({ blocks }) => blocks[0] === stage[0]);
    const kind = isKnown && stage === slowest ? "stage slowest" : "stage";
    return cell(kind, stage, 1, `${range(stage)}${rate}`, ...(risk ? [element("div", "dim", costOfLoss(risk))] : []));
  });
  const rows = []; // The first free block of each row.
  for (const [span, worker] of spans.sort(([a], [b]) => a[0] - b[0])) {
    const free = rows.findIndex((end) => end <= span[0]);
    const row = free < 0 ? rows.length : free;
    rows[row] = span[1];
    cells.push(cell(`holder ${worker.state}`, span, row + 2, worker.worker, element("span", "dim", ` ${worker.host}`)));
  }
  $("bottleneck").textContent = isKnown ? `bottleneck: blocks ${range(slowest)}` : "";
  $("map").style.gridTemplateColumns = `repeat(${swarm.blocks}, minmax(0, 1fr))`;
  $("map").replaceChildren(...cells);
}

function costOfLoss({ fallback, steps }) {
  if (fallback === "replica") return "if a worker is lost: another replica goes on";
  return `if lost: ${count(steps)} ${steps === 1 ? "step" : "steps"} again, from the ${fallback}`;
}

function charts({ kind, curves, marks }) {
  const isServing = kind === "serving";
  const common = { marks: marks.map((mark) => ({ ...mark, x: isServing ? mark.time : mark.step })) };
  common.nameX = isServing ? clock : (step) => step.toLocaleString("en");
  const shown = isServing
    ? [
      ["Open sessions", { series: { curve: curves.sessions }, fromZero: true, isWhole: true }],
      ["Latency of a token, ms", { series: { curve: curves.latency }, fromZero: true }],
    ]
    : [
      ["Loss, by step", { series: { curve: curves.loss, eval: curves.eval } }],
      ["Tokens a second, by step", { series: { curve: curves.throughput }, fromZero: true }],
    ];
  ["first", "second"].forEach((place, index) => {
    const [title, options] = shown[index];
    $(`${place}-title`).textContent = $(`${place}-chart`).ariaLabel = title;
    draw($(`${place}-chart`), { ...common, ...options });
  });
  const kinds = Object.entries(MARKS).slice(0, isServing ? 3 : undefined);
  const labels = kinds.map(([name, [, text]]) => [name, text]);
  if (curves.eval.length) labels.push(["eval", "held-out loss"]);
  $("legend").replaceChildren(...labels.map(([name, text]) => element("span", "", symbol(name), text)));
}

function workers(swarm) {
  const columns = {
    Worker: (worker) => worker.worker,
    State: (worker) => element("span", `pill ${worker.state}`, worker.state + (worker.prefill ? " · prefill" : "")),
    Host: (worker) => (worker.volunteer ? `volunteer · ${worker.host}` : worker.host),
    Device: (worker) => worker.device,
    Blocks: (worker) => worker.blocks.map(range).join(", ") || "–",
    Speed: (worker) => `${count(Math.round(worker.tokens_per_second))} tokens/s · ${percent(worker.busy)} busy`,
    Memory: (worker) => `${gib(worker.memory_used)} of ${gib(worker.memory)} GiB`,
    Contribution: (worker) => `${count(worker.tokens)} tokens · ${percent(worker.share)}`,
    ...(swarm.kind === "serving" && {
      Sessions: (worker) => `${worker.sessions} · ${percent(worker.cache_used / (worker.cache_size || 1))} of cache`,
    }),
  };
  fillTable($("columns"), $("workers"), columns, swarm.workers);
}

function keys(swarm) {
  const columns = {
    Key: (key) => key.key,
    Requests: (key) => count(key.requests),
    Refused: (key) => count(key.refused),
    "Prompt tokens": (key) => count(key.prompt_tokens),
    "Completion tokens": (key) => count(key.completion_tokens),
  };
  const busiest = (swarm.keys ?? []).toSorted((a, b) => b.completion_tokens - a.completion_tokens).slice(0, KEYS_SHOWN);
  $("keys-card").hidden = !busiest.length;
  fillTable($("key-columns"), $("keys"), columns, busiest);
}

function fillTable(head, body, columns, items) {
  const row = (item) => Object.entries(columns).map(([label, value]) => {
    const cell = element("td", "", value(item));
    cell.dataset.label = label;
    cell.title = cell.textContent;
    return cell;
  });
  head.replaceChildren(...Object.keys(columns).map((label) => element("th", "", label)));
  body.replaceChildren(...items.map((item) => element("tr", "", ...row(item))));
}

function log(swarm) {
  const line = ({ time, kind, text }) => element("li", "", element("span", "dim", clock(time)), symbol(kind), text);
  $("log").replaceChildren(...swarm.log.toReversed().map(line));
}

let swarm;

function render() {
  header(swarm);
  $("main").hidden = false;
  for (const part of $("main").children) part.hidden = !swarm.workers && !part.contains($("log"));
  $("chat").hidden = swarm.kind !== "serving";
  if (swarm.workers) {
    tiles(swarm);
    map(swarm);
    charts(swarm);
    workers(swarm);
    keys(swarm);
  }
  log(swarm);
}

async function refresh() {
  setTimeout(refresh, document.hidden ? 10000 : 1000);
  try {
    const response = await ask("api/state", { signal: AbortSignal.timeout(5000) });
    if (response.status === 401) return showState("waiting", "locked");
    swarm = await response.json();
  } catch {
    return showState("offline", swarm ? `no answer since ${clock(swarm.now)}` : "no answer");
  }
  render();
}

addEventListener("resize", () => swarm && render());
refresh();
