// Reads a job's server-sent events. It uses `fetch`, because an EventSource neither says why it
// failed nor sends a key, and the signed URL that it needs instead dies when the key changes.

import { Refusal, send, unreachable } from "./gateway.js";

const DEAD_AFTER_MS = 20_000;  // The gateway sends a heartbeat every 15 s.

// Yields "open", and then each event after the one whose id is `after`, as `{ id, chunk }`. Ends
// when the connection closes or goes silent, or at `signal`. Throws a `Refusal` if it fails.
export async function* jobEvents(jobId, after, signal) {
  const connection = new AbortController();
  const close = () => connection.abort();
  let watchdog = setTimeout(close, DEAD_AFTER_MS);
  signal.addEventListener("abort", close);
  try {
    const path = `jobs/${jobId}/events${after ? `?${new URLSearchParams({ after })}` : ""}`;
    const response = await send("GET", path, { signal: connection.signal });
    // The job's end, which we have not seen, is not after our place: Redis has lost what we read.
    if (response.status === 204) throw new Refusal("Redis lost a part of this reply.", "output_changed");
    yield "open";
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    for (let part; !(part = await reader.read()).done; ) {
      clearTimeout(watchdog);
      watchdog = setTimeout(close, DEAD_AFTER_MS);
      const blocks = (unfinished + part.value).split("\n\n");
      unfinished = blocks.pop();
      yield* blocks.flatMap(parse);
    }
  } catch (error) {
    if (!connection.signal.aborted) throw error instanceof Refusal ? error : unreachable();
  } finally {
    clearTimeout(watchdog);
    signal.removeEventListener("abort", close);
    close();
  }
}

// One event, or none if the block has no data, as a heartbeat has not.
function parse(block) {
  const lines = block.split("\n");
  const field = (name) => lines.find((line) => line.startsWith(`${name}: `))?.slice(name.length + 2);
  const data = field("data");
  return data ? [{ id: field("id"), chunk: JSON.parse(data) }] : [];
}
