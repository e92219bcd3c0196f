// A square for each task of a sweep, placed by two of its parameters and shaded by the objective.

import { params } from "./address.js";
import { h } from "./dom.js";
import { metricValue } from "./format.js";
import {
  outcomeOf,
  OUTCOMES,
  panel,
  parametersOf,
  picker,
  stateClass,
  stateName,
  table,
  VALUE_CHARS,
} from "./parts.js";
import { shortener } from "./shorten.js";

const SHADES = 5;
const MOST_WITH_FIGURES = 150;
const IN_WORDS = new Intl.Collator("en", { numeric: true });

/** Numbers by size, so that 1e-4 comes before 0.01. */
export function sortedValues({ values }) {
  const areNumbers = values.every(([value]) => value.trim() && !Number.isNaN(Number(value)));
  return values.toSorted(([a], [b]) => (areNumbers ? a - b : IN_WORDS.compare(a, b)));
}

/** A task that does not count for the verdict keeps the colour of its outcome, whatever it had reached. */
const isRanked = (task) => task.isRanked;

/** The different values that these tasks have, the best first. */
export const rankedValues = (tasks, results) =>
  [...new Set(tasks.filter(isRanked).map((task) => task.value))].sort((a, b) =>
    results.higher_is_better ? b - a : a - b,
  );

/** Each value's shade. It goes by rank, so that one diverged run does not make all the others look alike. */
function shadesOf(values) {
  const spread = (at) =>
    values.length < SHADES ? Math.round((at * (SHADES - 1)) / (values.length - 1 || 1)) : (at * SHADES) / values.length;
  return new Map(values.map((value, at) => [value, Math.floor(spread(at))]));
}

function legend(tasks, results, shades) {
  const key = (look, text) => h("span.key", h("span.square", { class: look }), text);
  const range = (shade) => {
    const values = [...shades.keys()].filter((value) => shades.get(value) === shade);
    return [...new Set([values[0], values.at(-1)].map((value) => metricValue(value, 3)))].join(" to ");
  };
  const outcomeKey = (outcome) => {
    const own = tasks.filter((task) => outcomeOf(task) === outcome);
    const look = `${stateClass(outcome)}${own.some(isRanked) ? " sign" : ""}`;
    return own.length > 0 && key(look, stateName(outcome).toLowerCase());
  };
  return [
    shades.size > 0 &&
      h(
        "div.legend.shades",
        h("span", h("b", results.objective), `, ${results.higher_is_better ? "higher" : "lower"} is better`),
        [...new Set(shades.values())].map((shade) => key(`shade-${shade}`, range(shade))),
      ),
    h(
      "div.legend",
      results.leading != null && key("sign best", "best"),
      OUTCOMES.map(outcomeKey),
      tasks.some((task) => task.hasDiverged) && key("no-number", "diverged"),
    ),
  ];
}

export function grid({ tasks, parameters }, results) {
  const shades = shadesOf(rankedValues(tasks, results));
  const hasFigures = tasks.length <= MOST_WITH_FIGURES && tasks.some((task) => task.value != null);

  function square(task) {
    const [outcome, isBest] = [outcomeOf(task), task.id === results.leading];
    const figure = task.value != null && `${results.objective}=${metricValue(task.value)}`;
    const what = `Job ${task.id}, ${stateName(outcome).toLowerCase()} ${parametersOf(task.parameters)}`.trim();
    const title = [what, figure, isBest && "the best"].filter(Boolean).join(", ");
    const looks = [
      stateClass(outcome),
      isRanked(task) && `shade-${shades.get(task.value)}`,
      task.hasDiverged && "no-number",
      isBest && "best",
      hasFigures && "with-figure",
    ];
    return h(
      "a.square",
      { href: `/ui/jobs/${task.id}`, class: looks.filter(Boolean).join(" "), title, "aria-label": title, tabindex: -1 },
      hasFigures && metricValue(task.value, 3),
    );
  }

  const whole = (aside, content) => panel("Jobs by outcome", aside, content, legend(tasks, results, shades));
  // A parameter that was drawn at random has a value for each task, and would give a grid of empty cells.
  const varied = parameters.filter(
    ({ values, has_more_values: hasMore }) => values.length > 1 && values.length < tasks.length && !hasMore,
  );
  const chosen = (param, others) => others.find((each) => each.name === params()[param]) ?? others[0];
  const rows = chosen("rows", varied);
  const others = varied.filter((each) => each !== rows);
  const columns = chosen("columns", others);
  if (!columns) return whole(null, h("div.squares.padded", tasks.map(square)));
  const valuesOf = (parameter) => sortedValues(parameter).map(([value]) => value);
  const [shortRow, shortColumn] = [rows, columns].map((parameter) => shortener(valuesOf(parameter), VALUE_CHARS));
  const column = (value) => ({
    title: h("span", { title: value }, `${columns.name} = ${shortColumn(value)}`),
    cell(row) {
      const own = tasks.filter((task) => task.parameters[rows.name] === row && task.parameters[columns.name] === value);
      return h("div.squares", own.map(square));
    },
  });
  const namesOf = (among) => among.map(({ name }) => name);
  return whole(
    h("div.filters", picker("rows", namesOf(varied), rows.name), picker("columns", namesOf(others), columns.name)),
    table(
      [
        { title: rows.name, class: "value", cell: (row) => h("div", { title: row }, shortRow(row)) },
        ...valuesOf(columns).map(column),
      ],
      valuesOf(rows),
      (row) => row,
      "grid",
    ),
  );
}
