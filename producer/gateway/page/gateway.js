// Calls to the gateway. Paths are relative, so the page also works under a proxy's prefix.

const RETRY_MS = 1000;

// `passing` says that the same call may well work in a moment.
export class Refusal extends Error {
  constructor(message, code, passing = false) {
    super(message);
    Object.assign(this, { code, passing });
  }
}

export const pause = () => new Promise((resume) => setTimeout(resume, RETRY_MS));

export async function call(key, method, path, body) {
  // `fetch` would throw at such a header just as it does when the gateway is down.
  if (/[^!-~]/.test(key)) throw keyRefusal(key);
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { method, headers, body: JSON.stringify(body) }).catch(() => null);
  const answer = await response?.json().catch(() => null);
  if (response?.ok && answer) return answer;
  if (response?.status === 401) throw keyRefusal(key);
  // The gateway's own errors have a code. Anything else comes from a proxy that stands before it.
  if (!answer?.error?.code) throw new Refusal("The gateway cannot be reached.", "unreachable", true);
  throw new Refusal(answer.error.message, answer.error.code, response.status === 503);
}

function keyRefusal(key) {
  return new Refusal(key ? "That API key is wrong." : "Type this gateway's API key.", "invalid_api_key");
}

// Hands each of a job's chunks to `onChunk`, once, and connects again whenever the stream breaks.
// Returns a function that ends it.
export function follow(events, onChunk, onConnection) {
  const url = new URL(`.${events}`, location);
  let source, reopening;
  const open = () => {
    source = new EventSource(url);
    source.onopen = () => onConnection(true);
    source.onmessage = ({ data, lastEventId }) => {
      url.searchParams.set("after", lastEventId);
      onChunk(JSON.parse(data));
    };
    // An EventSource reconnects by itself, but gives up for good at a proxy's 502.
    source.onerror = () => {
      source.close();
      reopening = setTimeout(open, RETRY_MS);
      onConnection(false);
    };
  };
  open();
  return () => {
    source.close();
    clearTimeout(reopening);
  };
}
