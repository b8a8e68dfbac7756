// The list of models, and whether the prompt goes to the chosen one as a chat or as text.

import { Refusal, call, pause } from "./gateway.js";
import { offerImages } from "./images.js";
import { setStatus } from "./status.js";

const $ = (id) => document.getElementById(id);
let queues = [];
let modeChosenFor = null;  // The model for which the user has chosen how to send.
let watches = 0;  // Only the latest watch may speak.

// A model's own name, and then those of its adapters.
export const namesOf = ({ model, adapters }) => [model, ...(adapters ?? []).map((name) => `${model}:${name}`)];
const chosenQueue = () => queues.find((queue) => namesOf(queue).includes($("model").value));

// True, false, or null if no worker says.
export const hasChatTemplate = () => chosenQueue()?.chat_template;

export function chooseModel(model, mode) {
  $("model").replaceChildren(new Option(model, model));
  $("mode").value = mode;
  modeChosenFor = model;
}

function suggestMode() {
  offerImages(Boolean(chosenQueue()?.images));
  if (modeChosenFor === "") modeChosenFor = $("model").value;  // Chosen before there was a model.
  if (modeChosenFor !== $("model").value) $("mode").value = hasChatTemplate() === false ? "text" : "chat";
}

async function loadModels() {
  queues = (await call("GET", "queues")).queues.filter(({ kind }) => (kind ?? "generate") === "generate");
  if (!queues.length) throw new Refusal("No worker serves a model yet.", "model_not_found", true);
  const chosen = $("model").value;
  $("model").replaceChildren(...queues.flatMap(namesOf).map((model) => new Option(model, model, false, model === chosen)));
  suggestMode();
}

// Returns once there is a model to send to, or throws why there is none.
export async function requireModels() {
  watches++;
  if (!queues.length) await loadModels();
}

// Loads the models until that works, and meanwhile says why it does not. Then it takes the notice
// down. With `keepNotice`, the notice that is up stays for as long as nothing changes.
export async function watchModels({ keepNotice = false } = {}) {
  let first;
  for (const watch = ++watches; watch === watches; await pause()) {
    const error = await loadModels().catch((error) => error);
    if (watch !== watches) return;
    first ??= { code: error?.code };
    keepNotice &&= error?.code === first.code;
    if (!keepNotice) setStatus({ notice: error ? { text: error.message, isError: true } : null });
    if (!error?.passing) return;
  }
}

$("mode").onchange = () => { modeChosenFor = $("model").value; };
$("model").onchange = suggestMode;
