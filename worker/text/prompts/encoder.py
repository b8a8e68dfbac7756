"""A job's prompt and candidates as token ids."""

from collections.abc import Sequence
from concurrent.futures import CancelledError
from functools import cached_property, partial
from threading import Event
from typing import Any, NamedTuple

from transformers import TokenizersBackend

from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.formats import FIRST_FORMAT
from tokenspool.schemas.job import Job
from tokenspool.worker.engine.interface import Image, Vision
from tokenspool.worker.text.prompts.candidates import Continuation, continuations
from tokenspool.worker.text.prompts.chat import ChatTemplate
from tokenspool.worker.text.prompts.images import CUT, ImagePrompts


class Prompt(NamedTuple):
    ids: list[int]
    text: str | None  # As sent or rendered. Ids are decoded only for `echo`.
    shared: int = 0  # How many of `ids` come before every candidate.
    candidates: tuple[list[int], ...] = ()
    images: Sequence[Image] = ()


class Rendered(NamedTuple):
    text: str | None  # What there is to tokenize.
    images: Sequence[Image] = ()


def adds_special_tokens(job: Job) -> bool:
    """A chat template writes its own BOS."""
    return job.messages is None and job.add_special_tokens


def _truncated(job: Job, prompt: Prompt, context: int) -> Prompt:
    """Its last tokens. With -1 those are as many as leave room for the output or the candidates."""
    kept = job.truncate_prompt_tokens or -1
    if kept == -1:
        room = 1 if job.max_tokens is None else job.max_tokens
        kept = max(context - max(map(len, prompt.candidates), default=room), 1)
    dropped = max(len(prompt.ids) - kept, 0)
    if prompt.candidates and dropped >= prompt.shared:
        raise InvalidJob.about("truncate_prompt_tokens", 'leaves nothing before the "candidates"')
    if any(each.positions[0] < dropped <= each.positions[-1] for each in prompt.images):
        raise InvalidJob.about("truncate_prompt_tokens", "would cut through an image")
    images = [
        each._replace(positions=[at - dropped for at in each.positions])
        for each in prompt.images
        if each.positions[0] >= dropped
    ]
    shared = max(prompt.shared - dropped, 0)
    return prompt._replace(ids=prompt.ids[dropped:], shared=shared, images=images)


