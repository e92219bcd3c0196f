// The queue and the history.

import { h } from "../dom.js";
import { columnsOf, jobList } from "../job_table.js";
import { ENDED, LIVE } from "../parts.js";

function listView(title, list, columns, whenEmpty) {
  return {
    title,
    load: list.load,
    draw: (found) => [
      h("div.heading", h("h1", title), list.stateChoices(), h("div.filters", { role: "search" }, list.fields())),
      h("section.panel", list.draw(columnsOf(columns), found, whenEmpty)),
    ],
  };
}

export function queue() {
  const columns = "id name user project state gpus priority time start status actions";
  return listView("Queue", jobList(LIVE, { sort: "queue" }), columns, "Nothing is running or waiting.");
}

export function history() {
  const columns = "id name user project state gpus time start end result actions";
  return listView("History", jobList(ENDED, { sort: "ended", order: "desc" }), columns, "No job has ended yet.");
}
