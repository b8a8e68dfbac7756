"""Faults of every kind, one after another, while a fleet works. No result may change.

python -m benchmarks.chaos [--seed 0] [--jobs 600] [--rounds 2] [--only address|sentinel]
"""

import argparse
import tempfile
from pathlib import Path

from support.chaos import FAULTS, run
from support.checkpoints import tiny_model
from support.failover import MovingAddress, WithSentinel

KINDS = {"address": MovingAddress, "sentinel": WithSentinel}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=600)
    parser.add_argument("--rounds", type=int, default=2, help="of one fault of each kind")
    parser.add_argument("--only", choices=KINDS, help="how programs find the primary")
    options = parser.parse_args()
    for name in [options.only] if options.only else KINDS:
        with tempfile.TemporaryDirectory() as redis, tempfile.TemporaryDirectory() as model:
            sizes = {"count": options.jobs, "rounds": options.rounds}
            report = run(redis, tiny_model(Path(model)), KINDS[name], seed=options.seed, **sizes)
        faults = options.rounds * len(FAULTS[KINDS[name]])
        print(f"{name}: {options.jobs:,} jobs and {faults} faults, and every result the same")
        for figure, value in report.items():
            print(f"  {figure}: {value}", flush=True)


if __name__ == "__main__":
    main()
