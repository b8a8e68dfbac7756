"""A seeded chaos run: real workers with the real engine, a durable Redis with a replica, and one
fault after another, each while jobs are in mid-sentence and `run`, both clients and the gateway are
at work. Every result must equal that of an undisturbed run."""

import collections
import os
import random
import signal
import threading
import time

import msgpack
from redis import RedisError

from support.failover import MovingAddress, WithSentinel
from support.network import TEN_MEGABITS
from support.plain import fold, follow, stream
from support.stack import DURABLE, Worker, wait_until
from support.users import Users
from tokenspool import Client
from tokenspool.schemas import ledger

MODEL = "tiny"
_COUNTS = ("jobs", "prompt_tokens", "completion_tokens")
LEASES = f"tokenspool:leases:{MODEL}"
LARGE_JOB = {  # Its first chunk takes over 2 MB.
    "prompt_token_ids": list(range(300, 1700)),
    "prompt_top_logprobs": 100,
    "max_tokens": 8,
    "seed": 0,
}


def make_job(rng, max_tokens):
    job = {
        "prompt": rng.choice(["", "A long and shared beginning. " * 8]) + f"Job {rng.random()}:",
        "max_tokens": rng.randint(1, max_tokens),
        "seed": rng.getrandbits(53),
        "logprobs": True,
        "include": ["token_ids", "stop_reason"],
    }
    kinds = [
        {"temperature": 0},
        {"top_p": 0.9, "top_logprobs": 2},
        {"stop": ["ing th", "qu"], "echo": True, "prompt_logprobs": True},
        {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.5},
        {"regex": "([a-z]{2,9} ){40}é"},
        {"skip_special_tokens": False, "reasoning": True},
    ]
    return job | rng.choice(kinds)


def persistently(action):
    while True:
        try:
            return action()
        except RedisError:
            time.sleep(0.05)


class Reader(threading.Thread):
    """Follows streams while the faults happen, so that a chunk that is taken back shows."""

    def __init__(self, server):
        super().__init__(daemon=True)
        self.server, self.open, self.entries = server, set(), collections.defaultdict(list)
        self.stopping = threading.Event()

    def run(self):
        while not self.stopping.wait(0.1):
            cursors = {stream(id): f"{len(self.entries[id])}-0" for id in self.open.copy()}
            replies = cursors and persistently(lambda at=cursors: self.server.redis.xread(at))
            for key, entries in replies:
                id = key.decode().removeprefix(stream(""))
                self.entries[id] += entries
                if "finish_reason" in msgpack.unpackb(entries[-1][1][b"chunk"]):
                    self.open.remove(id)


