// Calls to the daemon.

const PATIENCE_MS = 10_000;

/** The daemon answered, and said no. Any other error of a call means that it did not answer. */
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export class Unreachable extends Error {}

export function withQuery(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

async function refusalOf(response) {
  const text = await response.text();
  const isJson = response.headers.get("Content-Type")?.startsWith("application/json");
  return new Refusal(
    response.status,
    (isJson ? JSON.parse(text)?.error : text) || `The daemon answered ${response.status}`,
  );
}

/** Gives the successful response to `read`. A dead tunnel says nothing at all, hence the deadline. */
export async function call(url, read, { signal, patience = PATIENCE_MS, ...settings } = {}) {
  const signals = [signal, patience && AbortSignal.timeout(patience)].filter(Boolean);
  try {
    const response = await fetch(url, { cache: "no-store", signal: AbortSignal.any(signals), ...settings });
    if (!response.ok) throw await refusalOf(response);
    return await read(response);
  } catch (error) {
    throw error instanceof Refusal ? error : new Unreachable(error.message, { cause: error });
  }
}

const json = (response) => response.json();

export const get = (path, query, settings) => call(withQuery(path, query), json, settings);

export const post = (path, body, headers) =>
  call(path, json, {
    method: "POST",
    headers: { "Content-Type": "application/json", ...headers },
    body: JSON.stringify(body),
  });

/** For `catch`, where something may rightly be missing. */
export function nullIfMissing(error) {
  if (error.status === 404) return null;
  throw error;
}
