// Cancel, hold, release and redo. The daemon decides who may, and its answer is shown as it is.

import { get, post, Refusal, Unreachable } from "./api.js";
import { h, patch } from "./dom.js";
import { number, plural, sentence } from "./format.js";
import { isInSweep, isLive, jobLink, labelled, nameCells } from "./parts.js";

const DONE = { cancel: "Cancelled", hold: "Held", release: "Released" };
const TOAST_MS = 8000;
const MOST_MESSAGES = 3;
const MOST_NAMED = 10;

const toneOf = (verb) => (verb === "cancel" ? "danger" : "");

/** It acts on `job`, or with a `sweep` on that one's jobs. With a `question`, that is asked first. */
export function actionButton(verb, job, { label = sentence(verb), question, sweep } = {}) {
  return h(
    "button",
    {
      type: "button",
      class: toneOf(verb),
      "aria-label": !sweep && `${label} job ${job.id}`,
      "data-key": verb,
      "data-verb": verb,
      "data-id": job.id,
      "data-sweep": sweep,
      "data-user": job.submitted_by,
      "data-owner": job.owner,
      "data-question": question,
      "data-ended": !sweep && job.finished_at?.secs_since_epoch,
    },
    label,
  );
}

function redoQuestion(job) {
  const question = `Submit job ${job.id} of ${job.submitted_by} again?`;
  if (job.state !== "Finished") return question;
  const loss = `The new job takes its place in sweep ${job.sweep}, where this result will no longer count.`;
  return `${question} It has already succeeded. ${isInSweep(job) ? loss : ""}`.trim();
}

export function jobActions(job) {
  const question = `Cancel job ${job.id} of ${job.submitted_by}${job.state === "Running" ? ", which is running" : ""}?`;
  const mayRedo = !isLive(job) && !job.interactive && !job.replaced_by;
  return h(
    "div.buttons",
    job.state === "Queued" && actionButton("hold", job),
    job.state === "Hold" && actionButton("release", job),
    isLive(job) && job.stopping !== "cancel" && actionButton("cancel", job, { question }),
    mayRedo && actionButton("redo", job, { question: redoQuestion(job) }),
    job.replaced_by && jobLink(job.replaced_by, `Now job ${job.replaced_by}`),
  );
}

/** Bad news stays until it is dismissed. */
function toast(tone, ...content) {
  const dismiss = h("button.quiet", { type: "button", "aria-label": "Dismiss" }, "×");
  const element = h(`div.toast.${tone}`, { role: tone === "bad" && "alert" }, h("span", content), dismiss);
  dismiss.addEventListener("click", () => element.remove());
  if (tone === "good") setTimeout(() => element.remove(), TOAST_MS);
  document.getElementById("toasts").append(element);
}

function toastSome(tone, messages) {
  for (const message of messages.slice(0, MOST_MESSAGES)) toast(tone, message);
  if (messages.length > MOST_MESSAGES) toast(tone, `And ${messages.length - MOST_MESSAGES} more like these.`);
}

/** The other jobs that a cancel takes along, or that a redo offers to. */
function othersIn(verb, { total, total_is_exact: isExact, jobs }) {
  const [named, count] = [jobs.slice(0, MOST_NAMED), `${isExact ? "" : "more than "}${plural(total, "dependent job")}`];
  const nameOf = nameCells(named, 40);
  const offer = h("input", { type: "checkbox", checked: true });
  return [
    verb === "redo" && h("label", offer, ` Also redo ${count}, cancelled as a result:`),
    verb === "cancel" && h("p", `This also ends ${count}:`),
    h(
      "ul",
      named.map((job) => h("li", h("b", job.id), " ", nameOf(job), h("span.faint", ` of ${job.submitted_by}`))),
      total > named.length && h("li.faint", `and ${isExact ? `${number(total - named.length)} ` : ""}more`),
    ),
  ];
}

/** Null for no, or else whether the others are to be redone too. */
function answerTo(question, verb, others) {
  const dialog = document.getElementById("confirm");
  patch(dialog.querySelector("#question"), question);
  dialog.querySelector("#others").replaceChildren(others.total ? h("div", othersIn(verb, others)) : "");
  Object.assign(dialog.querySelector("[value=yes]"), { textContent: `Yes, ${verb}`, className: toneOf(verb) });
  // The second click of a double click must not answer the question that the first one raised.
  dialog.onclick = ({ target, detail }) => {
    if (target.matches("button") && detail < 2) dialog.close(target.value);
  };
  dialog.returnValue = "";
  dialog.showModal();
  const answer = () => (dialog.returnValue === "yes" ? { cascade: dialog.querySelector("input")?.checked } : null);
  return new Promise((resolve) => (dialog.onclose = () => resolve(answer())));
}

function report(verb, { jobs, done, stopping, refused = [], warnings }) {
  const named = (ids) => (ids.length === 1 ? ["job ", jobLink(ids[0])] : plural(ids.length, "job"));
  if (jobs) toast("good", "Submitted again as ", named(jobs.map((job) => job.id)), ".");
  else if (done.length) toast("good", `${stopping.length ? "Stopping" : DONE[verb]} `, named(done), ".");
  toastSome(
    "bad",
    refused.map((refusal) => refusal.error),
  );
  toastSome("warn", warnings.map(sentence));
}

async function act({ verb, id, sweep, user, owner, question, ended }, caller) {
  const others = question && (await get(`/dashboard/jobs/${id}/affected`, { action: verb, sweep: Boolean(sweep) }));
  const answer = question ? await answerTo(question, verb, labelled(others)) : {};
  if (!answer) return;
  const isOneRedo = verb === "redo" && !sweep;
  const { replaced_by: later } = isOneRedo ? await get(`/jobs/${id}`) : {};
  if (later) return toast("warn", `Job ${id} has already been submitted again, as job `, jobLink(later), ".");
  // A browser has no USER. On a shared account, a redone job stays under the name that it had.
  const name = caller && owner && owner !== caller.user ? caller.user : user;
  const body = { ids: sweep ? `sweep:${sweep}` : id, user: name, failed_only: Boolean(sweep), ...answer };
  // With this key the daemon makes one job, even if two tabs ask at the same moment.
  report(verb, await post(`/jobs/${verb}`, body, isOneRedo && { "Idempotency-Key": `dashboard redo ${id} ${ended}` }));
}

export function performActions(whoCalls, afterwards) {
  const inFlight = new Set();
  document.addEventListener("click", async (event) => {
    const button = event.target.closest("button[data-verb]");
    if (!button || event.detail > 1) return; // a double click must not hit the next row
    const wanted = { ...button.dataset };
    const key = wanted.question ? "question" : `${wanted.verb} ${wanted.id}`; // there is one dialog
    if (inFlight.has(key)) return;
    inFlight.add(key);
    try {
      await act(wanted, whoCalls());
    } catch (error) {
      const isUnreachable = error instanceof Unreachable;
      toast("bad", isUnreachable ? "The daemon did not answer; look whether it took effect." : error.message);
      if (!isUnreachable && !(error instanceof Refusal)) throw error;
    } finally {
      inFlight.delete(key);
      afterwards();
    }
  });
}
