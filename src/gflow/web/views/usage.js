// Usage and quotas, by user and by project.

import { params } from "../address.js";
import { get, Unreachable, withQuery } from "../api.js";
import { h } from "../dom.js";
import { now, number, percent, span } from "../format.js";
import { keepFresh } from "../live.js";
import { choices, empty, meter, panel, table, tint, userTag } from "../parts.js";

const PERIODS = { "24h": 86400, "7d": 7 * 86400, "30d": 30 * 86400, all: null };
const SCOPES = ["user", "project"];
const LIMITS = [
  ["GPUs now", "running_gpus", "max_running_gpus"],
  ["Running", "running_jobs", "max_running_jobs"],
  ["Waiting", "queued_jobs", "max_queued_jobs"],
];

function quotaColumn([title, use, limit]) {
  const cell = ({ quota }) => {
    const [used, most] = [quota[use] ?? 0, quota.limits[limit]];
    if (most == null) return used ? number(used) : h("span.faint", "0");
    return h("span", { class: used >= most && "full" }, number(used), h("span.faint", ` / ${number(most)}`));
  };
  return { title, class: "number", cell };
}

function rowsOf(scope, quotas, groups = []) {
  const fallback = { limits: quotas.find((quota) => quota.scope === `default_${scope}`).limits };
  const own = new Map(quotas.filter((quota) => quota.scope === scope).map((quota) => [quota.name, quota]));
  const figures = new Map(groups.map((group) => [group.name, group]));
  return [...new Set([...figures.keys(), ...own.keys()])].map((name) => ({
    name,
    quota: name === null ? null : (own.get(name) ?? fallback),
    past: figures.get(name),
  }));
}

function scopePanel(scope, quotas, stats) {
  const rows = rowsOf(scope, quotas, stats?.groups);
  const past = (title, cell, kind = "number") => ({ title, class: kind, cell: (row) => row.past && cell(row.past) });
  const name = (row) =>
    row.name === null
      ? h("span.faint", "No project")
      : h(
          "a",
          { href: withQuery("/ui/queue", { [scope]: row.name }) },
          scope === "user" ? userTag(row.name) : row.name,
        );
  const share = (group) => {
    const part = group.total_gpu_hours / stats.total_gpu_hours || 0;
    return h(
      "div.share",
      { class: scope === "user" && "taken", style: scope === "user" ? tint(group.name) : {} },
      meter(part),
      percent(100 * part),
    );
  };
  const hasEnded = (group) => group.completed_jobs + group.failed_jobs + group.timeout_jobs + group.cancelled_jobs > 0;
  const load = (group) =>
    group.measured_gpu_hours > 0 && percent((100 * group.used_gpu_hours) / group.measured_gpu_hours);
  const columns = [
    { title: scope === "user" ? "User" : "Project", class: "subject", cell: name },
    ...LIMITS.map(quotaColumn).map((column) => ({ ...column, cell: (row) => row.quota && column.cell(row) })),
    past("GPU-hours", (group) => group.total_gpu_hours.toFixed(1)),
    past("Share", share, "wide optional"),
    stats?.measured_gpu_hours > 0 && past("GPU load", load),
    past("Jobs", (group) => number(group.total_jobs)),
    past("Success", (group) => hasEnded(group) && percent(group.success_rate)),
    past("Mean wait", (group) => span(group.avg_wait_secs)),
    past("Mean time", (group) => span(group.avg_runtime_secs)),
  ].filter(Boolean);
  const aside = h("span.faint", stats ? `${number(stats.total_gpu_hours)} GPU-hours` : "Adding up…");
  const content = rows.length
    ? table(columns, rows, (row) => JSON.stringify(row.name))
    : stats && empty("No jobs in this period.");
  return panel(`By ${scope}`, aside, content);
}

export function usage() {
  const period = Object.hasOwn(PERIODS, params().period) ? params().period : "7d";
  const stats = {};
  let isAddingUp = false;

  // These read every job of the period, so the quotas do not wait for them, and they are renewed seldom.
  async function addUp(signal, redraw) {
    const since = PERIODS[period] && Math.floor(now() - PERIODS[period]);
    try {
      for (const by of SCOPES) {
        stats[by] = await get("/stats", { by, since }, { signal, patience: null });
        redraw();
      }
      return true;
    } catch (error) {
      if (error instanceof Unreachable) return false;
      throw error;
    }
  }

  return {
    title: "Usage",
    load: (signal) => get("/quotas", {}, { signal }),
    draw: ({ quotas }) => [
      h(
        "div.heading",
        h("h1", "Usage"),
        choices(
          "Period",
          "period",
          Object.keys(PERIODS).map((key) => [key, key]),
          period,
        ),
      ),
      SCOPES.map((scope) => scopePanel(scope, quotas, stats[scope])),
      h(
        "p.faint",
        "The first three columns are as of now, with the quota after a slash. The others cover the jobs submitted in the period.",
      ),
    ],
    drawn(_, signal, redraw) {
      if (!isAddingUp) keepFresh(() => addUp(signal, redraw), { signal, idleMs: 0, leastMs: 60_000 });
      isAddingUp = true;
    },
  };
}
