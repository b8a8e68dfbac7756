"""What the queue costs, with the engine's time taken out: a real Redis and a real worker whose
engine is the stand-in. Producer, Redis, worker and engine process share this machine.

    python -m benchmarks.delivery [--soak JOBS]
"""

import argparse
import contextlib
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path

import msgpack

from support import standin
from support.stack import DURABLE, RedisServer, Worker, wait_until
from tokenspool.schemas import ledger
from tokenspool.schemas.ledger import keys

MODEL = "standin"
JOB = msgpack.packb({"prompt": "Once upon a time, " * 10, "max_tokens": 1})
HOLDER = msgpack.packb({"prompt": "mute"})
BACKLOG = 100_000
NO_GROUPS = itertools.repeat(None)

ids = map(str, itertools.count())


@contextlib.contextmanager
def fresh_redis(*options):
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder, *options) as server:
        yield server


def start_worker(server, **settings):
    return Worker(server, MODEL, command=standin.COMMAND, **settings)


def send(redis, calls):
    for reply in ledger.execute(redis, calls):
        ledger.accepted(reply)


def submit(redis, count, groups=NO_GROUPS):
    for start in range(0, count, 1000):
        batch = itertools.islice(ids, min(1000, count - start))
        send(
            redis, [ledger.submit(MODEL, id, JOB, notify="all", group=next(groups)) for id in batch]
        )


def carry(redis, count, groups=NO_GROUPS):
    """Jobs a second, while a producer submits one for each that ends."""
    done = keys.done_key("all")
    cursor, ended, start = "$", 0, time.perf_counter()
    while ended < count:
        [[_, entries]] = redis.xread({done: cursor}, block=30_000)
        cursor, ended = entries[-1][0], ended + len(entries)
        submit(redis, len(entries), groups)
        time.sleep(0.01)  # A producer that spins would take a core from what is measured.
    return ended / (time.perf_counter() - start)


def throughput(server, depth, groups=NO_GROUPS):
    """Of a new worker, with this many jobs queued."""
    queue = server.overview().get(MODEL)
    submit(server.redis, depth - (queue.queued["normal"] if queue else 0), groups)
    with start_worker(server) as worker:
        rate = carry(server.redis, 4000, groups)
        worker.process.terminate()
        worker.process.wait()
    return rate


def time_to_chunk(redis, calls, id):
    """Milliseconds from sending the calls to reading the job's first chunk."""
    time.sleep(0.005)
    start = time.perf_counter()
    send(redis, calls)
    assert redis.xread({keys.stream_key(id): 0}, block=30_000)
    return 1000 * (time.perf_counter() - start)


def latency(jobs, *options):
    """To the first token of the last of `jobs` jobs, sent together to an idle worker."""
    with fresh_redis(*options) as server, start_worker(server):
        samples = []
        for _ in range(300 if jobs == 1 else 30):
            batch = list(itertools.islice(ids, jobs))
            calls = [ledger.submit(MODEL, id, JOB) for id in batch]
            samples.append(time_to_chunk(server.redis, calls, batch[-1]))
        return statistics.median(samples)


def latency_past_the_queue(server):
    """Of `high` jobs. No slot stays free beside a queue, so one is freed as each job is sent."""
    holder = next(ids)
    send(server.redis, [ledger.submit(MODEL, holder, HOLDER, priority="high")])
    with start_worker(server, max_jobs=1) as worker:
        wait_until(lambda: server.redis.fcall("tokenspool_status", 0, holder) == b"running")
        samples = []
        for _ in range(50):
            previous, id, holder = holder, next(ids), next(ids)
            calls = [
                ledger.submit(MODEL, id, JOB, priority="high"),
                ledger.submit(MODEL, holder, HOLDER, priority="high"),
                ledger.call("cancel", previous),
            ]
            samples.append(time_to_chunk(server.redis, calls, id))
        worker.process.terminate()
        worker.process.wait()
    send(server.redis, [ledger.call("cancel", holder)])
    return statistics.median(samples)


def medians(pairs):
    return [statistics.median(column) for column in zip(*pairs, strict=True)]


def compare_depths():
    """The two take turns, so that a machine whose speed drifts favours neither."""
    with fresh_redis() as shallow, fresh_redis() as deep:
        submit(deep.redis, BACKLOG)
        times = medians([list(map(latency_past_the_queue, (shallow, deep))) for _ in range(7)])
        rates = medians([(throughput(shallow, 1000), throughput(deep, BACKLOG)) for _ in range(5)])
    print(f"jobs a second: {rates[0]:,.0f} with 1,000 queued, {rates[1]:,.0f} with {BACKLOG:,}")
    print(f"first token, slot freed, none queued: {times[0]:.2f} ms")
    print(f"first token, slot freed, {BACKLOG:,} queued: {times[1]:.2f} ms")


def megabytes(worker):
    pages = (
        int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        for pid in (worker.process.pid, worker.engine_pid())
    )
    return sum(pages) * os.sysconf("SC_PAGE_SIZE") / 2**20


def cpu_seconds(worker):
    threads = (
        thread
        for pid in (worker.process.pid, worker.engine_pid())
        for thread in Path(f"/proc/{pid}/task").iterdir()
    )
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def idle_share():
    with fresh_redis() as server, start_worker(server) as worker:
        before = cpu_seconds(worker)
        time.sleep(5)
        return (cpu_seconds(worker) - before) / 5


def soak(jobs):
    with fresh_redis() as server, start_worker(server, retention=2) as worker:
        submit(server.redis, 1000)
        for quarter in range(1, 5):
            carry(server.redis, jobs // 4)
            print(
                f"after {quarter * jobs // 4:,} jobs: worker and engine {megabytes(worker):.1f} MB"
            )
        wait_until(lambda: not any(server.overview()[MODEL].queued.values()))
        # A job that is still running would be handed back, and rightly keep its keys.
        wait_until(lambda: not server.overview()[MODEL].running)
        worker.process.terminate()
        worker.process.wait()
        time.sleep(6)
        print("keys left in Redis 6 s after the worker stopped:", server.redis.keys())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--soak", type=int, metavar="JOBS", help="watch memory over this many jobs")
    if jobs := parser.parse_args().soak:
        soak(jobs)
        return
    compare_depths()
    with fresh_redis(*DURABLE) as server:
        print(f"jobs a second, appendfsync always: {throughput(server, 1000):,.0f}")
    print(f"first token, idle worker: {latency(1):.2f} ms")
    print(f"first token, appendfsync always: {latency(1, *DURABLE):.2f} ms")
    print(f"first token, last of 64 sent together: {latency(64):.2f} ms")
    print(f"an idle worker's use of one core: {idle_share():.2%}")


if __name__ == "__main__":
    main()
