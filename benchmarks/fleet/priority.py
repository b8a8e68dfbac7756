"""How long a `high` job waits for its first token on a worker that is full of `low` ones.

    python -m benchmarks.fleet.priority [--model MODEL] [--trials 200]

The worker is short of slots, and then of pages. It does not speculate, so a `low` job that runs
gains one token a step, and the time between two of its chunks gives the length of a step.

Last comes what the `low` jobs pay: their prompts get less of each step beside a higher priority.
"""

import argparse
import itertools
import random
import tempfile
import threading
import time

import msgpack
import numpy as np

from support.checkpoints import SMOL
from support.plain import fcall, published, stream, submit
from support.scraping import total
from support.stack import Stack, free_port, wait_until
from tokenspool import Client
from tokenspool.worker.engine.native.priorities import YIELDING_STEPS

SHORT_OF = {"slots": {"max_jobs": 16}, "pages": {"kv_tokens": 3072}}
LOW_PROMPT, LOW_OUTPUT, HIGH_PROMPT = 64, 200, 128
BULK_JOBS, BULK_PROMPT, BULK_ROUNDS = 8, 512, 5


def job_of(seed, prompt_tokens, **fields):
    prompt = random.Random(seed).choices(range(1000, 40_000), k=prompt_tokens)
    return {"prompt_token_ids": prompt, "seed": seed, "ignore_eos": True, **fields}


def low_job(seed):
    tokens = LOW_OUTPUT // 2 + seed * 37 % LOW_OUTPUT
    return job_of(seed, LOW_PROMPT, max_tokens=tokens, logprobs=True)


def first_tokens(redis, seeds, pause):
    """Seconds for each of these `high` jobs. A random pause lets paused jobs go on between them."""
    seconds = []
    for seed in seeds:
        time.sleep(random.Random(seed).uniform(pause / 2, pause))
        payload, start = msgpack.packb(job_of(seed, HIGH_PROMPT, max_tokens=1)), time.perf_counter()
        id = submit(redis, "m", payload, "PRIORITY", "high")
        assert redis.xread({stream(id): 0}, block=60_000)
        seconds.append(time.perf_counter() - start)
        assert published(redis, id)[0]["completion_tokens"] == 1
    return np.array(seconds)


def step_seconds(redis):
    """The mean step of a full worker, from the oldest of its jobs, which is never paused."""
    id = submit(redis, "m", low_job(0) | {"max_tokens": 1000}, "PRIORITY", "normal")
    assert redis.xread({stream(id): 0}, block=60_000)
    marks = []
    for _ in range(2):
        time.sleep(4 * len(marks))
        marks.append((time.perf_counter(), sum(len(c["logprobs"]) for c in published(redis, id))))
    fcall(redis, "cancel", id)
    seconds, tokens = np.diff(marks, axis=0)[0]
    return seconds / tokens


def measure(model, trials, settings):
    port, stopping, crowded = free_port(), threading.Event(), []
    settings = {"name": "m", "speculate": 0, "metrics_port": port, **settings}
    with (
        tempfile.TemporaryDirectory() as folder,
        Stack(folder, model, **settings) as stack,
        Client(stack.url, "m") as client,
    ):
        idle = first_tokens(stack.redis, range(10**6, 10**6 + trials), pause=0.01)
        seeds = itertools.takewhile(lambda _: not stopping.is_set(), itertools.count())
        results = client.map(map(low_job, seeds), priority="low", window=48)
        (bulk := threading.Thread(target=crowded.extend, args=(results,))).start()
        wait_until(lambda: crowded)
        step, before = step_seconds(stack.redis), total(port, "preemptions_total")
        full = first_tokens(stack.redis, range(2 * 10**6, 2 * 10**6 + trials), pause=6 * step)
        paused = total(port, "preemptions_total") - before
        stopping.set()
        bulk.join()
        for ours, calm in zip(crowded, client.map(map(low_job, range(len(crowded)))), strict=True):
            assert (ours.error, ours.text, ours.logprobs) == (None, calm.text, calm.logprobs)
    return idle, full, step, paused, len(crowded)


def beside_a_stream(client, priority, seeds):
    """Seconds for one-token `low` jobs, and the tokens a second of one stream beside them."""
    neighbour = client.submit(job_of(0, LOW_PROMPT, max_tokens=4000), priority=priority)
    next(neighbour.stream())
    jobs = [job_of(next(seeds), BULK_PROMPT, max_tokens=1) for _ in range(BULK_JOBS)]
    start = time.perf_counter()
    assert not any(each.error for each in client.map(jobs, priority="low"))
    seconds = time.perf_counter() - start
    neighbour.cancel()
    return seconds, neighbour.result().completion_tokens / seconds


def cost_to_bulk(model):
    """The medians of `beside_a_stream`, by the stream's priority."""
    seeds, rounds = itertools.count(1), {"low": [], "high": []}
    with (
        tempfile.TemporaryDirectory() as folder,
        Stack(folder, model, name="m", speculate=0) as stack,
        Client(stack.url, "m") as client,
    ):
        for _ in range(BULK_ROUNDS):
            for priority, each in rounds.items():
                each.append(beside_a_stream(client, priority, seeds))
                # Lower prompts yield for some steps more, and the next round must not pay for it.
                client.submit(low_job(0) | {"max_tokens": YIELDING_STEPS}, priority="low").result()
    return {priority: np.median(each, axis=0) for priority, each in rounds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--trials", type=int, default=200)
    options = parser.parse_args()
    for name, settings in SHORT_OF.items():
        idle, full, step, paused, lows = measure(options.model, options.trials, settings)
        print(f"Short of {name}: a step takes {1000 * step:.0f} ms; {paused:.0f} pauses")
        for percentile in 50, 99:
            alone, beside = (np.percentile(each, percentile) for each in (idle, full))
            times = f"{1000 * alone:.0f} ms idle, {1000 * beside:.0f} ms full"
            print(f"  p{percentile}: {times}, which is {(beside - alone) / step:.1f} steps more")
        print(f"  all {lows} low jobs equal those of a run with no high job", flush=True)
    print(f"{BULK_JOBS} low prompts of {BULK_PROMPT} tokens")
    for priority, (seconds, rate) in cost_to_bulk(options.model).items():
        print(f"  beside a {priority} stream: {seconds:.2f} s; it gets {rate:.1f} tokens a second")


if __name__ == "__main__":
    main()
