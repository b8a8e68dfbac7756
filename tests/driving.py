"""Run jobs through a batcher in this process, as delivery would."""

import dataclasses
import functools

import msgpack

from tests import oracle
from tokenspool.schemas.chunk import fold
from tokenspool.worker.batcher import Batcher, profile_of
from tokenspool.worker.engine.engine import Engine
from tokenspool.worker.engine.limits import choose_limits
from tokenspool.worker.handoff import Assignment
from tokenspool.worker.models.checkpoint import open_checkpoint
from tokenspool.worker.models.load import load_model
from tokenspool.worker.text.plan import Planner


@functools.lru_cache(maxsize=4)
def _loaded(model, backend, dtype):
    checkpoint = open_checkpoint(str(model))
    loaded = load_model(checkpoint, "cpu", dtype, backend)
    tokenizer = oracle.tokenizer(model)
    return loaded, Planner(tokenizer, checkpoint.eos_ids, loaded.vocabulary, loaded.context)


def batcher_for(model, backend="c", dtype="float32", tamper=None, kv_tokens=8192, **limits):
    """A new batcher with a cold cache. It shares its weights with the last, which it replaces."""
    loaded, planner = _loaded(model, backend, dtype)
    limits = choose_limits(loaded, kv_tokens=kv_tokens, **limits)
    engine = Engine(Tampered(loaded, tamper) if tamper else loaded, limits)
    return Batcher(engine, planner, "model", profile_of(loaded, limits, "0123"))


class Tampered:
    """A real model whose logits pass through `tamper(logits, tokens, positions)`, a row each."""

    capturable = False

    def __init__(self, model, tamper):
        self._model, self._tamper = model, tamper

    def __getattr__(self, name):
        return getattr(self._model, name)

    def forward(self, batch):
        logits = self._model.forward(batch)
        rows = slice(None) if batch.logit_rows is None else batch.logit_rows
        self._tamper(logits, batch.tokens[rows].tolist(), batch.positions[rows].tolist())
        return logits


def saying(model, ids, prompt_tokens=1):
    """A batcher whose model follows any prompt of `prompt_tokens` with `ids`."""

    def tamper(logits, tokens, positions):
        for row, position in enumerate(positions):
            if 0 <= (index := position + 1 - prompt_tokens) < len(ids):
                logits[row, ids[index]] = 100

    return batcher_for(model, tamper=tamper)


def assignment(key, fields, **changes):
    fresh = Assignment(str(key), msgpack.packb(fields), 12345, 0.5, 0.0, None, [])
    return dataclasses.replace(fresh, **changes)


def drain(batcher):
    """Step until idle, and return each job's cuts."""
    cuts = {}
    while not batcher.idle:
        for cut in batcher.step():
            cuts.setdefault(cut.key, []).append(cut)
    return cuts


def unpack(cuts):
    return [msgpack.unpackb(cut.chunk) for cut in cuts]


def chunks_of(batcher, *jobs):
    for key, fields in enumerate(jobs):
        batcher.start(assignment(key, fields))
    cuts = drain(batcher)
    return [unpack(cuts[str(key)]) for key in range(len(jobs))]


def results_of(batcher, *jobs):
    return [fold("job", chunks) for chunks in chunks_of(batcher, *jobs)]


def result_of(batcher, **fields):
    return results_of(batcher, fields)[0]
