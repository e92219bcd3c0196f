// Reading a page of a log that may be gigabytes long. A piece is `{start, bytes}`, cut at line ends where it has any.

import { call, get, nullIfMissing, withQuery } from "./api.js";

const PAGE_LINES = 1000;
const PAGE_BYTES = 256 << 10;
const MOST_BYTES = 4 << 20; // progress bars fill megabytes with a few lines
export const MOST_NEW_BYTES = 1 << 20;
const ENOUGH_LINES = 100;
const [LF, CR] = [10, 13];

function lineEnds(bytes) {
  const ends = [];
  for (let at = bytes.indexOf(LF); at >= 0; at = bytes.indexOf(LF, at + 1)) ends.push(at + 1);
  return ends;
}

const isMostlyProgress = (bytes) => bytes.includes(CR) && lineEnds(bytes).length < ENOUGH_LINES;
const firstBreak = (bytes) => bytes.indexOf(LF) + 1 || bytes.indexOf(CR) + 1;

/** What a job writes from an offset on. It ends with the job, in a hidden tab, and when too much is left untaken. */
class Tail {
  isOpen = true;
  #stop = new AbortController();
  #chunks = [];
  #untaken = 0;

  constructor(url, signal, onNews) {
    const gather = async (response) => {
      for (const reader = response.body.getReader(); this.#untaken <= MOST_NEW_BYTES; onNews()) {
        const { done, value } = await reader.read();
        if (done) return;
        this.#chunks.push(value);
        this.#untaken += value.length;
      }
    };
    document.addEventListener("visibilitychange", () => this.stop(), { signal: this.#stop.signal });
    // A quiet job looks like a dead tunnel, so the stream is renewed each minute.
    call(url, gather, { signal: AbortSignal.any([signal, this.#stop.signal]), patience: 60_000 })
      .catch(() => {})
      .then(() => this.stop());
  }

  stop() {
    this.isOpen = false;
    this.#stop.abort();
  }

  async take() {
    this.#untaken = 0;
    return new Uint8Array(await new Blob(this.#chunks.splice(0)).arrayBuffer());
  }
}

export class LogPieces {
  constructor(jobId, signal) {
    this.path = `/jobs/${jobId}/log`;
    this.signal = signal;
  }

  /** Null if there is no log. */
  async size() {
    const found = await get(`${this.path}/content`, { tail: 1, max_bytes: 1 }, { signal: this.signal }).catch(
      nullIfMissing,
    );
    return found?.size ?? null;
  }

  /** The route sends all that follows an offset, so this hangs up when it has enough. */
  range(start, end) {
    const take = async (response) => {
      const [bytes, reader] = [new Uint8Array(end - start), response.body.getReader()];
      let filled = 0;
      while (filled < bytes.length) {
        const { done, value } = await reader.read();
        if (done) break;
        const part = value.subarray(0, bytes.length - filled);
        bytes.set(part, filled);
        filled += part.length;
      }
      await reader.cancel();
      return bytes.subarray(0, filled);
    };
    return call(withQuery(`${this.path}/raw`, { offset: start }), take, { signal: this.signal, patience: 60_000 });
  }

  tail(offset, onNews) {
    return new Tail(withQuery(`${this.path}/raw`, { offset, follow: true }), this.signal, onNews);
  }

  async before(end) {
    let start = Math.max(0, end - PAGE_BYTES);
    let bytes = await this.range(start, end);
    if (start && isMostlyProgress(bytes)) {
      start = Math.max(0, end - MOST_BYTES);
      bytes = await this.range(start, end);
    }
    const ends = lineEnds(bytes).filter((at) => at < bytes.length);
    const cut = ends.at(-PAGE_LINES) ?? (start ? firstBreak(bytes.subarray(0, PAGE_BYTES / 2)) : 0);
    return { start: start + cut, bytes: bytes.subarray(cut) };
  }

  /** With `midLine`, the offset is anywhere, and the page begins with the next line. */
  async from(start, size, midLine = false) {
    let bytes = await this.range(start, Math.min(size, start + PAGE_BYTES));
    if (start + PAGE_BYTES < size && isMostlyProgress(bytes)) {
      bytes = await this.range(start, Math.min(size, start + MOST_BYTES));
    }
    const ends = lineEnds(bytes);
    const first = midLine && start ? firstBreak(bytes.subarray(0, PAGE_BYTES / 2)) : 0;
    const last =
      ends[PAGE_LINES - 1] ?? (start + bytes.length < size && ends.at(-1) > first ? ends.at(-1) : bytes.length);
    return { start: start + first, bytes: bytes.subarray(first, last) };
  }
}
