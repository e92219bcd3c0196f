// What a terminal would show for a program's output: carriage returns, cursor moves, erasing and colours.
// Every other control is dropped, links and titles among them.

const WIDEST = 4000; // longer lines are broken, so that output without line ends is bounded like any other
const REACH = 100; // lines that the cursor may go up
const TOKEN =
  /([^\x00-\x08\x0a-\x1f\x7f-\x9f]+)|\x1b\[([0-?]*)[ -/]*([@-~])|\x1b[\]PX^_][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|\x1b[ -/]*[0-~]|[^]/g;
const UNFINISHED = /\x1b(?:\[[0-?]{0,64}|[ -/]{0,2}|[\]PX^_][^\x07\x1b\n]{0,2000}\x1b?)$/;
const PLAIN = Object.freeze({});
const SWITCHES = {
  1: { "font-weight": "bold" },
  2: { opacity: "0.7" },
  3: { "font-style": "italic" },
  4: { "text-decoration": "underline" },
  22: { "font-weight": "", opacity: "" },
  23: { "font-style": "" },
  24: { "text-decoration": "" },
  39: { color: "" },
  49: { "background-color": "" },
};

function indexedColour(index) {
  if (index < 16) return `var(--ansi-${index})`;
  if (index >= 232)
    return `rgb(${Array(3)
      .fill(8 + 10 * (index - 232))
      .join(" ")})`;
  const levels = [36, 6, 1].map((size) => Math.floor((index - 16) / size) % 6);
  return `rgb(${levels.map((level) => level && 55 + 40 * level).join(" ")})`;
}

/** Styles are CSS properties, made from numbers alone. */
function restyled(style, parameters) {
  const codes = parameters
    .replace(/(38|48):2:\d*:(?=\d+:\d+:\d+)/g, "$1;2;")
    .split(/[;:]/)
    .map(Number);
  while (codes.length) {
    const code = codes.shift();
    const property = Math.floor(code / 10) % 2 ? "color" : "background-color";
    if (code === 0) style = PLAIN;
    else if (code in SWITCHES) style = { ...style, ...SWITCHES[code] };
    else if (code === 38 || code === 48) {
      const colour = codes.shift() === 5 ? indexedColour(codes.shift()) : `rgb(${codes.splice(0, 3).join(" ")})`;
      style = { ...style, [property]: colour };
    } else if ([3, 4, 9, 10].includes(Math.floor(code / 10)) && code % 10 < 8) {
      style = { ...style, [property]: indexedColour((code % 10) + (code >= 90 ? 8 : 0)) };
    }
  }
  return style;
}

function slice(runs, from, to) {
  const kept = [];
  let at = 0;
  for (const { text, style } of runs) {
    const part = text.slice(Math.max(0, from - at), Math.max(0, to - at));
    if (part) kept.push({ text: part, style });
    at += text.length;
  }
  return kept;
}

export class TerminalText {
  /** Each is `{runs, length}`, and a run is `{text, style}`. */
  lines = [{ runs: [], length: 0 }];
  #row = 0;
  #column = 0;
  #style = PLAIN;
  #pending = "";

  /** Returns the number of the first line that may have changed. */
  write(output) {
    let first = this.#row;
    output = this.#pending + output;
    this.#pending = output.slice(-2100).match(UNFINISHED)?.[0] ?? "";
    for (const [token, text, parameters, command] of output
      .slice(0, output.length - this.#pending.length)
      .matchAll(TOKEN)) {
      if (text) this.#print(text);
      else if (command) this.#obey(command, parameters);
      else if (token === "\n") this.#lineFeed();
      else if (token === "\r") this.#column = 0;
      else if (token === "\b") this.#column = Math.max(0, this.#column - 1);
      first = Math.min(first, this.#row);
    }
    return first;
  }

  #lineFeed() {
    this.#column = 0;
    if (++this.#row === this.lines.length) this.lines.push({ runs: [], length: 0 });
  }

  #print(text) {
    for (let at = 0; at < text.length;) {
      if (this.#column >= WIDEST) this.#lineFeed();
      const part = text.slice(at, at + WIDEST - this.#column);
      this.#put(this.#column, part, this.#style);
      this.#column += part.length;
      at += part.length;
    }
  }

  #put(column, text, style) {
    const line = this.lines[this.#row];
    const end = column + text.length;
    if (column > line.length) line.runs.push({ text: " ".repeat(column - line.length), style: PLAIN });
    if (column >= line.length) line.runs.push({ text, style });
    else line.runs = [...slice(line.runs, 0, column), { text, style }, ...slice(line.runs, end, line.length)];
    line.length = Math.max(line.length, end);
  }

  #erase(mode) {
    const line = this.lines[this.#row];
    if (mode === 1) return this.#put(0, " ".repeat(Math.min(line.length, this.#column + 1)), PLAIN);
    line.length = mode === 2 ? 0 : Math.min(line.length, this.#column);
    line.runs = slice(line.runs, 0, line.length);
  }

  #obey(command, parameters) {
    if (!/^[\d;:]*$/.test(parameters)) return;
    const count = parseInt(parameters) || 1;
    const last = this.lines.length - 1;
    if (command === "m") this.#style = restyled(this.#style, parameters);
    else if (command === "K") this.#erase(parseInt(parameters) || 0);
    else if ("AF".includes(command)) this.#row = Math.max(0, last - REACH, this.#row - count);
    else if ("BE".includes(command)) this.#row = Math.min(last, this.#row + count);
    else if (command === "C") this.#column = Math.min(WIDEST, this.#column + count);
    else if (command === "D") this.#column = Math.max(0, this.#column - count);
    else if (command === "G") this.#column = Math.min(WIDEST, count - 1);
    if ("EF".includes(command)) this.#column = 0;
  }
}
