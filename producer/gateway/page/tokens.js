// From a job's chunks to spans: pieces of its text, each with the tokens that wrote it.

const encoder = new TextEncoder();
const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
const graphemes = new Intl.Segmenter(undefined, { granularity: "grapheme" });

// In JSON, a piece has its backslashes doubled, and \xNN for each byte that is not UTF-8.
export function bytesOf(piece) {
  return piece.split(/\\(\\|x[0-9a-f]{2})/).flatMap((part, index) =>
    index % 2 && part !== "\\" ? [parseInt(part.slice(1), 16)] : [...encoder.encode(part)]);
}

export const textOf = (bytes) => decoder.decode(new Uint8Array(bytes));

export const logprobOf = (tokens) => tokens.reduce((sum, token) => sum + token.logprob, 0);

// Whether the text may take no room: marks with no letter, zero-width spaces, control characters.
export const isInvisible = (text) => /^(?:(?![\n\t])[\p{Mn}\p{Me}\p{Cc}\p{Default_Ignorable_Code_Point}\p{Zl}\p{Zp}])+$/u.test(text);

function endsInMidCharacter(bytes) {
  const streaming = new TextDecoder();
  streaming.decode(new Uint8Array(bytes), { stream: true });
  return streaming.decode() !== "";
}

// Tokens that share a character share a span.
function spansOf(tokens) {
  const spans = [];
  let first = 0, bytes = [];
  for (const [at, token] of tokens.entries()) {
    bytes.push(...bytesOf(token.piece));
    if (at < tokens.length - 1 && endsInMidCharacter(bytes)) continue;
    spans.push({ text: textOf(bytes), tokens: tokens.slice(first, at + 1) });
    [first, bytes] = [at + 1, []];
  }
  return spans;
}

// The two spans as one, if `next` begins inside the grapheme that ends `last`, as a skin tone or a
// vowel sign does. Otherwise null. Such a span has no width of its own, so it could not be picked.
export function joined(last, next) {
  const text = last.text + next.text;
  if (graphemes.segment(text).containing(last.text.length).index === last.text.length) return null;
  // A token whose text came in two chunks is in both spans.
  return { text, tokens: [...new Set([...last.tokens, ...next.tokens])] };
}

export class Transcript {
  #unplaced = [];  // Spans whose text has not been in a chunk's `reasoning` or `text` yet.

  // The chunk's spans of `thinking` and of the `answer`, and the tokens that are its `end`.
  read(chunk) {
    const tokens = (chunk.pieces ?? []).map((piece, at) =>
      ({ id: chunk.token_ids[at], piece, logprob: chunk.logprobs[at], top: chunk.top_logprobs[at] }));
    const end = chunk.stop_reason === "eos" ? tokens.splice(-1) : [];
    this.#unplaced = this.#unplaced.concat(spansOf(tokens));
    return { thinking: this.#place(chunk.reasoning ?? ""), answer: this.#place(chunk.text ?? ""), end };
  }

  // Spans that add up to exactly `text`. The worker leaves markup such as <think> out of it, and
  // the white space around that, so a span that does not continue the text is passed over.
  #place(text) {
    const placed = [];
    let used = 0;
    for (let at = 0; text && at < this.#unplaced.length; at++) {
      const { text: written, tokens } = this.#unplaced[at];
      const fit = [written, written.trimStart()].find((each) =>
        each && (text.startsWith(each) || each.startsWith(text)));
      if (!fit) continue;
      placed.push({ text: fit.slice(0, text.length), tokens });
      this.#unplaced[at].text = fit.slice(text.length);  // The next chunk may have the rest.
      [text, used] = [text.slice(fit.length), at];
    }
    this.#unplaced.splice(0, used);
    return text ? [...placed, { text, tokens: [] }] : placed;
  }
}
