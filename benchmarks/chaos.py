"""Faults of every kind, one after another, while a fleet works. No result may change.

python -m benchmarks.chaos [--seed 0] [--jobs 1200] [--rounds 3]
"""

import argparse
import tempfile
from pathlib import Path

from support.chaos import FAULTS, run
from support.checkpoints import tiny_model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1200)
    parser.add_argument("--rounds", type=int, default=3, help="of one fault of each kind")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as redis, tempfile.TemporaryDirectory() as model:
        sizes = {"count": options.jobs, "rounds": options.rounds}
        report = run(redis, tiny_model(Path(model)), seed=options.seed, **sizes)
    print(f"{options.jobs:,} jobs and {options.rounds * len(FAULTS)} faults: every result the same")
    for name, value in report.items():
        print(f"{name}: {value}")


if __name__ == "__main__":
    main()
