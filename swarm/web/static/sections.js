// The page's tiles, lists and tables. `swarm.isCurrent` is false once the swarm has ended, or has gone silent.
import { $, changeView, count, duration, element, moment, percent, plural, precise, symbol, update, view, whole } from "./page.js";

const HOLDERS_SHOWN = 24; // The stages share these, and each shows at least two.
const ROWS_SHOWN = 16;
const MORE_INCIDENTS = 50;
const gib = (bytes) => (bytes / 2 ** 30).toFixed(1);
const range = ([first, end]) => (end > first + 1 ? `${first}-${end - 1}` : `${first}`);
const blocks = (span) => `${span[1] > span[0] + 1 ? "blocks" : "block"} ${range(span)}`;
const milliseconds = (seconds) => (seconds == null ? "–" : seconds < 1 ? `${count(1000 * seconds)} ms` : duration(seconds));
const degrees = (worker) => Object.entries(worker.parallel ?? {}).map(([kind, degree]) => `${kind}=${degree}`).join(", ");
const stateOf = (swarm, worker) => (swarm.isCurrent || worker.state === "ended" ? worker.state : "unknown");
const loss = (value) => (value == null || Math.abs(value) >= 1e4 ? precise(value) : value.toFixed(4));

// Each tile is a label, a value and a note.
function workersTile(swarm) {
  const devices = swarm.workers.reduce((sum, worker) => sum + (worker.devices ?? 1), 0);
  const notes = [devices > swarm.workers.length && plural(devices, "device"), `${whole(swarm.totals.lost ?? 0)} lost`];
  const label = swarm.isCurrent ? "Workers" : swarm.hasEnded ? "Workers at the end" : "Workers last seen";
  return [label, whole(swarm.workers.length), notes.filter(Boolean).join(" · ")];
}

function checkpointTile({ checkpoints, checkpoint, best }) {
  const step = checkpoints ? checkpoints[0]?.step : checkpoint;
  return ["Newest checkpoint", step === undefined ? "none" : `step ${whole(step)}`, best && `the best is step ${whole(best.step)}`];
}

function trainingTiles(swarm) {
  const when = swarm.isCurrent ? "" : "in the last steps";
  return [
    ["Loss", loss(swarm.loss), swarm.eval_loss != null && `held out ${loss(swarm.eval_loss)}`],
    ["Tokens a second", count(swarm.tokens_per_second), when],
    ["Model FLOPs utilisation", percent(swarm.mfu), when],
    workersTile(swarm),
    ["Lost to failures", duration(swarm.lost_seconds), `and ${plural(swarm.lost_steps, "step")}`],
    checkpointTile(swarm),
  ];
}

function servingTiles(swarm) {
  const now = (value) => (swarm.isCurrent ? value : "–");
  const wait = (seconds) => [milliseconds(seconds), seconds == null ? "no requests yet" : "mean of the last busy minute"];
  return [
    ["To the first token", ...wait(swarm.mean_waits.first_token)],
    ["Between tokens", ...wait(swarm.mean_waits.between_tokens)],
    ["Open sessions", now(whole(swarm.sessions))],
    ["Compute for a token", now(milliseconds(swarm.latency))],
    ["Blocks held", now(`${swarm.blocks - swarm.missing} of ${swarm.blocks}`)],
    workersTile(swarm),
  ];
}

function tiles(swarm) {
  const tile = ([label, value, note]) => {
    const parts = [element("dt", "", label), element("dd", "value", value), note && element("dd", "note", note)];
    return element("div", "card", ...parts);
  };
  $("tiles").hidden = !swarm.workers.length && !swarm.steps && swarm.kind !== "serving";
  update($("tiles"), ...(swarm.kind === "serving" ? servingTiles(swarm) : trainingTiles(swarm)).map(tile));
}

