"""A worker's side of its engine process. The model runs there, with a GIL of its own, so that
neither a long step nor a crash keeps the worker from renewing its leases or handing them back."""

import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.settings import EngineSettings
from tokenspool.worker.handoff import Assignment, EncodedChunk, Load, Profile, Returned
from tokenspool.worker.process.pipe import Pipe

# -P keeps the files of the current folder from being imported.
ENGINE_COMMAND = (sys.executable, "-P", "-m", "tokenspool.worker.process.main")
_NO_LOAD = Load(0.0, False, 0, 0, [], 0, 0, 0)


class EngineDied(Exception):
    """Its message says how: "exited with status 1"."""


class EngineProcess:
    """Create and restart it in the main thread: Linux ends it with the thread that started it."""

    def __init__(
        self,
        command: Sequence[str],
        model: str,
        name: str,
        settings: EngineSettings,
        log_level: str,
        step_timeout: int,
        copies: Path | None = None,
    ) -> None:
        self._command = command
        rest = log_level, step_timeout, copies and str(copies)
        self._load_order = ("load", model, name, settings.model_dump(), *rest)
        self._spawn()

    def _spawn(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            # Libraries may print, and our standard output may be somebody's results.
            self._process = subprocess.Popen(
                self._command, stdin=theirs.fileno(), stdout=sys.stderr
            )
        self.pipe = Pipe(ours)
        self.pipe.put(*self._load_order)
        self.pipe.flush(wait=True)
        self.profile: Profile | None = None  # Until the model is loaded.
        self.load = _NO_LOAD
        self.stepped = time.monotonic()  # When it last reported a step, or that it is ready.
        self.silence = 0.0  # Seconds, as the watchdog counts them.

    def start(self, assignment: Assignment) -> None:
        self.pipe.put("start", assignment)

    def drop(self, lease_id: str) -> None:
        self.pipe.put("drop", lease_id)

    def receive(self) -> tuple[list[EncodedChunk], list[Returned]]:
        """Take in what the engine has said. Raises EngineDied, or SetupError from its loading."""
        try:
            messages = self.pipe.receive(wait=False)
        except EOFError:
            raise EngineDied(self._cause_of_death()) from None
        chunks: list[EncodedChunk] = []
        returned: list[Returned] = []
        for message in messages:
            self.silence, self.stepped = 0, time.monotonic()
            match message:
                case ["step", step_chunks, step_returned, load]:
                    chunks += (EncodedChunk(*chunk) for chunk in step_chunks)
                    returned += (Returned(*each) for each in step_returned)
                    self.load = Load(*load)
                case ["ready", profile, load]:
                    self.profile, self.load = Profile(*profile), Load(*load)
                case ["adapters", names] if self.profile:
                    self.profile = self.profile._replace(adapters=names)
                case ["failed", cause]:
                    raise SetupError(cause)
        return chunks, returned

    def _cause_of_death(self) -> str:
        try:
            status = self._process.wait(timeout=1)
        except subprocess.TimeoutExpired:
            return "closed its pipe"
        if status < 0:
            return f"died of signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"

    def restart(self) -> None:
        self.close()
        self._spawn()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self.pipe.socket.close()
