// The table of a token's alternatives.

import { element } from "./element.js";
import { bytesOf, isInvisible, logprobOf, textOf } from "./tokens.js";

const codePoint = (character) => `U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`;

function label(text) {
  // A mark with no letter is drawn on a dotted circle, as in a dictionary.
  if (/^(?!\p{Default_Ignorable_Code_Point})\p{M}/u.test(text)) text = `\u25CC${text}`;
  if (isInvisible(text)) return [...text].map(codePoint).join(" ");
  return text.replaceAll(" ", "·").replaceAll("\r", "\\r").replaceAll("\n", "\\n").replaceAll("\t", "\\t")
    .replace(/\uFFFD+/g, "(part of a character)");
}

// Rounding must not make the unlikely look impossible, nor the likely certain.
function percentage(probability) {
  if (probability < 0.001) return "<0.1%";
  if (probability > 0.999 && probability < 1) return ">99.9%";
  return `${(100 * probability).toFixed(1)}%`;
}

function row(bytes, logprob, isChosen) {
  const probability = Math.exp(logprob);
  const made = element("tr", [label(textOf(bytes)), percentage(probability)].map((each) => element("td", [each])));
  made.style.setProperty("--p", probability.toFixed(4));
  made.classList.toggle("chosen", isChosen);
  return made;
}

// What was written, with the probability of all its tokens, among the first one's alternatives.
export function alternativesOf(tokens) {
  const [{ id, top }] = tokens;
  const rows = top.map(([, piece, logprob]) => row(bytesOf(piece), logprob, false));
  const chosen = row(tokens.flatMap((token) => bytesOf(token.piece)), logprobOf(tokens), true);
  const rank = top.findIndex(([other]) => other === id);
  rows[rank < 0 ? rows.length : rank] = chosen;
  return element("table", rows);
}
