// Shortening texts that are shown together, such as long paths, so that what tells them apart stays.

const PIECES = /[^\s/]{1,20}[\s/]*|[\s/]+/gu;

function firstDifference(a, b) {
  let at = 0;
  while (at < a.length && a[at] === b[at]) at++;
  return at;
}

/** For each text's pieces, where they first differ from those of the other texts. They come in sorted order. */
function differences(all) {
  const between = all.slice(1).map((pieces, at) => firstDifference(all[at], pieces));
  const fallingOnly = (places) => {
    const found = [];
    for (const place of places) if (!(place >= found.at(-1))) found.push(place);
    return found;
  };
  return all.map((_, at) => [...fallingOnly(between.slice(0, at).reverse()), ...fallingOnly(between.slice(at))]);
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
  const gap = (at) => (kept.has(at + 1) ? `…${pieces[at].match(/[\s/]?$/)[0]}` : at === pieces.length - 1 ? "…" : "");
  return pieces.map((piece, at) => (kept.has(at) ? piece : gap(at))).join("");
}

/** Returns a function that gives each of `texts` in about `most` characters. */
export function shortener(texts, most) {
  const sorted = [...new Set(texts)].filter(Boolean).sort();
  const all = sorted.map((text) => text.match(PIECES));
  const differing = new Map(differences(all).map((places, at) => [sorted[at], [all[at], places]]));
  return (text) => (text?.length > most ? shortened(...differing.get(text), most) : text);
}
