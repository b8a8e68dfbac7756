"""llama.cpp's `llama-server`, spoken to in token ids on its own route, /completion.

It thinks of its output as text. While that ends inside a UTF-8 character, it streams no token and
reports no logprob, and it never sends them later. So we notice the gap by its count of tokens, and
ask for what is missing in another way.
"""

import json
import random
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from pathlib import PureWindowsPath
from typing import Any

from pydantic import Field

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.engine.interface import Capabilities, Score
from tokenspool.worker.engine.remote.http import Answer, Http, Logprob, TokenId, Tokens
from tokenspool.worker.engine.remote.server import (
    NO_IMAGES,
    Completion,
    Description,
    Distribution,
    Expected,
    Output,
    Scoring,
    ServerFailed,
    ServerLoad,
)

ROUTE = "/completion"
# Its own order applies the temperature last. This is the order of transformers, and ours.
SAMPLERS = ["penalties", "temperature", "top_k", "top_p", "min_p"]
# How many of the likeliest tokens to ask for, in turn, until a wanted one is among them.
LIST_LENGTHS = 32, 2048
# A bias that lifts the allowed tokens clear of all others, at a temperature of 1.
LIFT = 500
# Some builds, such as b9222, parse even this route's output as a chat message, and answer 500 if it
# starts inside a character. This is a parser that reads nothing. Other builds ignore the field.
NO_PARSER = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})


class Shape(Answer):
    n_vocab: int
    n_embd: int
    n_params: int
    size: int


class Model(Answer):
    meta: Shape


class Models(Answer):
    data: list[Model] = Field(min_length=1, max_length=1)


class SlotSettings(Answer):
    n_ctx: int = Field(ge=2)


class Properties(Answer):
    default_generation_settings: SlotSettings
    total_slots: int = Field(ge=1)
    model_path: str


class Text(Answer):
    content: str


class Alternative(Answer):
    id: TokenId
    logprob: Logprob


class Sampled(Alternative):
    top_logprobs: list[Alternative]

    @property
    def distribution(self) -> Distribution:
        logprobs = {each.id: each.logprob for each in (*self.top_logprobs, self)}
        return Distribution(logprobs, len(self.top_logprobs))


class PromptProgress(Answer):
    cache: int = Field(ge=0)


class Reply(Answer):
    """A whole answer, or one event of a stream."""

    tokens: list[TokenId]
    tokens_predicted: int  # So far, those that it has kept back included.
    stop: bool
    completion_probabilities: list[Sampled] = Field(default_factory=list)
    prompt_progress: PromptProgress | None = None
    cached: int | None = Field(default=None, ge=0, alias="timings/cache_n")


class Chance(Answer):
    id: TokenId
    prob: float = Field(ge=0, allow_inf_nan=False)


class Chances(Answer):
    top_probs: list[Chance]


class Filtered(Answer):
    """One token, and the tokens that were left to sample it from."""

    tokens: list[TokenId] = Field(min_length=1, max_length=1)
    completion_probabilities: list[Chances] = Field(default_factory=list)


# By default the last answer repeats the prompt and every setting.
REPLY_FIELDS = [field.alias or name for name, field in Reply.model_fields.items()]


