"""Real Redis servers and real worker processes, for tests and benchmarks."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from redis import Redis, RedisError

from tokenspool.schemas import ledger
from tokenspool.schemas.ledger.overview import OVERVIEW, read_overview

ROOT = Path(__file__).parents[1]
# scripts/test-versions runs clients on versions of redis-py that are too old for a worker.
WORKER_PYTHON = os.environ.get("WORKER_PYTHON", sys.executable)
WORKER = (WORKER_PYTHON, "-m", "tokenspool", "worker")
SHORT_LEASE = 1.5  # Seconds, for tests that wait for a takeover.
DURABLE = ("--appendonly", "yes", "--appendfsync", "always")


def wait_until(condition, timeout=120, interval=0.02):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {timeout} s: {condition}")
        time.sleep(interval)
    return value


def free_port():
    """Below those that the system gives to connections, one of which could take it meanwhile."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port := 10_000 + secrets.randbelow(22_000)))
            return port


def is_alive(pid):
    try:
        return "(zombie)" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def clean_environment(**variables):
    """This process's environment, less the developer's own TOKENSPOOL_* settings."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TOKENSPOOL_")}
    return kept | variables


class RedisServer:
    """A redis-server on loopback. `stop()` is a crash; `start()` reuses the port and the folder."""

    def __init__(self, folder, *options):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.options = [str(option) for option in options]
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.redis = Redis.from_url(self.url, protocol=2, socket_timeout=60)
        self.start()

    def start(self, *more_options):
        place = ["--bind", "127.0.0.1", "--port", str(self.port), "--dir", str(self.folder)]
        options = ["--save", "", "--logfile", "redis.log", *self.options, *more_options]
        self.process = subprocess.Popen(["redis-server", *place, *options])
        wait_until(self._answers)

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "redis.log").read_text()
        try:
            return self.redis.ping()
        except RedisError:
            return False

    def stop(self):
        self.process.kill()
        self.process.wait()
        self.redis.connection_pool.disconnect()

    def overview(self):
        return read_overview(ledger.accepted(*ledger.execute(self.redis, [OVERVIEW])))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


class Program:
    """A process with a log in `folder`. Settings go as flags: `max_jobs=2` is `--max-jobs 2`."""

    def __init__(self, folder, command, settings):
        flags = []
        for name, value in settings.items():
            flag = "--" + name.replace("_", "-")
            flags += [flag] if value is True else [flag, str(value)]
        self._log = folder / f"{type(self).__name__.lower()}-{time.monotonic_ns()}.log"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, *flags], stdout=log, stderr=log, cwd=ROOT, env=clean_environment()
            )

    def wait_until(self, condition, timeout=120):
        """If it never comes true, or the process ends first, the process is not left behind."""

        def while_running():
            assert self.process.poll() is None, f"the process exited:\n{self.log()}"
            return condition()

        try:
            return wait_until(while_running, timeout, interval=0.05)
        except BaseException:
            self.stop()
            raise

    def log(self):
        return self._log.read_text(errors="replace")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


class Worker(Program):
    """A `tokenspool worker`."""

    def __init__(self, server, model, *, command=WORKER, wait=True, **settings):
        super().__init__(server.folder, command, {"model": model, "redis": server.url, **settings})
        self.server, self.command = server, command
        self.model = str(settings.get("name", model))
        if wait:
            self.wait_until(lambda: (presence := self.presence()) and presence.ready, timeout=300)

    def presence(self):
        """This worker in the ledger's overview, or None."""
        model = self.server.overview().get(self.model)
        workers = model.workers if model else []
        return next((each for each in workers if f":{self.process.pid}:" in each.name), None)

    @contextlib.contextmanager
    def paused(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def engine_pid(self):
        """None between one engine's death and the start of the next."""
        pid = self.process.pid
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return int(children[0]) if children else None


class Stack:
    """A Redis and one worker on it. `model` is the name to submit to."""

    def __init__(self, folder, model, **settings):
        self.server = RedisServer(folder)
        try:
            self.worker = Worker(self.server, model, **settings)
        except BaseException:
            self.server.stop()
            raise
        self.url, self.redis, self.model = self.server.url, self.server.redis, self.worker.model

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.worker.stop()
        self.server.stop()
