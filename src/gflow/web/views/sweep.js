// A sweep: which task won, what killed the rest, and its parameters against its outcomes.

import { actionButton } from "../actions.js";
import { get } from "../api.js";
import { h } from "../dom.js";
import { metricValue, number, percent, plural, span } from "../format.js";
import { COLUMNS, columnsOf, jobList } from "../job_table.js";
import {
  causeDetails,
  ENDED,
  figureOf,
  isTelling,
  jobLink,
  LIVE,
  outcomeCounts,
  OUTCOMES,
  panel,
  parametersOf,
  stateBar,
  stateClass,
  stateName,
  table,
  userTag,
  VALUE_CHARS,
  warningList,
} from "../parts.js";
import { shortener } from "../shorten.js";
import { sweepCurves } from "../sweep_curves.js";
import { grid, rankedValues, sortedValues } from "../sweep_grid.js";

const STATES = [...LIVE, ...ENDED];
const MOST_COLUMNS = 8;
const MOST_METRIC_COLUMNS = 4;
const MOST_CAUSES = 5;
const MOST_SETTINGS = 20;
const MOST_LONE_VALUES = 12;
const FAILURE_WORDS = { Failed: "failed", Timeout: "timed out", Cancelled: "cancelled" };

const count = (states, among) => among.reduce((sum, state) => sum + (states[state] ?? 0), 0);

function actions(id, states, sample) {
  const live = count(states, LIVE);
  const failed = count(states, ["Failed", "Timeout", "Cancelled"]);
  const redo = {
    label: "Redo unsuccessful",
    sweep: id,
    question: `Submit ${plural(failed, "job")} of sweep ${id} again?`,
  };
  return h(
    "div.buttons",
    states.Queued > 0 && actionButton("hold", sample, { sweep: id, label: "Hold queued" }),
    states.Hold > 0 && actionButton("release", sample, { sweep: id, label: "Release held" }),
    failed > 0 && actionButton("redo", sample, redo),
    live > 0 &&
      actionButton("cancel", sample, {
        sweep: id,
        label: "Cancel the rest",
        question: `Cancel ${plural(live, "job")} of sweep ${id}?`,
      }),
  );
}

/** As it was submitted, with its placeholders. A word is quoted where a shell would need that. */
function templateOf({ script, arguments: words, command }) {
  const quoted = (word) => (/^[\p{L}\p{N}_@%+=:,./{}-]+$/u.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);
  return script ? [script, ...words.map(quoted)].join(" ") : command;
}

/** The daemon's sentences, with a link for the run that they name. */
function verdict({ verdict: text, leading, notes }) {
  const [before, after] = text?.split(new RegExp(`job ${leading}(?= with )(.*)`, "s")) ?? [];
  return [
    text && h("p.winner", before, after != null && [jobLink(leading, `job ${leading}`), after]),
    notes.map((note) => h("p.faint", note)),
  ];
}

function settings({ settings: all, objective }) {
  const columns = [
    { title: "Setting", class: "wide", cell: ({ parameters }) => parametersOf(parameters) || "All runs" },
    { title: `Mean ${objective}`, class: "number", cell: ({ mean }) => metricValue(mean) },
    { title: "Spread", class: "number", cell: ({ spread }) => spread != null && `±${metricValue(spread)}` },
    { title: "Runs", class: "number", cell: ({ counted, runs }) => (counted < runs ? `${counted} of ${runs}` : runs) },
    { title: "Best run", class: "number", cell: ({ best }) => jobLink(best) },
  ];
  const rows = all.slice(0, MOST_SETTINGS);
  return rows.length > 0 && panel("Settings", null, table(columns, rows, ({ best }) => best));
}

function failures(groups) {
  const group = ({ count: alike, state, first_id: first, cause }) =>
    h(
      "li.cause",
      { class: stateClass(state), "data-key": first },
      h(
        "p",
        h("b", `${number(alike)} ${FAILURE_WORDS[state]}: ${cause.summary}`),
        h("span.faint", alike > 1 ? " · such as " : " · "),
        jobLink(first, `job ${first}`),
      ),
      isTelling(cause) && causeDetails(cause),
    );
  const rest = groups.slice(MOST_CAUSES).reduce((sum, each) => sum + each.count, 0);
  const more = rest > 0 && h("li.faint", `And ${number(rest)} with other causes`);
  return groups.length > 0 && panel("Failures", null, h("ul.causes", groups.slice(0, MOST_CAUSES).map(group), more));
}

/** Many values of about one job each, as a random search has, would only repeat the table of jobs. */
function groupsJobs({ values }) {
  const jobs = values.reduce((sum, [, outcomes]) => sum + count(outcomes.states, STATES), 0);
  return values.length > 1 && (values.length <= MOST_LONE_VALUES || jobs >= 2 * values.length);
}

