"""vLLM's OpenAI-compatible server, spoken to in token ids on /v1/completions."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from prometheus_client.parser import text_string_to_metric_families
from pydantic import BeforeValidator, Field

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.engine.interface import Capabilities, Sampling, Score
from tokenspool.worker.engine.remote.http import Answer, Http, Logprob, TokenId, Tokens
from tokenspool.worker.engine.remote.server import (
    NO_IMAGES,
    Completion,
    Description,
    Distribution,
    Expected,
    Misdirected,
    Output,
    Refused,
    Scoring,
    ServerFailed,
    ServerLoad,
)
from tokenspool.worker.handoff import NORMAL

ROUTE = "/v1/completions"
# On a GPU, a request with more allowed ids or more biases than this ends vLLM's whole engine.
# Nothing checks that on the way in, and its CPU build takes any number.
MAX_IDS = 1024
STRONGEST_BIAS = 100
MAX_LOGPROBS = 20  # The default of its --max-logprobs.
# `prompt_logprobs` computes the whole prompt again. So few tokens are cheaper to score one by
# one, each after a prefix that is cached.
FEW_TOKENS = 8

WAITING, KV_USE = "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"
STEPS = "vllm:iteration_tokens_total_count"

# A key of a JSON object: "token_id:42", or just "42".
TokenKey = Annotated[TokenId, BeforeValidator(lambda key: int(key.removeprefix("token_id:")))]


class Model(Answer):
    id: str
    root: str | None = None  # The name or the folder that it was loaded from.
    max_model_len: int | None = Field(default=None, ge=2)  # A LoRA adapter has none,
    parent: str | None = None  # and names its base here.


class Models(Answer):
    data: list[Model]


class Text(Answer):
    prompt: str


class Logprobs(Answer):
    top_logprobs: list[dict[TokenKey, Logprob]]  # For each token: itself, and the likeliest.


class Ranked(Answer):
    logprob: Logprob
    rank: int


class Choice(Answer):
    token_ids: list[TokenId]
    finish_reason: Literal["stop", "length"] | None = None  # It aborts requests as it shuts down.
    logprobs: Logprobs | None = None
    prompt_logprobs: list[dict[TokenKey, Ranked] | None] | None = None


class PromptDetails(Answer):
    cached_tokens: int | None = Field(default=None, ge=0)


class Usage(Answer):
    prompt_tokens_details: PromptDetails | None = None


class Reply(Answer):
    """A whole answer, or one event of a stream."""

    choices: list[Choice] = Field(max_length=1)
    usage: Usage | None = None

    @property
    def cached(self) -> int | None:
        details = self.usage and self.usage.prompt_tokens_details
        return details.cached_tokens if details else None


class AnyScores(Answer):
    top_logprobs: list[dict[str, float]] = Field(min_length=1)


class ProbedChoice(Answer):
    logprobs: AnyScores


class Probed(Answer):
    """An answer whose scores need not be logprobs."""

    choices: list[ProbedChoice] = Field(min_length=1, max_length=1)


class Vllm:
    keep_alive = True
    max_allowed = MAX_IDS
    penalises_prompt = False

    def __init__(self, http: Http, expected: Expected) -> None:
        self._http, self._expected = http, expected
        self.served_name = ""
        self.adapters: Mapping[str, str] = {}

    async def describe(self) -> Description:
        models = (await self._http.json("/v1/models", Models)).data
        wanted = {*map(_short_name, self._expected.names)}
        for model in models:
            source = _short_name(model.root or model.id)
            if model.max_model_len and wanted & {source, _short_name(model.id)}:
                self.served_name = model.id
                bases = {each.id for each in models if each.root == model.root}
                self.adapters = {each.id: _version(each) for each in models if each.parent in bases}
                return Description(source, model.max_model_len, None)
        if not any(model.max_model_len for model in models):
            raise Misdirected("tells no max_model_len in /v1/models, as vLLM would; check --engine")
        ours = self._expected.names[0]
        raise SetupError(
            f"serves {models[0].id!r:.200}, not {ours!r}; if they are the same model, give the"
            " worker that --name, or the server ours as its --served-model-name"
        )

    async def capabilities(self) -> Capabilities:
        lacks = {
            "logprobs_mode": "it reports one kind of logprobs for all requests",
            "images": NO_IMAGES,
        }
        cached = (await self._ask(Completion(self._expected.sample[1], 1)))[1]
        if not await self._has_raw_logprobs():
            scores = "logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs"
            reason = f"start it with raw_logprobs, and with --max-logprobs {MAX_LOGPROBS} or more"
            lacks |= dict.fromkeys((*scores, "ranks", "prompt_ranks", "candidates"), reason)
        if cached is None:
            lacks["cached_tokens"] = "start it with --enable-prompt-tokens-details"
        return Capabilities("vllm", lacks, MAX_IDS)

    async def _has_raw_logprobs(self) -> bool:
        """Its --logprobs-mode shows in what it says of a token that is forced, and never likely."""
        last = max(id for id, piece in enumerate(self._expected.pieces) if piece)
        forced = Completion(self._expected.sample[1], 1, allowed=[last], top=MAX_LOGPROBS)
        try:
            [choice] = (await self._http.json(ROUTE, Probed, self._body(forced))).choices
        except Refused as refusal:
            if refusal.parameter != "logprobs":
                raise
            return False
        # Logits may be over 0. What it sampled from has made that one token certain.
        logprobs = choice.logprobs.top_logprobs[0]
        return max(logprobs.values(), default=0) <= 0 and logprobs.get(f"token_id:{last}", 0) < 0

    async def load(self) -> ServerLoad | None:
        try:
            page = await self._http.text("/metrics")
        except Misdirected:  # A proxy may pass on only some routes.
            return None
        lines = [line for line in page.splitlines() if line.startswith((WAITING, KV_USE, STEPS))]
        values: dict[str, list[float]] = {WAITING: [], KV_USE: [], STEPS: []}
        try:
            for family in text_string_to_metric_families("\n".join(lines)):
                for sample in family.samples:  # With data parallelism, one for each engine.
                    values.get(sample.name, []).append(sample.value)
            waiting = int(sum(values[WAITING]))
        except (ValueError, OverflowError):
            raise ServerFailed("answered /metrics with something else") from None
        if not values[WAITING]:
            return None
        steps = sum(values[STEPS]) if values[STEPS] else None
        return ServerLoad(waiting, max(values[KV_USE], default=0), steps)

    async def tokenize(self, text: str) -> list[int]:
        body = {"model": self.served_name, "prompt": text, "add_special_tokens": False}
        return (await self._http.json("/tokenize", Tokens, body)).tokens

    async def detokenize(self, tokens: list[int]) -> str:
        body = {"model": self.served_name, "tokens": tokens}
        return (await self._http.json("/detokenize", Text, body)).prompt

    async def complete(self, completion: Completion) -> AsyncGenerator[Output, None]:
        top, tokens = completion.top, [*completion.prompt]
        # It tells no rank, so we count the likelier tokens among as many as it will list.
        listed = max(top or 0, MAX_LOGPROBS * completion.ranks)
        choices = self._choices(completion._replace(top=None if top is None else listed))
        unranked = None
        async with aclosing(choices):
            async for choice, cached in choices:
                sampled, scores = choice.token_ids, list[Score]()
                if top is not None:
                    for token, known in zip(sampled, _distributions(choice, listed), strict=True):
                        if not (score := known.score(token, top, completion.ranks)):
                            unranked, sampled = token, sampled[: len(scores)]
                            break
                        scores.append(score)
                    tokens += sampled
                yield Output(sampled, scores, cached)
                if unranked is not None:
                    break
        if unranked is not None:
            whose = completion.priority, completion.cache_salt, completion.adapter
            how = Scoring(top or 0, True, *whose)
            yield Output([unranked], await self._score_all([*tokens, unranked], len(tokens), how))

    async def score_next(self, prompt: list[int], tokens: list[int], how: Scoring) -> list[Score]:
        """Forcing a token gets its logprob, and the likeliest tokens come with it.

        `logprob_token_ids` would take fewer requests. But in 0.32, the other requests of the same
        step then lose their alternatives.
        """
        if how.ranks:
            return [(await self._score_all([*prompt, t], len(prompt), how))[0] for t in tokens]
        listed = max(how.top, MAX_LOGPROBS * (len(tokens) > 1))

        async def force(token: int) -> dict[int, Score]:
            forced = how.one_token(prompt)._replace(allowed=[token], top=listed)
            choice, _ = await self._ask(forced)
            if choice.token_ids != [token]:
                raise ServerFailed("sampled another token than the only one that it was allowed")
            known = next(_distributions(choice, listed))
            return {t: score for t in tokens if (score := known.score(t, how.top, ranks=False))}

        found = await force(tokens[0])  # Alone, so that the others find the prompt cached.
        while missing := [each for each in tokens if each not in found]:
            for more in await asyncio.gather(*map(force, missing[:FEW_TOKENS])):
                found |= more
        return [found[each] for each in tokens]

    async def score_prompt(
        self, prompt: list[int], start: int, how: Scoring
    ) -> AsyncGenerator[list[Score], None]:
        if how.ranks or len(prompt) - start > FEW_TOKENS:
            yield await self._score_all(prompt, start, how)
            return
        for position in range(start, len(prompt)):
            yield await self.score_next(prompt[:position], [prompt[position]], how)

    async def _score_all(self, prompt: list[int], start: int, how: Scoring) -> list[Score]:
        choice, _ = await self._ask(how.one_token(prompt), prompt_logprobs=how.top)
        positions, scores = choice.prompt_logprobs or [], []
        for token, listed in zip(prompt[start:], positions[start:], strict=False):
            logprobs = {id: each.logprob for id, each in (listed or {}).items()}
            if listed and (score := Distribution(logprobs, how.top).score(token, how.top, False)):
                scores.append(score._replace(rank=listed[token].rank))
        if len(positions) != len(prompt) or len(scores) != len(prompt) - start:
            raise ServerFailed("left some of a prompt's tokens unscored")
        return scores

    async def _choices(
        self, completion: Completion
    ) -> AsyncGenerator[tuple[Choice, int | None], None]:
        """Yield each choice with the count of cached tokens, which a stream does not tell."""
        if completion.max_tokens == 1:
            yield await self._ask(completion)
            return
        body = self._body(completion) | {"stream": True}
        if completion.bunch > 1:
            body["stream_interval"] = completion.bunch
        events = self._http.events(ROUTE, Reply, body)
        finished = False
        async with aclosing(events):
            async for replies in events:
                for choice in (choice for each in replies for choice in each.choices):
                    finished = choice.finish_reason is not None
                    yield choice, None
        if not finished:
            raise ServerFailed(f"broke off {ROUTE}")

    async def _ask(self, completion: Completion, **more: Any) -> tuple[Choice, int | None]:
        reply = await self._http.json(ROUTE, Reply, self._body(completion) | more)
        if [len(choice.token_ids) for choice in reply.choices] != [1]:
            raise ServerFailed(f"answered {ROUTE} without the one token that was asked for")
        return reply.choices[0], reply.cached

    def _body(self, completion: Completion) -> dict[str, Any]:
        """Every sampling field is given, or the model's generation_config.json would fill it."""
        sampling, salt = completion.sampling, completion.cache_salt.encode()
        return {
            "model": completion.adapter or self.served_name,
            "prompt": completion.prompt,
            "max_tokens": completion.max_tokens,
            "min_tokens": completion.min_tokens,
            "ignore_eos": True,  # Our own EOS ids are among the stop ids.
            "stop_token_ids": [*completion.stop_ids],
            "temperature": sampling.temperature,
            "top_k": max(min(sampling.top_k, len(self._expected.pieces)), 0),
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "logit_bias": _biases(sampling, completion.banned) or None,
            "allowed_token_ids": [*completion.allowed] or None,
            # It samples a request with a seed apart from the rest of the batch, which is slower.
            "seed": sampling.seed if sampling.repeatable and sampling.temperature else None,
            "logprobs": completion.top,
            "priority": NORMAL - completion.priority,  # The lowest number goes first.
            # It refuses some characters in a salt, and a long one.
            "cache_salt": hashlib.sha256(salt).hexdigest() if salt else None,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }


