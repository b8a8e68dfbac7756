"""One of four processes that run every checkpoint in a folder on four ranks, on two, and on one.

`python -m tests.engine.ranks FOLDER INDEX`. Each runs the same engine, so they keep in step.
"""

import json
import sys
from pathlib import Path

import torch
from torch import distributed

from tests.cuda.requests import mixed_requests, outcomes
from tokenspool.worker.engine.native.core import EngineCore
from tokenspool.worker.engine.native.step import Limits
from tokenspool.worker.kernels.choose import KernelOptions
from tokenspool.worker.models.files.checkpoint import open_checkpoint
from tokenspool.worker.models.load import load_model
from tokenspool.worker.models.ranks import Ranks

SIZES = 4, 2, 1


def run(folder, ranks):
    quantize = folder.parent.name.partition("+")[2] or None
    model = load_model(
        open_checkpoint(str(folder)),
        KernelOptions("cpu", "bfloat16", "c", 1, quantize=quantize),
        ranks=ranks,
    )
    limits = Limits(16, step_tokens=64 + ranks.size, logit_rows=32, pages=64, states=40)
    return outcomes(EngineCore(model, limits), mixed_requests(model.vocabulary, tokens=6))


@torch.inference_mode()
def main(folder, index):
    distributed.init_process_group("gloo", f"file://{folder}/meeting", world_size=4, rank=index)
    checkpoints, results = sorted(folder.glob("*/model")), {}
    for size in SIZES:
        group, groups = distributed.new_subgroups(size)
        for each in checkpoints[index // size :: len(groups)]:
            results[f"{each.parent.name} on {size}"] = run(each, Ranks(size, index % size, group))
    (folder / f"{index}.json").write_text(json.dumps(results, default=repr))
    distributed.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
