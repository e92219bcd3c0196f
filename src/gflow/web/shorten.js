// Shortening texts that are shown together, such as long paths, so that what tells them apart stays.

// Words and parts of paths. Only a long one is divided further, at underscores if it has any.
const PIECES = /[^\s/]{1,24}(?:[\s/]+|$)|[^\s/_]{1,20}_*|[\s/_]+/gu;

function firstDifference(a, b) {
  let at = 0;
  while (at < a.length && a[at] === b[at]) at++;
  return at;
}

function shortened(pieces, differing, most) {
  const kept = new Set(differing.map((at) => Math.min(at, pieces.length - 1)));
  let length = [...kept].reduce((sum, at) => sum + pieces[at].length, 0);
  // Next in worth are the start, the end and the option before a value, and then all from the start on.
  for (const at of [0, pieces.length - 1, 1, ...[...kept].map((each) => each - 1), ...pieces.keys()]) {
    if (!pieces[at] || kept.has(at)) continue;
    if (length + pieces[at].length > most && kept.size) break;
    kept.add(at);
    length += pieces[at].length;
  }
  function gap(at) {
    if (kept.has(at + 1)) return `…${pieces[at].match(/[\s/_]?$/)[0]}`;
    return at === pieces.length - 1 ? "…" : "";
  }
  return pieces.map((piece, at) => (kept.has(at) ? piece : gap(at))).join("");
}

/** Returns a function that gives each of `texts` in about `most` characters. Any that would look alike stay whole. */
export function shortener(texts, most) {
  const distinct = [...new Set(texts)].filter(Boolean);
  const all = distinct.map((text) => text.match(PIECES));
  const differing = (own) => all.filter((other) => other !== own).map((other) => firstDifference(own, other));
  const short = distinct.map((text, at) => (text.length > most ? shortened(all[at], differing(all[at]), most) : text));
  return function shorten(text) {
    const own = short[distinct.indexOf(text)];
    return own && short.indexOf(own) === short.lastIndexOf(own) ? own : text;
  };
}
