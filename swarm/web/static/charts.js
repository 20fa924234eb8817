// Which charts a swarm has, their marks, and the zoom that they share.
import { Chart } from "./chart.js";
import { $, changeView, clock, element, plural, precise, symbol, update, view, whole } from "./page.js";

const NARROWEST = 10; // In steps or seconds.
const LEGEND = { incident: "incident, with the steps that it cost shaded", join: "worker joined", checkpoint: "checkpoint" };
const charts = new Map();
let extent = [0, 1]; // The first and the last step or time that there is.

const shownWindow = () => view.window ?? extent;

const zoom = {
  reset: () => changeView({ window: null }),
  to(first, last) {
    const width = Math.max(NARROWEST, Math.round(last - first));
    if (width >= extent[1] - extent[0]) return zoom.reset();
    const start = Math.round(Math.min(Math.max(first, extent[0]), extent[1] - width));
    changeView({ window: [start, start + width] });
  },
  // Without a centre, the whole run narrows to its newest part, and a window to its middle.
  by(factor, centre) {
    const [first, last] = shownWindow();
    const middle = centre ?? (view.window ? (first + last) / 2 : last);
    const half = Math.max(NARROWEST, factor * (last - first)) / 2;
    zoom.to(middle - half, middle + half);
  },
  pan(direction) {
    if (!view.window) return;
    const [first, last] = view.window;
    const shift = (direction * (last - first)) / 2;
    zoom.to(first + shift, last + shift);
  },
};

function trainingCharts(swarm) {
  const series = (kind, label, key, points) => ({ kind, label, points: points ?? [], meanOf: swarm.values_per_point[key] });
  const own = (kind, label, key) => series(kind, label, key, swarm.curves[key]);
  const scalar = (kind, label, key) => series(kind, label, key, swarm.scalar_curves[key]);
  const shown = {
    loss: { title: "Loss", series: [own("curve", "loss", "loss"), own("eval", "held out", "eval")] },
    throughput: { title: "Tokens a second", series: [own("curve", "tokens a second", "throughput")], fromZero: true },
  };
  if (view.scalar) {
    const both = [scalar("curve", view.scalar, `train/${view.scalar}`), scalar("eval", "held out", `eval/${view.scalar}`)];
    shown.scalar = { title: view.scalar, series: both };
  }
  return shown;
}

function servingCharts({ curves }) {
  const chart = (title, label, points) => ({ title, series: [{ kind: "curve", label, points: points ?? [] }], fromZero: true });
  return {
    "first-token": chart("Time to the first token, ms", "mean", curves.first_token),
    "between-tokens": chart("Time between tokens, ms", "mean", curves.between_tokens),
    sessions: { ...chart("Open sessions", "sessions", curves.sessions), isWhole: true },
    latency: chart("Compute for a token, ms", "all blocks", curves.latency),
  };
}

function marks(swarm, isServing) {
  const incidents = swarm.incident_marks.map(([number, x, lost]) => {
    const text = `incident ${number}${lost ? `, ${plural(lost, "step")} lost` : ""}`;
    return { kind: "incident", x, from: x - lost, text };
  });
  const checkpoints = (swarm.checkpoints ?? []).map(({ step }) => ({ kind: "checkpoint", x: step, text: "checkpoint" }));
  const joins = swarm.marks
    .filter(({ kind, step }) => kind === "join" && (isServing || step > 0))
    .map(({ time, step, text }) => ({ kind: "join", x: isServing ? time : step, text }));
  return [...incidents, ...checkpoints, ...joins];
}

function scalarButtons({ scalar_names: names, scalars }) {
  const button = (name) => {
    const newest = scalars?.train?.[name] ?? scalars?.eval?.[name];
    const attributes = { class: "plain", "data-key": name, "aria-pressed": name === view.scalar };
    return element("button", attributes, `${name}: ${precise(newest)}`);
  };
  $("scalars").hidden = !names.length;
  update($("scalars"), ...names.map(button));
  if (names.length && !names.includes(view.scalar)) changeView({ scalar: names[0] });
}

export function showCharts(swarm) {
  const isServing = swarm.kind === "serving";
  $("charts-card").hidden = !isServing && !swarm.furthest_step;
  if ($("charts-card").hidden) return;
  const start = isServing ? Math.floor(swarm.curves.sessions[0][0]) : 0;
  extent = [start, Math.max(start + 1, Math.ceil(isServing ? swarm.time : swarm.furthest_step))];
  const [first, last] = shownWindow();
  const nameTick = isServing ? clock : whole;
  const nameX = isServing ? clock : (step) => `step ${whole(step)}`;
  update($("window"), `${isServing ? "" : "steps "}${nameTick(first)} to ${nameTick(last)}`);

  const common = { first, last, nameTick, nameX, marks: marks(swarm, isServing) };
  const shown = Object.entries(isServing ? servingCharts(swarm) : trainingCharts(swarm));
  for (const [name] of shown) {
    if (!charts.has(name)) {
      charts.set(name, new Chart(name, zoom));
      $("charts").append(charts.get(name).figure);
    }
  }
  for (const [name, data] of shown) charts.get(name).show({ ...common, ...data });

  const kinds = new Set(common.marks.map(({ kind }) => kind));
  const legend = [...kinds].map((kind) => [kind, isServing && kind === "incident" ? "incident" : LEGEND[kind]]);
  if (swarm.curves.eval.length) legend.push(["eval", "held-out data"]);
  update($("legend"), ...legend.map(([kind, text]) => element("span", "", symbol(kind), text)));
  scalarButtons(swarm);
}

$("zoom-in").addEventListener("click", () => zoom.by(0.5));
$("zoom-out").addEventListener("click", () => zoom.by(2));
$("zoom-reset").addEventListener("click", zoom.reset);
$("scalars").addEventListener("click", ({ target }) => target.dataset.key && changeView({ scalar: target.dataset.key }));
