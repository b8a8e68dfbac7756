"""A seeded chaos run in which Redis loses its last writes, again and again, under a real worker.

In each wave, a reader of every kind follows jobs while Redis goes back to an old dump, or a lagging
replica takes over. Each must end with the right text, or with an error that says why.
"""

import random
import subprocess
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

from support import readers
from support.failover import MovingAddress
from support.gateway import Gateway
from support.readers import MODEL
from support.stack import ROOT, Worker, wait_until
from tokenspool import Client

JOBS_EACH = 4  # Of each reader, in each wave.
SECONDS_FOR_A_WAVE = 240  # A reader that takes longer is taken to hang.


def run(folder, model_folder, *, seed, count):
    """Raises AssertionError if a promise is broken, and returns what happened if none is."""
    subprocess.run(["npm", "ci", "--silent"], cwd=ROOT / "examples/node", check=True)
    rng, outcomes, lost = random.Random(seed), defaultdict(Counter), Counter()
    waves = -(-count // (JOBS_EACH * len(readers.KINDS)))
    with (
        MovingAddress(folder) as server,
        Worker(server, model_folder, name=MODEL, threads=1, max_jobs=64) as worker,
        Gateway(folder, redis=server.url) as gateway,
        Client(server.url, MODEL) as client,
    ):
        place = readers.Place(folder, server.url, client, gateway)
        for wave in range(waves):
            fault = (server.restore_dump, server.promote_lagging_replica)[wave % 2]
            jobs = {kind: [readers.job(rng) for _ in range(JOBS_EACH)] for kind in readers.KINDS}
            texts, chunks = read_through(fault, place, server, worker, jobs)
            lost[fault.__name__] += chunks
            for kind, own in jobs.items():
                calm = client.map([readers.NODE_JOB] * JOBS_EACH if kind is readers.node else own)
                outcomes[kind.__name__].update(
                    judge(kind, got, right.text)
                    for got, right in zip(texts[kind], calm, strict=True)
                )
    by_reader = {name: dict(each) for name, each in outcomes.items()}
    return {"waves": waves, "chunks lost": dict(lost), **by_reader}


def read_through(fault, place, server, worker, jobs):
    """Returns what each kind of reader got, and how many chunks Redis lost."""
    lost = 0

    def chunks():
        return sum(map(server.redis.xlen, server.redis.keys("tokenspool:stream:*")))

    def owned_or_waiting():
        model = server.overview().get(MODEL)
        return model.running + sum(model.queued.values()) if model else 0

    def meanwhile():
        nonlocal lost
        saved = chunks()
        wait_until(lambda: chunks() > saved + 8 * JOBS_EACH * len(jobs))
        lost = chunks() - saved

    pool = ThreadPoolExecutor(len(jobs))
    with worker.paused():  # Programs take a while to start, and all must be reading at the fault.
        reading = {kind: pool.submit(kind, place, own) for kind, own in jobs.items()}
        wait_until(lambda: owned_or_waiting() >= JOBS_EACH * len(jobs))
    begun = chunks()
    wait_until(lambda: chunks() > begun + JOBS_EACH * len(jobs))
    fault(meanwhile)
    deadline = time.monotonic() + SECONDS_FOR_A_WAVE
    return {kind: each.result(deadline - time.monotonic()) for kind, each in reading.items()}, lost


def judge(kind, got, right):
    if isinstance(got, readers.Explained):
        assert kind not in readers.WHOLE, f"{kind.__name__} gave no result: {got.cause}"
        assert right.startswith(got.text), f"{kind.__name__} gave {got.text!r} of {right!r}"
        return got.cause
    assert got == right, f"{kind.__name__} gave {got!r} for {right!r}"
    return "right"
