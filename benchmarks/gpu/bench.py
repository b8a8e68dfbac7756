"""What both sides of the GPU benchmark share: the models, the jobs and the bandwidth limit."""

import json
import random
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from benchmarks.shapes import config_of, layer_weights


class Workload(NamedTuple):
    name: str
    jobs: int
    prompt: tuple[int, int]  # The fewest and the most tokens.
    output: tuple[int, int]


class Job(NamedTuple):
    prompt: list[int]
    tokens: int


SINGLE = Workload("single", 1, (128, 128), (256, 256))
BATCH = Workload("batch", 256, (100, 1024), (100, 1024))

WORKLOADS = {
    "qwen3-0.6b": [SINGLE, BATCH],
    "llama-3.1-8b": [SINGLE],
    "tiny": [Workload("single", 1, (8, 8), (8, 8)), Workload("batch", 6, (4, 20), (4, 10))],
}


class Bench:
    def __init__(self, shape: str) -> None:
        self.on_gpu, self.workloads = shape != "tiny", WORKLOADS[shape]
        if self.on_gpu and not torch.cuda.is_available():
            sys.exit("PyTorch sees no GPU. --tiny tries the benchmark itself on the CPU.")
        self.device = torch.device("cuda:0" if self.on_gpu else "cpu")
        self.dtype = torch.bfloat16 if self.on_gpu else torch.float32
        self.bandwidth = self._copy_rate(2**31 if self.on_gpu else 2**24)

        self._config = config = config_of(shape, max_position_embeddings=8192, eos_token_id=None)
        self.vocabulary, size = config.vocab_size, self.dtype.itemsize
        self._step_bytes = (layer_weights(config) + config.hidden_size * self.vocabulary) * size
        kv_size = config.num_key_value_heads * config.head_dim
        self.token_bytes = config.num_hidden_layers * 2 * kv_size * size

    def model(self) -> Any:
        """transformers' own, with random weights that are the same in every process."""
        torch.manual_seed(0)
        with self.device:
            return AutoModelForCausalLM.from_config(self._config, dtype=self.dtype).eval()

    def jobs(self, workload: Workload, seed: int = 0) -> list[Job]:
        """Other seeds give the same lengths and other tokens, which no prefix cache has seen."""
        lengths, ids = random.Random(0), random.Random(seed)
        return [
            Job(
                ids.choices(range(self.vocabulary), k=lengths.randint(*workload.prompt)),
                lengths.randint(*workload.output),
            )
            for _ in range(workload.jobs)
        ]

    def time(self, runner: str, workload: Workload, run: Callable[[list[Job]], bool]) -> None:
        """`run` says whether it finished. A single job is short, so it gets a median of three."""
        run([Job(job.prompt, 4) for job in self.jobs(workload, seed=9)[:16]])
        runs = []
        for seed in range(3 if workload.jobs == 1 else 1):
            jobs, start = self.jobs(workload, seed), self._now()
            finished = run(jobs)
            runs.append((self._now() - start, finished))
        seconds, finished = sorted(runs)[len(runs) // 2]
        report(
            runner=runner,
            workload=workload.name,
            finished=finished,
            seconds=seconds,
            tokens=sum(job.tokens for job in jobs),
            least_seconds=self._least_bytes(jobs) / self.bandwidth,
        )

    def _least_bytes(self, jobs: list[Job]) -> int:
        """The weights once per step of the longest job, and each token's context once."""
        contexts = sum(sum(range(len(job.prompt), len(job.prompt) + job.tokens)) for job in jobs)
        return max(job.tokens for job in jobs) * self._step_bytes + contexts * self.token_bytes

    def _copy_rate(self, size: int) -> float:
        """Bytes read and written per second."""
        source = torch.randint(256, (size,), dtype=torch.uint8, device=self.device).view(
            torch.int64
        )
        target, start = source.clone(), self._now()
        for _ in range(20):
            target.copy_(source)
        return 20 * 2 * size / (self._now() - start)

    def _now(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()


def report(**row: object) -> None:
    print(json.dumps(row), flush=True)