function incidents(swarm) {
  const item = (incident) => {
    return element(
      "li",
      { class: incident.is_costly ? "incident" : "harmless", "data-key": incident.number },
      element("p", "", element("time", "", `#${incident.number} · ${moment(incident.time)}`), " ", element("b", "", incident.headline)),
      element("p", "", ...incident.details.map((sentence) => element("span", "", `${sentence} `))),
    );
  };
  const shown = swarm.incidents.length;
  $("incidents-card").hidden = !swarm.incident_count;
  $("more-incidents").hidden = shown >= swarm.incident_marks.length;
  update($("incident-count"), shown < swarm.incident_count && `${whole(shown)} of ${whole(swarm.incident_count)}: the unsettled, the costly and the newest`);
  update($("incidents"), ...swarm.incidents.map(item));
  $("more-incidents").onclick = () => changeView({ incidents: Math.min(shown + MORE_INCIDENTS, swarm.incident_marks.length) });
}

function costOfLoss({ fallback, steps, is_of_node }, swarm) {
  const start = `Losing a worker${is_of_node ? "'s node" : ""} now would cost`;
  if (fallback === "replica") return `${start} no steps: another replica goes on.`;
  if (fallback === "checkpoint" && !swarm.has_checkpoint) return `${start} every step: there is no checkpoint.`;
  // The risks come once a second, and the step and the checkpoint that the page shows may be newer.
  if (fallback === "checkpoint" && swarm.checkpoint) steps = swarm.step - swarm.checkpoint;
  if (!steps) return `${start} no steps: the ${fallback} has them all.`;
  return `${start} ${plural(steps, "step")}, back to the ${fallback}.`;
}

function holder(swarm, worker) {
  const state = stateOf(swarm, worker);
  const notes = [worker.host, degrees(worker), state !== "active" && state].filter(Boolean);
  const attributes = { class: `holder ${state}`, "data-key": worker.worker };
  return element("p", attributes, worker.worker, element("span", "dim", ` ${notes.join(" · ")}`));
}

// Each of `swarm.stages` is a first block, an end, and a capacity in tokens a second.
function map(swarm) {
  $("map-card").hidden = !swarm.blocks || swarm.hasEnded;
  if ($("map-card").hidden) return update($("map"));
  const stages = swarm.stages.length ? swarm.stages : [[0, swarm.blocks, 0]];
  const slowest = stages.reduce((a, b) => (b[2] < a[2] ? b : a));
  const hasBottleneck = swarm.isCurrent && stages.length > 1 && slowest[2] > 0;
  const room = Math.max(2, Math.floor(HOLDERS_SHOWN / stages.length));
  const card = (stage) => {
    const [first, , capacity] = stage;
    const holders = swarm.workers.filter((worker) => worker.blocks.some((span) => span[0] <= first && first < span[1]));
    if (!holders.length) return element("div", "stage missing", element("h3", "", `${blocks(stage)} · no worker`));
    const rate = capacity && swarm.isCurrent ? ` · ${count(capacity)} tokens/s` : "";
    const risk = swarm.isCurrent && swarm.risks?.find((each) => each.blocks[0] === first);
    return element(
      "div",
      hasBottleneck && stage === slowest ? "stage slowest" : "stage",
      element("h3", "", blocks(stage), rate),
      risk && element("p", "risk", costOfLoss(risk, swarm)),
      ...holders.slice(0, room).map((worker) => holder(swarm, worker)),
      holders.length > room && element("p", "dim", `and ${holders.length - room} more`),
    );
  };
  update($("bottleneck"), hasBottleneck && `bottleneck: ${blocks(slowest)}`);
  update($("map"), ...stages.map(card));
}

function samples({ samples: newest }) {
  $("samples-card").hidden = !newest;
  if (!newest) return;
  const entry = ({ prompt, completion, is_truncated }) => [
    element("dt", "", prompt),
    element("dd", "", completion, is_truncated && element("span", "dim", " [cut at the length limit]")),
  ];
  update($("samples-step"), `after step ${whole(newest.step)}`);
  update($("samples"), ...newest.samples.flatMap(entry));
}

