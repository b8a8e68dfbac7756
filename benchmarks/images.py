"""`run --image-column` against transformers' batched `generate`, on SmolVLM-256M in float32.

    python -m benchmarks.images [--images 32] [--batch 8] [--size 640 480]

transformers has its model loaded, and does half of its batches before our run and half after. Ours
is the whole command, with a worker that is up. Then a run of three bad images is timed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support.seeing import SMOLVLM, Peer, picture, pixel_bomb, saved, user
from support.stack import Stack

QUESTION, TOKENS = "Describe this image.", 32


def by_transformers(peer, files, batch):
    """The seconds that it takes, and each image's tokens."""
    began, tokens = time.perf_counter(), []
    for start in range(0, len(files), batch):
        chats = ([user(each.read_bytes(), QUESTION)] for each in files[start : start + batch])
        greedy = {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": None}
        tokens += peer.model.generate(**peer.inputs(*chats), **greedy)[:, -TOKENS:].tolist()
    return time.perf_counter() - began, tokens


def by_run(stack, folder, cells):
    """The seconds that it takes, and the results."""
    (table := folder / "images.csv").write_text("\n".join(["image", *map(str, cells)]))
    command = [sys.executable, "-m", "tokenspool", "run", table, "--redis", stack.url]
    command += ["--model", stack.model, "--image-column", "image", "--template", QUESTION]
    command += [f"--max-tokens={TOKENS}", "--ignore-eos", "--temperature=0", "--include=token_ids"]
    began = time.perf_counter()
    lines = subprocess.run(command, capture_output=True).stdout.splitlines()
    return time.perf_counter() - began, [*map(json.loads, lines)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=32)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--size", type=int, nargs=2, default=(640, 480))
    given, peer = parser.parse_args(), Peer.of(SMOLVLM)
    with (
        tempfile.TemporaryDirectory() as name,
        Stack(Path(name), SMOLVLM, dtype="float32") as stack,
    ):
        folder, half = Path(name), given.images // 2
        files = [folder / f"{seed}.jpg" for seed in range(given.images)]
        for seed, file in enumerate(files):
            picture(seed, tuple(given.size)).save(file)
        first, expected = by_transformers(peer, files[:half], given.batch)
        ours, results = by_run(stack, folder, files)
        second, more = by_transformers(peer, files[half:], given.batch)
        print(f"transformers: {first:.0f} + {second:.0f} s; tokenspool run: {ours:.0f} s")
        pairs = zip(results, expected + more, strict=True)
        same = sum(result["token_ids"] == tokens for result, tokens in pairs)
        print(f"{(first + second) / ours:.2f} times as fast; {same} outputs have the same tokens")

        (folder / "cut.jpg").write_bytes(saved(picture(0, (640, 480)), "JPEG")[:3000])
        (folder / "bomb.png").write_bytes(pixel_bomb())
        url = f"http://127.0.0.1:{stack.server.port}/a.png"
        seconds, results = by_run(stack, folder, ["cut.jpg", "bomb.png", url])
        print(f"bad images, in {seconds:.1f} s:", *(each["error"] for each in results), sep="\n")


if __name__ == "__main__":
    main()
