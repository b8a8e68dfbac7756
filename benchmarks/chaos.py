"""Faults of every kind, one after another, while a fleet works. No result may change.

python -m benchmarks.chaos [--seed 0] [--jobs 600] [--rounds 2] [--only address|sentinel]
    [--beside REVISION]
"""

import argparse
import tempfile
from pathlib import Path

from support.chaos import run
from support.checkpoints import tiny_model
from support.failover import MovingAddress, WithSentinel
from support.releases import export

KINDS = {"address": MovingAddress, "sentinel": WithSentinel}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=600)
    parser.add_argument("--rounds", type=int, default=2, help="of one fault of each kind")
    parser.add_argument("--only", choices=KINDS, help="how programs find the primary")
    parser.add_argument("--beside", metavar="REVISION", help="one worker is this release's")
    options = parser.parse_args()
    only = "address" if options.beside else options.only
    for name in [only] if only else KINDS:
        with tempfile.TemporaryDirectory() as redis, tempfile.TemporaryDirectory() as files:
            released = options.beside and export(options.beside, Path(files, "released"))
            how = {"seed": options.seed, "count": options.jobs, "rounds": options.rounds}
            model = tiny_model(Path(files, "model"))
            report = run(redis, model, KINDS[name], **how, released=released)
        faults = options.rounds * len(report["streams struck"])
        print(f"{name}: {options.jobs:,} jobs and {faults} faults, and every result the same")
        for figure, value in report.items():
            print(f"  {figure}: {value}", flush=True)


if __name__ == "__main__":
    main()
