"""The KV memory that one long job holds, when most layers see only a window. See docs/models.md."""

import argparse
import tempfile

from benchmarks.shapes import config_of, random_weights
from tokenspool.worker.engine.interface import Request
from tokenspool.worker.engine.native.core import EngineCore
from tokenspool.worker.engine.native.limits import choose_limits
from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.kernels.choose import KernelOptions
from tokenspool.worker.kernels.paging import PAGE_TOKENS, pages_for
from tokenspool.worker.models.files.checkpoint import open_checkpoint
from tokenspool.worker.models.load import load_model


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.windows", description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192, help="of which 64 are generated")
    tokens = parser.parse_args().tokens
    with tempfile.TemporaryDirectory() as folder:
        random_weights(config_of("gemma-3-270m")).save_pretrained(folder)
        model = load_model(open_checkpoint(folder), KernelOptions("cpu"))
    engine = EngineCore(model, choose_limits(model))
    engine.add(sequence := Sequence(Request([*range(3, tokens - 61)], 64)))
    pool, most = engine.scheduler.pool, 0
    while not engine.idle:
        engine.step()
        most = max(most, pool.size - pool.free)
    assert len(sequence.tokens) == tokens

    page = model.layout.token_bytes(model.kernels.dtype.itemsize) * PAGE_TOKENS / pool.tables / 1e6
    whole = pages_for(tokens) * pool.tables
    print(
        f"At most {most * page:.0f} MB: {most / whole:.0%} of every layer's {whole * page:.0f} MB."
    )


if __name__ == "__main__":
    main()
