"""How much longer each workload takes with speculation than with `--speculate 0`.

Both workers run at once, in turns of a quarter of a second, and each is charged for its own.
"""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks import machine
from benchmarks.host import Run
from benchmarks.speculation.tasks import asking
from benchmarks.speed import report, workloads
from benchmarks.speed.turns import alternate
from support.stack import ROOT, Stack


def guesses_all_wrong(count):
    """Tokens are drawn evenly from those of the prompt, so there is always a guess, and no clue."""
    ids = range(1000, 1300)
    how = {"temperature": 5, "logit_bias": dict.fromkeys(ids, 100)}
    how |= {"prompt_token_ids": [*ids], "max_tokens": 400}
    return [how | {"seed": 100 * count + seed} for seed in range(count)]


def workloads_of(options):
    """No two of the chats share a question, so none is drafted from an earlier answer to it."""
    chats = workloads.read_jobs(options.jobs, "chat")
    questions = enumerate(job["messages"][-1]["content"] for job in chats)
    chats = [asking(text, temperature=0.7, seed=seed) for seed, text in questions]
    return {
        "warm-up": workloads.warm_up_jobs(),
        **{f"Wrong guesses, {count} at once": guesses_all_wrong(count) for count in (1, 4, 10)},
        **{f"Chats, {n} at once": chats[n - 4 : 2 * n - 4] for n in (4, 8, 16, 32)},
        **{f"`{name}`": workloads.read_jobs(options.jobs, name) for name in workloads.NAMES},
    }


def extra_times(model, files, folder):
    """On new workers, which remember no output of an earlier round."""
    extras = {}
    with ExitStack() as running:
        stacks = [
            running.enter_context(Stack(tempfile.mkdtemp(dir=folder), model, **settings))
            for settings in ({}, {"speculate": 0})
        ]
        for name, file in files.items():
            runs = [Run(ROOT, each, file) for each in stacks]
            alternate(runs)
            (on, with_it), (off, without) = (run.finish() for run in runs)
            if on != off:
                sys.exit(f"{name}: speculation changed the results.")
            extras[name] = with_it["wall"] / without["wall"] - 1
    return extras


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.speculation.cost", description=__doc__)
    workloads.add_flags(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        files = {}
        for index, (name, jobs) in enumerate(workloads_of(options).items()):
            files[name] = Path(folder, f"{index}.jsonl")
            files[name].write_text("".join(json.dumps(j) + "\n" for j in jobs[:: options.every]))
        rounds = [extra_times(options.model, files, folder) for _ in range(options.rounds)]
    extras = {name: [each[name] for each in rounds] for name in files if name != "warm-up"}
    print(f"{machine.describe()}\n\n{report.overheads_table(extras)}")


if __name__ == "__main__":
    main()
