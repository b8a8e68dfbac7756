"""`run --kind embed` against sentence-transformers and ONNX Runtime, on MiniLM in float32.

    python -m benchmarks.embeddings [--rows 20000] [--only race|query|memory]

The race needs `pip install onnxruntime`. Each peer has its model loaded, and gets the batch size
that was its best on a sample. Ours is the whole command, from a file through Redis to Parquet, with
a worker that is up. The machine's speed drifts, so all take turns on parts of the rows.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from support.driving import result_of
from support.embedders import MINILM, random_embedder
from support.stack import ROOT, Stack
from tokenspool import Client
from tokenspool.schemas.settings import EngineSettings
from tokenspool.worker.loading import load_text_engine

ONNX = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
BATCH_SIZES, SAMPLE = (16, 32, 64, 128), 768
QUERY = "How do I descale a kettle?"


def sentences(count):
    """Runs of the licence's words. Half have under 14, and one in twenty has over 40."""
    words, draw = (ROOT / "LICENSE").read_text().split(), random.Random(0)
    lengths = (min(1 + int(draw.lognormvariate(2.6, 0.65)), 150) for _ in range(count))
    return [" ".join(words[(at := draw.randrange(len(words) - n)) : at + n]) for n in lengths]


def seconds(act, *arguments, **options):
    began = time.perf_counter()
    act(*arguments, **options)
    return time.perf_counter() - began


def onnx_encoder():
    """It sorts the texts by their tokens, so that it has next to no padding."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(hf_hub_download(*ONNX), options)
    tokenizer = AutoTokenizer.from_pretrained(MINILM)

    def encode(texts, batch_size):
        ids, vectors = sorted(tokenizer(texts)["input_ids"], key=len), []
        for start in range(0, len(ids), batch_size):
            batch = ids[start : start + batch_size]
            padded = np.array([each + [0] * (len(batch[-1]) - len(each)) for each in batch])
            mask = (padded != 0).astype(np.int64)
            feed = {"input_ids": padded, "attention_mask": mask, "token_type_ids": 0 * mask}
            sums = np.einsum("bth,bt->bh", session.run(None, feed)[0], mask.astype(np.float32))
            vectors.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
        return vectors

    return encode


def run_command(stack, folder, texts):
    """The seconds that it takes, and its peak memory in MB."""
    source, output = (folder / f"{time.monotonic_ns()}.{each}" for each in ("jsonl", "parquet"))
    source.write_text("".join(json.dumps({"input": text}) + "\n" for text in texts))
    flags = ["--kind", "embed", "--truncate", "--redis", stack.url, "--model", stack.model]
    began, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "tokenspool", "run", source, "-o", output, *flags]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            # The kernel's count at the exit would start from this process's own size.
            status = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2]
            peak = int(status.split()[0]) if status else peak
            time.sleep(0.05)
    assert process.returncode == 0
    return time.perf_counter() - began, peak / 1024


def race(folder, rows, turns):
    from sentence_transformers import SentenceTransformer

    texts, contestants = sentences(rows), {}
    peers = {"sentence-transformers": SentenceTransformer(MINILM, device="cpu").encode}
    for name, encode in (peers | {"ONNX Runtime": onnx_encoder()}).items():
        # Sorted first, so that the sample is padded as little as the whole will be.
        ordered = sorted(texts, key=len)
        starts = range(rows // 12, rows, rows // 6)
        sample = [text for start in starts for text in ordered[start : start + SAMPLE // 6]]
        encode(sample[:64], batch_size=32)
        best = min(BATCH_SIZES, key=lambda size: seconds(encode, sample, batch_size=size))
        contestants[f"{name}, batches of {best}"] = partial(seconds, encode, batch_size=best)
    with Stack(folder, MINILM, dtype="float32") as stack:
        contestants["tokenspool run"] = lambda part: run_command(stack, folder, part)[0]
        totals = dict.fromkeys(contestants, 0.0)
        for turn in range(turns):
            for name in [*contestants][:: -1 if turn % 2 else 1]:
                totals[name] += contestants[name](texts[turn::turns])
    for name, total in totals.items():
        ours = totals["tokenspool run"]
        print(f"{name}: {total:.1f} s, {rows / total:,.0f} rows/s, {total / ours:.2f} of ours")


def query(folder):
    engine = load_text_engine(MINILM, MINILM, EngineSettings(dtype="float32"))
    own, through = [], []
    with Stack(folder, MINILM, dtype="float32") as stack, Client(stack.url, MINILM) as client:
        for _ in range(10):
            own += [seconds(result_of, engine, kind="embed", input=QUERY) for _ in range(30)]
            through += [seconds(client.embed, QUERY) for _ in range(30)]
    own, through = (1000 * statistics.median(each) for each in (own, through))
    print(f"one query: {own:.1f} ms in the engine, and {through:.1f} ms through the queue")


def memory(folder, rows):
    """With a small random model whose vectors are as long as MiniLM's, to save time."""
    with Stack(folder, random_embedder(folder, dense=[384])) as stack:
        for count in rows, 10 * rows:
            taken, peak = run_command(stack, folder, sentences(count))
            print(f"{count:,} rows: {peak:.0f} MB at the peak, {count / taken:,.0f} rows/s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--only", choices=["race", "query", "memory"])
    given = parser.parse_args()
    parts = {"race": partial(race, rows=given.rows, turns=given.turns), "query": query}
    for name, part in (parts | {"memory": partial(memory, rows=given.rows)}).items():
        if given.only in (None, name):
            with tempfile.TemporaryDirectory() as folder:
                part(Path(folder))


if __name__ == "__main__":
    main()
