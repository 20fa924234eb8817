// A line chart in SVG, with events marked above it, and a cursor that the pointer and the keys move.
import { SYMBOLS, element, precise, shape, update } from "./page.js";

// The margins around the plot, in pixels.
const LEFT = 50;
const RIGHT = 10;
const TOP = 30;
const BOTTOM = 20;
const MARK_PIXELS = 10; // Of the marks of one kind that are closer than this, one is drawn.
const DRAG_PIXELS = 8;
const MARKS_NAMED = 2;
const FEW_POINTS = 30; // Fewer than this are also drawn as dots.
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 5 });
const nameY = (y) => (Math.abs(y) >= 1e15 || (y && Math.abs(y) < 1e-3) ? y.toExponential(1) : compact.format(y));

// Returns a round distance between ticks, for at most `wanted` of them.
function stride(range, wanted, least = 0) {
  const power = 10 ** Math.floor(Math.log10(range / wanted));
  return Math.max(least, [1, 2, 5, 10, 20].map((n) => n * power).find((step) => range / step <= wanted));
}

function multiples(step, low, high) {
  const first = Math.ceil(low / step - 1e-9);
  return Array.from({ length: Math.floor(high / step + 1e-9) - first + 1 }, (_, n) => (first + n) * step);
}

const nearest = (xs, x) => xs.reduce((best, each) => (Math.abs(each - x) < Math.abs(best - x) ? each : best));

export class Chart {
  #data;
  #xs = []; // The cursor can stand at these.
  #newest; // The last of them that has a value.
  #cursor = null;
  #dragStart = null;
  #size;

