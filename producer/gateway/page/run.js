// One job, from its submission to its last chunk. It is kept in the tab's session storage
// meanwhile, so that a reload goes on with it, and its reply is kept there afterwards.

import { jobEvents } from "./events.js";
import { Refusal, call, pause } from "./gateway.js";
import { namesOf } from "./models.js";
import { clearReply, showChunk } from "./reply.js";
import { setStatus } from "./status.js";
import { storedReply, storedRun } from "./storage.js";

const SILENT_MS = 2000;  // After this long without a chunk, we ask what the job waits for.
const LOOK = { timeout: 3000 };  // An answer to that question is not worth a long wait.
const MAX_REREADS = 2;

export class Run {
  #state;  // The `request`, whether it is `queued` yet, and whether it is `stopping`.
  #onEnd;
  #ending = new AbortController();
  #chunks = null;  // Those on screen. Null for as long as the reply before is there.
  #after;  // The id of the last event. Only the gateway knows what it means.
  #rereads = 0;
  #connected = false;
  #heardAt = Date.now();

  // `onEnd(failure)` gets the error if the job ended before it had a reply.
  constructor(state, onEnd) {
    this.#state = state;
    this.#onEnd = onEnd;
    this.#store({});
    this.#run().catch((error) => this.#fail(error));
  }

  // The id is ours, so that submitting again only finds the first job.
  static submit(fields, onEnd) {
    const id = `page-${crypto.getRandomValues(new BigUint64Array(2)).join("-")}`;
    return new Run({ request: { ...fields, id } }, onEnd);
  }

  stop() {
    this.#store({ stopping: true });
    this.#say("Stopping…");
    if (this.#state.queued) this.#look();
  }

  get #ended() {
    return this.#ending.signal.aborted;
  }

  async #run() {
    this.#say(this.#state.queued ? "Reconnecting…" : "Sending…");
    while (!this.#state.queued) await this.#send();
    await Promise.all([this.#follow(), this.#watch()]);
  }

  // After a timeout the job may be queued or not, so the caller sends it again.
  async #send() {
    try {
      await call("POST", "jobs", { body: this.#state.request });
      this.#store({ queued: true });
    } catch (error) {
      if (error.code !== "timeout") throw error;
      this.#complain(error);
    }
  }

  // Reads the job's events, and connects again whenever the stream breaks.
  async #follow() {
    for (; !this.#ended; await pause()) {
      try {
        for await (const event of jobEvents(this.#state.request.id, this.#after, this.#ending.signal)) {
          if (this.#ended) return;
          this.#connected = true;
          this.#report("Generating…");
          if (event !== "open") this.#hear(event);
        }
      } catch (error) {
        if (!(error instanceof Refusal)) throw error;
        if (error.code === "output_changed") this.#reread(error);
        else this.#complain(error);
      }
      this.#connected = false;
    }
  }

  #hear({ id, chunk }) {
    const { error, finish_reason: reason, completion_tokens: count } = chunk;
    const failure = error && new Refusal(error.message, error.code);
    if (failure?.code === "output_changed") throw failure;
    [this.#after, this.#heardAt] = [id, Date.now()];
    if (!failure || count) {
      if (!this.#chunks) this.#clear();
      this.#chunks.push(chunk);
      showChunk(chunk);
    }
    if (failure) this.#fail(failure);
    else if (reason) this.#end({ text: `${count} ${count === 1 ? "token" : "tokens"}, ended by: ${reason}` });
  }

  // Redis lost chunks that are on screen, and the worker has made others in their place.
  #reread(error) {
    this.#clear();
    this.#after = undefined;
    if (++this.#rereads > MAX_REREADS) this.#fail(error);
    else this.#report("Reading the reply again…");
  }

  #clear() {
    this.#chunks = [];
    clearReply();
    storedReply.write(null);
    setStatus({ closing: null });
  }

  async #watch() {
    for (; !this.#ended; await pause()) {
      if (this.#state.stopping || Date.now() - this.#heardAt > SILENT_MS) await this.#look();
    }
  }

  // Cancels the job if it is to stop, and otherwise says what it waits for.
  async #look() {
    const { request: { id, model }, stopping } = this.#state;
    const heardAt = this.#heardAt;
    try {
      const { status } = await call(stopping ? "DELETE" : "GET", `jobs/${id}`, LOOK);
      if (stopping || status === "done") return;
      const { queues } = await call("GET", "queues", LOOK);
      if (!this.#connected || heardAt !== this.#heardAt) return;
      if (!queues.some((queue) => namesOf(queue).includes(model) && queue.workers)) {
        this.#report(`Waiting for a worker: none serves ${model} just now.`);
      } else {
        this.#report(status === "queued" ? "Waiting in the queue…" : "Waiting for the next token…");
      }
    } catch (error) {
      if (stopping || heardAt === this.#heardAt) this.#complain(error);
    }
  }

  // Says why a call failed. The run goes on trying, unless that is no use.
  #complain({ message, code, passing }) {
    const cause = message.replace(/\.?$/, ".");
    if (code === "job_not_found") {
      this.#fail(new Refusal("The job is gone: it expired, or Redis lost it.", code));
    } else if (this.#state.stopping) {
      // Both buttons are disabled now, so the run must not wait for what may never pass.
      if (!passing) this.#fail(new Refusal(`The job could not be stopped. ${cause}`, code));
      else if (code === "unreachable") this.#say("Stopping, as soon as the gateway is back…");
      else this.#say(`${cause} Stopping, as soon as it is back…`, true);
    } else if (code === "unreachable") {
      this.#say("Reconnecting…");
    } else if (code === "invalid_api_key") {
      this.#say("The gateway now refuses this API key. Type the right one to go on.", true);
    } else {
      this.#say(`${cause} Trying again…`, true);
    }
  }

  #report(progress) {
    if (!this.#state.stopping) this.#say(progress);
  }

  #say(text, isError = false) {
    if (!this.#ended) setStatus({ progress: { text, isError } });
  }

  #store(changes) {
    storedRun.write(Object.assign(this.#state, changes));
  }

  #fail(error) {
    this.#end({ text: error.message, isError: true }, error);
  }

  #end(closing, failure) {
    if (this.#ended) return;
    this.#ending.abort();
    const chunks = this.#chunks;
    const kept = !chunks || storedReply.write({ request: this.#state.request, chunks, closing });
    // A reply that is too long for the storage stays there as a run, which a reload reads again.
    if (kept) storedRun.write(null);
    setStatus({ progress: null, ...(chunks ? { closing, notice: null } : { notice: closing }) });
    this.#onEnd(chunks ? undefined : failure);
  }
}
