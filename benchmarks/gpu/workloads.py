"""The jobs of the race. vLLM's environment imports this too, so it needs only Python."""

import json
import random
from typing import NamedTuple


class Workload(NamedTuple):
    jobs: int
    prompt: tuple[int, int]  # The fewest and the most tokens.
    output: tuple[int, int]
    shared: int = 0  # Tokens of a prefix that all prompts have, before their own.
    sampled: bool = False  # Top-p 0.9, with five alternatives for each token.
    scored: bool = False  # Prompt logprobs.

    def shrunk(self, factor):
        def less(count):
            return -(-count // factor)

        prompt, output = (tuple(map(less, each)) for each in (self.prompt, self.output))
        return Workload(less(self.jobs), prompt, output, less(self.shared), *self[4:])


class Job(NamedTuple):
    prompt: list[int]
    tokens: int


WORKLOADS = {
    "single": Workload(1, (128, 128), (256, 256)),
    "batch": Workload(256, (100, 1024), (100, 1024)),
    "flood": Workload(2048, (64, 192), (64, 192)),
    "sampled": Workload(512, (64, 192), (64, 192), sampled=True),
    "classify": Workload(4096, (32, 96), (1, 1), shared=400),
    "score": Workload(512, (256, 768), (1, 1), scored=True),
    "long": Workload(8, (16000, 16000), (32, 32)),
}


def jobs_of(workload, vocabulary, seed):
    """Every seed gives the same lengths, and tokens that no prefix cache has seen."""
    lengths, ids = random.Random(0), random.Random(f"{seed} {workload}")

    def tokens(count):
        return ids.choices(range(vocabulary), k=count)

    prefix = tokens(workload.shared)
    return [
        Job(prefix + tokens(lengths.randint(*workload.prompt)), lengths.randint(*workload.output))
        for _ in range(workload.jobs)
    ]


def report(**row):
    """How each part of the benchmark, in a process of its own, tells its findings."""
    print(json.dumps(row), flush=True)