def _version(adapter: Model) -> str:
    """All that vLLM tells of an adapter's weights is where it read them."""
    return hashlib.sha256(repr((adapter.id, adapter.root)).encode()).hexdigest()[:32]


def _biases(sampling: Sampling, banned: Sequence[int]) -> dict[int, float]:
    """Penalties for earlier tokens can make them too many. The weakest are then left out."""
    biases = {**sampling.logit_bias, **dict.fromkeys(banned, -STRONGEST_BIAS)}
    if len(biases) <= MAX_IDS:
        return biases
    return dict(sorted(biases.items(), key=lambda pair: -abs(pair[1]))[:MAX_IDS])


def _distributions(choice: Choice, listed: int) -> Iterator[Distribution]:
    """One for each token of the choice."""
    positions = choice.logprobs.top_logprobs if choice.logprobs else []
    pairs = zip(choice.token_ids, positions, strict=False)
    lacking = any(id not in each or len(each) < listed for id, each in pairs)
    if lacking or len(positions) != len(choice.token_ids):
        raise ServerFailed(f"answered {ROUTE} without the logprobs that were asked for")
    return (Distribution(each, listed) for each in positions)


def _short_name(name: str) -> str:
    """The same for "org/Name", a folder "Name", and its snapshot in Hugging Face's cache."""
    parts = PurePosixPath(name).parts or (name,)
    if len(parts) > 2 and parts[-2] == "snapshots":
        return parts[-3].rpartition("--")[2].casefold()
    return parts[-1].casefold()
