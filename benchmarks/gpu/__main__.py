"""Check the engine against transformers on a GPU, then time it, with vLLM beside it if you like.

It makes its own checkpoints, with random weights, and needs no network. It prints a report in
Markdown. The exit status is 0 if every check passed and every part ran to its end, and otherwise 1.
Speed does not affect it.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu.report import markdown
from benchmarks.gpu.workloads import WORKLOADS

MODELS = ("qwen3-0.6b", "llama-3.1-8b", "llama-3.1-8b-fp8", "llama-3.1-8b-int4", "qwen3-moe-16gb")
TINY_MODELS = ("tiny", "tiny-fp8", "tiny-int4", "tiny-moe")
OUR_PARTS = ("checks", "stack", "stack-exact", "stack-two", "engine")
VLLM_PARTS = ("stack-vllm", "vllm", "vllm-exact", "vllm-two")
LOG_LINES = 25


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS])
    add("--shape", nargs="+", choices=MODELS + TINY_MODELS, help="all but the first need 48 GB")
    parts = *OUR_PARTS, "engine-exact", *VLLM_PARTS
    add("--parts", nargs="+", choices=parts, help="by default, all but engine-exact")
    add("--vllm", metavar="PYTHON", help="the interpreter of an environment that has vLLM")
    add("--models", type=Path, metavar="FOLDER", help="keep the checkpoints here for the next run")
    add("--rounds", type=int, default=1, help="report the median of this many")
    add("--settings", type=json.loads, default={}, help='our sizes, as JSON: {"max_jobs": 256}')
    add("--vllm-settings", type=json.loads, default={}, help="arguments of its LLM, as JSON")
    add("--profile", action="store_true", help="add the engine's GPU time for each kernel")
    add("--tiny", action="store_true", help="try the benchmark itself: small jobs, on any device")
    options = parser.parse_args()
    options.shape = options.shape or (TINY_MODELS[:1] if options.tiny else MODELS)
    if not options.vllm and {*VLLM_PARTS}.intersection(options.parts or ()):
        parser.error("to time vLLM, name its interpreter with --vllm")
    return options


def run_part(part, shape, folder, options):
    """In a process of its own, to have the GPU's memory to itself. Gives each row as it comes."""
    runner, _, variant = part.partition("-")
    peer = runner == "vllm"
    order = {name: getattr(options, name) for name in ("workloads", "rounds", "profile", "vllm")}
    order |= {"runner": runner, "variant": variant, "shape": shape, "folder": str(folder)}
    order["settings"] = options.vllm_settings if "vllm" in part else options.settings
    order["shrink"] = 32 if options.tiny else 1
    module = runner if runner in ("prepare", "checks") else "runners"
    python = options.vllm if peer else sys.executable
    command = [python, "-m", f"benchmarks.gpu.{module}", json.dumps(order)]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process:
            yield from (json.loads(line) for line in process.stdout if line.startswith(b'{"'))
        log.seek(0)
        lines = log.read().splitlines()
    if status := process.returncode:
        yield {"check": "it ran to its end", "passed": False, "detail": f"status {status}"}
    if notable := lines[-LOG_LINES:] if status else [each for each in lines if " back to " in each]:
        yield {"log": "\n".join(notable)}


def race(shape, folder, options):
    """Gives each row with its part."""
    prepared = [*run_part("prepare", shape, folder, options)]
    yield from (("prepare", row) for row in prepared)
    if not all(row.get("passed", True) for row in prepared):  # No device, or no checkpoint.
        return
    usual = OUR_PARTS + VLLM_PARTS * bool(options.vllm)
    two = prepared[0]["gpus"] >= 2
    for part in options.parts or [each for each in usual if two or not each.endswith("-two")]:
        for row in run_part(part, shape, folder, options):
            print(shape, part, json.dumps(row), file=sys.stderr, flush=True)
            yield part, row


def main():
    options, findings = parse_options(), {}
    for shape in options.shape:
        with tempfile.TemporaryDirectory() as scratch:
            findings[shape] = [*race(shape, Path(options.models or scratch, shape), options)]
    print(markdown(shlex.join(["python", "-m", "benchmarks.gpu", *sys.argv[1:]]), findings))
    return 0 if all(row.get("passed", True) for rows in findings.values() for _, row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
