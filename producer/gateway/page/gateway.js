// Calls to the gateway. Paths are relative, so the page also works under a proxy's prefix.

import { apiKey, askForKey } from "./key.js";

const RETRY_MS = 1000;
const CALL_TIMEOUT_MS = 15_000;
const PROBE_TIMEOUT_MS = 2000;

// `passing` says that the same call may well work in a moment.
export class Refusal extends Error {
  constructor(message, code, passing = false) {
    super(message);
    Object.assign(this, { code, passing });
  }
}

export const pause = () => new Promise((resume) => setTimeout(resume, RETRY_MS));

export const unreachable = () => new Refusal("The gateway cannot be reached.", "unreachable", true);

// The response, with its body still unread, if it is a success. Otherwise throws a `Refusal`.
export async function send(method, path, { body, signal }) {
  const key = apiKey();
  // `fetch` would throw at such a header just as it does when the gateway is down.
  if (/[^!-~]/.test(key)) throw keyRefusal(key);
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const options = { method, headers, body: JSON.stringify(body), signal, cache: "no-store" };
  const response = await fetch(path, options).catch(() => null);
  if (response?.ok) return response;
  if (response?.status === 401) throw keyRefusal(key);
  const answer = await response?.json().catch(() => null);
  // The gateway's own errors have a code. Anything else comes from a proxy that stands before it.
  if (!answer?.error?.code) throw unreachable();
  throw new Refusal(answer.error.message, answer.error.code, response.status === 503);
}

// The answer's JSON. A refusal with the code "timeout" leaves open whether the call took effect.
export async function call(method, path, { body, timeout = CALL_TIMEOUT_MS } = {}) {
  const signal = AbortSignal.timeout(timeout);
  try {
    return await (await send(method, path, { body, signal })).json();
  } catch (error) {
    if (signal.aborted) throw await timeoutRefusal();
    throw error instanceof Refusal ? error : unreachable();
  }
}

function keyRefusal(key) {
  askForKey();
  return new Refusal(key ? "That API key is wrong." : "Type this gateway's API key.", "invalid_api_key");
}

// The gateway serves the page itself without Redis, so asking for it shows which of the two hangs.
async function timeoutRefusal() {
  const probe = await send("GET", ".", { signal: AbortSignal.timeout(PROBE_TIMEOUT_MS) }).catch(() => null);
  return new Refusal(probe ? "Redis is not answering." : "The gateway is not answering.", "timeout", true);
}