function checkpoints(swarm) {
  const item = ({ step, path, is_best }) => {
    const best = is_best && element("span", "pill checkpoint", "best");
    return element("li", { "data-key": path }, element("span", "", `step ${whole(step)}`), best, element("code", "", path));
  };
  const listed = swarm.checkpoints ?? [];
  let note = swarm.has_more_checkpoints ? "the newest of those in the output" : `${listed.length} in the output`;
  if (swarm.checkpoints_error) note = `the output cannot be read now: ${swarm.checkpoints_error}`;
  $("checkpoints-card").hidden = !listed.length && !swarm.checkpoints_error;
  update($("checkpoints-note"), note);
  update($("checkpoints"), ...listed.map(item));
}

// `columns` maps each heading to what an item shows under it. The first column tells the rows apart.
function table(name, columns, items) {
  const entries = Object.entries(columns).filter(([, value]) => value);
  const row = (item) => {
    const cells = entries.map(([label, value]) => element("td", { "data-label": label }, value(item)));
    return element("tr", { "data-key": cells[0].textContent }, ...cells);
  };
  const isWhole = view.wholeTables.has(name);
  $(`${name}-card`).hidden = !items.length;
  update($(name).parentNode.tHead.rows[0], ...entries.map(([label]) => element("th", { scope: "col" }, label)));
  update($(name), ...(isWhole ? items : items.slice(0, ROWS_SHOWN)).map(row));
  const more = $(`more-${name}`);
  more.hidden = items.length <= ROWS_SHOWN;
  update(more, isWhole ? "Show fewer" : `Show all ${whole(items.length)} ${name === "experts" ? "blocks" : name}`);
  more.onclick = () => {
    if (!view.wholeTables.delete(name)) view.wholeTables.add(name);
    changeView({});
  };
}

function workers(swarm) {
  const { isCurrent } = swarm;
  const state = (worker) => stateOf(swarm, worker);
  const cache = (worker) => percent(worker.cache_used / (worker.cache_size || 1));
  const columns = {
    Worker: (worker) => worker.worker,
    State: (worker) => element("span", `pill ${state(worker)}`, state(worker), worker.prefill && " · prefill"),
    Host: (worker) => (worker.volunteer ? `volunteer · ${worker.host}` : worker.host),
    Device: (worker) => worker.device,
    "Device group": swarm.workers.some(degrees) && ((worker) => degrees(worker) || "one device"),
    Blocks: (worker) => worker.blocks.map(range).join(", ") || "–",
    Speed: isCurrent && ((worker) => `${count(Math.round(worker.tokens_per_second))} tokens/s · ${percent(worker.busy)} busy`),
    Memory: isCurrent && ((worker) => `${gib(worker.memory_used)} of ${gib(worker.memory)} GiB`),
    Contribution: (worker) => `${count(worker.tokens)} tokens · ${percent(worker.share)}`,
    Sessions: isCurrent && swarm.kind === "serving" && ((worker) => `${worker.sessions} · ${cache(worker)} of cache`),
  };
  table("workers", columns, swarm.workers);
}

function keys(swarm) {
  const columns = {
    Key: (key) => key.key,
    Requests: (key) => whole(key.requests),
    Refused: (key) => whole(key.refused),
    "Prompt tokens": (key) => whole(key.prompt_tokens),
    "Completion tokens": (key) => whole(key.completion_tokens),
  };
  table("keys", columns, (swarm.keys ?? []).toSorted((a, b) => b.completion_tokens - a.completion_tokens));
}

function experts(swarm) {
  const imbalance = (block) => block.most * block.experts;
  const columns = {
    Block: (block) => block.block,
    "Busiest expert": (block) => `${block.busiest}, of ${block.experts} experts`,
    "Its share": (block) => `${percent(block.most)} · ${imbalance(block).toFixed(1)} times an even share`,
    "Smallest share": (block) => percent(block.least),
  };
  table("experts", columns, swarm.experts.toSorted((a, b) => imbalance(b) - imbalance(a)));
}

function log(swarm) {
  const line = ({ time, kind, text }) => {
    const parts = [element("time", "", moment(time)), symbol(kind), element("span", "", text)];
    return element("li", { "data-key": `${time} ${text}` }, ...parts);
  };
  update($("log"), ...swarm.log.toReversed().map(line));
}

export function showSections(swarm) {
  for (const show of [tiles, incidents, map, samples, checkpoints, workers, keys, experts, log]) show(swarm);
}
