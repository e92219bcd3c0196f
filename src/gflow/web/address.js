// The address bar holds all that a view needs, so every view can be bookmarked and sent.

import { withQuery } from "./api.js";
import { pushEntry } from "./place.js";

export const params = () => Object.fromEntries(new URLSearchParams(location.search));

/** This view's address with some parameters changed. Any change leads back to the first page. */
export const here = (changes) => withQuery(location.pathname, { ...params(), page: null, ...changes });

export function go(url, { replace = false } = {}) {
  if (replace) history.replaceState(history.state, "", url);
  else pushEntry(url);
  dispatchEvent(new PopStateEvent("popstate"));
}

const TYPING_MS = 200;

/** Links within the dashboard, and fields with `data-param`, change the address without loading the page again. */
export function steerByPage() {
  document.addEventListener("click", (event) => {
    const target = event.target.closest("a[href^='/ui']")?.getAttribute("href");
    if (!target || event.button || event.metaKey || event.ctrlKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    event.target.closest("footer.pager")?.parentElement.scrollIntoView();
    go(target);
  });
  let typing;
  addEventListener("popstate", ({ isTrusted: isBackOrForward }) => {
    clearTimeout(typing);
    // Drawing leaves the field that has the focus alone, since someone may be typing there.
    const field = isBackOrForward ? document.querySelector("[data-param]:focus") : null;
    if (field?.matches("input")) field.value = params()[field.dataset.param] ?? "";
    else if (field) field.blur();
  });
  document.addEventListener("input", ({ target }) => {
    if (!target.dataset.param) return;
    const fields = [...document.querySelectorAll("input[data-param]"), target];
    const changes = Object.fromEntries(fields.map((field) => [field.dataset.param, field.value.trim()]));
    clearTimeout(typing);
    typing = setTimeout(() => go(here(changes), { replace: true }), target.matches("select") ? 0 : TYPING_MS);
  });
  document.addEventListener("keydown", (event) => {
    const search = document.querySelector("[data-param=search]");
    if (event.key !== "/" || !search || event.target.matches("input, select")) return;
    event.preventDefault();
    search.focus();
  });
}
