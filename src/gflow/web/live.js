// Keeping things fresh without burdening the daemon. A hidden tab does nothing, and so holds none of the
// six connections that a browser allows to one host.

import { call } from "./api.js";

const RECONNECT_MS = 1000;
const SILENCE_MS = 40_000; // the daemon sends a keep-alive every 15 s
const REST_FACTOR = 5;

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function untilVisible() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

/**
 * Runs `task` now, after each cue, and after `idleMs` without one, until `signal` aborts.
 * After each run it rests for several times as long as the run took, so a costly view refreshes less often.
 * It goes by the quicker of the last two runs, since one slow reply says nothing about the cost.
 */
export function keepFresh(task, { signal, idleMs, leastMs }) {
  let isDue = false;
  let isUrgent = false;
  let lastMs = 0;
  let wake = () => {};
  const sleep = (ms, isOver) =>
    new Promise((resolve) => {
      const timer = setTimeout(resolve, ms);
      wake = () => {
        if (!isOver() && !signal.aborted) return;
        clearTimeout(timer);
        resolve();
      };
      wake();
    });
  signal.addEventListener("abort", () => wake());
  (async () => {
    while (!signal.aborted) {
      isDue = isUrgent = false;
      const began = performance.now();
      const succeeded = await task().catch(reportError);
      const tookMs = performance.now() - began;
      const rest = succeeded ? Math.max(leastMs, REST_FACTOR * Math.min(tookMs, lastMs)) : RECONNECT_MS;
      lastMs = succeeded ? tookMs : 0;
      await sleep(rest, () => isUrgent);
      if (succeeded) await sleep(idleMs, () => isDue);
      await untilVisible();
    }
  })();
  return function cue({ urgent = false } = {}) {
    isDue = true;
    isUrgent ||= urgent;
    wake();
  };
}

/** Calls `onNews` when anything comes on /events, or the stream breaks. No event is read: 100,000 are one cue. */
export async function followEvents(onNews) {
  for (;;) {
    await untilVisible();
    const stop = new AbortController();
    document.addEventListener("visibilitychange", () => stop.abort(), { signal: stop.signal });
    let silence = setTimeout(() => stop.abort(), SILENCE_MS);
    const listen = async (response) => {
      for (const reader = response.body.getReader(); !(await reader.read()).done; onNews()) {
        clearTimeout(silence);
        silence = setTimeout(() => stop.abort(), SILENCE_MS);
      }
    };
    await call("/events", listen, { signal: stop.signal, patience: null }).catch(() => {});
    clearTimeout(silence);
    stop.abort();
    onNews();
    await pause(RECONNECT_MS);
  }
}
