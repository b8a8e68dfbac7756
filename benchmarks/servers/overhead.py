"""Workloads through the queue, and the same requests sent straight to the same server.

    python -m benchmarks.servers.overhead llama.cpp [chat classify] [--jobs FOLDER] [--rounds 3]
    scripts/with-vllm python -m benchmarks.servers.overhead vllm

The direct requests are tokenized beforehand, all sent at once, and not streamed. The queue's time
includes Redis, tokenizing and `Client.map`. The two sides take turns at going first.
"""

import argparse
import asyncio
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
from transformers import AutoTokenizer

from benchmarks.speed import workloads
from support.servers.gguf_file import write_gguf
from support.servers.real import LlamaServer, VllmServer
from support.stack import Stack
from tokenspool import Client, Job

RUNS = itertools.count(10)


def uncached(jobs):
    """The jobs behind a number that no run has had, so that no run finds another's prompts."""
    mark = f"{next(RUNS)}. "

    def marked(job):
        if "prompt" in job:
            return job | {"prompt": mark + job["prompt"]}
        return job | {"messages": [m | {"content": mark + m["content"]} for m in job["messages"]]}

    return [marked({key: job[key] for key in job.keys() - {"id"}}) for job in jobs]


def request_for(engine, job):
    body = {"prompt": job["ids"], "max_tokens": job["max_tokens"]}
    body |= {key: job[key] for key in ("temperature", "top_p", "seed", "ignore_eos") if key in job}
    if engine == "vllm":
        body["logprobs"] = job.get("top_logprobs")
        schema = job.get("json_schema")
        return "/v1/completions", body | {"structured_outputs": schema and {"json": schema}}
    body |= {"n_probs": job.get("top_logprobs", 0), "top_k": 0, "min_p": 0}
    return "/completion", body | {key: job[key] for key in job.keys() & {"json_schema"}}


async def send_all(server, jobs):
    async def send(route, body):
        async with session.post(server.url + route, json=body, raise_for_status=True) as answer:
            await answer.json()

    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout()
    ) as session:
        await asyncio.gather(*(send(*request_for(server.engine, job)) for job in jobs))


def time_direct(server, tokenizer, jobs):
    jobs = workloads.with_ids(uncached(jobs), tokenizer)
    start = time.perf_counter()
    asyncio.run(send_all(server, jobs))
    return time.perf_counter() - start


def time_queue(client, jobs):
    jobs = [Job(**job) for job in uncached(jobs)]
    start = time.perf_counter()
    assert not any(result.error for result in client.map(jobs))
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["llama.cpp", "vllm"])
    parser.add_argument("names", nargs="*", default=["chat", "classify"])
    workloads.add_flags(parser)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.engine == "vllm":
            server = VllmServer(folder, options.model, slots=128, context=1024)
        else:
            gguf = write_gguf(options.model, folder / "model.gguf", "BF16")
            server = LlamaServer(folder, gguf, slots=16, context=1024, threads=os.cpu_count())
        with (
            server,
            Stack(folder, options.model, **server.settings) as stack,
            Client(stack.url, options.model) as client,
        ):
            sides = {
                "direct": lambda jobs: time_direct(server, tokenizer, jobs),
                "queue": lambda jobs: time_queue(client, jobs),
            }
            for side in sides.values():
                side(workloads.warm_up_jobs())
            for workload in options.names:
                jobs = workloads.read_jobs(options.jobs, workload)[:: options.every]
                seconds = {side: [] for side in sides}
                for round in range(options.rounds):
                    for side in [*sides][:: -1 if round % 2 else 1]:
                        seconds[side].append(sides[side](jobs))
                direct, queue = map(statistics.median, seconds.values())
                rounds = ", ".join(f"{q / d:.3f}" for d, q in zip(*seconds.values(), strict=True))
                print(
                    f"{workload}: direct {direct:.1f} s, queue {queue:.1f} s:"
                    f" {queue / direct:.3f} times (rounds: {rounds})",
                    flush=True,
                )


if __name__ == "__main__":
    main()