  // `zoom` has `to(first, last)`, `by(factor, centre)`, `pan(direction)` and `reset()`.
  constructor(name, zoom) {
    this.zoom = zoom;
    this.title = element("figcaption", "");
    this.readout = element("p", "readout");
    this.plot = shape("g", {});
    this.overlay = shape("g", {});
    const attributes = { class: "chart", role: "slider", tabindex: 0, "aria-describedby": "chart-help" };
    this.svg = shape("svg", attributes, this.plot, this.overlay);
    this.figure = element("figure", { id: `${name}-chart` }, this.title, this.readout, this.svg);
    this.svg.addEventListener("pointerdown", (event) => this.#press(event));
    this.svg.addEventListener("pointermove", (event) => this.#point(event));
    this.svg.addEventListener("pointerup", (event) => this.#release(event));
    this.svg.addEventListener("pointercancel", () => this.#leave());
    this.svg.addEventListener("pointerleave", () => this.svg === document.activeElement || this.#leave());
    this.svg.addEventListener("blur", () => this.#leave());
    this.svg.addEventListener("keydown", (event) => this.#key(event));
  }

  // Each of `series` has a `kind`, a `label`, its [x, y] `points`, and how many values each point is a `meanOf`.
  // Each of `marks` has a `kind`, an `x` and a `text`, and perhaps the `from` of the steps that were lost.
  show(data) {
    const isShown = (x) => data.first <= x && x <= data.last;
    const series = data.series.map((each) => ({ ...each, points: each.points.filter(([x]) => isShown(x)) }));
    this.#data = { ...data, series, marks: data.marks.filter(({ x }) => isShown(x)) };
    const xs = new Set(series.flatMap(({ points }) => points.map(([x]) => x)));
    this.#newest = xs.size ? Math.max(...xs) : data.last;
    for (const mark of this.#data.marks) {
      if (mark.kind === "incident") xs.add(mark.x);
    }
    this.#xs = [...xs].sort((a, b) => a - b);
    this.#size = this.svg.getBoundingClientRect();
    update(this.title, data.title);
    this.svg.ariaLabel = data.title;
    this.#draw();
    this.#showCursor();
  }

  #atX(x) {
    const { first, last } = this.#data;
    return LEFT + ((x - first) / (last - first)) * (this.#size.width - LEFT - RIGHT);
  }

  #xAt(event) {
    const { first, last } = this.#data;
    const share = (event.clientX - this.svg.getBoundingClientRect().left - LEFT) / (this.#size.width - LEFT - RIGHT);
    return first + Math.min(1, Math.max(0, share)) * (last - first);
  }

  #draw() {
    const { series, fromZero, isWhole } = this.#data;
    const { width, height } = this.#size;
    const ys = series.flatMap(({ points }) => points.map(([, y]) => y));
    const parts = [...this.#xAxis(), ...this.#marks()];
    if (!ys.length) {
      const text = shape("text", { x: width / 2, y: height / 2, "text-anchor": "middle" }, "no values yet");
      return this.plot.replaceChildren(...parts, text);
    }
    const least = fromZero ? 0 : Math.min(...ys);
    const most = Math.max(...ys);
    const step = stride(Math.max(most - least, 1e-4 * Math.abs(most)) || 1, 4, isWhole ? 1 : 0);
    const low = Math.floor(least / step) * step;
    const high = Math.max(low + step, Math.ceil(most / step) * step);
    const atY = (y) => height - BOTTOM - ((y - low) / (high - low)) * (height - TOP - BOTTOM);
    for (const y of multiples(step, low, high)) {
      parts.push(shape("line", { class: "grid", x1: LEFT, x2: width - RIGHT, y1: atY(y), y2: atY(y) }));
      parts.push(shape("text", { x: LEFT - 6, y: atY(y) + 4, "text-anchor": "end" }, nameY(y || 0)));
    }
    for (const { kind, points } of series) {
      const places = points.map(([x, y]) => [this.#atX(x).toFixed(1), atY(y).toFixed(1)]);
      if (places.length) parts.push(shape("path", { class: kind, d: `M${places.join("L")}` }));
      if (places.length < FEW_POINTS) parts.push(...places.map(([cx, cy]) => shape("circle", { class: kind, cx, cy, r: 2.5 })));
    }
    this.plot.replaceChildren(...parts);
  }

  #xAxis() {
    const { first, last, nameTick } = this.#data;
    const { width, height } = this.#size;
    return multiples(stride(last - first, Math.max(2, width / 110), 1), first, last).map((x) => {
      const anchor = this.#atX(x) > width - 35 ? "end" : "middle";
      return shape("text", { x: this.#atX(x), y: height - 4, "text-anchor": anchor }, nameTick(x));
    });
  }

  #marks() {
    const bottom = this.#size.height - BOTTOM;
    const byPlace = new Map(this.#data.marks.map((mark) => [`${mark.kind} ${Math.round(this.#atX(mark.x) / MARK_PIXELS)}`, mark]));
    return [...byPlace.values()].map((mark) => {
      const x = this.#atX(mark.x);
      const isIncident = mark.kind === "incident";
      const text = shape("text", { x, y: isIncident ? 11 : 24, "text-anchor": "middle" }, SYMBOLS[mark.kind]);
      const group = shape("g", { class: `mark ${mark.kind}`, "data-x": mark.x }, text);
      if (isIncident) group.append(shape("line", { x1: x, x2: x, y1: 14, y2: bottom }));
      if (mark.from < mark.x) {
        const left = Math.max(LEFT, this.#atX(mark.from));
        group.append(shape("rect", { x: left, width: x - left, y: TOP, height: bottom - TOP }));
      }
      return group;
    });
  }

  #describe(x) {
    const { series, marks, nameX } = this.#data;
    const parts = [nameX(x)];
    for (const { label, points, meanOf } of series) {
      const point = points.find(([at]) => at === x);
      if (point) parts.push(`${label} ${precise(point[1])}${meanOf > 1 ? ` (mean of up to ${meanOf})` : ""}`);
    }
    const before = this.#xs[this.#xs.indexOf(x) - 1] ?? -Infinity;
    const here = marks.filter((mark) => before < mark.x && mark.x <= x);
    parts.push(...here.slice(0, MARKS_NAMED).map(({ text }) => text));
    if (here.length > MARKS_NAMED) parts.push(`${here.length - MARKS_NAMED} more`);
    return parts.join(" · ");
  }

  // Without a cursor, the newest values are named.
  #showCursor() {
    const hasPoints = this.#xs.length > 0;
    const x = hasPoints ? nearest(this.#xs, this.#cursor ?? this.#newest) : this.#data.first;
    const text = hasPoints ? this.#describe(x) : "";
    update(this.readout, text);
    this.svg.ariaValueMin = this.#data.first;
    this.svg.ariaValueMax = this.#data.last;
    this.svg.ariaValueNow = x;
    this.svg.ariaValueText = text || "no values yet";
    this.overlay.replaceChildren();
    if (this.#cursor === null || !hasPoints) return;
    const at = this.#atX(x);
    const bottom = this.#size.height - BOTTOM;
    this.overlay.append(shape("line", { class: "cursor", x1: at, x2: at, y1: TOP, y2: bottom }));
    if (this.#dragStart !== null) {
      const ends = [this.#atX(this.#dragStart), this.#atX(this.#cursor)];
      const width = Math.abs(ends[1] - ends[0]);
      this.overlay.append(shape("rect", { class: "dragged", x: Math.min(...ends), width, y: TOP, height: bottom - TOP }));
    }
  }

  #point(event) {
    this.#cursor = this.#xAt(event);
    this.#showCursor();
  }

  // A finger slides along the values, and only a mouse or a pen drags to zoom.
  #press(event) {
    if (event.button !== 0) return;
    this.svg.focus({ preventScroll: true });
    this.svg.setPointerCapture(event.pointerId);
    if (event.pointerType !== "touch") this.#dragStart = this.#xAt(event);
    this.#point(event);
  }

  #release(event) {
    const start = this.#dragStart;
    const end = this.#xAt(event);
    this.#dragStart = null;
    if (start === null || Math.abs(this.#atX(end) - this.#atX(start)) < DRAG_PIXELS) return;
    this.zoom.to(Math.min(start, end), Math.max(start, end));
  }

  #leave() {
    this.#cursor = null;
    this.#dragStart = null;
    this.#showCursor();
  }

  // Beyond either end of a zoomed chart, the window moves on.
  #move(places) {
    if (!this.#xs.length) return this.zoom.pan(Math.sign(places));
    const from = this.#xs.indexOf(nearest(this.#xs, this.#cursor ?? this.#newest));
    const to = Math.min(this.#xs.length - 1, Math.max(0, from + places));
    this.#cursor = this.#xs[to];
    this.#showCursor();
    if (to === from && Number.isFinite(places)) this.zoom.pan(Math.sign(places));
  }

  #key(event) {
    const page = Math.ceil(this.#xs.length / 10);
    const moves = { ArrowLeft: -1, ArrowRight: 1, PageDown: -page, PageUp: page, Home: -Infinity, End: Infinity };
    const factors = { "+": 0.5, "=": 0.5, "-": 2 };
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key in moves) this.#move(moves[event.key]);
    else if (event.key in factors) this.zoom.by(factors[event.key], this.#cursor);
    else if (event.key === "0" || event.key === "Escape") this.zoom.reset();
    else return;
    event.preventDefault();
  }
}
