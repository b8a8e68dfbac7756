"""What the queue adds to the engine, and sampling to greedy decoding, on a machine that drifts.

Two runs a minute apart can differ by more than either overhead. So the two sides of a comparison
take turns of a quarter of a second, and each is charged only for its own.
"""

import argparse
import os
import select
import signal
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from benchmarks.speed import report, workloads
from benchmarks.speed.contenders import Library, Tokenspool

TURN = 0.25


class Side:
    """`begin` starts the work, adds any process to `pids`, and gives a file to wait on."""

    def __init__(self, pids, begin):
        self.pids, self.seconds, self.done = pids, 0.0, False
        self._begin, self._ending = begin, None
        self._signal(signal.SIGSTOP)

    def take_turn(self):
        start = time.perf_counter()
        self._signal(signal.SIGCONT)
        self._ending = self._ending or self._begin()
        self.done = bool(select.select([self._ending], [], [], TURN)[0])
        self._signal(signal.SIGSTOP)
        self.seconds += time.perf_counter() - start

    def _signal(self, number):
        for pid in self.pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)


def alternate(sides):
    while unfinished := [side for side in sides if not side.done]:
        for side in unfinished:
            side.take_turn()


@contextmanager
def engine_alone(model, jobs, warm_up, folder):
    with (
        (folder / "engine.log").open("w") as log,
        Library("engine", model, "", log, warm_up) as own,
    ):
        yield Side([own.pid], lambda: own.send(jobs))
        own.receive()


@contextmanager
def whole_stack(model, jobs, warm_up, folder, quantize=None):
    ours = Tokenspool(model, folder, warm_up, quantize=quantize)
    with ours.warm_stack() as stack, ExitStack() as running:
        pids = [stack.server.process.pid, stack.worker.process.pid, stack.worker.engine_pid()]

        def begin():
            command = running.enter_context(ours.running(stack, jobs))
            pids.append(command.pid)
            ending = os.pidfd_open(command.pid)
            running.callback(os.close, ending)
            return ending

        yield Side(pids, begin)


def comparisons(model, quantised, quantize):
    """Two sides for each, as (how it runs, the model, the workload)."""
    if quantised or quantize:
        smaller = partial(whole_stack, quantize=quantize), quantised or model
        return {
            f"`{name}`, quantised": [(*smaller, name), (whole_stack, model, name)]
            for name in workloads.NAMES
        }
    chat = whole_stack, model, "chat"
    return {
        "`chat` over the engine alone": [chat, (engine_alone, model, "chat")],
        "`sampled` over `chat`": [(whole_stack, model, "sampled"), chat],
    }


def extra_time(pair, jobs, warm_up):
    """How much longer the first side takes than the second. Both start new, and are warmed up."""
    with ExitStack() as stack:
        sides = []
        for side, model, workload in pair:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            sides.append(stack.enter_context(side(model, jobs[workload], warm_up, folder)))
        alternate(sides)
    return sides[0].seconds / sides[1].seconds - 1


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.turns", description=__doc__)
    workloads.add_flags(parser)
    parser.add_argument("--quantised", metavar="MODEL", help="compare this with --model instead")
    parser.add_argument("--quantize", choices=["int8", "int4"], help="or --model with this flag")
    options = parser.parse_args()
    pairs = comparisons(options.model, options.quantised, options.quantize)
    jobs, warm_up = workloads.load(options, {name for pair in pairs.values() for *_, name in pair})
    extras = {
        name: [extra_time(pair, jobs, warm_up) for _ in range(options.rounds)]
        for name, pair in pairs.items()
    }
    print(report.overheads_table(extras))


if __name__ == "__main__":
    main()
