"""The processes of `--tensor-parallel`. The engine is rank 0, and the others repeat its steps.

They live and die with it. If one ends, so does the engine, and Linux then kills the rest. If one
hangs, the engine hangs in its next step, and the worker's watchdog kills it.
"""

import contextlib
import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import torch
from torch import distributed

from tokenspool.schemas.errors import SetupError, first_line
from tokenspool.schemas.settings import EngineSettings
from tokenspool.worker.engine.native.adapters.pool import SLOTS
from tokenspool.worker.engine.native.device.capture import start_runner
from tokenspool.worker.engine.native.limits import choose_limits
from tokenspool.worker.engine.native.step import Limits
from tokenspool.worker.kernels.choose import KernelOptions
from tokenspool.worker.lifetime import die_with_parent
from tokenspool.worker.loading.adapters import adapter_memory
from tokenspool.worker.models.files.checkpoint import Checkpoint, open_checkpoint
from tokenspool.worker.models.interface import Model
from tokenspool.worker.models.load import load_model
from tokenspool.worker.models.ranks import Ranks

log = logging.getLogger(__name__)

CONNECT_SECONDS = 120
CONNECTION_ADVICE = (
    "on GPUs, NCCL_DEBUG=INFO tells more, and the usual cures are a larger /dev/shm "
    "and NCCL_P2P_DISABLE=1"
)


def load_rank(checkpoint: Checkpoint, settings: EngineSettings, index: int) -> Model:
    options = KernelOptions(**settings.model_dump(include={*KernelOptions._fields}))
    ranks = Ranks(settings.tensor_parallel, index)
    return load_model(checkpoint, options, settings.context, ranks, SLOTS * settings.has_adapters)


def limits_for(
    model: Model, settings: EngineSettings, overrun: int = 0, for_tower: int = 0
) -> Limits:
    """With several ranks, all must call this together, and all get the same limits."""
    sizes = settings.max_jobs, settings.step_tokens, settings.kv_tokens
    set_aside = for_tower + adapter_memory(settings, model.kernels.device)
    return choose_limits(model, *sizes, settings.memory_fraction, overrun, set_aside)


class TensorParallelWorkers:
    def __init__(self, model: str, settings: EngineSettings) -> None:
        """Start them loading. Call this in the main thread, since they end with the thread."""
        self.pipes: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        for index in range(1, settings.tensor_parallel):
            ours, theirs = Pipe()
            with theirs:
                command = sys.executable, "-P", "-m", __name__
                self._processes.append(subprocess.Popen(command, stdin=theirs.fileno()))
            ours.send((model, settings, index))
            self.pipes.append(ours)

    def join(self, model: Model) -> None:
        """Wait until each has loaded its share, and connect them all."""
        if not self.pipes:
            return
        for index, pipe in enumerate(self.pipes, 1):
            try:
                problem = pipe.recv()
            except (EOFError, OSError):
                problem = f"it ended with status {self._processes[index - 1].wait()} while loading"
            if problem:
                raise SetupError(f"rank {index}: {problem}")
        # They meet in a file that has no name, so nothing is left behind however they end.
        self._meeting = tempfile.TemporaryFile()  # noqa: SIM115
        path = f"/proc/{os.getpid()}/fd/{self._meeting.fileno()}"
        for pipe in self.pipes:
            pipe.send(path)
        # NCCL can wait for ever, and nothing interrupts it. So it waits in a thread of its own.
        try:
            ThreadPoolExecutor(1).submit(connect, model, path).result(CONNECT_SECONDS)
        except TimeoutError:
            late = f"the ranks did not connect within {CONNECT_SECONDS} s"
            raise SetupError(f"{late}; {CONNECTION_ADVICE}") from None
        except RuntimeError as error:
            cause = first_line(error)
            raise SetupError(f"the ranks cannot connect: {cause}; {CONNECTION_ADVICE}") from None
        for index, process in enumerate(self._processes, 1):
            threading.Thread(target=_end_with, args=(process, index), daemon=True).start()


def connect(model: Model, path: str) -> None:
    for library in "GLOO", "NCCL":  # All ranks are on this host, so no other needs to reach them.
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    ranks, gpu = model.ranks, model.kernels.device.type == "cuda"
    backend = "nccl" if gpu else "gloo"
    if gpu:
        torch.cuda.set_device(model.kernels.device)  # Each thread has its own.
    distributed.init_process_group(
        backend, f"file://{path}", world_size=ranks.size, rank=ranks.index
    )
    ranks.check_collectives(model.kernels.device, model.kernels.activations)


def _end_with(process: "subprocess.Popen[bytes]", index: int) -> None:
    log.error("Rank %d ended with status %d, and the engine ends with it.", index, process.wait())
    os._exit(1)


@torch.inference_mode()
def _run_worker(pipe: Connection) -> None:
    name, settings, index = pipe.recv()
    try:
        checkpoint = open_checkpoint(
            name, settings.revision, settings.trust_remote_code, settings.base_model
        )
        model = load_rank(checkpoint, settings, index)
    except Exception as error:  # Too little memory on this device, most likely.
        pipe.send(f"{type(error).__name__}: {first_line(error)}")
        return
    pipe.send(None)
    connect(model, pipe.recv())
    runner = start_runner(model, limits_for(model, settings), [] if settings.eager else None)
    wait: Callable[[], object] | None = None
    while True:
        match pipe.recv():
            case "forward", step:
                runner.forward(step)
                if wait:  # As the engine does, so that this rank's host runs no further ahead.
                    wait()
            case "sample", masks:
                wait = runner.sample(step, masks).wait
            case "not_finite", pages:
                runner.not_finite(pages)
            case "begin_loading", (slot, folder):
                runner.begin_loading(slot, folder)
            case "finish_loading", slot:
                runner.finish_loading(slot)
            case "unload", slot:
                runner.unload(slot)


if __name__ == "__main__":
    die_with_parent()
    with contextlib.suppress(EOFError):
        _run_worker(Connection(sys.stdin.fileno()))
    os._exit(0)
