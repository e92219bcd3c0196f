// A job's log. It follows the end, or shows one page from anywhere; it never holds more than a few pages.

import { Refusal, Unreachable } from "./api.js";
import { h } from "./dom.js";
import { bytes as formatBytes } from "./format.js";
import { keepFresh } from "./live.js";
import { LogPieces, MOST_NEW_BYTES } from "./log_pieces.js";
import { TerminalText } from "./terminal_text.js";

const MOST_LINES = 5000;
const MOST_CHARACTERS = 1 << 20;
const MOST_NEW_LINES = 2000;
const SLIDER_STEPS = 1000;

const drawRun = ({ text, style }) => (Object.keys(style).length ? h("span", { style }, text) : text);

export class LogPane {
  #pieces;
  #cue;
  #job;
  #size = 0;
  #start = 0;
  #end = 0;
  #terminal = null;
  #decoder;
  #tail = null;
  #isFollowing = true;
  #isSettled = false;
  /** Fetches the page that the reader asked for. Only the refresh loop calls it, so reads never overlap. */
  #wanted = null;

  #screen = h("div.screen", { tabindex: 0, role: "region", "aria-label": "The log's text" });
  #note = h("p.empty", { hidden: true });
  #place = h("span.faint");
  #slider = h("input", { type: "range", min: 0, max: SLIDER_STEPS, "aria-label": "Place in the log" });
  #buttons = {
    Start: () => this.#pieces.from(0, this.#size),
    Earlier: () => this.#pieces.before(this.#start),
    Later: () => this.#pieces.from(Math.min(this.#end, this.#size), this.#size),
    End: null,
  };
  #tools;

  constructor(element, job, signal) {
    this.#job = job;
    this.#pieces = new LogPieces(job.id, signal);
    const buttons = Object.entries(this.#buttons).map(([label, wanted]) => {
      const button = h("button", { type: "button", name: label }, label);
      button.addEventListener("click", () => button.ariaDisabled !== "true" && this.#turnTo(wanted));
      return button;
    });
    this.#slider.addEventListener("change", () => {
      const share = this.#slider.value / SLIDER_STEPS;
      this.#turnTo(share < 1 ? () => this.#pieces.from(Math.floor(share * this.#size), this.#size, true) : null);
    });
    const download = h("a.button", { href: `${this.#pieces.path}/raw`, download: `${job.id}.log` }, "Download");
    this.#tools = h("div.log-tools", this.#place, this.#slider, h("div.buttons", buttons, download));
    this.#tools.hidden = this.#screen.hidden = true;
    element.replaceChildren(this.#tools, this.#note, this.#screen);
    this.#cue = keepFresh(() => this.#refresh(), { signal, idleMs: 500, leastMs: 200 });
  }

  set job(job) {
    if (job.state !== this.#job.state) {
      this.#isSettled = false;
      this.#tail?.stop();
    }
    this.#job = job;
  }

  #turnTo(wanted) {
    this.#wanted = wanted ?? (() => this.#pieces.before(this.#size));
    this.#isFollowing = !wanted;
    this.#cue({ urgent: true });
  }

  /** The daemon is not asked again and again: it notes each time that an administrator opens another's log. */
  async #refresh() {
    if (this.#tail && (await this.#keepsFollowing())) return true;
    if (this.#isSettled && !this.#wanted) return true;
    const { state, interactive } = this.#job;
    try {
      const size = await this.#pieces.size();
      this.#say(size ? null : this.#whyEmpty(size));
      if (size) await this.#read(size);
      else this.#clear();
    } catch (error) {
      if (error instanceof Unreachable) return false;
      if (!(error instanceof Refusal)) throw error;
      this.#say(error.message);
      this.#isSettled = error.status === 403;
      return this.#isSettled;
    }
    if (state === "Running" && this.#isFollowing && !interactive) {
      this.#tail = this.#pieces.tail(this.#end, () => this.#cue());
    }
    this.#isSettled = !this.#tail && state === this.#job.state;
    return true;
  }

  async #keepsFollowing() {
    const added = await this.#tail.take();
    const fits = this.#canAdd(added);
    if (fits && added.length) {
      this.#say(null);
      this.#append(added, this.#isAtBottom);
      this.#size = this.#end;
      this.#describe();
    }
    if (fits && this.#tail.isOpen && !this.#wanted) return true;
    this.#tail.stop();
    this.#tail = null;
    return false;
  }

  #whyEmpty(size) {
    const { state, interactive, started_at: started } = this.#job;
    if (interactive) return "Its output goes to the terminal of its grun.";
    if (size === 0 || state === "Running")
      return state === "Running" ? "It has written nothing yet." : "It wrote nothing.";
    return started ? "Its log is not there." : state === "Cancelled" ? "It never started." : "It has not started.";
  }

  #say(note) {
    this.#note.textContent = note;
    this.#note.hidden = !note;
    this.#tools.hidden = this.#screen.hidden = Boolean(note);
  }

  get #isAtBottom() {
    const { scrollTop, scrollHeight, clientHeight } = this.#screen;
    return scrollHeight - scrollTop - clientHeight < 24;
  }

  async #read(size) {
    const [wanted, wasCut] = [this.#wanted, size < this.#end];
    this.#size = size;
    if (wanted) {
      const [page, shownFrom] = [await wanted(), this.#start];
      this.#show(page, this.#isFollowing || page.start + page.bytes.length === shownFrom);
      if (wanted === this.#wanted) this.#wanted = null;
    } else if (!this.#terminal || wasCut) {
      this.#isFollowing = true;
      this.#show(await this.#pieces.before(size), true);
    } else if (this.#isFollowing && size > this.#end) {
      await this.#catchUp(size);
    }
    this.#describe();
  }

  #canAdd(added) {
    const { lines } = this.#terminal;
    return (
      lines.length <= MOST_LINES &&
      lines.reduce((sum, line) => sum + line.length, added.length) <= MOST_CHARACTERS &&
      added.reduce((count, byte) => count + (byte === 10), 0) <= MOST_NEW_LINES
    );
  }

  async #catchUp(size) {
    const added = size - this.#end <= MOST_NEW_BYTES && (await this.#pieces.range(this.#end, size));
    if (added?.start === this.#end && this.#canAdd(added.bytes)) {
      this.#append(added.bytes, this.#isAtBottom);
    } else if (this.#isAtBottom) {
      this.#show(await this.#pieces.before(size), true);
    } else {
      this.#isFollowing = false; // someone is reading further up, and keeps their place
    }
  }

  #clear() {
    [this.#wanted, this.#isFollowing] = [null, true];
    this.#show({ start: 0, bytes: new Uint8Array() });
  }

  #show({ start, bytes }, atBottom) {
    [this.#start, this.#end, this.#terminal, this.#decoder] = [start, start, new TerminalText(), new TextDecoder()];
    this.#screen.replaceChildren();
    this.#append(bytes, atBottom);
  }

  #append(bytes, toBottom) {
    const first = this.#terminal.write(this.#decoder.decode(bytes, { stream: true }));
    this.#end += bytes.length;
    const fresh = this.#terminal.lines.slice(first).map((line) => h("div", line.runs.map(drawRun)));
    for (const stale of [...this.#screen.children].slice(first)) stale.remove();
    for (const line of fresh) this.#screen.append(line);
    if (toBottom) this.#screen.scrollTop = this.#screen.scrollHeight;
  }

  #describe() {
    const [atStart, atEnd] = [this.#start === 0, this.#end >= this.#size];
    this.#isFollowing ||= atEnd;
    const part = atEnd ? `The last ${formatBytes(this.#end - this.#start)}` : `From ${formatBytes(this.#start)}`;
    const following = this.#isFollowing && this.#job.state === "Running" ? ", following" : "";
    this.#place.textContent = `${atStart && atEnd ? "All" : part} of ${formatBytes(this.#size)}${following}`;
    this.#slider.hidden = atStart && atEnd;
    if (!this.#slider.matches(":focus")) this.#slider.value = SLIDER_STEPS * (atEnd ? 1 : this.#start / this.#size);
    for (const button of this.#tools.querySelectorAll("button")) {
      button.ariaDisabled = String(["Start", "Earlier"].includes(button.name) ? atStart : atEnd);
      button.hidden = atStart && atEnd;
    }
  }
}
