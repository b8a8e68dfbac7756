"""How many later turns of a chat find their prefix, on three workers with a tiny model.

    python -m benchmarks.fleet.affinity

Twelve people chat at once through the gateway. A turn has found its prefix if the cache gave it all
the whole pages of the last turn's prompt. They chat alone, and then beside bulk work.
"""

import contextlib
import itertools
import random
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.checkpoints import tiny_model
from support.gateway import Gateway
from support.stack import RedisServer, Worker, wait_until
from tokenspool import Client
from tokenspool.worker.kernels.paging import PAGE_TOKENS

WORKERS, PEOPLE, CHATS, TURNS = 3, 12, 48, 6


def chat(gateway, seed):
    """Whether each turn after the first found its prefix."""
    rng, messages, found, known = random.Random(seed), [], [], 0
    for turn in range(TURNS):
        time.sleep(rng.uniform(0, 0.3))
        messages.append({"role": "user", "content": f"{uuid.uuid4()} {uuid.uuid4()}?"})
        asked = {"model": "m", "messages": messages, "max_tokens": 24, "seed": turn}
        answer = gateway.openai.chat.completions.create(**asked)
        messages.append({"role": "assistant", "content": answer.choices[0].message.content})
        found.append(answer.usage.prompt_tokens_details.cached_tokens >= known)
        known = answer.usage.prompt_tokens // PAGE_TOKENS * PAGE_TOKENS
    return found[1:]


def report(title, gateway):
    with ThreadPoolExecutor(PEOPLE) as pool:
        found = [*itertools.chain(*pool.map(chat, [gateway] * CHATS, range(CHATS)))]
    print(f"{title}: {sum(found)} of {len(found)} turns, {sum(found) / len(found):.0%}", flush=True)


@contextlib.contextmanager
def bulk_work(url):
    stopping = threading.Event()
    seeds = itertools.takewhile(lambda _: not stopping.is_set(), itertools.count())
    jobs = ({"prompt": f"{n}:", "max_tokens": 100, "ignore_eos": True} for n in seeds)
    with Client(url, "m") as client, ThreadPoolExecutor() as pool:
        results = pool.submit(list, client.map(jobs, priority="low", window=64))
        try:
            yield
        finally:
            stopping.set()
        assert not any(each.error for each in results.result())


def main():
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as running:
        model = tiny_model(Path(name, "model"))
        server = running.enter_context(RedisServer(name))
        settings = {"name": "m", "threads": 1, "max_jobs": 8, "kv_tokens": 65536, "wait": False}
        workers = [running.enter_context(Worker(server, model, **settings)) for _ in range(WORKERS)]
        wait_until(lambda: all((presence := w.presence()) and presence.ready for w in workers))
        gateway = running.enter_context(Gateway(server.folder, redis=server.url))
        report("Chats alone", gateway)
        with bulk_work(server.url):
            report("Beside bulk work", gateway)


if __name__ == "__main__":
    main()
