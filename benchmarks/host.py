"""What the host spends on a token and on a job, with a model too small to matter.

    python -m benchmarks.host [--against REVISION]

A GPU waits for all of this, so it sets a ceiling that no kernel can lift. Each figure is from a
`tokenspool run` against a real Redis and a warm worker, with one thread and 256 slots.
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
from pathlib import Path

from benchmarks.shapes import made_up_tokenizer
from tests.checkpoints import random_model
from tests.stack import ROOT, WORKER, Stack, clean_environment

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


def run(checkout, stack, jobs):
    """Returns the results, and seconds: on the wall, and of each process's CPU time."""
    results = jobs.with_name(f"results-{time.monotonic_ns()}.jsonl")
    command = [sys.executable, "-m", "tokenspool", "run", jobs, "-o", results]
    command += ["--redis", stack.url, "--model", stack.model]
    pids = {
        "engine": stack.worker.engine_pid(),
        "dispatcher": stack.worker.process.pid,
        "Redis": stack.server.process.pid,
    }
    before, start = {name: cpu_seconds(pid) for name, pid in pids.items()}, time.perf_counter()
    environment = clean_environment(PYTHONPATH=str(checkout / "src"))
    process = subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = {"wall": time.perf_counter() - start}
    assert status == 0, f"{command} failed"
    seconds |= {name: cpu_seconds(pid) - before[name] for name, pid in pids.items()}
    return results.read_bytes(), seconds | {"run": usage.ru_utime + usage.ru_stime}


def measure(checkout, folder):
    """Each workload once, on a new stack."""
    command = ("env", f"PYTHONPATH={checkout / 'src'}", *WORKER)
    settings = {"name": "small", "threads": 1, "max_jobs": 256}
    with Stack(
        tempfile.mkdtemp(dir=folder), folder / "model", command=command, **settings
    ) as stack:
        run(checkout, stack, folder / "warm-up.jsonl")
        return {name: run(checkout, stack, folder / f"{name}.jsonl") for name in WORKLOADS}


def export(revision, folder):
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", revision], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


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
    for side, theirs in list(medians.items())[1:]:
        busiest = [max(each["engine"], each["dispatcher"]) for each in (ours, theirs)]
        print(
            f"\nAgainst {side}: {ours['wall'] / theirs['wall']:.2f} of the wall time, and "
            f"{busiest[0] / busiest[1]:.2f} of the busiest worker process's CPU time."
        )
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
            for side, checkout in sides.items():
                rounds[side].append(measure(checkout, folder))
    for workload in WORKLOADS:
        report(workload, rounds)


if __name__ == "__main__":
    main()
