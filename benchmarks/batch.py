"""Whether `tokenspool run` stays flat as its file grows, with the engine's time taken out: a real
Redis and a real worker whose engine is the stand-in, all on this machine.

    python -m benchmarks.batch [ROWS ...] [--parquet] [--meta-bytes N]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from support import standin
from support.stack import Stack, clean_environment


def write_lines(path, rows, meta_bytes):
    meta = {"meta": "x" * meta_bytes} if meta_bytes else {}
    with path.open("w") as file:
        for number in range(rows):
            print(json.dumps({"prompt": prompt(number), **meta}), file=file)


def write_parquet(path, rows, meta_bytes):
    import pyarrow.parquet

    columns = {"prompt": [prompt(number) for number in range(rows)], "id": range(rows)}
    if meta_bytes:
        columns["meta"] = ["x" * meta_bytes] * rows
    pyarrow.parquet.write_table(pyarrow.table(columns), path)


def prompt(number):
    return f"Is this spam? {number} " + "word " * 40


def count_rows(path):
    if path.suffix == ".jsonl":
        with path.open() as file:
            return sum(1 for _ in file)
    import pyarrow.parquet

    return pyarrow.parquet.read_metadata(path).num_rows


def run(stack, folder, rows, suffix=".jsonl", meta_bytes=0):
    """One run from a new file to another of its format: its seconds, its CPU and its memory."""
    jobs, results = folder / f"jobs{suffix}", folder / f"results-{time.monotonic_ns()}{suffix}"
    # In a process of its own, since a child's peak memory counts what its parent had.
    with ProcessPoolExecutor(1) as pool:
        write = write_lines if suffix == ".jsonl" else write_parquet
        pool.submit(write, jobs, rows, meta_bytes).result()
    command = [sys.executable, "-m", "tokenspool", "run", jobs, "-o", results, "--max-tokens", "1"]
    environment = clean_environment(TOKENSPOOL_REDIS=stack.url, TOKENSPOOL_MODEL=stack.model)
    start = time.perf_counter()
    process = subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    with ProcessPoolExecutor(1) as pool:
        assert (status, pool.submit(count_rows, results).result()) == (0, rows)
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def measure_growth(rows, suffix, meta_bytes):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with Stack(folder, "standin", command=standin.COMMAND, max_jobs=256) as stack:
            seconds, cpu, memory = run(stack, folder, rows, suffix, meta_bytes)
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
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("rows", nargs="*", type=int, default=[20_000, 200_000])
    parser.add_argument("--parquet", action="store_true", help="Read and write Parquet.")
    parser.add_argument("--meta-bytes", type=int, default=0, help="The size of each row's meta.")
    flags = parser.parse_args()
    for rows in flags.rows:
        measure_growth(rows, ".parquet" if flags.parquet else ".jsonl", flags.meta_bytes)
    if not sys.argv[1:]:
        measure_overhead()
