"""Write a checkpoint if it is missing, and measure the bandwidth limit of this device."""

import json
import platform
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import torch

from benchmarks.gpu.checkpoints import FORMATS, parts_of, write_checkpoint
from benchmarks.gpu.workloads import WORKLOADS, jobs_of, report
from benchmarks.shapes import config_of, layer_weights
from tokenspool.worker.kernels.choose import choose_device
from tokenspool.worker.resources import usable_cores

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


def least_bytes(name, jobs):
    """One token's weights for each step of the longest job, and each token's context once."""
    shape, format = parts_of(name)
    config, bits = config_of(shape), FORMATS[format][1]["num_bits"] if format else 16
    weights = layer_weights(config) * bits / 16 + config.hidden_size * config.vocab_size
    per_token = config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim
    contexts = sum(sum(range(len(job.prompt), len(job.prompt) + job.tokens)) for job in jobs)
    return 2 * (max(job.tokens for job in jobs) * weights + contexts * per_token)


def machine(gpus):
    facts = {"Python": platform.python_version(), "torch": torch.__version__}
    facts |= {name: version(name) for name in ["transformers"] + ["triton"] * bool(gpus)}
    if gpus:
        query = [
            "nvidia-smi",
            "--query-gpu=name,memory.total,driver_version",
            "--format=csv,noheader",
        ]
        facts["GPU, memory, driver"] = subprocess.check_output(query, text=True).splitlines()[0]
    return facts | {"GPUs": gpus, "Cores": usable_cores()}


def main(options):
    gpus, name = torch.cuda.device_count(), options.shape
    if not gpus and not name.startswith("tiny"):
        sys.exit("PyTorch sees no GPU. --tiny tries the benchmark itself on the CPU.")
    device, vocabulary = choose_device("auto"), config_of(parts_of(name)[0]).vocab_size
    if not Path(options.folder, "tokenizer.json").exists():
        write_checkpoint(name, device, options.folder)

    bandwidth, least = copy_rate(device), {}
    for workload in BOUND_BY_BANDWIDTH:
        jobs = jobs_of(WORKLOADS[workload].shrunk(options.shrink), vocabulary, seed=0)
        least[workload] = least_bytes(name, jobs) / bandwidth
    facts = machine(gpus) | {"A copy moves": f"{bandwidth / 1e9:,.0f} GB/s"}
    report(machine=facts, gpus=gpus, least_seconds=least)


if __name__ == "__main__":
    main(SimpleNamespace(**json.loads(sys.argv[1])))
