"""Write a checkpoint if it is missing, and measure the bandwidth limit of this device."""

import json
import sys
import time
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import torch

from benchmarks.gpu.workloads import WORKLOADS, jobs_of, report
from benchmarks.shapes import config_of, layer_weights, made_up_tokenizer, random_weights

BOUND_BY_BANDWIDTH = ("single", "batch")


def copy_rate(device):
    """Bytes read and written in a second."""
    size = 2**31 if device.type == "cuda" else 2**26
    source = torch.randint(256, (size,), dtype=torch.uint8, device=device).view(torch.int64)
    target = source.clone()
    target[0].item()  # Reading a value waits for the device.
    start = time.perf_counter()
    for _ in range(20):
        target.copy_(source)
    target[0].item()
    return 20 * 2 * size / (time.perf_counter() - start)


def least_bytes(config, jobs):
    """The weights once for each step of the longest job, and each token's context once, in bf16."""
    weights = layer_weights(config) + config.hidden_size * config.vocab_size
    per_token = config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim
    contexts = sum(sum(range(len(job.prompt), len(job.prompt) + job.tokens)) for job in jobs)
    return 2 * (max(job.tokens for job in jobs) * weights + contexts * per_token)


def main(options):
    gpu = torch.cuda.is_available()
    if not gpu and options.shape != "tiny":
        sys.exit("PyTorch sees no GPU. --tiny tries the benchmark itself on the CPU.")
    device, config = torch.device("cuda" if gpu else "cpu"), config_of(options.shape)
    if not Path(options.folder, "tokenizer.json").exists():
        random_weights(config, device).save_pretrained(options.folder, max_shard_size="2GB")
        made_up_tokenizer(config.vocab_size).save_pretrained(options.folder)

    bandwidth, least = copy_rate(device), {}
    for name in BOUND_BY_BANDWIDTH:
        jobs = jobs_of(WORKLOADS[name].shrunk(options.shrink), config.vocab_size, seed=0)
        least[name] = least_bytes(config, jobs) / bandwidth
    versions = [f"{name} {version(name)}" for name in ["torch", "transformers"] + ["triton"] * gpu]
    card = torch.cuda.get_device_name() if gpu else "CPU"
    report(device=", ".join([card, *versions]), bandwidth=bandwidth, least_seconds=least)


if __name__ == "__main__":
    main(SimpleNamespace(**json.loads(sys.argv[1])))
