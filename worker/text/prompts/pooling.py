"""The texts of an embed or a rerank job as token ids, as sentence-transformers makes them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tokenizers import normalizers

from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.pooling import EmbedJob, RerankJob
from tokenspool.worker.tokens import Text, shared_length

# Of a text that has this many characters for each token that fits, the start is tried first.
LONG_TOKEN = 32
LONG_WORD = 2**16  # If that start has no space, as in Chinese, it is this many characters longer.


class TextEncoder:
    def __init__(
        self,
        tokenizer: Any,
        context: int,
        *,
        prompts: dict[str, str],
        default_prompt: str,
        pools_prompt: bool,
        lower_case: bool,
        as_chat: bool,
    ) -> None:
        self._tokenizer, self._context, self._as_chat = tokenizer, context, as_chat
        self._prompts, self._default_prompt, self._pools_prompt = (
            prompts,
            default_prompt,
            pools_prompt,
        )
        self._backend = backend = tokenizer.backend_tokenizer
        backend.no_padding()
        backend.no_truncation()
        if lower_case:
            steps = [normalizers.Lowercase(), *filter(None, [backend.normalizer])]
            backend.normalizer = normalizers.Sequence(steps)
        self._keeps_end = tokenizer.truncation_side == "left"
        self._has_types = "token_type_ids" in tokenizer.model_input_names
        self._single, self._pair = self._template("a"), self._template("a", "b")

    def of_embed(self, job: EmbedJob) -> list[Text | InvalidJob]:
        prompt = self._prompt(job.prompt_name)
        texts = job.inputs or [job.input or ""]
        if self._as_chat:
            return [self._of_chat(prompt, text, job.truncate) for text in texts]
        [(before, _, _), (after, _, _)], unpooled = self._single, self._unpooled(prompt)
        room = self._context - len(before) - len(after)
        return [
            self._too_long("the text")
            if len(ids) > room and not job.truncate
            else Text(whole, unpooled=unpooled)
            if (whole := [*before, *self._cut(ids, room), *after])
            else InvalidJob("the text has no tokens, and this model adds none of its own")
            for ids in self._tokens([prompt + text for text in texts])
        ]

    def of_rerank(self, job: RerankJob) -> list[Text]:
        """Raises InvalidJob, since a ranking with a document missing would mislead."""
        query, texts = self._default_prompt + job.query, []
        [query_ids], room = (
            self._tokens([query]),
            self._context - sum(len(each[0]) for each in self._pair),
        )
        for index, (document, ids) in enumerate(
            zip(job.documents, self._tokens(job.documents), strict=True)
        ):
            if len(query_ids) + len(ids) > room and not job.truncate:
                raise self._too_long(f'"documents"[{index}], with the query,')
            kept = _longest_first(len(query_ids), len(ids), room)
            halves, joined, types = [*map(self._cut, (query_ids, ids), kept), []], [], []
            for (specials, their_types, type), half in zip(self._pair, halves, strict=True):
                joined += [*specials, *half]
                types += [*their_types, *[type] * len(half)]
            texts.append(Text(joined, types if self._has_types else (), pair=(query, document)))
        return texts

    def as_sent(self, text: Text) -> Text:
        """With its `pair` cut as its ids were, for a server that tokenizes the pair itself."""
        if not text.pair or len(text.ids) < self._context:
            return text
        encodings = self._encodings(text.pair, self._backend.encode_batch)
        room = self._context - sum(len(each[0]) for each in self._pair)
        kept = _longest_first(len(encodings[0]), len(encodings[1]), room)
        ends = [
            each.offsets[count - 1][1] if count else 0
            for each, count in zip(encodings, kept, strict=True)
        ]
        return text._replace(pair=[half[:end] for half, end in zip(text.pair, ends, strict=True)])

    def _template(self, *probes: str) -> list[tuple[list[int], list[int], int]]:
        """Before each text, and at the end: the special tokens, their types, and the text's."""
        encoding = self._backend.encode(*probes)
        parts: list[tuple[list[int], list[int], int]] = [([], [], 0)]
        for id, type, owner in zip(
            encoding.ids, encoding.type_ids, encoding.sequence_ids, strict=True
        ):
            if owner is None:
                parts[-1][0].append(id)
                parts[-1][1].append(type)
            elif owner == len(parts) - 1:
                parts[-1:] = [(*parts[-1][:2], type), ([], [], 0)]
        return parts

    def _tokens(self, texts: Sequence[str]) -> list[list[int]]:
        return [each.ids for each in self._encodings(texts, self._backend.encode_batch_fast)]

    def _encodings(self, texts: Sequence[str], encode: Callable[..., list[Any]]) -> list[Any]:
        """Of a text that is far too long, only enough whole words to fill the context."""
        most, encode = LONG_TOKEN * self._context, partial(encode, add_special_tokens=False)
        starts = [
            text
            if len(text) <= most or self._keeps_end
            else text[:most].rpartition(" ")[0] or text[: most + LONG_WORD]
            for text in texts
        ]
        return [
            own if len(start) == len(text) or len(own) > 2 * self._context else encode([text])[0]
            for text, start, own in zip(texts, starts, encode(starts), strict=True)
        ]

    def _cut(self, ids: list[int], count: int) -> list[int]:
        return ids[max(len(ids) - count, 0) :] if self._keeps_end else ids[:count]

    def _prompt(self, name: str | None) -> str:
        if name is None:
            return self._default_prompt
        if name not in self._prompts:
            raise InvalidJob.about(
                "prompt_name", f"must be one of this model's: {', '.join(self._prompts)}"
            )
        return self._prompts[name]

    def _unpooled(self, prompt: str) -> int:
        if self._pools_prompt or not prompt:
            return 0
        ids = self._backend.encode(prompt).ids
        return len(ids) - (ids[-1] in self._tokenizer.all_special_ids)

    def _of_chat(self, prompt: str, text: str, truncate: bool) -> Text | InvalidJob:
        """The prompt is a system message. A text that is cut keeps the template's closing."""

        def rendered(content: str) -> str:
            messages = [{"role": "system", "content": prompt}] if prompt else []
            messages.append({"role": "user", "content": content})
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False))

        [ids] = self._tokens([rendered(text)])
        if len(ids) <= self._context:
            return Text(ids)
        if not truncate:
            return self._too_long("the text")
        ending, other = (each[::-1] for each in self._tokens([rendered("a"), rendered("b")]))
        closing = ending[: shared_length(ending, other)]
        return Text([*ids[: self._context - len(closing)], *closing[::-1]])

    def _too_long(self, what: str) -> InvalidJob:
        message = (
            f'{what} is over this model\'s {self._context:,} tokens; shorten it, or set "truncate"'
        )
        return InvalidJob(message, "prompt_too_long")


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each half of a pair keeps, if the longer always loses the next."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)
