"""A real worker whose engine has no model: what is left is the cost of the queue.

    python -m support.standin --model NAME --redis URL [any flag of `tokenspool worker`]

A job gets `max_tokens` tokens (16 by default), one per step, each a function of its seed and its
position. A step takes no time, or `--step-seconds`. Some prompts play a faulty engine: "crash" ends
the process, "starve" reports a full KV cache, and "mute" never gets as far as a token. "large" has
a first chunk of 14 MB. "fail" fails with its first token, and so does "fail while PATH" for as long
as that file exists. The engine of a model named "broken" dies at every step, and that of
"slow to load" takes an hour to start.
"""

import functools
import os
import random
import select
import sys
import time
from dataclasses import dataclass
from typing import Annotated

import msgpack
import typer

from support.stack import WORKER_PYTHON
from tokenspool.cli.flags import settings_flags
from tokenspool.schemas.codec import encode_chunk
from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.settings import EngineSettings
from tokenspool.worker.handoff import EncodedChunk, Load, Profile
from tokenspool.worker.process.main import run_engine
from tokenspool.worker.settings import WorkerSettings

COMMAND = (WORKER_PYTHON, "-m", "support.standin")


def token(seed, position):
    return (seed + 7919 * position) % 50_000


def text(seed, count):
    """What an undisturbed job's chunks add up to."""
    return "".join(f" {token(seed, position)}" for position in range(count))


@functools.cache
def large_text():
    """No two parts of it are alike."""
    return random.Random(0).randbytes(7_000_000).hex()


@dataclass(slots=True)
class Sequence:
    prompt: str
    seed: int
    max_tokens: int
    position: int
    announced: bool
    priority: int


class StandIn:
    def __init__(self, step_seconds, model, name, settings, step_timeout, copies):
        time.sleep(3600 * (model == "slow to load"))
        dtype, max_jobs = settings.dtype, settings.max_jobs or 64
        self.profile = Profile(model, dtype, "cpu", "standin", max_jobs, 2048, 2048 * max_jobs)
        self._step_seconds = step_seconds
        self._sequences = {}
        self._started = self._generated = 0

    @property
    def idle(self):
        return not self._sequences

    @property
    def starved(self):
        return any(sequence.prompt == "starve" for sequence in self._sequences.values())

    def start(self, assignment):
        self._started += 1
        job = msgpack.unpackb(assignment.payload, strict_map_key=False)
        self._sequences[assignment.lease_id] = Sequence(
            prompt=job.get("prompt", ""),
            seed=job.get("seed", assignment.seed),
            max_tokens=max(job.get("max_tokens", 16), 1),
            position=len(assignment.token_ids),
            announced=assignment.first_token is not None,
            priority=assignment.priority,
        )

    def drop(self, key):
        self._sequences.pop(key, None)

    def wait(self, orders):
        if self.idle:
            select.select([orders], [], [])

    def take_returned(self):
        return []

    def step(self):
        if self._step_seconds:
            time.sleep(self._step_seconds)
        chunks = []
        for key, sequence in list(self._sequences.items()):
            if sequence.prompt == "crash" or self.profile.fingerprint == "broken":
                os._exit(1)
            if sequence.prompt != "mute":
                chunks.append(self._advance(key, sequence))
        self._generated += len(chunks)
        return chunks

    def _advance(self, key, sequence):
        id = token(sequence.seed, sequence.position)
        chunk = {"text": f" {id}"}
        sequence.position += 1
        if not sequence.announced:
            chunk["prompt_tokens"], sequence.announced = 1, True
            if sequence.prompt == "large":
                chunk["prompt"] = large_text()
        if sequence.position == sequence.max_tokens:
            chunk |= {"finish_reason": "length", "completion_tokens": sequence.position}
            del self._sequences[key]
        if sequence.prompt.startswith("fail") and os.path.exists(sequence.prompt[11:] or "/"):
            fault = {"code": "engine_failed", "message": f"<b>told</b> to {sequence.prompt}"}
            chunk |= {"finish_reason": "error", "completion_tokens": sequence.position}
            chunk["error"] = fault
            self._sequences.pop(key, None)
        ending = chunk.get("completion_tokens", 0), [*chunk.get("error", {}).values()]
        return EncodedChunk(
            key, encode_chunk(chunk), [id], chunk.get("finish_reason"), 1, 0, *ending
        )

    def load(self):
        kv_use = len(self._sequences) / self.profile.max_jobs
        free_tokens = self.profile.kv_tokens
        load = Load(kv_use, self.starved, free_tokens, 0, [], self._started, 0, self._generated)
        if not self.starved:
            return load
        return load._replace(starved_priority=max(s.priority for s in self._sequences.values()))


@settings_flags("engine_settings", EngineSettings)
@settings_flags("settings", WorkerSettings)
def worker(model: Annotated[str, typer.Option()], settings, engine_settings, step_seconds=0.0):
    from tokenspool.worker.delivery.serve import serve

    engine_command = (*COMMAND, "engine", str(step_seconds))
    raise typer.Exit(serve(model, settings, engine_settings, engine_command))


if __name__ == "__main__":
    if sys.argv[1:2] == ["engine"]:
        run_engine(functools.partial(StandIn, float(sys.argv[2])))
    else:
        app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
        app.command()(worker)
        try:
            app()
        except SetupError as error:  # As the real command reports it.
            print(error, file=sys.stderr)
            sys.exit(2)
