"""One request in progress, as a series of completions that each go on from its tokens so far.

No server can resume a grammar in mid-output, so the grammar stays here. The server generates
freely, and we check each token. At the first one that is forbidden we abort, have that position
sampled again under the mask, and go on. A free sample that is allowed is as likely as it would be
under the mask, so the output has the distribution that a server with the grammar would give.

All of its state is in its fields. So `run` may be cancelled at any moment, and called again.
"""

import asyncio
import hashlib
import struct
import time
from collections.abc import Callable, Container
from concurrent.futures import Executor
from contextlib import aclosing

from tokenspool.worker.engine.interface import (
    Constraint,
    Fault,
    Interruption,
    Progress,
    Request,
    RequestId,
    Score,
)
from tokenspool.worker.engine.remote.penalties import corrected
from tokenspool.worker.engine.remote.server import Completion, Scoring, Server, ServerFailed
from tokenspool.worker.tokens import Mask, allows, ids_in

# After a forbidden token, the next few choices are likely to go wrong too. So this many are made
# under the mask straight away, wherever it allows only a few tokens.
WARY_CHOICES = 4
FEW_TOKENS = 1024
MAX_RESAMPLES = 32  # Of one position, each banning more tokens, if the mask is too long to send.
BUNCH = 16  # Tokens in an event, where none is needed by itself. Each event costs both sides time.
LAST_TOKENS_AT_ONCE = 128  # Few enough to be scored within `--step-timeout`.
SLOW_MASK = 0.002  # Seconds. After such a mask, the next is computed in another thread.