class PromptEncoder:
    def __init__(
        self,
        tokenizer: Any,
        format: int,
        eos_ids: list[int],
        vocabulary: int,
        context: int,
        longest_piece: int,
        vision: Vision | None = None,
    ) -> None:
        self._tokenizer, self._eos_ids = tokenizer, eos_ids
        self._vocabulary, self._context, self._longest_piece = vocabulary, context, longest_piece
        self._chat, self._format = ChatTemplate(tokenizer, format), format
        self._images = vision and ImagePrompts(vision, tokenizer, context)
        # transformers' wrapper takes longer than tokenizing a short prompt does, and adds nothing
        # unless a model has changed it, as Code Llama has for infilling.
        self._unwrapped = all(
            getattr(type(tokenizer), method) is getattr(TokenizersBackend, method)
            for method in ("__call__", "_encode_plus")
        )
        tokenizer("")  # This turns off any truncation or padding that its files ask for.

    def render(self, job: Job, submitted: float, cancelled: Event) -> Rendered:
        if job.prompt_token_ids is not None:
            return Rendered(None)
        if job.has_images:
            text, images = self._with_images(job, submitted, cancelled)
        else:
            text = self._chat.render(job, submitted) if job.prompt is None else job.prompt
            images = []
        self._check_length(job, text)
        return Rendered(text, images)

    def _with_images(self, job: Job, submitted: float, cancelled: Event) -> tuple[str, list[Image]]:
        assert job.messages
        if not (prompts := self._images):
            raise InvalidJob.about("messages", "has an image, and this model reads only text")
        must_fit = not (job.truncate_prompt_tokens or self._any_length_will_do(job))
        images = prompts.read(job.messages, must_fit, cancelled)
        job = job.model_copy(update={"messages": prompts.for_template(job.messages)})
        text = self._chat.render(job, submitted, partial(prompts.check_kept, images=len(images)))
        return prompts.expanded(text, images), images

    def tokenize(self, texts: list[str], special: bool) -> list[list[int]]:
        """On a host with cores to spare, the texts are shared among them."""
        if self._images and any(CUT in each for each in texts):
            pieces = (self.tokenize(each.split(CUT), special) for each in texts)
            return [[id for ids in each for id in ids] for each in pieces]
        if self._unwrapped:
            backend = self._tokenizer.backend_tokenizer
            return [e.ids for e in backend.encode_batch_fast(texts, add_special_tokens=special)]
        return [
            self._tokenizer(t, add_special_tokens=special, verbose=False).input_ids for t in texts
        ]

    def __call__(
        self, job: Job, rendered: Rendered, ids: list[int] | None, cancelled: Event, length: int = 0
    ) -> Prompt:
        """Given what `render` made of the job, and its tokens if they are known already.

        After a takeover, `length` is the most tokens that its first worker let the job hold.
        """
        text, any_length = rendered.text, self._any_length_will_do(job)
        if text is None:
            field, ids = "prompt_token_ids", job.prompt_token_ids or []
        else:
            field, special = "messages" if job.messages else "prompt", adds_special_tokens(job)
            ids = (ids or self.tokenize([text], special)[0]) if text or any_length else []
        if not (ids or any_length):
            raise InvalidJob(f'"{field}" is empty')
        if not (job.truncate_prompt_tokens or any_length):
            self._check_fits(Prompt(ids, text))
        self._check_ids(ids, field)
        for name in "stop_token_ids", "logit_bias", "allowed_token_ids":
            if named := getattr(job, name):
                self._check_ids([*named], name)

        prompt = Prompt(ids, text)
        if job.candidates:
            prompt = self._with_candidates(job, text, ids, cancelled)
        if text and self._images and rendered.images:
            images = self._images.placed(ids, [*rendered.images])
            prompt = prompt._replace(text=text.replace(CUT, ""), images=images)
        if job.truncate_prompt_tokens:
            prompt = _truncated(job, prompt, length or self._context)
        if not any_length:
            self._check_fits(prompt)
        if job.echo and (text is None or len(prompt.ids) < len(ids)):
            return prompt._replace(text=self._decode(prompt.ids))
        return prompt

    def _with_candidates(
        self, job: Job, text: str | None, ids: list[int], cancelled: Event
    ) -> Prompt:
        wholes = self._continuations(job, text, ids, cancelled)
        shared = min(each.kept for each in wholes)
        if not shared:
            raise InvalidJob('the "candidates" merge with the whole prompt into one token')
        ending = [self._end_of_turn] if job.candidate_eos else []
        candidates = tuple(ids[shared : each.kept] + each.ids + ending for each in wholes)
        for each in candidates:
            if not each:
                raise InvalidJob('one of the "candidates" has no tokens')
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
        self._check_length(job, text + max(strings, key=len))
        if job.truncate_prompt_tokens:  # A candidate is never truncated.
            self._refuse_unread(max(strings, key=len))
        return continuations(text, ids, strings, tokenize)

    def _any_length_will_do(self, job: Job) -> bool:
        """People count a text's tokens to learn whether it fits, so it need not fit for that."""
        return job.only_tokenizes and self._format != FIRST_FORMAT

    def _check_length(self, job: Job, text: str) -> None:
        if not (job.truncate_prompt_tokens or self._any_length_will_do(job)):
            self._refuse_unread(text)

    def _refuse_unread(self, text: str) -> None:
        # Tokenizing megabytes takes seconds, so what cannot possibly fit is refused unread.
        if (fewest := len(text) // self._longest_piece) > self._context:
            raise self._too_long("the prompt", f"at least {fewest}")

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _check_fits(self, prompt: Prompt) -> None:
        if len(prompt.ids) > self._context:
            raise self._too_long("the prompt", str(len(prompt.ids)))
        for each in prompt.candidates:
            if (length := prompt.shared + len(each)) > self._context:
                raise self._too_long("the prompt with a candidate", str(length))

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
