"""What the host spends on a token and on a job, with a model too small to matter.

    python -m benchmarks.host [--against REVISION]

A GPU waits for all of this, so it sets a ceiling that no kernel can lift. Each figure is from a
`tokenspool run` against a real Redis and a warm worker, with one thread and 256 slots.

A shared machine's speed can change threefold within a minute. So two commits take short turns, the
one that is behind going next: they end together, and each is charged only for its own turns.
"""

import argparse
import json
import os
import random
import statistics
import string
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import ExitStack
from operator import itemgetter
from pathlib import Path

from benchmarks.shapes import made_up_tokenizer
from benchmarks.speed.turns import Side
from support.checkpoints import random_model
from support.releases import export, import_path
from support.stack import ROOT, WORKER, Stack, clean_environment

SHAPE = {
    "vocab_size": 256,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}
WORKLOADS = {  # How many jobs, and the fewest and the most tokens out. About 40 go in.
    "sampled": (2500, 100, 160),
    "one-token": (10_000, 1, 1),
}
LONGEST_WAIT = 5  # Turns. Much longer, and a worker would outstay its leases.


def write_model(folder):
    made_up_tokenizer(SHAPE["vocab_size"]).save_pretrained(folder)
    random_model(**SHAPE).save_pretrained(folder)


def write_jobs(path, count, fewest, most):
    rng = random.Random(count)
    with path.open("w") as file:
        for seed in range(count):
            prompt = "".join(rng.choices(string.ascii_lowercase + " ", k=rng.randint(30, 50)))
            job = {"prompt": prompt, "max_tokens": rng.randint(fewest, most), "ignore_eos": True}
            print(json.dumps(job | {"temperature": 0.8, "top_p": 0.9, "seed": seed}), file=file)


def cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


class Run(Side):
    """One `tokenspool run`, which stands still, with its stack, except during its turns."""

    def __init__(self, checkout, stack, jobs):
        self.results = jobs.with_name(f"results-{time.monotonic_ns()}.jsonl")
        self._command = [sys.executable, "-m", "tokenspool", "run", jobs, "-o", self.results]
        self._command += ["--redis", stack.url, "--model", stack.model]
        self._environment = clean_environment(PYTHONPATH=import_path(checkout))
        self._named = {
            "engine": stack.worker.engine_pid(),
            "dispatcher": stack.worker.process.pid,
            "Redis": stack.server.process.pid,
        }
        self._before = {name: cpu_seconds(pid) for name, pid in self._named.items()}
        super().__init__([*self._named.values()], self._start)

    def _start(self):
        self._process = subprocess.Popen(
            self._command, env=self._environment, stderr=subprocess.DEVNULL
        )
        self.pids.append(self._process.pid)
        return os.pidfd_open(self._process.pid)

    def progress(self):
        journal = self.results.with_suffix(".jsonl.journal")
        return journal.stat().st_size if journal.exists() else 0

    def finish(self):
        """Returns the results, and seconds: on the wall, and of each process's CPU time."""
        _, status, usage = os.wait4(self._process.pid, 0)
        assert status == 0, f"{self._command} failed"
        seconds = {name: cpu_seconds(pid) - self._before[name] for name, pid in self._named.items()}
        seconds = {"wall": self.seconds, **seconds, "run": usage.ru_utime + usage.ru_stime}
        return self.results.read_bytes(), seconds


def in_turns(runs):
    turns = deque(maxlen=LONGEST_WAIT)
    while going := [run for run in runs if not run.done]:
        run = min(going, key=lambda run: (run in turns, run.progress()))
        run.take_turn()
        turns.append(run)
    return [run.finish() for run in runs]


def measure(checkouts, folder):
    """Each workload once, on new stacks. Returns each checkout's figures by workload."""
    settings = {"name": "small", "threads": 1, "max_jobs": 256}
    with ExitStack() as running:
        stacks = {}
        for checkout in checkouts:
            command = ("env", f"PYTHONPATH={import_path(checkout)}", *WORKER)
            stack = Stack(
                tempfile.mkdtemp(dir=folder), folder / "model", command=command, **settings
            )
            stacks[checkout] = running.enter_context(stack)
        figures = {
            name: in_turns([Run(*side, folder / f"{name}.jsonl") for side in stacks.items()])
            for name in ("warm-up", *WORKLOADS)
        }
    return [dict(zip(figures, own, strict=True)) for own in zip(*figures.values(), strict=True)]


def busiest(seconds):
    return max(seconds["engine"], seconds["dispatcher"])


def report(workload, rounds):
    """`rounds` has each side's results and seconds, round by round."""
    medians = {}
    for side, runs in rounds.items():
        seconds = [each[workload][1] for each in runs]
        medians[side] = {name: statistics.median(s[name] for s in seconds) for name in seconds[0]}
    ours = medians["this checkout"]
    print(f"\n| `{workload}`, in seconds | {' | '.join(ours)} |\n|---{'|---' * len(ours)}|")
    for side, seconds in medians.items():
        print(f"| {side} | {' | '.join(f'{each:.2f}' for each in seconds.values())} |")
    for side in list(rounds)[1:]:
        for what, of in ("wall time", itemgetter("wall")), ("busiest worker process", busiest):
            pairs = zip(rounds["this checkout"], rounds[side], strict=True)
            shares = sorted(of(a[workload][1]) / of(b[workload][1]) for a, b in pairs)
            spread = f"{shares[0]:.2f} to {shares[-1]:.2f}"
            print(f"{what}: {statistics.median(shares):.2f} of {side}'s ({spread})")
    if len({each[workload][0] for runs in rounds.values() for each in runs}) > 1:
        sys.exit(f"The results of `{workload}` differ from one run to another.")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("--against", metavar="REVISION", help="also time this commit, in turns")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder / "model")
        for workload, sizes in {**WORKLOADS, "warm-up": (300, 1, 40)}.items():
            write_jobs(folder / f"{workload}.jsonl", *sizes)
        sides = {"this checkout": ROOT}
        if options.against:
            sides[options.against] = export(options.against, folder / "against")
        rounds = {side: [] for side in sides}
        for _ in range(options.rounds):
            for side, figures in zip(sides, measure(sides.values(), folder), strict=True):
                rounds[side].append(figures)
    for workload in WORKLOADS:
        report(workload, rounds)


if __name__ == "__main__":
    main()
