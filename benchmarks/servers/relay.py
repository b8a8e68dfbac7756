"""How many streamed tokens a second one worker passes from a server to Redis.

    python -m benchmarks.servers.relay [--jobs 2048] [--tokens 256] [--rounds 3]

The server is a stand-in with vLLM's routes that answers at once, with an event for each token. The
jobs are streamed ones, whose chunks are cut every 25 ms, and 256 of them run at a time.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.host import cpu_seconds
from support.checkpoints import tiny_model
from support.plain import result, submit
from support.servers.standin import StandInServer, output_after
from support.stack import Stack, wait_until
from tokenspool.schemas.ledger.keys import done_key


def measure(stack, server, jobs, tokens):
    pids = {"engine": stack.worker.engine_pid(), "dispatcher": stack.worker.process.pid}
    pids |= {"Redis": stack.server.process.pid, "server": server.process.pid}
    before = {name: cpu_seconds(pid) for name, pid in pids.items()}
    name, start = str(time.monotonic_ns()), time.perf_counter()
    job = {"max_tokens": tokens, "include": ["token_ids"]}
    ids = [
        submit(stack.redis, stack.model, job | {"prompt_token_ids": [9] * 99 + [n]}, "NOTIFY", name)
        for n in range(jobs)
    ]
    wait_until(lambda: stack.redis.xlen(done_key(name)) == jobs, timeout=600)
    seconds = time.perf_counter() - start
    costs = {name: (cpu_seconds(pid) - before[name]) / jobs / tokens for name, pid in pids.items()}
    for number, id in enumerate(ids):
        assert result(stack.redis, id)["token_ids"] == output_after(number, tokens)
    each = ", ".join(f"{name} {cost * 1e6:.1f}" for name, cost in costs.items())
    print(f"{jobs * tokens / seconds:,.0f} tokens/s; microseconds of CPU for a token: {each}")
    return jobs * tokens / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2048)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = tiny_model(folder / "model")
        with (
            StandInServer(folder, model) as server,
            Stack(folder, model, max_jobs=256, **server.settings) as stack,
        ):
            sizes = options.jobs, options.tokens
            rates = [measure(stack, server, *sizes) for _ in range(options.rounds)]
    print(f"median: {statistics.median(rates):,.0f} tokens/s")


if __name__ == "__main__":
    main()
