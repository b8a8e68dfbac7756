"""Check the engine against transformers on a GPU, then time it, with vLLM beside it if you like.

It makes its own checkpoints, with random weights, and needs no network. The exit status is 0 if
every check passed and every part ran to its end, and otherwise 1. Speed does not affect it.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.gpu.workloads import WORKLOADS

SHAPES = ("qwen3-0.6b", "llama-3.1-8b")
PARTS = ("checks", "stack", "stack-exact", "engine", "engine-exact", "vllm", "vllm-exact")


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS])
    add("--shape", choices=[*SHAPES, "tiny"], help="only this model; the 8B needs 48 GB")
    add("--parts", nargs="+", choices=PARTS, help="by default, all but engine-exact")
    add("--vllm", metavar="PYTHON", help="the interpreter of an environment that has vLLM")
    add("--models", type=Path, metavar="FOLDER", help="keep the checkpoints here for the next run")
    add("--rounds", type=int, default=1, help="report the median of this many")
    add("--settings", type=json.loads, default={}, help='our sizes, as JSON: {"max_jobs": 256}')
    add("--vllm-settings", type=json.loads, default={}, help="arguments of its LLM, as JSON")
    add("--profile", action="store_true", help="add the engine's GPU time for each kernel")
    add(
        "--tiny", action="store_true", help="try the benchmark itself, on small jobs, on any device"
    )
    options = parser.parse_args()
    usual = [*PARTS[:4], *(PARTS[-2:] if options.vllm else ())]
    options.parts = options.parts or usual
    if not options.vllm and any(part.startswith("vllm") for part in options.parts):
        parser.error("to time vLLM, name its interpreter with --vllm")
    return options


def run_part(part, shape, folder, options):
    """In a process of its own, to have the GPU's memory to itself. Gives each row as it comes."""
    runner, _, exact = part.partition("-")
    peer = runner == "vllm"
    order = {name: getattr(options, name) for name in ("workloads", "rounds", "profile")}
    order |= {"runner": runner, "exact": bool(exact), "shape": shape, "folder": str(folder)}
    order["settings"] = options.vllm_settings if peer else options.settings
    order["shrink"] = 32 if options.tiny else 1
    module = runner if runner in ("prepare", "checks") else "runners"
    python = options.vllm if peer else sys.executable
    command = [python, "-m", f"benchmarks.gpu.{module}", json.dumps(order)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        yield from (json.loads(line) for line in process.stdout if line.startswith(b'{"'))
    if process.returncode:
        yield {
            "check": "it ran to its end",
            "passed": False,
            "detail": f"status {process.returncode}",
        }


def describe(row):
    if "device" in row:
        return f"{row['device']}; a copy moves {row['bandwidth'] / 1e9:,.0f} GB/s"
    if "check" in row:
        verdict = "ok    " if row["passed"] else "FAILED"
        return f"{verdict} {row['check']}" + (f" ({row['detail']})" if row.get("detail") else "")
    if "start_seconds" in row:
        return f"started in {row['start_seconds']:.1f} s"
    line = f"{row['workload']:<8} {row['seconds']:8.3f} s"
    if "steps" in row:
        line += f"; {row['replayed']:,} of {row['steps']:,} steps were replays"
        line += f"; the host waited {row['host_waited']:.3f} s for the device"
    kernels = row.get("kernels", {}).items()
    return line + "".join(f"\n{seconds:40.3f} s  {name}" for name, seconds in kernels)


def compare(seconds, least):
    """`seconds` has a workload's time for each part."""
    for ours, theirs, words in [
        ("stack", "vllm", "{:.2f} times as fast as vLLM"),
        ("stack-exact", "vllm", "--exact is {:.2f} times as fast as vLLM"),
        ("stack-exact", "vllm-exact", "and {:.2f} times its batch-invariant mode"),
    ]:
        if ours in seconds and theirs in seconds:
            yield words.format(seconds[theirs] / seconds[ours])
    for base, more, what in ("stack", "stack-exact", "--exact"), ("engine", "stack", "the queue"):
        if base in seconds and more in seconds:
            yield f"{what} costs {seconds[more] / seconds[base] - 1:.1%}"
    if least and "stack" in seconds:
        yield f"{least / seconds['stack']:.1%} of the bandwidth limit"


def race(shape, folder, options):
    """Returns whether all went well."""
    passed, least, seconds = True, {}, defaultdict(dict)
    for part in "prepare", *options.parts:
        for row in run_part(part, shape, folder, options):
            print(f"{shape:<13}{part:<13}{describe(row)}", flush=True)
            passed &= row.get("passed", True)
            least = row.get("least_seconds", least)
            if "workload" in row:
                seconds[row["workload"]][part] = row["seconds"]
        if not least:  # There is no device, or no checkpoint.
            return False
    for workload, times in seconds.items():
        if findings := "; ".join(compare(times, least.get(workload))):
            print(f"{shape:<13}{workload:<13}{findings}")
    return passed


def main():
    options = parse_options()
    shapes = ["tiny"] if options.tiny else [options.shape] if options.shape else SHAPES
    with tempfile.TemporaryDirectory() as scratch:
        verdicts = [race(each, Path(options.models or scratch, each), options) for each in shapes]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
