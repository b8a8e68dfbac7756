"""A job's prompt and candidates as token ids."""

from concurrent.futures import CancelledError
from functools import cached_property
from threading import Event
from typing import Any, NamedTuple

from transformers import TokenizersBackend

from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.job import Job
from tokenspool.worker.text.prompts.candidates import Continuation, continuations
from tokenspool.worker.text.prompts.chat import ChatTemplate


class Prompt(NamedTuple):
    ids: list[int]
    text: str | None  # As sent or rendered. Ids are decoded only for `echo`.
    shared: int = 0  # How many of `ids` come before every candidate.
    candidates: tuple[list[int], ...] = ()


def adds_special_tokens(job: Job) -> bool:
    """A chat template writes its own BOS."""
    return job.messages is None and job.add_special_tokens


class PromptEncoder:
    def __init__(
        self,
        tokenizer: Any,
        format: int,
        eos_ids: list[int],
        vocabulary: int,
        context: int,
        longest_piece: int,
    ) -> None:
        self._tokenizer, self._eos_ids = tokenizer, eos_ids
        self._vocabulary, self._context, self._longest_piece = vocabulary, context, longest_piece
        self._chat = ChatTemplate(tokenizer, format)
        # transformers' wrapper takes longer than tokenizing a short prompt does, and adds nothing
        # unless a model has changed it, as Code Llama has for infilling.
        self._unwrapped = all(
            getattr(type(tokenizer), method) is getattr(TokenizersBackend, method)
            for method in ("__call__", "_encode_plus")
        )
        tokenizer("")  # This turns off any truncation or padding that its files ask for.

    def text_of(self, job: Job, submitted: float) -> str | None:
        """What there is to tokenize."""
        if job.prompt_token_ids is not None:
            return None
        text = self._chat.render(job, submitted) if job.prompt is None else job.prompt
        self._check_length(text)
        return text

    def tokenize(self, texts: list[str], special: bool) -> list[list[int]]:
        """On a host with cores to spare, the texts are shared among them."""
        if self._unwrapped:
            backend = self._tokenizer.backend_tokenizer
            return [e.ids for e in backend.encode_batch_fast(texts, add_special_tokens=special)]
        return [
            self._tokenizer(t, add_special_tokens=special, verbose=False).input_ids for t in texts
        ]

    def __call__(
        self, job: Job, text: str | None, ids: list[int] | None, cancelled: Event
    ) -> Prompt:
        """Given `text_of` the job, and its tokens if they are known already."""
        chat = job.messages is not None
        if text is None:
            ids = job.prompt_token_ids or []
            self._check(ids, "prompt_token_ids", "the prompt")
            text = self._decode(ids) if job.echo else None
        else:
            ids = (ids or self.tokenize([text], adds_special_tokens(job))[0]) if text else []
            self._check(ids, "messages" if chat else "prompt", "the prompt")
        if job.stop_token_ids or job.logit_bias:
            self._check_ids(job.stop_token_ids, "stop_token_ids")
            self._check_ids([*job.logit_bias], "logit_bias")
        if job.candidates is None:
            return Prompt(ids, text)

        wholes = self._continuations(job, text, ids, cancelled)
        shared = min(each.kept for each in wholes)
        if not shared:
            raise InvalidJob('the "candidates" merge with the whole prompt into one token')
        ending = [self._end_of_turn] if job.candidate_eos else []
        candidates = tuple(ids[shared : each.kept] + each.ids + ending for each in wholes)
        for each in candidates:
            if not each:
                raise InvalidJob('one of the "candidates" has no tokens')
            if (length := shared + len(each)) > self._context:
                raise self._too_long("the prompt with a candidate", str(length))
            self._check_ids(each, "candidates")
        return Prompt(ids, text, shared, candidates)

    def _continuations(
        self, job: Job, text: str | None, ids: list[int], cancelled: Event
    ) -> list[Continuation]:
        def tokenize(texts: list[str]) -> list[list[int]]:
            if cancelled.is_set():
                raise CancelledError
            return self.tokenize(texts, adds_special_tokens(job))

        assert job.candidates
        strings = [each for each in job.candidates if isinstance(each, str)]
        if not strings:
            return [
                Continuation(len(ids), each) for each in job.candidates if isinstance(each, list)
            ]
        assert text
        self._check_length(text + max(strings, key=len))
        return continuations(text, ids, strings, tokenize)

    def _check_length(self, text: str) -> None:
        # Tokenizing megabytes takes seconds, so what cannot possibly fit is refused unread.
        if (fewest := len(text) // self._longest_piece) > self._context:
            raise self._too_long("the prompt", f"at least {fewest}")

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _check(self, ids: list[int], field: str, what: str) -> None:
        if not ids:
            raise InvalidJob(f'"{field}" is empty')
        if len(ids) > self._context:
            raise self._too_long(what, str(len(ids)))
        self._check_ids(ids, field)

    def _check_ids(self, ids: list[int], field: str) -> None:
        if (highest := max(ids, default=0)) >= self._vocabulary:
            last = self._vocabulary - 1
            raise InvalidJob(f'"{field}" has token id {highest}; the vocabulary ends at {last}')

    def _too_long(self, what: str, tokens: str) -> InvalidJob:
        message = f"{what} has {tokens} tokens; the model's context holds {self._context}"
        return InvalidJob(message, "prompt_too_long")

    @cached_property
    def _end_of_turn(self) -> int:
        """Of several EOS ids, the one that the chat template puts after an answer."""
        if not self._eos_ids:
            raise InvalidJob('"candidate_eos" needs a model with an EOS token')
        if self._tokenizer.chat_template:
            turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "ANSWER"}]
            rendered = self._tokenizer.apply_chat_template(turns, tokenize=False)
            after = self._tokenizer.encode(rendered.split("ANSWER")[-1], add_special_tokens=False)
            return next((id for id in after if id in self._eos_ids), self._eos_ids[0])
        return self._eos_ids[0]
