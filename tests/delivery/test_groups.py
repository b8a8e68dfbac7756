"""Within a priority, groups take turns, and each keeps its own order."""

import json
import random

import pytest

from support.plain import fcall, result, submit
from support.stack import wait_until
from tests.producer.support import spawn, write_rows
from tokenspool import Client
from tokenspool.schemas import ledger
from tokenspool.schemas.ledger import keys
from tokenspool.worker.delivery.connection import ask

LISTS = [*keys.list_keys("m").values()]


@pytest.fixture
def redis(server):
    ledger.load(server.redis)
    return server.redis


def announce(redis, slots, max_queued=10_000):
    worker = {"name": "w", "model": "m", "weights": "w", "slots": slots, "max_jobs": slots}
    ask(redis, "renew", worker=worker, retention=60_000, max_queued=max_queued, jobs=[])
    ask(redis, "leave", name="w")


def pop(redis, count=1):
    popped = redis.lmpop(len(LISTS), *LISTS, direction="RIGHT", count=count)
    return [json.loads(message)["headers"]["id"] for message in popped[1]] if popped else []


def claim(redis, ids, **request):
    jobs = [(id, "owner", "1") for id in ids]
    answers, _ = ask(redis, "claim", model="m", weights="w", slots=1, jobs=jobs, **request)
    return [id for id, answer in zip(ids, answers, strict=False) if answer]


def take_all(redis):
    """Plays a worker until the queue is empty. Returns the ids in the order of its claims."""
    taken = []
    while ids := pop(redis):
        taken += claim(redis, ids)
    return taken


def submit_group(redis, name, count, *options):
    grouping = ("GROUP", name) if name else ()
    return [submit(redis, "m", {}, *grouping, *options, id=f"{name}{n}") for n in range(count)]


def test_groups_take_turns_and_jobs_with_none_are_one_group(redis):
    announce(redis, slots=1)
    for name, count in (("a", 5), ("", 3), ("b", 2)):
        submit_group(redis, name, count)
    submit_group(redis, "low", 2, "PRIORITY", "low")
    assert " ".join(take_all(redis)) == "a0 a1 0 b0 a2 1 b1 a3 2 a4 low0 low1"


@pytest.mark.parametrize("seed", range(5))
def test_no_job_is_lost_or_out_of_its_order_among_cancels_and_declines(server, redis, seed):
    rng, waiting, taken = random.Random(seed), {}, []
    announce(redis, slots=rng.choice([1, 3, 8]))
    for number in range(400):
        action = rng.choices(["submit", "cancel", "claim", "decline"], [8, 2, 2, 1])[0]
        if action == "submit":
            group, priority = (
                rng.choice(["a", "b", "a\x06\x16b", "模"]),
                rng.choice(["high", "low"]),
            )
            id = submit(redis, "m", {}, "GROUP", group, "PRIORITY", priority, id=str(number))
            waiting[id] = group, priority
        elif action == "cancel" and waiting:
            id = rng.choice([*waiting])
            assert fcall(redis, "cancel", id) == "queued"
            del waiting[id]
        elif action == "claim":
            taken += [(waiting.pop(id), int(id)) for id in claim(redis, pop(redis, 3))]
        else:
            ask(redis, "hand_back", jobs=[(id, "", False) for id in reversed(pop(redis, 2))])
    assert sum(server.overview()["m"].queued.values()) == len(waiting) > 20
    taken += [(waiting.pop(id), int(id)) for id in take_all(redis)]
    assert not waiting
    assert sorted(taken, key=lambda each: each[0]) == sorted(taken)
    kinds = {key.split(b":")[1] for key in redis.scan_iter()}
    assert not kinds & {b"backlog", b"group", b"turns", b"waiting", b"queue"}


def test_jobs_behind_the_line_are_counted_aged_and_limited_like_the_others(server, redis):
    announce(redis, slots=1, max_queued=6)
    submit_group(redis, "old", 4)
    submit_group(redis, "new", 2)
    assert isinstance(*ledger.execute(redis, [ledger.submit("m", "x", b"")]), Exception)
    redis.hincrby("tokenspool:job:old2", "submitted", -3_600_000)
    assert [claim(redis, pop(redis)) for _ in range(2)] == [["old0"], ["old1"]]
    ask(redis, "hand_back", jobs=[("old0", "owner", False)])
    model = server.overview()["m"]
    assert (model.queued["normal"], model.resuming) == (4, 1)
    assert 3600 <= model.oldest < 3700


def test_a_line_whose_jobs_were_popped_by_a_worker_that_died_is_refilled(redis):
    ids = submit_group(redis, "a", 9)
    assert pop(redis, 9) == ids[:4]
    ask(redis, "reap", model="m", owners_too=False)
    assert take_all(redis) == ids[4:]
    wait_until(
        lambda: ask(redis, "reap", model="m", owners_too=False) and any(map(redis.llen, LISTS))
    )
    assert sorted(take_all(redis)) == ids[:4]


def test_a_low_job_that_is_popped_while_the_high_line_is_being_refilled_waits(redis):
    high = submit_group(redis, "high", 6, "PRIORITY", "high")
    low = submit_group(redis, "low", 1, "PRIORITY", "low")
    assert [pop(redis, 9), pop(redis, 9)] == [high[:4], low]
    assert claim(redis, low, popped_from="low") == []
    assert pop(redis, 9) == high[4:]


def ended(redis):
    return [fields[b"id"].decode() for _, fields in redis.xrange("tokenspool:done:n")]


@pytest.mark.parametrize("large", [("GROUP", "large"), ()])
def test_a_small_group_behind_a_large_one_ends_before_30_of_its_jobs(redis, start_worker, large):
    job = {"max_tokens": 3}
    worker = start_worker(max_jobs=4)
    with worker.paused():
        for _ in range(200):
            submit(redis, "m", job, *large, "NOTIFY", "n")
        small = [submit(redis, "m", job, "GROUP", "small", "NOTIFY", "n") for _ in range(4)]
    for id in small:
        result(redis, id)
    assert max(map(ended(redis).index, small)) + 1 - len(small) < 30


def test_each_run_and_each_map_is_a_group_of_its_own_unless_it_names_one(server, redis, tmp_path):
    def groups():
        return [redis.hget(key, "group") for key in redis.keys("tokenspool:job:*")]

    write_rows(tmp_path / "jobs.jsonl", [{"prompt": "Hi"}] * 2)
    flags = "jobs.jsonl", "--redis", server.url, "--model", "m"
    runs = [spawn("run", *flags, *more, cwd=tmp_path) for more in ((), (), ("--group", "ours"))]

    def stop_after_two():
        yield from [{"prompt": "Hi"}] * 2
        wait_until(lambda: len(groups()) == 8)
        seen.append(groups())
        raise InterruptedError

    seen = []
    try:
        wait_until(lambda: len(groups()) == 6)
        with Client(server.url, "m") as client:
            for options in ({}, {}, {"group": "ours"}):
                with pytest.raises(InterruptedError):
                    next(client.map(stop_after_two(), **options))
                wait_until(lambda: len(groups()) == 6)
    finally:
        for run in runs:
            run.kill()
            run.communicate()
    assert [len(set(each)) for each in seen] == [4, 4, 3]
    assert (seen[2].count(b"ours"), len({*seen[0], *seen[1]})) == (4, 5)
