// A card for each GPU: who holds it, its load and memory, and what is wrong with it.

import { h, svg } from "./dom.js";
import { moment, number, percent, plural, runTime, seconds, span } from "./format.js";
import { jobLink, labelOf, tint, userTag, warningList } from "./parts.js";

const MOST_HOLDERS = 3;

/** The first thing that would keep a new job off it, as in ginfo. */
function standing(gpu, info) {
  if (gpu.jobs.length) return [gpu.jobs[0].shared ? "Shared" : "Busy", "running"];
  if (gpu.drained) return ["Drained", "failed"];
  if (gpu.fault) return ["Unreadable", "failed"];
  if (gpu.not_ready) return ["Not ready", "failed"];
  if (gpu.mig_mode) return ["Split", "cancelled"];
  if (gpu.outside_pids.length) return ["Outside use", "timeout"];
  if (gpu.restricted) return ["Restricted", "cancelled"];
  if (gpu.reservation) return ["Reserved", "hold"];
  if (info.draining) return ["Drained", "cancelled"];
  return gpu.held_for == null ? ["Free", "finished"] : ["Held", "hold"];
}

/** Shares from 0 to 1 as a line over an area, with gaps where nothing is known. */
function chart(shares) {
  const stretches = [[]];
  shares.forEach((share, at) => {
    const y = (98 - 96 * Math.min(1, share)).toFixed(1);
    if (share == null) stretches.push([]);
    else stretches.at(-1).push([at, y], [at + 1, y]);
  });
  const known = stretches.filter((points) => points.length);
  const line = (points) => points.map(([x, y], at) => (at % 2 && at < points.length - 1 ? "" : `${x},${y} `)).join("");
  const area = (points) => `M${points[0][0]},100 ${line(points)}${points.at(-1)[0]},100Z`;
  return svg(
    "svg.chart",
    { viewBox: `0 0 ${shares.length} 100`, preserveAspectRatio: "none", "aria-hidden": "true" },
    svg("path.area", { d: known.map(area).join("") }),
    svg("path.line", { d: known.map((points) => `M${line(points)}`).join("") }),
  );
}

function readings(gpu, series, stepSecs) {
  const { load_percent: load, memory_used_mb: used, memory_total_mb: total } = gpu;
  const gauge = (label, text, values = [], full) =>
    h(
      "div.gauge",
      { title: `${label} over the last ${span(values.length * stepSecs)}` },
      h("div", h("span.faint", label), h("b", text)),
      chart(values.map((value) => (value == null ? null : value / full))),
    );
  const gibibytes = total && used != null && `${number(used / 1024)} / ${Math.round(total / 1024)} GiB`;
  if (load == null && !gibibytes) return null;
  return h(
    "div.gauges",
    load != null && gauge("Load", percent(load), series?.load_percent, 100),
    gibibytes && gauge("Memory", gibibytes, series?.memory_used_mb, total),
  );
}

function holder({ id, run_name: name, user }, job) {
  const label = job ? labelOf(job) : name;
  const limit = job?.time_limit && h("span.faint", ` / ${span(seconds(job.time_limit))}`);
  return h(
    "div.holder",
    h("span.clip", { title: label }, jobLink(id, [h("span.faint", `${id} `), label])),
    userTag(user),
    job && h("span.number", span(runTime(job)), limit),
  );
}

function notes(gpu) {
  const { reservation, held_for: heldFor } = gpu;
  return [
    !gpu.jobs.length && !reservation && heldFor == null && !gpu.restricted && !gpu.mig_mode && "No job",
    gpu.mig_mode && "In MIG mode, with no instances",
    gpu.jobs.length > MOST_HOLDERS && `And ${plural(gpu.jobs.length - MOST_HOLDERS, "more job")}`,
    reservation && `Reserved for ${reservation.user} until ${moment(seconds(reservation.end_time))}`,
    heldFor != null && [gpu.jobs.length ? "Next: job " : "Kept for job ", jobLink(heldFor)],
    gpu.restricted && "Not in the allowed set",
  ].map((note) => note && h("p.note", note));
}

function warnings(gpu) {
  const outage = gpu.drained ? `drained: ${gpu.drained.reason}` : (gpu.fault ?? gpu.not_ready);
  if (outage) return [outage];
  const outside = gpu.outside_pids.length > 0 && !gpu.warnings?.length;
  return outside ? [`used from outside the queue (pid ${gpu.outside_pids.join(", ")})`] : gpu.warnings;
}

function modelOf({ model, mig_profile: profile, mig_instance_of: card }) {
  return card == null ? model : `MIG ${profile ?? "instance"} of GPU ${card}`;
}

/** `running` gives the times of those holders that it lists. */
export function gpuCards(info, history, running) {
  const jobs = new Map(running.map((job) => [job.id, job]));
  const card = (gpu) => {
    const [word, tone] = standing(gpu, info);
    const ownership = gpu.jobs.length > 0 && { class: "taken", style: tint(gpu.jobs[0].user) };
    return h(
      "article.gpu",
      { "data-key": gpu.index, "aria-label": `GPU ${gpu.index}`, ...ownership },
      h("header", h("h2", `GPU ${gpu.index}`), h("span.faint.clip", modelOf(gpu)), h(`span.badge.is-${tone}`, word)),
      h(
        "div.holders",
        gpu.jobs.slice(0, MOST_HOLDERS).map((onGpu) => holder(onGpu, jobs.get(onGpu.id))),
        notes(gpu),
        warningList(warnings(gpu)),
      ),
      readings(
        gpu,
        history.gpus.find((series) => series.index === gpu.index),
        history.step_secs,
      ),
    );
  };
  const withInstances = new Set(info.gpus.map((gpu) => gpu.mig_instance_of));
  const shown = info.gpus.filter((gpu) => !withInstances.has(gpu.index));
  return h("section.gpu-cards", { "aria-label": "GPUs" }, shown.map(card));
}
