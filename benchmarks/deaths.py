"""What the deaths of an engine cost the 256 innocent jobs that it holds.

    python -m benchmarks.deaths [--model MODEL]

The first death comes halfway, and the second as soon as the jobs are back, so that they all become
suspects. The stand-in's steps take 10 ms whatever the batch, as on a GPU, where small groups cost
the most. With it, the deaths can also come from a culprit among the jobs. Restarts are not counted.
"""

import argparse
import datetime
import os
import re
import signal
import tempfile
import time

import msgpack

from support import standin
from support.checkpoints import SMOL
from support.plain import result
from support.stack import Stack, wait_until
from tokenspool.schemas import ledger
from tokenspool.schemas.ledger import keys

JOBS = 256


def restarts(log):
    """The seconds from each death to the next engine's being ready, as the worker has logged."""
    stamps = re.findall(r"(?m)^(\S+ \S+) (?:ERROR the engine|INFO serving)", log)
    times = [datetime.datetime.fromisoformat(stamp) for stamp in stamps]
    return [
        (end - start).total_seconds() for start, end in zip(times[::2], times[1::2], strict=False)
    ]


def kill_twice(stack, delay):
    def holds_all():
        return stack.worker.presence().ready and stack.redis.zcard("tokenspool:leases:m") == JOBS

    time.sleep(delay)
    for _ in range(2):
        wait_until(holds_all, interval=0.002)
        os.kill(stack.worker.engine_pid(), signal.SIGKILL)
        wait_until(lambda: not stack.worker.presence().ready, interval=0.002)


def trial(stack, name, tokens, calm_seconds=0):
    """Returns the innocent jobs' texts, the seconds that they took, and how many engines died."""
    redis, ids = stack.redis, [f"{name}-{seed}" for seed in range(JOBS)]
    jobs = [
        {"prompt": f"Story {seed}:", "seed": seed, "max_tokens": tokens, "ignore_eos": True}
        for seed in range(JOBS)
    ]
    calls = [
        ledger.submit("m", id, msgpack.packb(job), notify=name)
        for id, job in zip(ids, jobs, strict=True)
    ]
    if name == "a culprit":
        calls.insert(JOBS // 3, ledger.submit("m", name, msgpack.packb({"prompt": "crash"})))
    logged, start = len(stack.worker.log()), time.perf_counter()
    ledger.execute(redis, calls)
    if name == "two deaths":
        kill_twice(stack, calm_seconds / 2)
    wait_until(lambda: redis.xlen(keys.done_key(name)) == JOBS, timeout=3600)
    seconds, pauses = time.perf_counter() - start, restarts(stack.worker.log()[logged:])
    return [result(redis, id)["text"] for id in ids], seconds - sum(pauses), len(pauses)


def report(title, model, faults, tokens, **settings):
    with (
        tempfile.TemporaryDirectory() as folder,
        Stack(folder, model, name="m", max_jobs=JOBS, **settings) as stack,
    ):
        expected, calm, _ = trial(stack, "calm", tokens)
        print(f"{title}, {tokens} tokens a job: {calm:.2f} s when calm", flush=True)
        for fault in faults:
            texts, seconds, deaths = trial(stack, fault, tokens, calm)
            assert texts == expected
            print(f"  {fault}: {seconds:.2f} s, {seconds / calm:.2f} times, {deaths} restarts")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    model = parser.parse_args().model
    stand_in = {"command": standin.COMMAND, "step_seconds": 0.01}
    report("the stand-in", "m", ["two deaths", "a culprit"], 128, **stand_in)
    report(model, model, ["two deaths"], 48)


if __name__ == "__main__":
    main()