class Fleet:
    """Each fault is a method that takes the worker to strike."""

    def __init__(self, server, folder, rng, lease):
        self.server, self.folder, self.rng, self.lease = server, folder, rng, lease
        self.workers, self.large_jobs = [], []

    def hire(self):
        settings = {"name": MODEL, "threads": 1, "max_jobs": 16, "kv_tokens": 2048}
        settings["lease"] = self.lease
        self.workers.append(Worker(self.server, self.folder, wait=False, **settings))
        # A worker that cannot reach Redis as it starts is meant to exit. This one is past that.
        wait_until(self.workers[-1].engine_pid)

    def close(self):
        for worker in self.workers:
            worker.stop()

    def speaking(self):
        """Per worker, how many of its jobs have published a chunk and not yet ended."""
        redis = self.server.redis
        records = redis.pipeline()
        for id in redis.zrange(LEASES, 0, -1):
            records.hmget(b"tokenspool:job:" + id, "owner", "seq")
        owners = [owner.decode() for owner, seq in records.execute() if owner and seq]
        presences = {worker: worker.presence() for worker in self.workers}
        return {
            worker: count
            for worker, presence in presences.items()
            if presence and presence.ready
            if (count := sum(owner.startswith(presence.name[-12:]) for owner in owners))
        }

    def in_full_swing(self):
        """`speaking`, once it covers most of the jobs that have an owner."""
        speaking = self.speaking()
        most = max(self.server.redis.zcard(LEASES) // 2, 4)
        return sum(speaking.values()) >= most and speaking

    def sigkill(self, worker):
        worker.stop()
        self.workers.remove(worker)
        self.hire()

    def sigterm(self, worker):
        worker.process.terminate()
        assert worker.process.wait() == 0, worker.log()
        self.workers.remove(worker)
        self.hire()

    def sigstop(self, worker):
        worker.process.send_signal(signal.SIGSTOP)
        time.sleep(self.lease + self.rng.uniform(1, 3))  # Past its leases.
        worker.process.send_signal(signal.SIGCONT)

    def engine_kill(self, worker):
        os.kill(worker.engine_pid(), signal.SIGKILL)
        wait_until(lambda: not worker.presence().ready)

    def cut_connections(self, _):
        for _ in range(20):
            self.server.redis.client_kill_filter(_type="normal", skipme=True)
            time.sleep(self.rng.uniform(0, 0.05))

    def redis_restart(self, _):
        self.server.primary.stop()
        time.sleep(self.rng.uniform(0, 2))
        self.server.primary.start()

    def failover(self, _):
        self.server.fail_over()

    def refusal(self, _):
        self.server.refuse_writes(3)

    def slow_link(self, _):
        """Everybody shares 10 Mbit/s, until a large chunk has crossed it."""
        self.large_jobs.append(id := f"large-{len(self.large_jobs)}")
        self.server.proxy.bytes_per_second = TEN_MEGABITS
        submit(self.server.redis, {id: LARGE_JOB})
        follow(self.server.redis, id)
        self.server.proxy.bytes_per_second = None


_ANYWHERE = "sigkill", "sigterm", "sigstop", "engine_kill", "cut_connections", "refusal", "failover"
# By how programs find the primary. With Sentinel there is no proxy, and a restart is a failover.
FAULTS = {MovingAddress: (*_ANYWHERE, "redis_restart", "slow_link"), WithSentinel: _ANYWHERE}


def options_for(id):
    rng = random.Random(id)
    return {
        "priority": rng.choice(["low", "normal", "normal", "high"]),
        "group": rng.choice([None, "a", "b"]),
        "affinity": rng.choice([None, str(rng.randrange(20))]),
        "tenant": rng.choice(["red", "green", "blue"]),
        "trace": rng.choice([None, f"00-{rng.getrandbits(128):032x}-{1:016x}-01"]),
    }


def submit(redis, jobs):
    calls = [
        ledger.submit(MODEL, id, msgpack.packb(j), **options_for(id)) for id, j in jobs.items()
    ]
    for reply in persistently(lambda: ledger.execute(redis, calls)):
        ledger.accepted(reply)


def check_usage(server, ids):
    """Each tenant's usage must be the sum over its results. Returns the totals."""
    summed, counted = (collections.defaultdict(collections.Counter) for _ in range(2))
    for id in ids:
        result = fold(follow(server.redis, id)) | {"jobs": 1}
        summed[options_for(id)["tenant"]].update({name: result[name] for name in _COUNTS})
    with Client(server.url) as client:
        for row in client.usage():
            if row.tenant:  # The users' jobs have none, and are released.
                counted[row.tenant].update({name: getattr(row, name) for name in _COUNTS})
    assert counted == summed
    return dict(sum(counted.values(), collections.Counter()))


def disturb(fleet, reader, jobs, faults):
    """Returns, per kind of fault, the streams that were open on the worker that it struck."""
    struck = collections.Counter()
    for index, fault in enumerate(faults):
        wait_until(lambda: any((p := w.presence()) and p.ready for w in fleet.workers), 300)
        portion = dict(list(jobs.items())[index :: len(faults)])
        submit(fleet.server.redis, portion)
        reader.open.update(portion)
        speaking = wait_until(fleet.in_full_swing)
        victim = fleet.rng.choice(list(speaking))
        getattr(fleet, fault)(victim)
        struck[fault] += speaking[victim]
    return struck


def run(folder, model_folder, kind, *, seed, count, rounds, max_tokens=200, lease=5):
    """Raises AssertionError if a promise is broken, and returns what happened if none is."""
    kinds, rng = FAULTS[kind], random.Random(seed)
    jobs = {str(number): make_job(rng, max_tokens) for number in range(count)}
    faults = [fault for _ in range(rounds) for fault in rng.sample(kinds, len(kinds))]
    with kind(folder, *DURABLE) as server:
        redis, fleet, reader = server.redis, Fleet(server, model_folder, rng, lease), Reader(server)
        try:
            fleet.hire()
            fleet.hire()
            submit(redis, {f"calm-{id}": job for id, job in {**jobs, "large": LARGE_JOB}.items()})
            expected = {id: fold(follow(redis, f"calm-{id}")) for id in jobs}
            expected_large = fold(follow(redis, "calm-large"))
            reader.start()
            with Users(server.folder, server.url, MODEL, max_tokens=60, logprobs=True) as users:
                struck = disturb(fleet, reader, jobs, faults)
                wait_until(lambda: not reader.open, timeout=900)
                users_results = users.check()
            for worker in fleet.workers:
                assert worker.process.poll() is None, worker.log()
        finally:
            reader.stopping.set()
            fleet.close()
        redis = server.redis
        for id in fleet.large_jobs:
            assert fold(follow(redis, id)) == expected_large, f"job {id} differs"
        for id in jobs:
            assert reader.entries[id] == redis.xrange(stream(id)), f"job {id} was rewritten"
            assert "error" not in expected[id], expected[id]
            assert fold(follow(redis, id)) == expected[id], f"job {id} differs"
        everything = [*jobs, *(f"calm-{id}" for id in (*jobs, "large")), *fleet.large_jobs]
        return {
            "usage, as summed over the results": check_usage(server, everything),
            "streams struck": dict(struck),
            "jobs that lost an owner": sum(
                redis.hexists(f"tokenspool:job:{id}", "losses") for id in jobs
            ),
            "users' results": users_results,
            "requests that the gateway turned away for a moment": users.resent,
            "chunks": sum(map(len, reader.entries.values())),
            "tokens": sum(result["completion_tokens"] for result in expected.values()),
        }
