// Draws a reply: its thinking and its answer, as spans that are shaded by probability.

import { element } from "./element.js";
import { closePanel, makePickable, refreshPanel } from "./panel.js";
import { Transcript, isInvisible, joined, logprobOf } from "./tokens.js";

const $ = (id) => document.getElementById(id);
const spans = new WeakMap();  // The span that each node shows.
let transcript = new Transcript();

function fill(node, { text, tokens }) {
  spans.set(node, { text, tokens });
  // A line break has no width, so an empty <i> before it draws a mark.
  node.replaceChildren(...text.split(/(\r?\n)/).flatMap((part, at) => at % 2 ? [element("i", []), part] : [part]));
  node.style.setProperty("--p", Math.exp(logprobOf(tokens)).toFixed(4));
  node.classList.toggle("invisible", isInvisible(text));
}

function draw(span) {
  if (!span.tokens.length) return span.text;
  const node = element("span", []);
  fill(node, span);
  makePickable(node, () => spans.get(node).tokens);
  return node;
}

// A span that continues a grapheme goes into the last node, which an earlier chunk may have drawn.
function append(parent, span) {
  const node = parent.lastChild;
  const whole = spans.has(node) && joined(spans.get(node), span);
  if (whole) {
    fill(node, whole);
    refreshPanel(node);
  } else {
    parent.append(draw(span));
  }
}

export function showChunk(chunk) {
  const { thinking, answer, end } = transcript.read(chunk);
  if (thinking.length) $("thinking").hidden = false;
  for (const span of thinking) append($("thoughts"), span);
  for (const span of answer) append($("output"), span);
  if (end.length) $("output").appendChild(draw({ text: "", tokens: end })).classList.add("end");
}

export function clearReply() {
  closePanel();
  transcript = new Transcript();
  $("thinking").hidden = true;
  $("thoughts").replaceChildren();
  $("output").replaceChildren();
}
