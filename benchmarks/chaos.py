"""Faults of every kind, one after another, while a fleet works. No result may change.

python -m benchmarks.chaos [--seed 0] [--jobs 600] [--rounds 2] [--only address|sentinel|losses]
"""

import argparse
import tempfile
from pathlib import Path

from support import chaos, lost_writes
from support.checkpoints import tiny_model
from support.failover import MovingAddress, WithSentinel

KINDS = {"address": MovingAddress, "sentinel": WithSentinel, "losses": None}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=600)
    parser.add_argument("--rounds", type=int, default=2, help="of one fault of each kind")
    parser.add_argument("--only", choices=KINDS, help="one of the three runs")
    options = parser.parse_args()
    for name in [options.only] if options.only else KINDS:
        with tempfile.TemporaryDirectory() as redis, tempfile.TemporaryDirectory() as files:
            model, how = tiny_model(Path(files)), {"seed": options.seed, "count": options.jobs}
            if kind := KINDS[name]:
                report = chaos.run(redis, model, kind, **how, rounds=options.rounds)
            else:
                report = lost_writes.run(Path(redis), model, **how)
        print(f"{name}: {options.jobs:,} jobs, and every result the same")
        for figure, value in report.items():
            print(f"  {figure}: {value}", flush=True)


if __name__ == "__main__":
    main()
