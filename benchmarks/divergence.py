"""What `--quantize` costs in accuracy: the mean KL divergence from the 16-bit model.

The method is that of llama.cpp's `llama-perplexity`: the text is cut into pieces of 512 tokens, and
the second half of each is scored. Each engine is compared with its own 16-bit results.
"""

import argparse
import re
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import torch
from transformers import AutoTokenizer

from benchmarks.speed.report import table
from support.checkpoints import SMOL
from tokenspool.worker.kernels.choose import KernelOptions
from tokenspool.worker.kernels.paging import pages_for
from tokenspool.worker.kernels.synthetic import batch_of
from tokenspool.worker.models.files.checkpoint import open_checkpoint
from tokenspool.worker.models.load import load_model

PIECE = 512
PROSE = "execmodel", "objects", "exceptions", "naming", "import"  # Of Python's language reference.


def bytes_of(model):
    """Of its matrices. The norms are too small to count."""
    weights = [model.embedding, *(each.weight for each in model.matmuls)]
    weights += [
        w for each in model.layers for w in (each.feed_forward.gate_up, each.feed_forward.down)
    ]
    matrices = {id(each.matrix): each.matrix for each in weights}.values()
    parts = [[m] if torch.is_tensor(m) else [m.codes, m.scales, m.balance] for m in matrices]
    return sum(each.nbytes for own in parts for each in own)


@torch.inference_mode()
def logprobs_of(model, pieces):
    model.reserve(pages_for(PIECE), PIECE, PIECE // 2, states=2)
    batch = batch_of(model.kernels, model.attentions, [range(PIECE)], [[*range(pages_for(PIECE))]])
    scored = batch.positions[PIECE // 2 : -1]
    for tokens in pieces:
        model.forward([replace(batch, tokens=tokens)], scored)
        yield model.logits(scored).log_softmax(1)


def ours(name, text, count):
    """Gives each format's name, bytes and divergence."""
    checkpoint, ids = open_checkpoint(name), AutoTokenizer.from_pretrained(name).encode(text)
    pieces = torch.tensor(ids[: count * PIECE], dtype=torch.int32).view(count, PIECE)
    base = torch.cat([*logprobs_of(load_model(checkpoint, KernelOptions("cpu")), pieces)])
    for quantize in "int8", "int4":
        model = load_model(checkpoint, KernelOptions("cpu", quantize=quantize))
        other = torch.cat([*logprobs_of(model, pieces)])
        yield quantize, bytes_of(model), (base.exp() * (base - other)).sum(1).mean().item()


def llama_cpp(programs, bf16, text, count):
    def run(program, *arguments):
        command = [programs / f"llama-{program}", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        return done.stdout + done.stderr

    with tempfile.TemporaryDirectory() as name:
        (source := Path(name, "text")).write_text(text)
        flags = "-f", source, "-c", PIECE, "-b", PIECE, "--chunks", count, "--no-escape"
        flags += "--kl-divergence-base", Path(name, "base")
        run("perplexity", "-m", bf16, *flags)
        for format in "Q8_0", "Q4_0":
            run("quantize", bf16, file := Path(name, "model.gguf"), format)
            report = run("perplexity", "-m", file, *flags, "--kl-divergence")
            size = sum(int(each.n_bytes) for each in gguf.GGUFReader(file).tensors)
            yield f"llama.cpp {format}", size, float(re.search(r"Mean +KLD: +(\S+)", report)[1])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.divergence", description=__doc__)
    parser.add_argument("--model", default=SMOL, help="a native model, in bf16, with one KV table")
    parser.add_argument("--text", type=Path, help="by default, from Python's language reference")
    parser.add_argument("--pieces", type=int, default=8)
    parser.add_argument("--llama-cpp", nargs=2, type=Path, metavar=("PROGRAMS", "BF16_GGUF"))
    options = parser.parse_args()
    text = options.text.read_text() if options.text else "\n".join(map(topics.get, PROSE))
    found = [*ours(options.model, text, options.pieces)]
    found += llama_cpp(*options.llama_cpp, text, options.pieces) if options.llama_cpp else []
    weights = sum(shard.stat().st_size for shard in open_checkpoint(options.model).shards) / 2
    rows = [[name, f"{size / weights:.3f}", f"{kl:.5f}"] for name, size, kl in found]
    print(table(["", "Bytes a weight", "Mean KL divergence"], rows))


if __name__ == "__main__":
    main()
