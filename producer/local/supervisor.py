"""The process that owns a private Redis and worker, and ends them when their user is gone.

A process that is killed cleans nothing up, so another must. This one runs as a script, in a session
of its own, with the standard library alone. It stops at the first of: a byte or the end of its
standard input, a new parent, a signal, and the exit of either child.
"""

import contextlib
import ctypes
import json
import os
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def supervise(
    parent: int, folder: Path, redis: list[str], worker: list[str], error_prefix: str
) -> None:
    def parent_stays(seconds: float) -> bool:
        # The parent's forked children hold the pipe too, so its end alone would not do.
        return not select.select([sys.stdin], [], [], seconds)[0] and os.getppid() == parent

    log = folder / "redis.log"
    children: list[subprocess.Popen[bytes]] = []
    try:
        with log.open("wb") as file:
            children.append(_start(redis, file.fileno()))
        while all(child.poll() is None for child in children):
            if len(children) == 1 and (folder / "redis.sock").exists():
                children.append(_start(worker, sys.stderr.fileno()))
            if not parent_stays(0.005 if len(children) == 1 else 0.2):
                return
        if (status := children[0].poll()) is not None:
            last = log.read_text(errors="replace").strip().rpartition("\n")[2]
            print(f"{error_prefix}the private Redis ended ({status}): {last}", file=sys.stderr)
    finally:
        # Nothing that they hold is worth saving. A group, because the worker has an engine.
        for child in reversed(children):  # The worker first, or it might report that Redis is gone.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
        for child in children:
            child.wait()
        shutil.rmtree(folder, ignore_errors=True)


def _start(command: list[str], output: int) -> "subprocess.Popen[bytes]":
    def die_with_supervisor() -> None:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        process_group=0,
        preexec_fn=die_with_supervisor,
    )


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(1))
    plan = json.loads(sys.argv[1])
    supervise(**plan | {"folder": Path(plan["folder"])})
