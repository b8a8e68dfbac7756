// The page at /fleet: it asks how things stand every two seconds, and lets an admin act on that.

import { call } from "./gateway.js";
import { Table } from "./table.js";

const REFRESH_MS = 2000;
const JOBS_SHOWN = 20;

const $ = (id) => document.getElementById(id);
const tables = {
  queues: new Table("queues", "No model has a worker or a job."),
  workers: new Table("workers", "No worker is running."),
  tenants: new Table("tenants", ""),
  failures: new Table("failures", "No job has failed lately."),
  jobs: new Table("jobs", "No job is queued or running."),
};
let refreshes = 0;  // Only the latest may draw.
let outcome = { text: "" };  // Of the last action.

const sum = (values) => values.reduce((total, value) => total + value, 0);
const digits = (value) => Math.round(value).toLocaleString("en");
const count = (value, limit) => ({ figure: limit ? `${digits(value)} of ${digits(limit)}` : digits(value) });

function duration(seconds) {
  if (seconds === null) return "";
  const [unit, size] = [["h", 3600], ["min", 60]].find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return { figure: `${(seconds / size).toFixed(seconds < 10 ? 1 : 0)} ${unit}` };
}

function say({ text, isError = false }) {
  if ($("status").textContent !== text) $("status").textContent = text;
  $("status").classList.toggle("error", isError);
}

// With a `question`, it asks first.
function action(label, method, path, question) {
  async function run() {
    if (question && !confirm(question)) return;
    outcome = await call(method, path, { timeout: 300_000 }).then(
      (answer) => ({ text: inWords(answer, method), isError: answer.refused > 0 }),
      (error) => ({ text: error.message, isError: true }),
    );
    await refresh();
  }
  return { label, run };
}

function inWords({ id, status, cancelled, retried, refused, cause }, method) {
  if (cancelled !== undefined) return `Jobs cancelled: ${digits(cancelled)}.`;
  if (refused) return `Jobs retried: ${digits(retried)}. Left as failed: ${digits(refused)}, since ${cause}.`;
  if (retried !== undefined) return `Jobs retried: ${digits(retried)}.`;
  if (method === "POST") return `${id} is queued again.`;
  return status === "done" ? `${id} had already ended.` : `${id} is cancelled.`;
}

// A browser would read the ids "." and ".." as steps in a path, however they are escaped.
const jobPath = (id) => (/^\.\.?$/.test(id) ? null : `jobs/${encodeURIComponent(id)}`);

function queueRow({ model, queued, oldest, running, resuming, workers }) {
  const shares = Object.entries(queued).filter(([, jobs]) => jobs).map(([name, jobs]) => `${digits(jobs)} ${name}`);
  const cells = {
    "Model": model,
    "Queued": [...shares, ...(resuming ? [`${digits(resuming)} to take over`] : [])].join(", ") || "0",
    "Longest wait": duration(oldest),
    "Running": count(running),
    "Workers": count(workers.filter((worker) => worker.ready).length),
    "Tokens a second": count(sum(workers.map((worker) => worker.tokens_per_second))),
  };
  return { key: model, cells };
}

function workerRow(model, { name, ready, seconds, running, max_jobs, kv_use, tokens_per_second, wait }) {
  const loaded = seconds === undefined;
  const cells = {
    "Worker": name,
    "Model": model,
    "State": loaded ? (ready ? "ready" : "not ready") : `loading, for ${duration(seconds).figure}`,
    "Jobs": loaded ? count(running, max_jobs) : "",
    "KV cache": loaded ? `${digits(100 * kv_use)}%` : "",
    "Tokens a second": loaded ? count(tokens_per_second) : "",
    "Recent wait": loaded ? duration(wait) : "",
  };
  return { key: name, cells };
}

function tenantRow({ tenant, jobs, max_jobs, tokens_today, tokens_per_day, priority }, admin) {
  const cells = {
    "Tenant": tenant,
    "Unfinished jobs": count(jobs, max_jobs),
    "Tokens today": count(tokens_today, tokens_per_day),
    "Highest priority": priority,
  };
  const question = `Cancel every job and batch of ${tenant}?`;
  return { key: tenant, cells, action: admin && jobs && action("Cancel all", "DELETE", `jobs?tenant=${tenant}`, question) };
}

// Only a job that Redis still has comes with its message, and can be retried.
function failureRow({ id, model, tenant, code, message, age, time }, admin) {
  const error = message === undefined ? code : `${code}: ${message}`;
  const cells = { "Job": id, "Model": model, "Tenant": tenant, "Ago": duration(age), "Error": error };
  const path = admin && message !== undefined && jobPath(id);
  return { key: `${time} ${id}`, cells, action: path && action("Retry", "POST", `${path}/retry`) };
}

function jobRow({ id, model, tenant, group, priority, state, age }, admin) {
  const cells = {
    "Job": id, "Model": model, "Tenant": tenant, "Group": group,
    "Priority": priority, "State": state, "Age": duration(age),
  };
  return { key: id, cells, action: admin && jobPath(id) && action("Cancel", "DELETE", jobPath(id)) };
}

function draw({ admin, queues, tenants, failures }, jobs) {
  // A tenant is told only which of its models are served.
  const served = ({ model, workers }) => ({ key: model, cells: { "Model": model, "Workers": count(workers) } });
  const workersOf = ({ model, workers, loading }) => [...workers, ...loading].map((each) => workerRow(model, each));
  tables.queues.show(queues.map(admin ? queueRow : served));
  tables.workers.show(admin ? queues.flatMap(workersOf) : []);
  tables.tenants.show(tenants.map((tenant) => tenantRow(tenant, admin)));
  tables.failures.show(failures.map((failure) => failureRow(failure, admin)));
  tables.jobs.show(jobs.filter(({ state }) => state !== "failed").map((job) => jobRow(job, admin)));
  $("workers").parentElement.hidden = !admin;
  $("tenants").parentElement.hidden = !tenants.length;
  $("retry-all").hidden = !(admin && failures.some(({ message }) => message !== undefined));
}

async function refresh() {
  const turn = ++refreshes;
  const answers = await Promise.all([call("GET", "fleet/state"), call("GET", `jobs?limit=${JOBS_SHOWN}`)]).catch((error) => error);
  if (turn !== refreshes) return;
  const failed = answers instanceof Error;
  if (!failed) draw(answers[0], answers[1].jobs);
  if (!failed || answers.code === "invalid_api_key") $("fleet").hidden = failed;
  $("fleet").classList.toggle("stale", failed);
  say(failed ? { text: answers.message, isError: true } : outcome);
}

$("retry-all").onclick = action("", "POST", "jobs/retry", "Run every failed job again?").run;
$("key").addEventListener("input", () => {
  outcome = { text: "" };
  refresh();
});
for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resume) => setTimeout(resume, REFRESH_MS));
}
