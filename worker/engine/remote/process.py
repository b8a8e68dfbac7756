"""A server that the worker starts itself. It must end with the worker, however that ends.

A server has processes of its own, which hold the GPU, so Linux's signal to a dead parent's child
is not enough. This file is also a program, the supervisor, that stands between the two. It leads a
process group with the server in it, and ends that group when its standard input is closed.
"""

import contextlib
import logging
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping

from tokenspool.schemas.errors import SetupError

log = logging.getLogger(__name__)

GRACE_SECONDS = 5  # Between SIGTERM and SIGKILL. `docker run` needs them to stop its container.


class ServerProcess:
    def __init__(self, command: list[str], model: str, environment: Mapping[str, str]) -> None:
        if shutil.which(command[0]) is None:
            raise SetupError(
                f"there is no {command[0]!r} on PATH; install it, or give --engine-url for a server"
                " that is running, or --engine-command for one to start"
            )
        self._command, self._model, self._environment = command, model, environment
        self._supervisor: subprocess.Popen[str] | None = None
        self._last_lines: deque[str] = deque(maxlen=30)

    def start(self) -> str:
        """End the last one, if there is one, and return the URL that the new one will have."""
        self.stop()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        words = [
            word.replace("{port}", str(port)).replace("{model}", self._model)
            for word in self._command
        ]
        self._supervisor = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *words],
            env={**os.environ, **self._environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        self._last_lines.clear()
        self._relay = threading.Thread(target=self._relay_log, args=[self._supervisor], daemon=True)
        self._relay.start()
        return f"http://127.0.0.1:{port}"

    @property
    def has_ended(self) -> bool:
        return self._supervisor is not None and self._supervisor.poll() is not None

    def last_words(self) -> str:
        """Once the server has ended: how it ended, and its last line that mentions an error."""
        self._relay.join(1)
        *lines, ending = self._last_lines or ["ended"]
        errors = [line for line in lines if "error" in line.lower() or "failed" in line.lower()]
        return f"{ending}: {(errors or lines)[-1]:.400}" if lines else ending

    def stop(self) -> None:
        if supervisor := self._supervisor:
            assert supervisor.stdin
            supervisor.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                supervisor.wait(GRACE_SECONDS + 1)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(
                    supervisor.pid, signal.SIGKILL
                )  # In case somebody has killed the supervisor.
            supervisor.wait()
            self._supervisor = None

    def _relay_log(self, supervisor: "subprocess.Popen[str]") -> None:
        assert supervisor.stdout
        with supervisor.stdout as lines:
            for line in filter(None, map(str.rstrip, lines)):
                self._last_lines.append(line)
                log.info("server: %s", line)


def _supervisor(command: list[str]) -> None:
    for ignored_by_the_engine in signal.SIGINT, signal.SIGTERM:
        signal.signal(ignored_by_the_engine, signal.SIG_DFL)
    try:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        while server.poll() is None and not select.select([sys.stdin], [], [], 0.1)[0]:
            pass
        os.killpg(0, signal.SIGTERM)
        status = server.wait(GRACE_SECONDS)
        print(f"exited with status {status}" if status >= 0 else f"died of signal {-status}")
    except (OSError, subprocess.TimeoutExpired) as error:
        print(f"could not be run: {error}")
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _supervisor(sys.argv[1:])
