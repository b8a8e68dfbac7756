"""One tenant's flood: how soon another's job starts, and how long an operator's calls hold Redis.

    python -m benchmarks.fleet.tenants [--jobs 100000] [--groups 1000]

The engine is the stand-in. Each call's time is from Redis's own SLOWLOG.
"""

import argparse
import time

import msgpack

from benchmarks.delivery import fresh_redis
from support import plain, standin
from support.stack import Worker, wait_until
from tokenspool import Client
from tokenspool.schemas import ledger

SLOTS = 64


def flood(redis, jobs, groups, **options):
    payload = msgpack.packb({"prompt": "word " * 200, "max_tokens": 50})
    for start in range(0, jobs, 1000):
        calls = [
            ledger.submit("m", f"job-{n}", payload, tenant="big", group=f"g{n % groups}", **options)
            for n in range(start, min(start + 1000, jobs))
        ]
        for reply in ledger.execute(redis, calls):
            ledger.accepted(reply)


def timed(redis, name, act):
    redis.config_set("slowlog-log-slower-than", 1000, "slowlog-max-len", 100_000)
    redis.slowlog_reset()
    began, count = time.perf_counter(), act()
    seconds = time.perf_counter() - began
    longest = max((entry["duration"] for entry in redis.slowlog_get(100_000)), default=1000)
    print(f"{name} {count:,} jobs: {seconds:.1f} s, and the longest call {longest / 1000:.1f} ms")


def started_ahead(server, client, jobs):
    """How many of the flood's jobs start between another tenant's submission and its start."""

    def queued():
        return sum(server.overview()["m"].queued.values())

    with Worker(server, "m", command=standin.COMMAND, max_jobs=SLOTS, step_seconds=0.02) as worker:
        wait_until(lambda: queued() < jobs - 2 * SLOTS)
        with worker.paused():
            before = {job.id for job in client.jobs(state="queued")}
            id = plain.submit(server.redis, "m", {"max_tokens": 50}, "TENANT", "small")
        plain.wait_for_chunk(server.redis, id)
        with worker.paused():
            return len(before - {job.id for job in client.jobs(state="queued")})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--groups", type=int, default=1000)
    options = parser.parse_args()
    with fresh_redis() as server, Client(server.url) as client:
        redis = server.redis
        flood(redis, options.jobs, options.groups, expires=0.001)
        timed(redis, "listing the queued", lambda: sum(1 for _ in client.jobs(tenant="big")))
        timed(redis, "expiring", lambda: client.expire_overdue() or options.jobs)
        timed(redis, "listing the failed", lambda: sum(1 for _ in client.jobs(state="failed")))
        timed(redis, "retrying", lambda: client.retry(tenant="big").jobs)
        ahead = started_ahead(server, client, options.jobs)
        print(f"another tenant's job had started once {ahead} more of the flood's had,", end=" ")
        print(f"which is {ahead / SLOTS:.2f} turns of a worker with {SLOTS} slots")
        timed(redis, "cancelling", lambda: client.cancel(tenant="big"))


if __name__ == "__main__":
    main()