function breakdown(parameter, tasks, results) {
  const bestWith = (value) => {
    const own = tasks.filter((task) => task.parameters[parameter.name] === value);
    return metricValue(rankedValues(own, results)[0]);
  };
  const succeeded = ({ states }) => {
    const ran = count(states, ["Finished", "Failed", "Timeout"]);
    return ran > 0 && percent((100 * count(states, ["Finished"])) / ran);
  };
  const short = shortener(
    parameter.values.map(([value]) => value),
    VALUE_CHARS,
  );
  const columns = [
    { title: "Value", class: "value", cell: ([value]) => h("div", { title: value }, short(value)) },
    { title: "Outcomes", class: "wide", cell: ([, outcomes]) => stateBar(outcomeCounts(outcomes)) },
    { title: "Jobs", class: "number", cell: ([, outcomes]) => number(count(outcomes.states, STATES)) },
    { title: "Success", class: "number", cell: ([, outcomes]) => succeeded(outcomes) },
    { title: "Mean time", class: "number", cell: ([, outcomes]) => span(outcomes.mean_run_secs) },
  ];
  if (tasks && results.leaders.length)
    columns.splice(1, 0, { title: `Best ${results.objective}`, class: "number", cell: ([value]) => bestWith(value) });
  const aside = parameter.has_more_values && h("span.faint", `${parameter.values.length} of its values`);
  return panel(
    `By ${parameter.name}`,
    aside,
    table(columns, sortedValues(parameter), ([value]) => value),
  );
}

function parameterColumn({ name }) {
  const value = (job) => (Object.hasOwn(job.parameters, name) ? job.parameters[name] : null);
  const cellAmong = (jobs) => {
    const short = shortener(jobs.map(value), VALUE_CHARS);
    return (job) => value(job) && h("div", { title: value(job) }, short(value(job)));
  };
  return { title: name, name, class: "value", cellAmong };
}

const indexColumn = { title: "Task", name: "task", class: "value", cell: (job) => job.task_id };

function metricColumn(name) {
  const cell = (job) => figureOf(job, name) && metricValue(figureOf(job, name).last);
  return { title: h("div.clip", { title: name }, name), name, class: "value number", cell };
}

function idColumn(bestId) {
  const star = h("span.star", { role: "img", "aria-label": "the best", title: "The best" });
  return { ...COLUMNS.id, cell: (job) => [jobLink(job.id), job.id === bestId && star] };
}

export function sweep(id) {
  const [list, curves] = [jobList(STATES, { sort: "id" }), sweepCurves()];
  return {
    title: `Sweep ${id}`,
    async load(signal) {
      const patiently = { signal, patience: 60_000 };
      const results = await get(`/sweeps/${id}`, {}, patiently);
      const [found, page, named] = await Promise.all([
        get(`/dashboard/sweeps/${id}`, { metric: results.objective }, patiently),
        list.load(signal, { sweep: results.id }),
        get(`/jobs/${id}`, {}, { signal }).catch(() => null),
      ]);
      const ranked = new Map(results.ranking);
      for (const task of found.tasks ?? []) {
        [task.isRanked, task.value] = [ranked.has(task.id), ranked.get(task.id) ?? task.value];
        task.hasDiverged = results.diverged.includes(task.id);
      }
      return [results, found, page, named, await curves.load(results, found.tasks, page.jobs, signal)];
    },
    draw([results, found, page, named, measured]) {
      const states = outcomeCounts(found.outcomes);
      const sample = named ?? page.jobs[0];
      const tally = (state) =>
        states[state] > 0 &&
        h("span.badge", { class: stateClass(state) }, `${number(states[state])} ${stateName(state).toLowerCase()}`);
      const parameters = found.parameters.slice(0, MOST_COLUMNS);
      const metrics = results.metric_names.filter((name) => page.jobs.some((job) => figureOf(job, name)));
      const columns = [
        idColumn(results.leading),
        ...(parameters.length && page.jobs.some((job) => job.task_id != null) ? [indexColumn] : []),
        ...(parameters.length ? parameters.map(parameterColumn) : [COLUMNS.name]),
        ...metrics.slice(0, MOST_METRIC_COLUMNS).map(metricColumn),
        ...columnsOf("state attempt time start status actions"),
      ];
      return [
        h(
          "div.heading",
          h("h1.clip", h("span.faint", `Sweep ${found.id} `), sample?.name),
          sample && [userTag(sample.submitted_by), actions(found.id, states, sample)],
        ),
        h(
          "section.panel.summary",
          verdict(results),
          results.comment && h("p", results.comment),
          sample && h("code.block", templateOf(sample)),
          stateBar(states),
          h("div.buttons", OUTCOMES.map(tally)),
          warningList(results.warnings),
        ),
        failures(results.failures),
        settings(results),
        curves.draw(results, measured, count(states, OUTCOMES)),
        h(
          "div.tiles",
          found.tasks && grid(found, results),
          parameters.filter(groupsJobs).map((each) => breakdown(each, found.tasks, results)),
        ),
        panel("Jobs", list.stateChoices(), list.draw(columns, page, "It has no jobs.")),
      ];
    },
  };
}
