// The curves of a sweep's tasks, laid over each other. However large the sweep, only a few are fetched.

import { params } from "./address.js";
import { get } from "./api.js";
import { curveChart, curveSource, scaleChoices } from "./curves.js";
import { h, svg } from "./dom.js";
import { metricValue, number, plural } from "./format.js";
import {
  briefParameters,
  empty,
  figureOf,
  jobLink,
  outcomeOf,
  panel,
  parametersOf,
  picker,
  stateName,
} from "./parts.js";

const MOST_CURVES = 40;
const MOST_RUNNING = 20;
const LOOKS = ["series-1", "series-2", "series-3", "series-4", "series-5"];
const DIVERGED_RATIO = 100;

/** A run that diverges to 1e30 would press all the others flat. The best and each run's start always fit. */
function ceilingOf(series) {
  const sound = [...series[0].points, ...series.map(({ points }) => points[0])].map(([, value]) => value);
  const top = Math.max(...sound.filter(Number.isFinite).map(Math.abs));
  const hasDiverged = ({ points }) => points.some(([, value]) => value > DIVERGED_RATIO * top);
  return top > 0 && series.some(hasDiverged) ? 10 ** Math.ceil(Math.log10(2 * top)) : Infinity;
}

const swatch = (look) =>
  svg("svg.swatch", { class: look, viewBox: "0 0 32 8", "aria-hidden": "true" }, svg("path.curve", { d: "M2,4H30" }));

function legend(series, metric) {
  const named = series.filter((each) => each.look !== "other");
  const brief = briefParameters(named.map((each) => each.job));
  const entry = ({ id, job, look, parameters, note, last }) =>
    h(
      "li",
      { "data-key": id },
      swatch(look),
      jobLink(id, `${look === "best" ? "★ " : ""}Job ${id}`),
      h("span.job-name.faint", { title: parameters }, [brief(job), note].filter(Boolean).join(", ")),
      h("b", { title: `The last ${metric}` }, last),
    );
  return h(
    "ul.series",
    named.map(entry),
    series.length > named.length && h("li.faint", swatch("other"), plural(series.length - named.length, "other")),
    series.some((each) => each.wasStopped) && h("li.faint", h("span.swatch", "■"), "stopped early"),
  );
}

export function sweepCurves() {
  let [metric, source, looks] = [null, null, new Map()];

  /** A job keeps its look for as long as it stays among the first few. */
  function assignLooks(ids) {
    const named = ids.slice(0, LOOKS.length);
    looks = new Map([...looks].filter(([id]) => named.includes(id)));
    const free = LOOKS.filter((look) => ![...looks.values()].includes(look));
    for (const id of named) if (!looks.has(id)) looks.set(id, free.shift());
  }

  function seriesOf(job, look) {
    const points = job.curves[metric];
    const [parameters, last] = [parametersOf(job.parameters), metricValue(points.at(-1)[1])];
    const note = job.state !== "Finished" && stateName(outcomeOf(job)).toLowerCase();
    const title = `Job ${job.id}: ${[`${metric}=${last}`, parameters, note].filter(Boolean).join(", ")}`;
    const href = `/ui/jobs/${job.id}`;
    return { id: job.id, job, points, look, href, title, parameters, note, last, wasStopped: job.stopped_early };
  }

  return {
    /** The leaders and the running tasks, and then those of `listed`, the page of jobs below. */
    async load(results, tasks, listed, signal) {
      const { metric_names: names, leaders } = results;
      const chosen = [params().metric, results.objective, names[0]].find((name) => names.includes(name));
      if (chosen == null) return [];
      if (chosen !== metric) [metric, source] = [chosen, curveSource(chosen)];
      const query = { sweep: results.id, state: "Running", limit: MOST_RUNNING };
      const running = results.states.Running ? (await get("/dashboard/jobs", query, { signal })).jobs : [];
      const measured = (jobs) => jobs.filter((job) => figureOf(job, metric));
      const [first, later] = [leaders.slice(0, MOST_CURVES - MOST_RUNNING), leaders.slice(MOST_CURVES - MOST_RUNNING)];
      const candidates = [...first, ...measured(running), ...measured(listed), ...later];
      const known = new Map([...candidates, ...(tasks ?? [])].map((job) => [job.id, job]));
      const ids = [...new Set(candidates.map((job) => job.id))].slice(0, MOST_CURVES);
      const wanted = ids.map((id) => known.get(id));
      return (await source(wanted, signal)).map((job) => ({ ...known.get(job.id), ...job }));
    },

    draw(results, jobs, total) {
      if (metric == null || !(jobs.length || params().metric)) return null;
      const drawn = jobs.filter((job) => Object.hasOwn(job.curves, metric));
      const best = results.leading;
      assignLooks(drawn.map((job) => job.id).filter((id) => id !== best));
      const series = drawn.map((job) => seriesOf(job, job.id === best ? "best" : (looks.get(job.id) ?? "other")));
      const label = `${metric} of ${plural(series.length, "job")}, by step`;
      const isPart = series.length > 0 && series.length < total;
      return panel(
        "Curves",
        [
          isPart && h("span.faint.count", `${number(series.length)} of ${plural(total, "job")}`),
          h("div.filters", picker("metric", results.metric_names, metric), scaleChoices()),
        ],
        series.length
          ? h("div.overlay", curveChart(label, series.toReversed(), ceilingOf(series)), legend(series, metric))
          : empty(`There is no curve of ${metric} to show.`),
      );
    },
  };
}
