"""Run jobs through an engine in this process, as delivery would."""

import functools
import socket

import msgpack

from tokenspool.schemas.chunk import fold
from tokenspool.schemas.settings import EngineSettings
from tokenspool.worker.engine.native.core import EngineCore
from tokenspool.worker.engine.native.engine import NativeEngine
from tokenspool.worker.engine.native.limits import choose_limits
from tokenspool.worker.handoff import Assignment
from tokenspool.worker.kernels.choose import KernelOptions
from tokenspool.worker.loading.native import load_native, profile_of
from tokenspool.worker.models.files.checkpoint import open_checkpoint
from tokenspool.worker.models.load import load_model
from tokenspool.worker.text.plan import Planner
from tokenspool.worker.text.prompts.tokenizer import load_tokenizer
from tokenspool.worker.text.text_engine import TextEngine

_NO_ORDERS, _SILENT = socket.socketpair()


@functools.lru_cache(maxsize=4)
def _loaded(model, backend, dtype):
    checkpoint = open_checkpoint(str(model))
    loaded = load_model(checkpoint, KernelOptions("cpu", dtype, backend, threads=1))
    tokenizer = load_tokenizer(checkpoint.folder, model_type=checkpoint.config.model_type)
    sizes = loaded.vocabulary, loaded.context
    return loaded, Planner(
        tokenizer, checkpoint.eos_ids, *sizes, None, checkpoint.generation_config
    )


def engine_for(model, backend="c", dtype="float32", tamper=None, kv_tokens=8192, loop=(), **limits):
    """A new engine with a cold cache. It shares its weights with the last, which it replaces.

    `loop` is the engine's `overlap` and `buckets`.
    """
    loaded, planner = _loaded(model, backend, dtype)
    limits = choose_limits(loaded, kv_tokens=kv_tokens, **limits)
    core = EngineCore(Tampered(loaded, tamper) if tamper else loaded, limits, *loop)
    return Inspectable(NativeEngine(core), planner, "model", profile_of(loaded, limits, "0123"))


def loaded_engine(model, copies=None, **settings):
    """An engine as a worker loads it, with its adapters and its vision tower."""
    settings = EngineSettings(**{"dtype": "float32", "threads": 1, "kv_tokens": 8192} | settings)
    if copies:
        copies.mkdir(exist_ok=True)
    folder = open_checkpoint(str(model)).folder
    engine, planner, profile = load_native(str(model), folder, settings, None, copies)
    return Inspectable(engine, planner, "model", profile)


class Inspectable(TextEngine):
    @property
    def core(self):
        return self.engine.core


class Tampered:
    """A real model whose logits pass through `tamper(logits, tokens, positions)`, a row each."""

    capturable = False

    def __init__(self, model, tamper):
        self._model, self._tamper = model, tamper

    def __getattr__(self, name):
        return getattr(self._model, name)

    def forward(self, batches, *rest):
        self._batch = batches[0]
        self._model.forward(batches, *rest)

    def logits(self, rows, images=None):
        logits, batch = self._model.logits(rows, images), self._batch
        self._tamper(logits, batch.tokens[rows].tolist(), batch.positions[rows].tolist())
        return logits


def saying(model, ids, prompt_tokens=1):
    """An engine whose model follows any prompt of `prompt_tokens` with `ids`."""

    def tamper(logits, tokens, positions):
        for row, position in enumerate(positions):
            if 0 <= (index := position + 1 - prompt_tokens) < len(ids):
                logits[row, ids[index]] = 100

    return engine_for(model, tamper=tamper)


def assignment(key, fields, **changes):
    fresh = Assignment(str(key), msgpack.packb(fields), 12345, 0.5, 0.0, None, [])
    return fresh._replace(**changes)


def drain(engine):
    """Step until idle, and return each job's chunks."""
    encoded = {}
    while not engine.idle:
        for each in engine.step():
            encoded.setdefault(each.lease_id, []).append(each)
        if not engine.idle:
            engine.wait(_NO_ORDERS)
    return encoded


def unpack(encoded):
    return [msgpack.unpackb(each.payload) for each in encoded]


def chunks_of(engine, *jobs):
    for key, fields in enumerate(jobs):
        engine.start(assignment(key, fields))
    encoded = drain(engine)
    return [unpack(encoded[str(key)]) for key in range(len(jobs))]


def results_of(engine, *jobs):
    return [fold("job", chunks) for chunks in chunks_of(engine, *jobs)]


def result_of(engine, **fields):
    return results_of(engine, fields)[0]
