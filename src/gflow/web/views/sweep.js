// A sweep: its parameters against its outcomes.

import { actionButton } from "../actions.js";
import { params } from "../address.js";
import { get } from "../api.js";
import { h } from "../dom.js";
import { number, percent, plural, span } from "../format.js";
import { columnsOf, jobList } from "../job_table.js";
import {
  commandOf,
  ENDED,
  LIVE,
  panel,
  parametersOf,
  stateBar,
  stateClass,
  stateName,
  table,
  userTag,
} from "../parts.js";

const STATES = [...LIVE, ...ENDED];
const MOST_COLUMNS = 8;
const IN_WORDS = new Intl.Collator("en", { numeric: true });

const count = (states, among) => among.reduce((sum, state) => sum + (states[state] ?? 0), 0);

/** Numbers by size, so that 1e-4 comes before 0.01. */
function sortedValues({ values }) {
  const areNumbers = values.every(([value]) => value.trim() && !Number.isNaN(Number(value)));
  return values.toSorted(([a], [b]) => (areNumbers ? a - b : IN_WORDS.compare(a, b)));
}

function actions(id, states, sample) {
  const [ids, live] = [`sweep:${id}`, count(states, LIVE)];
  const failed = count(states, ["Failed", "Timeout", "Cancelled"]);
  const redo = {
    label: "Redo unsuccessful",
    failedOnly: true,
    question: `Submit ${plural(failed, "job")} of sweep ${id} again?`,
  };
  return h(
    "div.buttons",
    states.Queued > 0 && actionButton("hold", ids, sample, { label: "Hold queued" }),
    states.Hold > 0 && actionButton("release", ids, sample, { label: "Release held" }),
    failed > 0 && actionButton("redo", ids, sample, redo),
    live > 0 &&
      actionButton("cancel", ids, sample, {
        label: "Cancel the rest",
        question: `Cancel ${plural(live, "job")} of sweep ${id}?`,
      }),
  );
}

function square({ id, state, parameters }) {
  const title = `Job ${id}, ${stateName(state).toLowerCase()} ${parametersOf(parameters)}`.trim();
  return h("a.square", { href: `/ui/jobs/${id}`, class: stateClass(state), title, "aria-label": title, tabindex: -1 });
}

/** A square for each job, in the cell of its values of two parameters. */
function grid({ tasks, parameters }) {
  const varied = parameters.filter((each) => each.values.length > 1 && !each.has_more_values);
  const chosen = (param, others) => others.find((each) => each.name === params()[param]) ?? others[0];
  const rows = chosen("rows", varied);
  const others = varied.filter((each) => each !== rows);
  const columns = chosen("columns", others);
  if (!columns) return panel("Jobs by outcome", null, h("div.squares.padded", tasks.map(square)));
  const picker = (param, options, current) =>
    h(
      "label",
      `${param} `,
      h(
        "select",
        { "data-param": param },
        options.map(({ name }) => h("option", { value: name, selected: name === current.name }, name)),
      ),
    );
  const column = (value) => ({
    title: `${columns.name} = ${value}`,
    cell(row) {
      const own = tasks.filter((task) => task.parameters[rows.name] === row && task.parameters[columns.name] === value);
      return h("div.squares", own.map(square));
    },
  });
  const valuesOf = (parameter) => sortedValues(parameter).map(([value]) => value);
  return panel(
    "Jobs by outcome",
    h("div.filters", picker("rows", varied, rows), picker("columns", others, columns)),
    table(
      [{ title: rows.name, class: "value", cell: (row) => row }, ...valuesOf(columns).map(column)],
      valuesOf(rows),
      (row) => row,
      "grid",
    ),
  );
}

function breakdown(parameter) {
  const succeeded = ({ states }) => {
    const ran = count(states, ["Finished", "Failed", "Timeout"]);
    return ran > 0 && percent((100 * count(states, ["Finished"])) / ran);
  };
  const columns = [
    { title: "Value", class: "value", cell: ([value]) => h("div.clip", { title: value }, value) },
    { title: "Outcomes", class: "wide", cell: ([, outcomes]) => stateBar(outcomes.states) },
    { title: "Jobs", class: "number", cell: ([, outcomes]) => number(count(outcomes.states, STATES)) },
    { title: "Success", class: "number", cell: ([, outcomes]) => succeeded(outcomes) },
    { title: "Mean time", class: "number", cell: ([, outcomes]) => span(outcomes.mean_run_secs) },
  ];
  const aside = parameter.has_more_values && h("span.faint", `${parameter.values.length} of its values`);
  return panel(
    `By ${parameter.name}`,
    aside,
    table(columns, sortedValues(parameter), ([value]) => value),
  );
}

function parameterColumn({ name }) {
  const value = (job) => (Object.hasOwn(job.parameters, name) ? job.parameters[name] : null);
  return {
    title: name,
    class: "value",
    cell: (job) => h("div.clip", { title: value(job), "data-name": name }, value(job)),
  };
}

export function sweep(id) {
  const list = jobList(STATES, { sort: "id" });
  return {
    title: `Sweep ${id}`,
    async load(signal) {
      const found = await get(`/dashboard/sweeps/${id}`, {}, { signal, patience: 60_000 });
      return Promise.all([
        found,
        list.load(signal, { sweep: found.id }),
        get(`/jobs/${id}`, {}, { signal }).catch(() => null),
      ]);
    },
    draw([found, page, named]) {
      const { states } = found.outcomes;
      const sample = named ?? page.jobs[0];
      const tally = (state) =>
        states[state] > 0 &&
        h("span.badge", { class: stateClass(state) }, `${number(states[state])} ${stateName(state).toLowerCase()}`);
      const parameters = found.parameters.slice(0, MOST_COLUMNS);
      const columns = [
        ...columnsOf(parameters.length ? "id" : "id name"),
        ...parameters.map(parameterColumn),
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
          sample && h("code.block", commandOf(sample)),
          stateBar(states),
          h("div.buttons", [...ENDED, ...LIVE].map(tally)),
        ),
        h("div.tiles", found.tasks && grid(found), parameters.filter((each) => each.values.length > 1).map(breakdown)),
        panel("Jobs", list.stateChoices(), list.draw(columns, page, "It has no jobs.")),
      ];
    },
  };
}