class RemoteSequence:
    def __init__(
        self,
        id: RequestId,
        request: Request,
        threads: Executor,
        on_token: Callable[["RemoteSequence"], None],
    ) -> None:
        self.id, self.request, self.priority = id, request, request.priority
        self.output = [*request.resumed]
        self.cached: int | None = None
        self.heard_at = 0.0  # When its server last showed any work on it, by `time.monotonic`.
        self.finished = 0 < request.max_tokens <= len(self.output)
        self.fault: Fault | None = None
        self.interruption: Interruption | None = None
        self._threads, self._on_token = threads, on_token
        self._taken = len(self.output)
        self._scores: list[Score] = []
        self._prompt_scores: list[Score] = []
        self._wary = WARY_CHOICES
        self._forbidden: list[int] = []  # The tokens that the server has tried at this position.
        self._slow_masks = False
        self._advancing: asyncio.Future[list[str | None]] | None = None

    def take(self) -> Progress:
        tokens, self._taken = self.output[self._taken :], len(self.output)
        scores, self._scores = self._scores, []
        status = self.finished, self.fault, self.interruption
        return Progress(tokens, scores, self._prompt_scores, self.cached, *status)

    async def run(self, server: Server) -> None:
        request = self.request
        if request.count_cached and self.cached is None:
            await self._count_cached(server)
        if len(self._prompt_scores) < request.scores_owed:
            await self._score(server)
        self.finished |= not request.max_tokens
        await self._await_mask()
        while not self.finished:
            if request.constraint:
                await self._generate_under(self._mask(request.constraint), server)
            else:
                await self._generate(server, *self._completion(server))

    @property
    def _scoring(self) -> Scoring:
        request = self.request
        whose = self.priority, request.scope, request.adapter and request.adapter.name
        return Scoring(request.prompt_top, request.prompt_ranks, *whose)

    async def _count_cached(self, server: Server) -> None:
        """Ask for one token first: vLLM tells the count only at the end, and chunk 0 needs it."""
        async for output in server.complete(self._scoring.one_token(self.request.prompt)):
            self.cached = output.cached

    async def _score(self, server: Server) -> None:
        request, scores = self.request, self._prompt_scores
        how = self._scoring
        start = (request.score_from or 0) + len(scores)
        if start < len(request.prompt):
            async with aclosing(server.score_prompt(request.prompt, start, how)) as parts:
                async for part in parts:
                    scores += part
                    self.heard_at = time.monotonic()
        while left := request.scores_owed - len(scores):
            last_tokens = request.last_tokens[-left:][:LAST_TOKENS_AT_ONCE]
            scores += await server.score_next(request.prompt, [*last_tokens], how)
            self.heard_at = time.monotonic()

    async def _generate_under(self, mask: Mask, server: Server) -> None:
        allowed: list[int] = ids_in(mask).tolist()
        if len(allowed) == 1 and self.request.top is None:
            await self._accept(allowed[0], None)
            if not self.finished:  # A grammar may force any number of tokens in a row.
                await asyncio.sleep(0)
            return
        completion, stale_after = self._completion(server)
        few = len(allowed) <= FEW_TOKENS
        if not (self._forbidden or len(allowed) == 1 or (few and self._wary)):
            await self._generate(server, completion, stale_after)
            return

        self._wary = max(self._wary - 1, 0)
        one = completion._replace(max_tokens=1, min_tokens=0)
        if len(allowed) > server.max_allowed:
            if len(self._forbidden) <= MAX_RESAMPLES:
                await self._generate(server, one._replace(banned=self._forbidden))
                return
            allowed = await self._shortlist(server, one, allowed)
        length = len(self.output)
        await self._generate(server, one._replace(allowed=allowed))
        if len(self.output) == length:
            raise ServerFailed("sampled a token that it was not allowed to")

    async def _shortlist(self, server: Server, one: Completion, allowed: list[int]) -> list[int]:
        """Shorten a mask that is too long to send, by sampling one token from each part of it.

        The likeliest allowed token is sure to be among them, so a greedy job gets just that.
        """
        winners: list[int] = []
        for start in range(0, len(allowed), server.max_allowed):
            part = allowed[start : start + server.max_allowed]
            async for output in server.complete(one._replace(allowed=part, top=None, ranks=False)):
                winners += output.tokens
                self.heard_at = time.monotonic()
        return winners

    async def _generate(
        self, server: Server, completion: Completion, stale_after: Container[int] = ()
    ) -> None:
        """Take the tokens of one completion, for as long as they are right."""
        constraint, length = self.request.constraint, len(self.output)
        async with aclosing(server.complete(completion)) as outputs:
            async for tokens, scores, cached in outputs:
                if tokens or cached is not None:
                    self.heard_at = time.monotonic()
                if self.cached is None:
                    self.cached = cached
                for index, token in enumerate(tokens):
                    if constraint and not allows(self._mask(constraint), token):
                        self._forbidden.append(token)
                        self._wary = WARY_CHOICES
                        return
                    await self._accept(token, scores[index] if scores else None)
                    if self.finished or token in stale_after:
                        return
        if len(self.output) == length:
            raise ServerFailed("ended an answer that had no token")

    def _completion(self, server: Server) -> tuple[Completion, set[int]]:
        """The request for all remaining tokens, and the ids after which its biases go stale."""
        request, generated = self.request, len(self.output)
        sampling, stale_after = corrected(
            request.sampling, request.prompt, self.output, server.penalises_prompt
        )
        needs_each = request.streamed or request.watched or request.constraint or stale_after
        completion = Completion(
            prompt=request.prompt + self.output,
            cache_salt=request.scope,
            adapter=request.adapter and request.adapter.name,
            max_tokens=request.max_tokens - generated,
            sampling=sampling._replace(seed=self._seed()),
            stop_ids=request.stop_ids,
            min_tokens=max(min(request.min_tokens, request.max_tokens) - generated, 0)
            * bool(request.stop_ids),
            top=request.top,
            ranks=request.ranks,
            bunch=1 if needs_each else BUNCH,
            priority=self.priority,
        )
        return completion, stale_after

    def _seed(self) -> int:
        """A server starts its noise afresh for each request, so one seed would repeat it."""
        place = self.request.sampling.seed % 2**64, len(self.output), len(self._forbidden)
        digest = hashlib.blake2b(struct.pack("<3Q", *place), digest_size=4).digest()
        return int.from_bytes(digest) >> 1  # To llama.cpp, 32 ones mean a random seed.

    def _mask(self, constraint: Constraint) -> Mask:
        return self.request.narrowed(constraint.allowed, len(self.output))

    async def _accept(self, token: int, score: Score | None) -> None:
        request = self.request
        self.output.append(token)
        if score:
            self._scores.append(score)
        self._on_token(self)
        if token in request.stop_ids:
            self.finished = True
        elif constraint := request.constraint:
            self._forbidden = []
            if self._slow_masks:
                loop = asyncio.get_running_loop()
                self._advancing = loop.run_in_executor(self._threads, self._advance, constraint)
                await self._await_mask()
            else:
                self._settle(*self._advance(constraint))
        else:
            self.finished = len(self.output) == request.max_tokens

    def _advance(self, constraint: Constraint) -> list[str | None]:
        started = time.thread_time()
        problems = constraint.advance_all([constraint], self.output[-1:])
        self._slow_masks = time.thread_time() - started > SLOW_MASK
        return problems

    async def _await_mask(self) -> None:
        if self._advancing:  # It goes on if we are cancelled, and the next `run` waits for it.
            [problem] = await asyncio.shield(self._advancing)
            self._advancing = None
            self._settle(problem)

    def _settle(self, problem: str | None) -> None:
        """The constraint has seen the last token, so it can tell whether the output is complete."""
        if len(self.output) == self.request.max_tokens:
            self.finished = True
        elif problem:
            self.finished, self.fault = True, Fault("invalid_job", problem)
