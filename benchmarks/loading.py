"""The memory that loading adds at its peak: `python -m benchmarks.loading MODEL [int8|int4]`.

A small model is loaded first, so that the figure leaves out libraries and compiled kernels.
"""

import os
import sys
import tempfile
from pathlib import Path

from benchmarks.speed.contenders import peak_bytes
from support.quantising import write_quantised
from tokenspool.worker.kernels.choose import KernelOptions
from tokenspool.worker.models.files.checkpoint import open_checkpoint
from tokenspool.worker.models.load import load_model


def main():
    checkpoint = open_checkpoint(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        small = open_checkpoint(str(write_quantised(Path(folder), "ct-int4")))
        load_model(small, KernelOptions("cpu", "bfloat16"))
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from what is held now.
    before = peak_bytes(os.getpid())
    load_model(checkpoint, KernelOptions("cpu", quantize=(sys.argv[2:] or [None])[0]))
    added = peak_bytes(os.getpid()) - before
    stored = sum(shard.stat().st_size for shard in checkpoint.shards)
    print(f"{stored / 1e6:,.0f} MB of weights; loading added {added / 1e6:,.0f} MB at its peak")


if __name__ == "__main__":
    main()