class LlamaCpp:
    keep_alive = False  # It has a few more HTTP threads than slots, and an idle client holds one.
    penalises_prompt = True

    def __init__(self, http: Http, expected: Expected) -> None:
        self._http, self._expected = http, expected
        self.max_allowed = self._vocabulary = len(expected.pieces)
        self._withheld = {id for id, piece in enumerate(expected.pieces) if _ends_midway(piece)}
        self._last_ordinary = max(expected.words)

    @property
    def adapters(self) -> Mapping[str, str]:
        return {}

    async def describe(self) -> Description:
        """A GGUF file may have any name, so only its shape can tell it from another model."""
        properties = await self._http.json("/props", Properties)
        shape = (await self._http.json("/v1/models", Models)).data[0].meta
        file, expected = PureWindowsPath(properties.model_path).name, self._expected
        serves, ours = f"serves {file!r:.200}, with", f"that of {expected.names[0]!r} is"
        if shape.n_embd != (width := expected.hidden_size or shape.n_embd):
            raise SetupError(f"{serves} a hidden size of {shape.n_embd:,}; {ours} {width:,}")
        # A conversion may leave out the padding and the special tokens at a vocabulary's end.
        if not self._last_ordinary < shape.n_vocab <= (size := self._vocabulary):
            raise SetupError(f"{serves} a vocabulary of {shape.n_vocab:,}; {ours} {size:,}")
        identity = f"{file}, {shape.n_params} parameters in {shape.size} bytes"
        context = properties.default_generation_settings.n_ctx
        return Description(identity, context, properties.total_slots)

    async def capabilities(self) -> Capabilities:
        lacks = {
            "logprobs_mode": "it cannot tell the distribution that every token was sampled from",
            "cache_salt": "any request may reuse what its slots have cached",
        }
        lacks |= {"adapter": "it has no names for adapters", "images": NO_IMAGES}
        return Capabilities("llama.cpp", lacks)

    async def load(self) -> ServerLoad | None:
        return None  # It has told us its slots.

    async def tokenize(self, text: str) -> list[int]:
        return (await self._http.json("/tokenize", Tokens, {"content": text})).tokens

    async def detokenize(self, tokens: list[int]) -> str:
        return (await self._http.json("/detokenize", Text, {"tokens": tokens})).content

    async def complete(self, completion: Completion) -> AsyncGenerator[Output, None]:
        if completion.min_tokens:  # It has no such field, so these tokens are a request apart.
            banned = [*completion.stop_ids]
            completion = completion._replace(max_tokens=completion.min_tokens, banned=banned)
        if completion.max_tokens == 1:
            yield await self._sample_one(completion)
            return

        tokens, last = [*completion.prompt], None
        body = self._body(completion) | {"stream": True, "return_progress": True}
        async with aclosing(self._replies(body)) as replies:
            async for reply in replies:
                if reply.prompt_progress:
                    yield Output(cached=reply.prompt_progress.cache)
                    continue
                withheld = reply.tokens_predicted - (len(tokens) - len(completion.prompt))
                withheld -= len(reply.tokens)
                if withheld < 0:
                    raise ServerFailed(f"sent more tokens from {ROUTE} than it counted")
                if withheld or (scores := _scores(reply, completion)) is None:
                    last = reply
                    break
                tokens += reply.tokens
                yield Output(reply.tokens, scores)
        if last is None:
            return

        rest = completion._replace(prompt=tokens, max_tokens=1)
        if withheld:
            yield await self._sample_withheld(rest)
        else:
            yield Output(last.tokens, await self._score_sampled(rest, last.tokens))

    async def score_next(self, prompt: list[int], tokens: list[int], how: Scoring) -> list[Score]:
        """It tells the logprob of the token that it is forced to sample, and of the likeliest."""
        forced = next(each for each in (*tokens, *prompt[::-1], 0) if each not in self._withheld)
        for length in (*LIST_LENGTHS, self._vocabulary):
            reply = await self._ask(
                Completion(prompt, 1, allowed=[forced], top=max(length, how.top))
            )
            for sampled in reply.completion_probabilities:
                known = sampled.distribution
                scores = [*filter(None, (known.score(t, how.top, how.ranks) for t in tokens))]
                if len(scores) == len(tokens):
                    return scores
        raise ServerFailed(f"answered {ROUTE} without the logprobs that were asked for")

    async def score_prompt(
        self, prompt: list[int], start: int, how: Scoring
    ) -> AsyncGenerator[list[Score], None]:
        """It scores no prompt, so each token takes a request, of about one decoding step."""
        for position in range(start, len(prompt)):
            yield await self.score_next(prompt[:position], [prompt[position]], how)

    async def _sample_one(self, completion: Completion) -> Output:
        """An answer that is not streamed has the id of any token."""
        reply = await self._ask(completion)
        if (scores := _scores(reply, completion)) is None:
            scores = await self._score_sampled(completion, reply.tokens)
        return Output(reply.tokens, scores, reply.cached)

    async def _sample_withheld(self, completion: Completion) -> Output:
        """All that we know of the sampled token is that it is one of those that it withholds.

        So we sample again from among those, which leaves each token's probability as it was.
        """
        sampling = completion.sampling._replace(seed=completion.sampling.seed ^ 1)
        completion = completion._replace(sampling=sampling)
        is_filtered = sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0
        if not (sampling.temperature and is_filtered):
            allowed = [*self._withheld.difference(completion.banned)]
            return await self._sample_one(completion._replace(allowed=allowed))
        # The filters must see all tokens, so this sample has no mask. If it comes out as another
        # kind of token, the server tells what it chose from, and we choose ourselves.
        body = self._body(completion) | {"post_sampling_probs": True, "n_probs": self._vocabulary}
        reply = await self._http.json(ROUTE, Filtered, body)
        chances = {
            each.id: each.prob
            for sampled in reply.completion_probabilities
            for each in sampled.top_probs
            if each.id in self._withheld and each.prob
        }
        tokens = reply.tokens
        if chances:
            tokens = random.Random(sampling.seed).choices([*chances], [*chances.values()])
        return Output(tokens, await self._score_sampled(completion, tokens))

    async def _score_sampled(self, completion: Completion, tokens: list[int]) -> list[Score]:
        if completion.top is None:
            return []
        how = Scoring(completion.top, completion.ranks, completion.priority)
        return await self.score_next(completion.prompt, tokens, how)

    async def _ask(self, completion: Completion) -> Reply:
        reply = await self._http.json(ROUTE, Reply, self._body(completion))
        if len(reply.tokens) != 1:
            raise ServerFailed(f"answered {ROUTE} without the one token that was asked for")
        return reply

    async def _replies(self, body: dict[str, Any]) -> AsyncGenerator[Reply, None]:
        stopped = False
        async with aclosing(self._http.events(ROUTE, Reply, body)) as events:
            async for replies in events:
                for reply in replies:
                    stopped = reply.stop
                    yield reply
        if not stopped:
            raise ServerFailed(f"broke off {ROUTE}")

    def _body(self, completion: Completion) -> dict[str, Any]:
        """Every sampling field is given, or the server's own flags would fill it."""
        sampling, top = completion.sampling, completion.top
        return {
            "prompt": completion.prompt,
            "n_predict": completion.max_tokens,
            "ignore_eos": False,  # Its meaning is to ban EOS. If it stops too soon, we ask again.
            "stop": [],
            "samplers": SAMPLERS,
            "mirostat": 0,
            "dynatemp_range": 0,
            "temperature": sampling.temperature,
            "top_k": max(min(sampling.top_k, self._vocabulary), 0) if sampling.temperature else 1,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repeat_last_n": (len(completion.prompt) + completion.max_tokens) * sampling.penalised,
            "repeat_penalty": sampling.repetition_penalty,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "logit_bias": self._biases(completion),
            "seed": sampling.seed,
            "n_probs": 0 if top is None else max(top, LIST_LENGTHS[0] * completion.ranks, 1),
            # It cannot keep caches apart, so a tenant's request reuses nothing that it holds.
            "cache_prompt": not completion.cache_salt,
            "return_tokens": True,
            "response_fields": REPLY_FIELDS,
            "chat_parser": NO_PARSER,
        }

    def _biases(self, completion: Completion) -> list[tuple[int, float | bool]]:
        """It has no list of allowed tokens. The biases of one id add up, and `false` bans it."""
        sampling, allowed, banned = completion.sampling, completion.allowed, {*completion.banned}
        biases: list[tuple[int, float | bool]] = [*sampling.logit_bias.items()]
        # Lifting takes the shorter list, but a repetition penalty would scale the lift too.
        if 0 < len(allowed) < self._vocabulary / 2 and sampling.repetition_penalty == 1:
            biases += ((id, LIFT * max(sampling.temperature, 1)) for id in allowed)
        elif allowed:
            banned |= {*range(self._vocabulary)}.difference(allowed)
        return [*biases, *((id, False) for id in banned)]


def _scores(reply: Reply, completion: Completion) -> list[Score] | None:
    """The scores of the reply's tokens, if any were asked for. None if the reply lacks some."""
    if completion.top is None:
        return []
    pairs = zip(reply.tokens, reply.completion_probabilities, strict=False)
    scores = (
        sampled.distribution.score(t, completion.top, completion.ranks) for t, sampled in pairs
    )
    told = [*filter(None, scores)]
    return told if len(told) == len(reply.tokens) else None


def _ends_midway(piece: bytes) -> bool:
    """Whether a token ends inside a UTF-8 character, by the test that the server uses."""
    for following, byte in enumerate(reversed(piece[-3:])):
        length = 8 - (byte ^ 0xFF).bit_length()  # The leading ones of the byte.
        if following + 1 < length <= 4:
            return True
    return False
