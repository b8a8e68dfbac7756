// One job, from its submission to its last chunk. It is kept in the tab's session storage
// meanwhile, so that a reload goes on with it.

import { follow, pause } from "./gateway.js";
import { storedRun } from "./storage.js";

const SILENT_MS = 2000;  // After this long without a chunk, we ask what the job waits for.

export class Run {
  #state;  // The `request`; once it is queued, its `events` URL; and whether it is `stopping`.
  #page;
  #ended = false;
  #connected = false;
  #heardAt = Date.now();
  #unfollow;

  // `page` has `call(method, path, body)`, `show(chunk)`, `say(message, isError)` and `ended()`.
  constructor(state, page) {
    this.#state = state;
    this.#page = page;
    this.#store({});
    this.#run().catch((error) => this.#end(error.message, true));
  }

  // The id is ours, so that submitting again after a reload only finds the first job.
  static submit(fields, page) {
    const id = `page-${crypto.getRandomValues(new BigUint64Array(2)).join("-")}`;
    return new Run({ request: { ...fields, id } }, page);
  }

  stop() {
    this.#store({ stopping: true });
    this.#say("Stopping…");
    if (this.#state.events) this.#look();
  }

  async #run() {
    if (!this.#state.events) {
      this.#say("Sending…");
      this.#store({ events: (await this.#page.call("POST", "jobs", this.#state.request)).events });
    }
    this.#unfollow = follow(this.#state.events, (chunk) => this.#hear(chunk), (connected) => {
      this.#connected = connected;
      this.#report(connected ? "Generating…" : "Reconnecting…");
    });
    for (; !this.#ended; await pause()) {
      if (this.#state.stopping || Date.now() - this.#heardAt > SILENT_MS) await this.#look();
    }
  }

  #hear(chunk) {
    this.#heardAt = Date.now();
    this.#page.show(chunk);
    const count = chunk.completion_tokens;
    if (chunk.error) this.#end(chunk.error.message, true);
    else if (chunk.finish_reason) this.#end(`${count} ${count === 1 ? "token" : "tokens"}, ended by: ${chunk.finish_reason}`);
    else this.#report("Generating…");
  }

  // Cancels the job if it is to stop, and otherwise says what it waits for.
  async #look() {
    const { request: { id, model }, stopping } = this.#state;
    const heardAt = this.#heardAt;
    try {
      const { status } = await this.#page.call(stopping ? "DELETE" : "GET", `jobs/${id}`);
      if (stopping || status === "done") return;
      const { queues } = await this.#page.call("GET", "queues");
      if (!this.#connected || heardAt !== this.#heardAt) return;
      if (!queues.some((queue) => queue.model === model && queue.workers)) {
        this.#report(`Waiting for a worker: none serves ${model} just now.`);
      } else {
        this.#report(status === "queued" ? "Waiting in the queue…" : "Waiting for the next token…");
      }
    } catch (error) {
      if (error.code === "job_not_found") this.#end("The job is gone: it expired, or Redis lost it.", true);
      else if (!error.passing) this.#say(error.message, true);
      else if (this.#state.stopping) this.#say("Stopping, as soon as the gateway is back…");
    }
  }

  #report(progress) {
    if (!this.#state.stopping) this.#say(progress);
  }

  #say(message, isError) {
    if (!this.#ended) this.#page.say(message, isError);
  }

  #store(changes) {
    storedRun.write(Object.assign(this.#state, changes));
  }

  #end(message, isError = false) {
    if (this.#ended) return;
    this.#say(message, isError);
    this.#ended = true;
    this.#unfollow?.();
    storedRun.write(null);
    this.#page.ended();
  }
}
