// Where the reader was, for each entry of the browser's history, so that Back and a reload return there.
// The browser cannot do that itself, since a view is drawn only once its data has come.

const MOST_ENTRIES = 100;
const places = new Map(stored());
let wantedTop = null;

/** Storage may be switched off, and then a reload begins at the top. */
function stored() {
  try {
    return JSON.parse(sessionStorage.getItem("places"));
  } catch {
    return null;
  }
}

function store() {
  try {
    sessionStorage.setItem("places", JSON.stringify([...places].slice(-MOST_ENTRIES)));
  } catch {
    // as above
  }
}

const newEntry = () => `${Date.now()} ${Math.random()}`;

export const recall = (name) => places.get(history.state)?.[name];

export function remember(name, value) {
  if (history.state == null) history.replaceState(newEntry(), "");
  places.set(history.state, { ...places.get(history.state), [name]: value });
}

/** Adds an entry to the history. It starts with this one's place if the view stays the same. */
export function pushEntry(url) {
  if (wantedTop == null) remember("top", scrollY);
  const [path, place] = [location.pathname, places.get(history.state)];
  history.pushState(newEntry(), "", url);
  if (location.pathname === path) places.set(history.state, place);
}

/** Comes before a view is taken off the page, since that scrolls too. */
export function awaitPlace() {
  wantedTop = recall("top") ?? 0;
}

/** Parts of a view may come later, so it tries again until the page is long enough or the reader moves. */
export function returnToPlace() {
  if (wantedTop == null || document.querySelector("main[aria-busy]")) return;
  scrollTo(0, wantedTop);
  if (Math.abs(scrollY - wantedTop) < 2) wantedTop = null;
}

export function keepPlaces() {
  history.scrollRestoration = "manual";
  addEventListener("scroll", () => wantedTop == null && remember("top", scrollY));
  addEventListener("pagehide", store);
  for (const name of ["wheel", "pointerdown", "keydown"]) addEventListener(name, () => (wantedTop = null));
  new ResizeObserver(returnToPlace).observe(document.body);
}
