"""Check that costs grow no faster than the work: python -m benchmarks.growth

Each case runs in a new process, with its KV cache already resident, so that the growth of the
peak is memory outside the cache. The first four use a tiny model, where overheads show most.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support.checkpoints import SMOL, tiny_model

SAMPLED = {
    "ignore_eos": True,
    "top_p": 0.9,
    "frequency_penalty": 0.1,
    "top_logprobs": 2,
    "stop": "???",
}
CASES = {  # How many jobs, their prompts' length, their other fields.
    "320 jobs of 20 tokens": (320, 50, SAMPLED | {"max_tokens": 20}),
    "3,200 jobs of 20 tokens": (3200, 50, SAMPLED | {"max_tokens": 20}),
    "16 jobs of 200 tokens": (16, 20, SAMPLED | {"max_tokens": 200}),
    "16 jobs of 2,000 tokens": (16, 20, SAMPLED | {"max_tokens": 2000}),
    "SmolLM2 scores 8,000 tokens": (1, 8000, {"max_tokens": 0, "prompt_logprobs": True}),
}


def resident(key):
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(model, jobs, prompt_tokens, fields):
    from support.driving import assignment, engine_for
    from tokenspool.worker.kernels.cpu.backend import CKernels

    attend, new_cache, attending = CKernels.attend, CKernels.new_cache, 0.0

    def timed_attend(*arguments):
        nonlocal attending
        start = time.perf_counter()
        attend(*arguments)
        attending += time.perf_counter() - start

    def resident_cache(*arguments):
        cache = new_cache(*arguments)
        for half in cache:
            half.zero_()
        return cache

    CKernels.attend, CKernels.new_cache = timed_attend, resident_cache
    CKernels.buckets = lambda *_: []  # A replayed step cannot be timed kernel by kernel.
    engine = engine_for(model, dtype="bfloat16", kv_tokens=32768)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, attending, start = resident("VmRSS"), 0.0, time.perf_counter()
    started = finished = 0
    while finished < jobs:
        while started < min(jobs, finished + engine.profile.max_jobs):
            prompt = [100 + (started + 7 * at) % 40_000 for at in range(prompt_tokens)]
            engine.start(assignment(started, {"prompt_token_ids": prompt, **fields}, seed=started))
            started += 1
        endings = [chunk.finish_reason for chunk in engine.step() if chunk.finish_reason]
        assert "error" not in endings
        finished += len(endings)
    tokens = engine.load().generated_tokens or prompt_tokens
    seconds = time.perf_counter() - start - attending
    return f"{seconds / tokens * 1e6:,.0f} | {(resident('VmHWM') - before) / 1e6:.0f}"


def main():
    print("| | Microseconds a token, outside attention | Peak growth, MB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        tiny = str(tiny_model(folder))
        for name, case in CASES.items():
            arguments = json.dumps([SMOL if "SmolLM2" in name else tiny, *case])
            command = [sys.executable, "-m", "benchmarks.growth", arguments]
            print(f"| {name} | {subprocess.check_output(command, text=True).strip()} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(measure(*json.loads(sys.argv[1])))
    else:
        main()
