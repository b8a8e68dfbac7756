// Draws a reply: its thinking, its answer, and the alternatives of the token that is picked.

import { Transcript, bytesOf, textOf } from "./tokens.js";

const $ = (id) => document.getElementById(id);
let transcript = new Transcript();

// Whatever comes from the model goes in through here, and so stays text.
function element(tag, children, probability) {
  const made = document.createElement(tag);
  made.append(...children);
  if (probability !== undefined) made.style.setProperty("--p", probability.toFixed(4));
  return made;
}

const logprobOf = (tokens) => tokens.reduce((sum, token) => sum + token.logprob, 0);

function row(bytes, logprob, isChosen) {
  const text = textOf(bytes).replaceAll(" ", "·").replaceAll("\n", "\\n").replaceAll("\t", "\\t")
    .replace(/\uFFFD+/g, "(part of a character)");
  const cells = [text, `${(100 * Math.exp(logprob)).toFixed(1)}%`].map((each) => element("td", [each]));
  const made = element("tr", cells, Math.exp(logprob));
  made.classList.toggle("chosen", isChosen);
  return made;
}

// What was written, with the probability of all its tokens, among the first one's alternatives.
function alternativesOf(tokens) {
  const [{ id, top }] = tokens;
  const rows = top.map(([, piece, logprob]) => row(bytesOf(piece), logprob, false));
  const chosen = row(tokens.flatMap((token) => bytesOf(token.piece)), logprobOf(tokens), true);
  const rank = top.findIndex(([other]) => other === id);
  rows[rank < 0 ? rows.length : rank] = chosen;
  return element("table", rows);
}

function unpick() {
  $("reply").querySelector(".shown")?.classList.remove("shown");
  $("alternatives").replaceChildren();
  $("panel").hidden = true;
}

function draw({ text, tokens }) {
  if (!tokens.length) return text;
  // A line break has no width, so an empty <i> before it draws a mark.
  const parts = text.split(/(\n)/).flatMap((part) => part === "\n" ? [element("i", []), part] : [part]);
  const span = element("span", parts, Math.exp(logprobOf(tokens)));
  const pick = () => {
    if (span.classList.contains("shown")) return;
    unpick();
    span.classList.add("shown");
    $("alternatives").append(alternativesOf(tokens));
    $("panel").hidden = false;
  };
  span.tabIndex = 0;
  // Scrolling must pick nothing: not by the finger that swipes, nor under a mouse that lies still.
  span.onpointermove = ({ pointerType }) => { if (pointerType === "mouse") pick(); };
  span.onfocus = () => { if (span.matches(":focus-visible")) pick(); };
  span.onclick = () => {
    pick();
    span.scrollIntoView({ block: "nearest" });
  };
  return span;
}

export function showChunk(chunk) {
  const { thinking, answer, end } = transcript.read(chunk);
  if (thinking.length) $("thinking").hidden = false;
  for (const span of thinking) $("thoughts").append(draw(span));
  for (const span of answer) $("output").append(draw(span));
  if (end.length) $("output").appendChild(draw({ text: "", tokens: end })).classList.add("end");
}

export function clearReply() {
  unpick();
  transcript = new Transcript();
  $("thinking").hidden = true;
  $("thoughts").replaceChildren();
  $("output").replaceChildren();
}

$("close").onclick = unpick;
