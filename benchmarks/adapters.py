"""What LoRA adapters cost: in a batch, as they load, and in memory.

    python -m benchmarks.adapters [--jobs FOLDER] [--only race|turns|stall|memory]

Each has rank 16 on every linear layer, and random weights. The worker has its default settings.
"""

import argparse
import json
import os
import statistics
import tempfile
import threading
import time
import uuid
from functools import partial
from itertools import pairwise
from pathlib import Path

from benchmarks.speed.workloads import add_flags, read_jobs
from support.adapters import adapt
from support.driving import assignment, loaded_engine, results_of
from support.stack import Stack
from tokenspool import Client

BRIEF = {"prompt": "Hi", "max_tokens": 1}


def link_adapters(original, folder, names):
    """They differ in alpha alone, which is enough to make each a version of its own."""
    settings = json.loads((original / "adapter_config.json").read_bytes())
    for name in names:
        (own := folder / name).mkdir()
        alpha = {"lora_alpha": 16 + len(os.listdir(folder)) / 64}
        (own / "adapter_config.json").write_text(json.dumps(settings | alpha))
        (own / "adapter_model.safetensors").symlink_to(original / "adapter_model.safetensors")
    return names


def seconds_of(client, jobs):
    """With a salt of their own, so that no earlier round helps them."""
    salt, began = {"cache_salt": uuid.uuid4().hex}, time.perf_counter()
    assert not any(result.error for result in client.map(job | salt for job in jobs))
    return time.perf_counter() - began


def chats(options, names):
    """The workload on the base, and shared out among these adapters."""
    plain = [{k: v for k, v in job.items() if k != "id"} for job in read_jobs(options.jobs, "chat")]
    return plain, [job | {"adapter": names[at % len(names)]} for at, job in enumerate(plain)]


def turns(client, stack, add, options):
    """The race with no queue. Two engines take steps in turn, so the machine's drift cancels."""
    workloads, folder = chats(options, add([f"turn{at}" for at in range(8)])), stack.server.folder
    settings = {
        "lora_dir": str(folder / "adapters"),
        "dtype": "auto",
        "threads": None,
        "kv_tokens": None,
    }
    engines = [loaded_engine(options.model, folder / f"copies{at}", **settings) for at in (0, 1)]
    results_of(engines[1], *(job | {"max_tokens": 4} for job in workloads[1][:8]))
    for round in range(options.rounds):
        taken = [0, 0]
        for engine, jobs in zip(engines, workloads, strict=True):
            for key, job in enumerate(jobs):
                engine.start(assignment(key, job | {"cache_salt": str(round)}))
        while busy := [at for at, engine in enumerate(engines) if not engine.idle]:
            for at in busy:
                began = time.perf_counter()
                engines[at].step()
                taken[at] += time.perf_counter() - began
        print(f"in turns: {taken[0]:.1f} s and {taken[1]:.1f} s, {taken[1] / taken[0]:.3f} times")


def race(client, stack, add, options):
    names = add([f"team{index}" for index in range(8)])
    plain, adapted = chats(options, names)
    seconds_of(client, [job | {"max_tokens": 4} for job in adapted[:8]])
    ratios = []
    for _ in range(options.rounds):
        first, *own, last = (seconds_of(client, each) for each in (plain, adapted, adapted, plain))
        ratios.append(sum(own) / (first + last))
        print(f"chat: {(first + last) / 2:.1f} s on the base, {sum(own) / 2:.1f} s over 8 adapters")
    print(f"chat over 8 adapters takes {statistics.median(ratios):.3f} times as long")


def stall(client, stack, add, options):
    """The gaps between the chunks of a stream, while a short job comes for one model or another."""
    arrivals, endless = [], {"prompt": "Once", "max_tokens": None, "ignore_eos": True, "seed": 1}
    job = client.submit(endless)
    reader = threading.Thread(
        target=lambda: [arrivals.append(time.perf_counter()) for _ in job.stream()]
    )
    reader.start()
    time.sleep(1)
    for what, new in ("the base", False), ("an adapter that was just saved", True):
        start, waits = len(arrivals) - 1, []
        for index in range(10):
            adapter = add([f"new{index}"])[0] if new else None
            waits.append(seconds_of(client, [BRIEF | {"adapter": adapter}]))
            time.sleep(0.3)
        gaps = [1000 * (later - earlier) for earlier, later in pairwise(arrivals[start:])]
        print(
            f"jobs for {what} take {statistics.median(waits):.2f} s; a stream's gaps are"
            f" {statistics.median(gaps):.0f} ms, and at most {max(gaps):.0f} ms"
        )
    job.cancel()
    reader.join()


def memory(client, stack, add, options):
    names, status = (
        add([f"many{index}" for index in range(200)]),
        f"/proc/{stack.worker.engine_pid()}/status",
    )

    def report(when):
        fields = dict(line.split(":") for line in Path(status).read_text().splitlines())
        now, peak = (int(fields[name].split()[0]) / 1024 for name in ("VmRSS", "VmHWM"))
        print(f"{when}: the engine has {now:,.0f} MiB, and has had {peak:,.0f} MiB")

    report("before")
    for turn in range(3):
        taken = seconds_of(client, [BRIEF | {"adapter": name} for name in names])
        report(f"after a job for each of 200 adapters, round {turn + 1} ({taken:.0f} s)")


def main():
    parts = {"race": race, "turns": turns, "stall": stall, "memory": memory}
    add_flags(parser := argparse.ArgumentParser(description=__doc__.splitlines()[0]))
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        original, folder = Path(name, "original"), Path(name, "adapters")
        adapt(options.model, original, spread=0.005, r=16, target_modules="all-linear")
        folder.mkdir()
        with (
            Stack(Path(name), options.model, lora_dir=folder) as stack,
            Client(stack.url, stack.model) as client,
        ):
            for part in [parts[options.only]] if options.only else parts.values():
                part(client, stack, partial(link_adapters, original, folder), options)


if __name__ == "__main__":
    main()
