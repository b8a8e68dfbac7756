"""Two workers on a real server with SmolLM2, while all three are killed and stalled.

python -m benchmarks.servers.chaos llama.cpp [--seed 0] [--jobs 200] [--rounds 2]
scripts/with-vllm python -m benchmarks.servers.chaos vllm
"""

import argparse
import tempfile
from pathlib import Path

from support.checkpoints import SMOL, with_tools
from support.servers.chaos import FAULTS, run
from support.servers.gguf_file import write_gguf
from support.servers.real import LlamaServer, VllmServer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["llama.cpp", "vllm"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=2, help="of one fault of each kind")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, sizes = Path(name), {"slots": 16, "context": 2048}
        model = with_tools(folder / "model")
        if options.engine == "vllm":
            server = VllmServer(folder, SMOL, **sizes)
        else:
            gguf = write_gguf(model, folder / "model.gguf")
            server = LlamaServer(folder, gguf, *LlamaServer.EXACT, threads=2, **sizes)
        with server:
            how = {"seed": options.seed, "count": options.jobs, "rounds": options.rounds}
            report = run(folder, server, model, SMOL, **how, max_jobs=8, step_timeout=30)
    faults = options.rounds * len(FAULTS)
    print(f"{options.engine}: {options.jobs} jobs and {faults} faults, and every result right")
    for figure, value in report.items():
        print(f"  {figure}: {value}")


if __name__ == "__main__":
    main()
