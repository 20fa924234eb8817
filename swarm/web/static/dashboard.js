// Follows the swarm's state, says in a word how it stands, and has the page's parts draw the rest.
import { showCharts } from "./charts.js";
import { showChat } from "./chat.js";
import { $, duration, moment, update, view, whole } from "./page.js";
import { showSections } from "./sections.js";
import { ask, forgetToken, offerLogin, takeLinkedToken } from "./token.js";

const QUIET_SECONDS = 60; // After this long without news in its output, a run may have died.
const HIDDEN_WAIT_SECONDS = 5;
const PATIENCE_SECONDS = 10;
const RETRY_MILLISECONDS = 1000;
const ENDS = ["done", "stopped", "failed"];
const follower = Math.random().toString(36).slice(2);

let swarm;
let isAnswering = true;
let isLocked = false;
let request; // This aborts the request that is open.

function ending() {
  const isServing = swarm.kind === "serving";
  if (swarm.state === "failed") return `The ${isServing ? "swarm" : "run"} failed: ${swarm.failure}`;
  if (isServing) return "The swarm was stopped.";
  if (swarm.state === "stopped") return `The run was stopped after step ${whole(swarm.step)}. The same command resumes it.`;
  const early = swarm.step < swarm.steps ? " It stopped early, as the held-out loss no longer improved." : "";
  return `The run is done, after step ${whole(swarm.step)}.${early}`;
}

// Returns the state's class, its words, what the banner says if anything, and whether the figures still hold.
function status() {
  if (isLocked) return { name: "waiting", words: "locked" };
  if (swarm && ENDS.includes(swarm.state)) return { name: swarm.state, words: swarm.state, banner: ending() };
  if (!isAnswering) {
    const since = swarm ? ` since ${moment(swarm.now)}. This is how the swarm stood then` : "";
    return { name: "offline", words: "no answer", banner: `There has been no answer${since}.` };
  }
  const silence = swarm.now - (swarm.time ?? swarm.now);
  if (!swarm.live && silence > QUIET_SECONDS) {
    const banner = `The run has written nothing for ${duration(silence)}, and may have died. This is how it stood then.`;
    return { name: "quiet", words: "no news", banner };
  }
  if (swarm.recovery === "recovering") return { name: "recovering", words: "recovering", isCurrent: true };
  if (swarm.recovery === "repeating") return { name: "repeating", words: "repeating steps", isCurrent: true };
  if (swarm.missing && swarm.state !== "starting") return { name: "waiting", words: "waiting for workers", isCurrent: true };
  return { name: swarm.state, words: swarm.state, isCurrent: true };
}

function showProgress({ step, steps, furthest_step, seconds_left, recovery }, isCurrent) {
  const parts = [`step ${whole(step)} of ${whole(steps)}`];
  if (isCurrent && recovery && furthest_step > step) parts.push(`it had reached ${whole(furthest_step)}`);
  if (isCurrent && seconds_left && !recovery) parts.push(`${duration(seconds_left)} left`);
  update($("progress-text"), steps && parts.join(" · "));
  Object.assign($("progress"), { hidden: !steps, max: steps || 1, value: step });
}

function render() {
  if (!swarm && isAnswering && !isLocked) return;
  const { name, words, banner, isCurrent = false } = status();
  $("state").className = `pill ${name}`;
  if ($("state").textContent !== words) $("state").textContent = words;
  document.title = `${words} · ${swarm?.model ?? "swarm"}`;
  Object.assign($("banner"), { className: name, hidden: !banner });
  update($("banner"), banner);
  $("locked").hidden = !isLocked;
  $("main").hidden = isLocked || !swarm;
  if (isLocked) offerLogin($("locked"));
  if ($("main").hidden) return;
  update($("model"), swarm.model ?? "Dashboard");
  showProgress(swarm, isCurrent);
  const shown = { workers: [], ...swarm, isCurrent, hasEnded: ENDS.includes(swarm.state) };
  showSections(shown);
  showChat(shown);
  showCharts(shown);
}

// The server holds its answer back for `wait` seconds, or until the swarm ends.
async function fetchState(wait) {
  const query = new URLSearchParams({ follower, wait, incidents: view.incidents, scalar: view.scalar });
  if (view.window && swarm.kind !== "serving") {
    query.set("first", view.window[0]);
    query.set("last", view.window[1]);
  }
  const signal = AbortSignal.any([request.signal, AbortSignal.timeout(1000 * (wait + PATIENCE_SECONDS))]);
  const response = await ask(`api/state?${query}`, { signal });
  isLocked = response.status === 401;
  if (isLocked) forgetToken();
  else swarm = await response.json();
}

// Each call takes over from the one before it. The next request is made before the page is drawn.
async function follow(wait = 0) {
  request?.abort();
  const own = (request = new AbortController());
  try {
    await fetchState(wait);
    isAnswering = true;
  } catch {
    if (own.signal.aborted) return;
    isAnswering = false;
    isLocked = false;
  }
  if (own.signal.aborted) return;
  if (isAnswering && !isLocked && !swarm.is_last) follow(document.hidden ? HIDDEN_WAIT_SECONDS : 1);
  else setTimeout(() => own === request && follow(), RETRY_MILLISECONDS);
  render();
}

addEventListener("resize", render);
addEventListener("viewchange", () => {
  follow();
  queueMicrotask(render);
});
document.addEventListener("visibilitychange", () => document.hidden || follow());
await takeLinkedToken();
follow();
