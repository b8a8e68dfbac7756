"""The engine process: a `JobEngine` that takes its orders from the pipe on its standard input."""

import contextlib
import gc
import importlib
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.settings import EngineSettings
from tokenspool.worker.handoff import Assignment, JobEngine
from tokenspool.worker.lifetime import die_with_parent
from tokenspool.worker.process.logs import start_logging
from tokenspool.worker.process.pipe import Pipe

_PULSE = 0.5  # Seconds of silence after which a step is reported, to show that it ended.


Loader = Callable[[str, str, EngineSettings, int, Path | None], JobEngine]


def run_engine(load_text_engine: Loader) -> None:
    _live_with_the_worker()
    pipe = Pipe(socket.socket(fileno=sys.stdin.fileno()))
    with contextlib.suppress(EOFError):
        while not (orders := pipe.receive(wait=True)):
            pass
        _, model, name, settings, log_level, step_timeout, copies = orders[0]
        start_logging(log_level)
        pipe.receive(wait=False)  # Raises if the worker died before the kernel knew to tell us.
        try:
            folder = Path(copies) if copies else None
            engine = load_text_engine(model, name, EngineSettings(**settings), step_timeout, folder)
        except SetupError as error:
            pipe.put("failed", str(error))
            pipe.flush(wait=True)
        else:
            pipe.put("ready", engine.profile, engine.load())
            pipe.flush(wait=True)
            try:
                _run(engine, pipe)
            except SetupError as error:  # The worker starts another engine, which looks afresh.
                logging.getLogger("tokenspool").error("%s", error)
    os._exit(0)  # Nothing is left to save, and torch takes a second to unload.


def _live_with_the_worker() -> None:
    # A terminal or systemd signals the whole group. That is for the worker to act on: an engine
    # that died of it would count against its jobs.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    die_with_parent()


def _run(engine: JobEngine, pipe: Pipe) -> None:
    reported_at, starved, adapters = 0.0, False, engine.profile.adapters
    while True:
        engine.wait(pipe.socket)
        orders = pipe.receive(wait=False)
        for kind, value in orders:
            if kind == "start":
                engine.start(Assignment(*value))
            else:
                engine.drop(value)
        chunks = [] if engine.idle else engine.step()
        returned, now = engine.take_returned(), time.monotonic()
        news = orders or chunks or returned or engine.idle or engine.starved != starved
        if engine.profile.adapters is not adapters:
            pipe.put("adapters", adapters := engine.profile.adapters)
            pipe.flush(wait=True)
        # Each report wakes the worker, which takes a core from the next step.
        if news or now - reported_at > _PULSE:
            pipe.put("step", chunks, returned, engine.load())
            pipe.flush(wait=True)
            reported_at, starved = now, engine.starved


def _load_text_engine(
    model: str, name: str, settings: EngineSettings, timeout: int, copies: Path | None
) -> JobEngine:
    gc.disable()  # Until the model is loaded. The imports make many objects, and no garbage.
    if settings.engine != "native":
        # transformers would spend seconds on importing torch, or advise installing it.
        sys.modules["torch"] = None  # type: ignore[assignment]
        os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    else:
        _spare_transformers_its_layers()
    from tokenspool.worker.loading import load_text_engine

    return load_text_engine(model, name, settings, timeout, copies)


def _spare_transformers_its_layers() -> None:
    """To validate a config's `hidden_act`, transformers imports its layers, and with them half of
    torch's compiler. That takes longer than torch itself. Given no activations, it validates none.
    """
    sys.modules["transformers.activations"] = SimpleNamespace(ACT2FN={})  # type: ignore[assignment]
    with contextlib.suppress(ImportError):  # These are its private names, which may change.
        importlib.import_module("transformers.utils.type_validators")
    del sys.modules["transformers.activations"]


if __name__ == "__main__":
    run_engine(_load_text_engine)
