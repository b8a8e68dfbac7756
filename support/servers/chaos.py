"""A seeded chaos run on a server: two workers share it, and each of them and the server is killed
and stalled while jobs are in mid-sentence. transformers then judges every result."""

import collections
import os
import random
import signal
import time
from itertools import chain

from support.judge import EOS, judge
from support.plain import fcall, fold, follow, published, submit
from support.replies import tool
from support.stack import RedisServer, Worker, wait_until

REVIEW = {
    "type": "object",
    "properties": {
        "title": {"type": "string", "maxLength": 30},
        "stars": {"type": "integer", "minimum": 1, "maximum": 5},
        "tags": {"type": "array", "items": {"enum": ["fun", "slow", "🦜"]}, "maxItems": 3},
    },
    "required": ["title", "stars", "tags"],
    "additionalProperties": False,
}
# It would fill the context. Each fault has one, which is cancelled afterwards.
ENDLESS = {"prompt": "1, 2, 3,", "logit_bias": {str(EOS): -100}, "include": ["token_ids"]}


def make_job(rng, number, max_tokens):
    job = {
        "messages": [{"role": "user", "content": f"Review the film number {rng.randrange(999)}."}],
        "temperature": rng.choice([0, 0.8]),
        "seed": rng.getrandbits(53),
        "logprobs": rng.random() < 0.7,
        "include": ["token_ids"],
    }
    if number % 3 == 0:
        return job | {"json_schema": REVIEW, "max_tokens": 200}
    if number % 9 == 1:
        call = {"tools": [tool("rate", **REVIEW["properties"])], "tool_choice": "required"}
        return job | call | {"parallel_tool_calls": False, "max_tokens": 200}
    kinds = [{}, {"top_k": 20}, {"stop": [". ", "qu"]}, {"frequency_penalty": 0.5}]
    kinds += {"presence_penalty": 1}, {"min_tokens": 10, "repetition_penalty": 1.2}
    return job | {"max_tokens": rng.randint(10, max_tokens)} | rng.choice(kinds)


class Fleet:
    """Each fault is a method that takes a worker which has jobs."""

    def __init__(self, redis, server, model, settings):
        self.redis, self.server, self.model, self.settings = redis, server, model, settings
        self.workers = []

    def hire(self):
        self.workers.append(Worker(self.redis, self.model, wait=False, **self.settings))

    def is_ready(self):
        for worker in self.workers:
            assert worker.process.poll() is None, worker.log()
        return all((presence := each.presence()) and presence.ready for each in self.workers)

    def speaking(self, ids):
        """By worker, its jobs that have published some of their output."""
        owned = collections.defaultdict(list)
        names = {each.presence().name[-12:]: each for each in self.workers if each.presence()}
        for id in ids:
            owner, seq = self.redis.redis.hmget(f"tokenspool:job:{id}", "owner", "seq")
            if owner and seq and (worker := names.get(owner[:12].decode())):
                owned[worker].append(id)
        return owned

    def kill_worker(self, worker):
        worker.stop()
        self.workers.remove(worker)
        self.hire()

    def stall_worker(self, worker):
        """With its engine process, which holds the connections to the server."""
        engine = worker.engine_pid()
        with worker.paused():
            os.kill(engine, signal.SIGSTOP)
            time.sleep(self.settings.get("lease", 5) + 2)  # Past its leases.
            os.kill(engine, signal.SIGCONT)

    def kill_server(self, _):
        self.server.stop()
        self.server.start()

    def stall_server(self, _):
        with self.server.paused():
            wait_until(lambda: not any(each.presence().ready for each in self.workers))


FAULTS = "kill_worker", "stall_worker", "kill_server", "stall_server"


def run(folder, server, model, name, *, seed, count, rounds, max_tokens=60, **settings):
    """Raises AssertionError if a promise is broken, and returns what happened if none is.

    `model` is a folder from `with_tools`, and `name` is the server's for it. `settings` are the
    workers'.
    """
    rng, struck, results = random.Random(seed), collections.Counter(), {}
    jobs = {str(number): make_job(rng, number, max_tokens) for number in range(count)}
    faults = [fault for _ in range(rounds) for fault in rng.sample(FAULTS, len(FAULTS))]
    with RedisServer(folder / "redis") as redis:
        fleet = Fleet(redis, server, model, server.settings | settings | {"name": name})
        try:
            for _ in range(2):
                fleet.hire()
            for index, fault in enumerate(faults):
                wait_until(fleet.is_ready, 300)
                portion = [*jobs][index :: len(faults)]
                endless = submit(redis.redis, name, ENDLESS)
                for id in portion:
                    priority = rng.choice(["low", "normal", "normal", "high"])
                    submit(redis.redis, name, jobs[id], "PRIORITY", priority, id=id)
                owned = wait_until(lambda ids=portion: _in_full_swing(fleet, ids))
                victim = max(owned, key=lambda worker: len(owned[worker]))
                for id in owned[victim] if "worker" in fault else chain(*owned.values()):
                    struck[fault] += 1
                    struck["of those, constrained"] += jobs[id]["max_tokens"] == 200
                getattr(fleet, fault)(victim)
                wait_until(lambda id=endless: published(redis.redis, id))
                fcall(redis.redis, "cancel", endless)
                results |= {id: fold(follow(redis.redis, id, timeout=900)) for id in portion}
                _check_that_it_stands_still(server)
        finally:
            for worker in fleet.workers:
                worker.stop()
    for id, job in jobs.items():
        judge(model, job, results[id], tolerance=2e-3)
    return {
        "streams struck": dict(struck),
        "under a schema": sum("json_schema" in job for job in jobs.values()),
        "with a required call": sum("tools" in job for job in jobs.values()),
        "tokens": sum(result["completion_tokens"] for result in results.values()),
    }


def _in_full_swing(fleet, ids):
    owned = fleet.speaking(ids)
    return sum(map(len, owned.values())) >= 2 and owned


def _check_that_it_stands_still(server):
    """All jobs have ended. A server notices an abort within a step or two, and a worker that
    checks on it takes a few more."""
    steps = server.steps()
    wait_until(lambda: not server.requests())
    assert server.steps() - steps < 30, "a request went on after its job had ended"
