"""A private stack: a Redis on a Unix socket in a folder of its own, and a real worker."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tokenspool.producer.client.sync_client import Client
from tokenspool.producer.terminal import ERROR_PREFIX, tell
from tokenspool.schemas.errors import RedisUnreachable, SetupError
from tokenspool.schemas.settings import EngineSettings, variable

_MAX_FOLDER_BYTES = 70  # A socket's whole path must fit in 104.


def local(model: str | os.PathLike[str], **settings: Any) -> Client:
    """Start a private Redis and worker, and return their client once the model is loaded.

    They end when the client is closed or this process ends, even by a kill. `settings` are the
    worker's flags: `dtype="float32"`, `max_jobs=16`.
    """
    return _LocalClient(os.fspath(model), EngineSettings.read(settings))


class _LocalClient(Client):
    def __init__(self, model: str, settings: EngineSettings) -> None:
        self._stack = contextlib.ExitStack()
        url = self._stack.enter_context(private_stack(model, settings))
        super().__init__(url, model, patience=0)
        # A notebook's cell that is run again drops its client, and must not leave a worker behind.
        # Handles hold the inner client, so the stack lasts for as long as they do too.
        weakref.finalize(self._async, self._stack.close)

    def close(self) -> None:
        self.__exit__(None, None, None)

    def __exit__(self, *exception: Any) -> None:
        try:
            super().close()
        finally:
            self._stack.__exit__(*exception)


@contextlib.contextmanager
def private_stack(model: str, settings: EngineSettings, data: Path | None = None) -> Iterator[str]:
    """Gives the Redis's URL, once the worker serves `model`. It keeps its keys in `data`."""
    supervisor = _Supervisor(model, settings, data)
    try:
        with Client(supervisor.url, patience=0) as client:
            while not _is_served(client, model):
                if supervisor.ends_within(0.05):
                    raise supervisor.failure()
        yield supervisor.url
    except RedisUnreachable:
        # The supervisor ends Redis when the worker dies, so that nobody waits for ever.
        if supervisor.ends_within(2):
            raise supervisor.failure() from None
        raise
    finally:
        supervisor.stop()


def _is_served(client: Client, model: str) -> bool:
    try:
        served = client.overview().get(model)
    except RedisUnreachable:
        return False
    return served is not None and any(worker.ready for worker in served.workers)


class _Supervisor:
    """This process's end of supervisor.py."""

    def __init__(self, model: str, settings: EngineSettings, data: Path | None) -> None:
        server = shutil.which("redis-server") or shutil.which("valkey-server")
        if server is None:
            raise SetupError(
                "there is no redis-server or valkey-server on PATH; install one (apt install "
                "redis-server, brew install redis, or conda install -c conda-forge redis-server), "
                "or name a running Redis with --redis"
            )
        fits = len(os.fsencode(tempfile.gettempdir())) <= _MAX_FOLDER_BYTES
        folder = tempfile.mkdtemp(prefix="tokenspool-", dir=None if fits else "/tmp")
        socket = f"{folder}/redis.sock"
        self.url = f"unix://{quote(socket)}"
        storage = ["--dir", str(data), "--appendonly", "yes"] if data else ["--dir", folder]
        adapters = [f"--lora={each}" for each in settings.lora]  # A variable would split at spaces.
        plan = {
            "parent": os.getpid(),
            "folder": folder,
            "redis": [server, "--port", "0", "--unixsocket", socket, "--save", "", *storage],
            # -P, or a file of the user's such as random.py would stand in for a module.
            "worker": [sys.executable, "-P", "-m", "tokenspool", "worker", *adapters],
            "error_prefix": ERROR_PREFIX,
        }
        self._owner = os.getpid()
        self._cause: str | None = None
        self._process = subprocess.Popen(
            [sys.executable, "-IS", Path(__file__).with_name("supervisor.py"), json.dumps(plan)],
            env=_environment(model, self.url, settings, "info" if data else "warning"),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            errors="replace",
            start_new_session=True,  # Ctrl-C in a notebook must stop a cell, not the worker.
        )
        self._relay = threading.Thread(target=self._relay_log, daemon=True)
        self._relay.start()

    def _relay_log(self) -> None:
        """Pass on the worker's warnings, but keep its last words for the exception."""
        assert self._process.stderr
        with self._process.stderr as log:
            for line in log:
                if line.startswith(ERROR_PREFIX):
                    self._cause = line.removeprefix(ERROR_PREFIX).strip()
                elif line.strip():
                    with contextlib.suppress(OSError, ValueError):
                        tell(line.rstrip())

    def ends_within(self, seconds: float) -> bool:
        self._relay.join(seconds)
        return not self._relay.is_alive()

    def failure(self) -> SetupError:
        return SetupError(self._cause or "the private worker was killed; is memory short?")

    def stop(self) -> None:
        if os.getpid() != self._owner:
            return  # A forked child is leaving its parent's `with`.
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write("\n")
        self._process.wait()


def _environment(model: str, url: str, settings: EngineSettings, log_level: str) -> dict[str, str]:
    """A server's worker logs each failed job. Other callers report their own."""
    # Workers that start together cannot share a port, and this one's name is its model's.
    dropped = {variable("name"), variable("metrics_port")}
    given = {
        "model": model,
        "redis": url,
        **settings.model_dump(exclude_unset=True, exclude={"lora"}),
    }
    return (
        {variable("log_level"): log_level}
        | {name: value for name, value in os.environ.items() if name not in dropped}
        | {variable(name): str(value) for name, value in given.items() if value is not None}
    )
