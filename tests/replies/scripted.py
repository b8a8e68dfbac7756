"""The text layer with no model: a test says which tokens are drawn, and where chunks are cut."""

import functools

import msgpack

from support.driving import assignment
from support.replies import VOCABULARY, tokenizer_of
from tokenspool.schemas.chunk import fold
from tokenspool.schemas.job import parse_job
from tokenspool.worker.engine.interface import Progress
from tokenspool.worker.text.generation import Generation
from tokenspool.worker.text.plan import Planner

EOS = 2
MODEL = {"name": "scripted", "fingerprint": "0123", "dtype": "float32"}
QUESTION = [{"role": "user", "content": "Well?"}]


@functools.cache
def planner_of(family):
    return Planner(tokenizer_of(family), [EOS], VOCABULARY, 8192)


def ids_of(family, reply):
    return [*tokenizer_of(family).encode(reply, add_special_tokens=False), EOS]


def plan_for(planner, fields, published=(), **changes):
    given = assignment(
        "job", fields, token_ids=[*published], first_token=0.1 if published else None, **changes
    )
    [plan] = planner([(parse_job(fields), given)])
    if isinstance(plan, Exception):
        raise plan
    return given, plan


class Script:
    """In the engine's place, it gives out the tokens that a test has put in."""

    def __init__(self):
        self.tokens, self.finished = [], False

    def take(self, _):
        tokens, self.tokens = self.tokens, []
        return Progress(tokens, [], [], 0, self.finished)


def chunks_for(planner, ids, fields, cuts=(), takeovers=(), **changes):
    """A chunk is due after each number of tokens in `cuts`. After those in `takeovers`, a new owner
    starts from what was published."""
    chunks, published, takeovers = [], [], set(takeovers)
    while True:
        given, plan = plan_for(planner, fields, published, **changes)
        script, [request] = Script(), plan.requests
        generation = Generation(given, 0, plan, planner.pieces, MODEL, script.take)
        for count, token in enumerate(ids[len(published) :], len(published) + 1):
            script.tokens.append(token)
            script.finished = token in request.stop_ids or count == len(ids)
            if (script.finished or request.watched) and generation.read():
                return [*chunks, msgpack.unpackb(generation.last_chunk().payload)]
            if count in cuts and (chunk := generation.next_chunk(0)):
                chunks.append(msgpack.unpackb(chunk.payload))
                published += chunk.token_ids
            if count in takeovers:
                takeovers.remove(count)
                break


def read(family, reply, ended=True, **fields):
    """The result, if the model writes `reply`. Unless `ended`, it is cut off there."""
    ids = ids_of(family, reply)[: None if ended else -1]
    fields = fields if "prompt" in fields else {"messages": QUESTION} | fields
    return fold("job", chunks_for(planner_of(family), ids, fields, range(len(ids))))
