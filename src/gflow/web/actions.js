// Cancel, hold, release and redo. The daemon decides who may, and its answer is shown as it is.

import { post, Refusal } from "./api.js";
import { h } from "./dom.js";
import { plural, sentence } from "./format.js";
import { isLive, jobLink } from "./parts.js";

const DONE = { cancel: "Cancelled", hold: "Held", release: "Released" };
const TOAST_MS = 8000;
const MOST_MESSAGES = 3;

/** `ids` is a selection, as on the command line. With a `question`, it is asked first. */
export function actionButton(verb, ids, job, { label = sentence(verb), question, failedOnly } = {}) {
  return h(
    "button",
    {
      type: "button",
      class: verb === "cancel" && "danger",
      "aria-label": ids === job.id && `${label} job ${ids}`,
      "data-key": verb,
      "data-verb": verb,
      "data-ids": ids,
      "data-user": job.submitted_by,
      "data-owner": job.owner,
      "data-question": question,
      "data-failed-only": failedOnly,
    },
    label,
  );
}

export function jobActions(job) {
  const question = `Cancel job ${job.id} of ${job.submitted_by}${job.state === "Running" ? ", which is running" : ""}?`;
  return h(
    "div.buttons",
    job.state === "Queued" && actionButton("hold", job.id, job),
    job.state === "Hold" && actionButton("release", job.id, job),
    isLive(job) && job.stopping !== "cancel" && actionButton("cancel", job.id, job, { question }),
    !isLive(job) && !job.interactive && actionButton("redo", job.id, job),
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

function confirmed(question, answer) {
  const dialog = document.getElementById("confirm");
  dialog.querySelector("p").textContent = question;
  dialog.querySelector("[value=yes]").textContent = answer;
  dialog.onclick = ({ target }) => target.matches("button") && dialog.close(target.value);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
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

async function act({ verb, ids, user, owner, failedOnly }, caller) {
  // A browser has no USER. On a shared account, a redone job stays under the name that it had.
  const name = caller && owner && owner !== caller.user ? caller.user : user;
  try {
    report(verb, await post(`/jobs/${verb}`, { ids, user: name, failed_only: failedOnly !== undefined }));
  } catch (error) {
    toast("bad", error instanceof Refusal ? error.message : "The daemon did not answer; look whether it took effect.");
  }
}

export function performActions(whoCalls, afterwards) {
  const inFlight = new Set();
  document.addEventListener("click", async (event) => {
    const button = event.target.closest("button[data-verb]");
    if (!button || event.detail > 1) return; // a double click must not redo twice, or hit the next row
    const wanted = { ...button.dataset };
    const key = `${wanted.verb} ${wanted.ids}`;
    if (inFlight.has(key) || (wanted.question && !(await confirmed(wanted.question, `Yes, ${wanted.verb}`)))) return;
    inFlight.add(key);
    await act(wanted, whoCalls());
    inFlight.delete(key);
    afterwards();
  });
}
