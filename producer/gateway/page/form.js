// The form: its models, its key and its two buttons.

import { Refusal, call, pause } from "./gateway.js";
import { clearReply, showChunk } from "./reply.js";
import { Run } from "./run.js";
import { storedKey, storedRun } from "./storage.js";

const $ = (id) => document.getElementById(id);
let queues = [];
let run = null;
let modeWasChosen = false;
let loads = 0;  // Only the latest load of the models may speak.

const page = {
  show: showChunk,
  say(message, isError = false) {
    $("status").textContent = message;
    $("status").classList.toggle("error", isError);
  },
  ended: () => setRun(null),
  async call(method, path, body) {
    try {
      return await call($("key").value.trim(), method, path, body);
    } catch (error) {
      if (error.code === "invalid_api_key") $("key").parentElement.hidden = false;
      throw error;
    }
  },
};

function setRun(value) {
  run = value;
  $("generate").disabled = Boolean(run);
  $("stop").disabled = !run;
}

// True, false, or null if no worker says.
const hasChatTemplate = () => queues.find(({ model }) => model === $("model").value)?.chat_template;

function suggestMode() {
  if (!modeWasChosen) $("mode").value = hasChatTemplate() === false ? "text" : "chat";
}

async function loadModels() {
  ({ queues } = await page.call("GET", "queues"));
  const chosen = $("model").value;
  const names = new Set([...queues.map(({ model }) => model), ...(run && chosen ? [chosen] : [])]);
  $("model").replaceChildren(...[...names].map((name) => new Option(name, name, false, name === chosen)));
  suggestMode();
  if (!names.size) throw new Refusal("No worker serves a model yet.", "model_not_found", true);
}

async function loadModelsPatiently() {
  for (const load = ++loads; load === loads; await pause()) {
    const error = await loadModels().catch((error) => error);
    if (load === loads && !run) page.say(error?.message ?? "", Boolean(error));
    if (!error?.passing) return;
  }
}

function request() {
  const prompt = $("prompt").value;
  const chat = { messages: [{ role: "user", content: prompt }] };
  return {
    model: $("model").value,
    ...($("mode").value === "chat" ? chat : { prompt }),
    // A worker that is too old to say whether it has a template does not know this field either.
    ...(hasChatTemplate() ? { reasoning: true } : {}),
    temperature: $("temperature").valueAsNumber,
    max_tokens: $("max-tokens").valueAsNumber,
    logprobs: true,
    top_logprobs: 8,
    include: ["token_ids", "pieces", "stop_reason"],
  };
}

function resume(state) {
  const { model, prompt, messages, temperature, max_tokens } = state.request;
  $("model").replaceChildren(new Option(model, model));
  $("prompt").value = prompt ?? messages[0].content;
  $("mode").value = messages ? "chat" : "text";
  $("temperature").value = temperature;
  $("max-tokens").value = max_tokens;
  modeWasChosen = true;
  setRun(new Run(state, page));
  $("stop").disabled = Boolean(state.stopping);
}

$("form").onsubmit = async (event) => {
  event.preventDefault();
  $("generate").disabled = true;
  loads++;
  try {
    if (!$("model").value) await loadModels();
    clearReply();
    setRun(Run.submit(request(), page));
  } catch (error) {
    page.say(error.message, true);
    setRun(null);
  }
};
// The second click of a double click would start another job, if the first has ended already.
$("generate").onclick = ({ detail }) => detail < 2;
$("stop").onclick = () => {
  $("stop").disabled = true;
  run.stop();
};
$("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("generate").click();
};
$("key").onchange = () => {
  storedKey.write($("key").value);
  loadModelsPatiently();
};
$("mode").onchange = () => { modeWasChosen = true; };
$("model").onchange = () => {
  modeWasChosen = false;
  suggestMode();
};

$("key").value = storedKey.read() ?? "";
$("key").parentElement.hidden = !$("key").value;
if (storedRun.read()) resume(storedRun.read());
loadModelsPatiently();
