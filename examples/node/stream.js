// Submit a job, stream it, lose the connection, and go on from where the text stopped.
//
//   npm install && node stream.js redis://localhost:6379 HuggingFaceTB/SmolLM2-135M-Instruct [TOKENS]

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { decode, encode } from "@msgpack/msgpack";
import { createClient, RESP_TYPES } from "redis";

const [url, model, tokens = "48"] = process.argv.slice(2);
const id = randomUUID();
const job = { prompt: "Once upon a time,", max_tokens: Number(tokens), ignore_eos: true, seed: 7 };

// An entry id is good only on the connection that gave it, so this one must not reconnect unseen.
const options = { url, RESP: 2, socket: { reconnectStrategy: false } };
// A lost connection also fails the command under way, which is where it is handled.
const connect = () => createClient(options).on("error", () => {}).connect();
const call = (redis, name, ...args) => redis.sendCommand(["FCALL", name, "0", ...args]);

class JobError extends Error {}

// Yields each chunk of the job, from its first to its last.
async function* chunks(redis) {
  const asBytes = { typeMapping: { [RESP_TYPES.BLOB_STRING]: Buffer } };
  for (let cursor = "0-0", over = false; ; ) {
    const read = ["XREAD", "BLOCK", "2000", "STREAMS", `tokenspool:stream:${id}`, cursor];
    const reply = await redis.sendCommand(read, asBytes);
    if (!reply && over) throw new JobError(`job ${id} is unknown, or has lost its chunks`);
    over = !reply && ["done", "unknown"].includes(await call(redis, "tokenspool_status", id));
    for (const [entry, [, bytes]] of reply?.[0][1] ?? []) {
      const chunk = decode(bytes);
      if (chunk.error) throw new JobError(`${chunk.error.code}: ${chunk.error.message}`);
      cursor = entry.toString();
      yield chunk;
      if (chunk.finish_reason) return;
    }
  }
}

// Yields the text that follows `seen`. If Redis has lost chunks, it may now hold the same text in
// other chunks, or another text.
async function* textAfter(redis, seen) {
  const changed = new JobError(`job ${id} now has another text than was read`);
  for await (const { text = "" } of chunks(redis)) {
    if (!seen.startsWith(text.slice(0, seen.length))) throw changed;
    if (text.length > seen.length) yield text.slice(seen.length);
    seen = seen.slice(text.length);
  }
  if (seen) throw changed;
}

let redis = await connect();
await call(redis, "tokenspool_submit", model, id, Buffer.from(encode(job)));

// Read the first text, and hang up as a browser might.
let seen = (await textAfter(redis, "").next()).value ?? "";
process.stdout.write(seen);
redis.destroy();

// The id and the text so far are all that any process needs to go on.
for (let failures = 0; ; ) {
  try {
    redis = await connect();
    console.error(`resuming after ${JSON.stringify(seen)}`);
    for await (const text of textAfter(redis, seen)) {
      process.stdout.write(text);
      [seen, failures] = [seen + text, 0];
    }
    break;
  } catch (error) {
    if (error instanceof JobError || ++failures > 60) throw error;
    if (redis.isOpen) redis.destroy();
    await sleep(500); // Redis may be restarting, or failing over.
  }
}
process.stdout.write("\n");
await call(redis, "tokenspool_release", id);
await redis.close();
