"""Whether `tokenspool run` stays flat as its file grows, with the engine's time taken out: a real
Redis and a real worker whose engine is the stand-in, all on this machine.

    python -m benchmarks.batch [ROWS ...]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support import standin
from support.stack import Stack, clean_environment


def run(stack, folder, rows, max_tokens=1):
    """One run on a new file. Returns its seconds, and its own use of CPU and memory."""
    jobs, results = folder / "jobs.jsonl", folder / f"results-{time.monotonic_ns()}.jsonl"
    with jobs.open("w") as file:
        for number in range(rows):
            job = {"prompt": f"Is this spam? {number} " + "word " * 40, "max_tokens": max_tokens}
            print(json.dumps(job), file=file)
    command = [sys.executable, "-m", "tokenspool", "run", jobs, "-o", results]
    environment = clean_environment(TOKENSPOOL_REDIS=stack.url, TOKENSPOOL_MODEL=stack.model)
    start = time.perf_counter()
    process = subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    with results.open() as file:
        assert (status, sum(1 for _ in file)) == (0, rows)
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def measure_growth(rows):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with Stack(folder, "standin", command=standin.COMMAND, max_jobs=256) as stack:
            seconds, cpu, memory = run(stack, folder, rows)
            redis = stack.redis.info("memory")["used_memory_peak"] / 2**20
    print(
        f"{rows:>9,} rows: {seconds / rows * 1e3:.3f} ms a row ({cpu / rows * 1e3:.3f} of the "
        f"producer's CPU); peak memory: producer {memory:.1f} MiB, Redis {redis:.1f} MiB"
    )


def measure_overhead():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with Stack(folder, "standin", command=standin.COMMAND, step_seconds=0.001) as stack:
            seconds, start_up, _ = map(
                statistics.median, zip(*(run(stack, folder, 1) for _ in range(9)), strict=True)
            )
        with Stack(folder, "standin", command=standin.COMMAND, step_seconds=10) as stack:
            waited, cpu, _ = run(stack, folder, 64)
    print(f"one job, from start to exit: {seconds:.3f} s")
    print(f"waiting for 64 jobs: {(cpu - start_up) / waited:.2%} of a core")


if __name__ == "__main__":
    for rows in map(int, sys.argv[1:] or [20_000, 200_000]):
        measure_growth(rows)
    if not sys.argv[1:]:
        measure_overhead()
