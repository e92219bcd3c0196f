// Metrics against steps: fetching the curves, and drawing any number of them on one pair of axes.
//
// The lines are stretched to their box and the labels are placed by percentages, so nothing is measured.

import { params } from "./address.js";
import { get } from "./api.js";
import { h, svg } from "./dom.js";
import { metricValue } from "./format.js";
import { choices, isLive } from "./parts.js";

const SIZE = 1000;
const LOG_FROM_RATIO = 100;
const MOST_TICKS = 5;
const MOST_GAP_MARKS = 10;
const SCALES = [
  ["", "Auto"],
  ["linear", "Linear"],
  ["log", "Log"],
];

/** Returns `load(jobs, signal)`, which gives those jobs' curves. It asks only once for a job that has ended. */
export function curveSource(name) {
  let known = new Map();
  return async function load(jobs, signal) {
    const ids = jobs.filter((job) => isLive(job) || known.get(job.id)?.state !== job.state).map((job) => job.id);
    const fresh = ids.length ? await get("/jobs/metrics", { ids: ids.join(), name }, { signal }).catch(none) : [];
    for (const job of fresh) known.set(job.id, job);
    known = new Map(jobs.filter(({ id }) => known.has(id)).map(({ id }) => [id, known.get(id)]));
    return [...known.values()];
  };
}

/** Curves that the caller may not read, or that were pruned meanwhile, are left off the page. */
function none(error) {
  if (error.status === 403 || error.status === 404) return [];
  throw error;
}

export const scaleChoices = () => choices("Scale", "scale", SCALES, params().scale ?? "");

const lowest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const highest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);

/** Multiples of 1, 2 or 5 times a power of ten. */
function roundNumbers(low, high, leastStep = 0) {
  const rough = Math.max(leastStep, high / MOST_TICKS - low / MOST_TICKS);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: MOST_TICKS + 1 }, (_, at) => (first + at) * step).filter((tick) => tick <= high);
}

// Halves, since the distance between two numbers can be too great for a number.
const shareOf = (value, low, high) => (high / 2 > low / 2 ? (value / 2 - low / 2) / (high / 2 - low / 2) : 0.5);

/** An axis has `ticks`, and `share(value)`, which is 0 at its low end and 1 at its high end. */
function linearAxis(low, high, leastStep) {
  const ticks = roundNumbers(low, high, leastStep);
  return { ticks: high > low && ticks.length ? ticks : [low], share: (value) => shareOf(value, low, high) };
}

function logAxis(low, high) {
  const [from, to] = [low, high].map(Math.log10);
  const powers = roundNumbers(from, to, 1).map((power) => Number(`1e${power}`));
  return {
    ticks: powers.length > 1 ? powers : linearAxis(low, high).ticks,
    share: (value) => (value > 0 ? shareOf(Math.log10(value), from, to) : 0),
    isLog: true,
  };
}

function valueAxis(values) {
  const { scale } = params();
  const [low, high, positive] = [lowest(values), highest(values), values.filter((value) => value > 0)];
  const spansDecades = low > 0 && high >= LOG_FROM_RATIO * low;
  const isLog = scale === "log" ? positive.length > 0 : scale !== "linear" && spansDecades;
  return isLog ? logAxis(lowest(positive), high) : linearAxis(low, high);
}

/** With as many digits as it takes to tell them apart. */
function tickLabels(ticks) {
  const labels = (digits) => ticks.map((tick) => metricValue(tick, digits));
  return [4, 8].map(labels).find((texts) => new Set(texts).size === ticks.length) ?? labels(16);
}

const isDrawable = (point) => Number.isFinite(point?.[1]);
const percentage = (share) => `${(100 * Math.min(1, Math.max(0, share))).toFixed(2)}%`;

function pathOf(points, x, y) {
  const place = ([step, value]) =>
    [x.share(step), 1 - Math.min(2, y.share(value))].map((share) => (SIZE * share).toFixed(1)).join(",");
  // "h0" makes a dot of a point that has no neighbour.
  const command = (point, at) => (isDrawable(points[at - 1]) ? `L${place(point)}` : `M${place(point)}h0`);
  return points.map((point, at) => (isDrawable(point) ? command(point, at) : "")).join("");
}

function line({ points, look, href, title }, x, y) {
  const d = pathOf(points, x, y);
  const parts = [svg("title", title), href && svg("path.reach", { d }), svg("path.curve", { d })];
  return svg(href ? "a" : "g", { class: look, href, tabindex: href && -1, "data-key": href }, parts);
}

/** Where it ends, and along the edge, where it ceases to be a number. */
function marks({ points, look, title, wasStopped }, x, y) {
  const mark = (kind, step, share, text) =>
    h(`span.mark.${kind}`, {
      class: look,
      title: text,
      style: { left: percentage(x.share(step)), bottom: percentage(share) },
    });
  const gaps = points.filter((point, at) => !isDrawable(point) && (at === 0 || isDrawable(points[at - 1])));
  const last = points.findLast(isDrawable);
  return [
    last && mark(wasStopped ? "stop" : "end", last[0], y.share(last[1]), title),
    gaps
      .slice(0, MOST_GAP_MARKS)
      .map(([step, value]) => mark("gap", step, value === "-inf" ? 0 : 1, `${value} at step ${step}. ${title}`)),
  ];
}

/**
 * Each of `series` has `points`, a `title`, a class as its `look`, and perhaps an `href` and `wasStopped`.
 * The last lies on top. Values above `ceiling` run off the chart.
 */
export function curveChart(label, series, ceiling = Infinity) {
  const points = series.flatMap((each) => each.points);
  const steps = points.map(([step]) => step);
  const values = points.filter(isDrawable).map(([, value]) => value);
  const x = linearAxis(lowest(steps), highest(steps), steps.every(Number.isInteger) ? 1 : 0);
  const y = values.length ? valueAxis(values.map((value) => Math.min(value, ceiling))) : { ticks: [] };
  const [xLabels, yLabels] = [x.ticks, y.ticks].map(tickLabels);
  const rules = (axis, labels, kind, side) =>
    axis.ticks.map((tick, at) =>
      h(`div.${kind}`, { style: { [side]: percentage(axis.share(tick)) } }, h("span", labels[at])),
    );
  const notes = [
    y.isLog && "log scale",
    highest(values) > ceiling && `cut off above ${metricValue(ceiling)}`,
    values.length < points.length && "✕ nan or inf",
  ];
  return h(
    "div.plot",
    { role: "img", "aria-label": label, style: { "--digits": highest([3, ...yLabels.map((text) => text.length)]) } },
    h(
      "div.field",
      rules(y, yLabels, "level", "bottom"),
      rules(x, xLabels, "step", "left"),
      svg(
        "svg",
        { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", "aria-hidden": "true" },
        series.map((each) => line(each, x, y)),
      ),
      series.map((each) => marks(each, x, y)),
    ),
    h("div.axes", h("span", notes.filter(Boolean).join(" · ")), h("span", "step")),
  );
}
