// The form: what it sends, its two buttons, and what it shows again after a reload.

import { chosenImages, showImages } from "./images.js";
import { chooseModel, hasChatTemplate, requireModels, watchModels } from "./models.js";
import { showChunk } from "./reply.js";
import { Run } from "./run.js";
import { setStatus } from "./status.js";
import { storedReply, storedRun } from "./storage.js";

const $ = (id) => document.getElementById(id);
let run = null;

function setRun(value) {
  run = value;
  $("generate").disabled = Boolean(run);
  $("stop").disabled = !run;
}

function onEnd(failure) {
  setRun(null);
  // The list of models may be out of date, and the cause may pass.
  if (failure) watchModels({ keepNotice: true });
}

function request() {
  const prompt = $("prompt").value;
  const images = chosenImages().map((url) => ({ type: "image_url", image_url: { url } }));
  const content = images.length ? [...images, { type: "text", text: prompt }] : prompt;
  const chat = { messages: [{ role: "user", content }] };
  return {
    model: $("model").value,
    ...($("mode").value === "chat" || images.length ? chat : { prompt }),
    // A worker that is too old to say whether it has a template does not know this field either.
    ...(hasChatTemplate() ? { reasoning: true } : {}),
    temperature: $("temperature").valueAsNumber,
    max_tokens: $("max-tokens").valueAsNumber,
    logprobs: true,
    top_logprobs: 8,
    include: ["token_ids", "pieces", "stop_reason"],
  };
}

function fillIn({ model, prompt, messages, temperature, max_tokens }) {
  chooseModel(model, messages ? "chat" : "text");
  const content = prompt ?? messages[0].content;
  const parts = Array.isArray(content) ? content : [{ text: content }];
  $("prompt").value = parts.at(-1).text;
  showImages(parts.slice(0, -1).map(({ image_url }) => image_url.url));
  $("temperature").value = temperature;
  $("max-tokens").value = max_tokens;
}

function restore() {
  const [reply, state] = [storedReply.read(), storedRun.read()];
  if (reply) {
    fillIn(reply.request);
    reply.chunks.forEach(showChunk);
    setStatus({ closing: reply.closing });
  }
  if (state) {
    fillIn(state.request);
    setRun(new Run(state, onEnd));
    $("stop").disabled = Boolean(state.stopping);
  }
}

$("form").onsubmit = async (event) => {
  event.preventDefault();
  $("generate").disabled = true;
  setStatus({ progress: { text: "Sending…" }, notice: null });
  try {
    await requireModels();
    setRun(Run.submit(request(), onEnd));
  } catch (error) {
    setStatus({ progress: null, notice: { text: error.message, isError: true } });
    setRun(null);
    watchModels();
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
$("key").onchange = () => watchModels();

restore();
watchModels();
