"""A job goes to the worker that last ran its AFFINITY key, but waits for it only a moment."""

import collections
import time

import pytest

from support.plain import fcall, result, submit, wait_for_chunk
from support.stack import wait_until
from tokenspool import Client, Job
from tokenspool.producer.client.affinity import with_affinity
from tokenspool.worker.delivery.offers import OFFER_SECONDS, Offers
from tokenspool.worker.handoff import HIGH, LOW

ENDLESS = {"max_tokens": 10**6}


@pytest.fixture
def fleet(start_worker):
    """Three workers, by the prefix of their lease ids. A dead one stays listed."""
    workers = [start_worker(max_jobs=4, lease=120, wait=False) for _ in range(3)]
    return {wait_until(worker.presence).name[-12:]: worker for worker in workers}


def owner(redis, id):
    wait_for_chunk(redis, id)
    return redis.hget(f"tokenspool:job:{id}", "owner").decode().partition(".")[0]


def turn(redis, key):
    """Runs a job with this key, and returns its worker and whether it was passed between two."""
    id = submit(redis, "m", ENDLESS, "AFFINITY", key)
    ran = owner(redis, id), redis.hexists(f"tokenspool:job:{id}", "offered")
    fcall(redis, "cancel", id)
    return ran


def chat(*contents):
    roles = ["system", "user", "assistant", "user"]
    return Job(messages=[{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)])


def affinity_of(job, **options):
    return with_affinity(options, job).get("affinity")


def test_a_chat_s_key_is_made_of_its_messages_up_to_the_first_from_the_user():
    assert affinity_of(chat("Be brief", "Hi")) == affinity_of(chat("Be brief", "Hi", "Yes?", "Bye"))
    openings = ("Be brief", "Hi"), ("Be brief", "Ho"), ("Be bold", "Hi"), ("Be briefH", "i")
    assert len({affinity_of(chat(*opening)) for opening in openings}) == 4
    assert [affinity_of(chat("a", "b"), affinity=given) for given in ("mine", "")] == ["mine", ""]
    assert affinity_of(Job(prompt="Hi")) is None


def test_an_offer_lapses_on_both_sides():
    offers = Offers()
    offers.made(["a"], now=0)
    offers.receive([(LOW, "b"), (LOW, "c"), (HIGH, "d")], now=0)
    assert (offers.lapsed(OFFER_SECONDS / 2), offers.accept(LOW, room=1)) == ([], ["b"])
    offers.receive([], now=OFFER_SECONDS)
    assert (offers.lapsed(OFFER_SECONDS), offers.accept(HIGH, room=9)) == (["a"], [])


def test_each_key_stays_with_its_worker_until_that_dies_and_then_waits_for_nobody(server, fleet):
    redis = server.redis
    homes = {key: turn(redis, key)[0] for key in "abcdefg"}
    assert len(set(homes.values())) > 1
    later = [(key, *turn(redis, key)) for key in "abcdefg" * 4]
    assert sum(worker == homes[key] for key, worker, _ in later) >= 0.9 * len(later)
    assert any(offered for *_, offered in later)
    assert all(0 < redis.ttl(key) <= 1800 for key in redis.keys("tokenspool:affinity:*"))

    home, _ = turn(redis, "a")
    fleet[home].stop()
    wait_until(lambda: len(redis.pubsub_channels("tokenspool:offers:*")) == 2)
    assert fleet[home].presence()  # Its lease has not even ended.
    new_home, offered = turn(redis, "a")
    assert (new_home != home, offered) == (True, False)


def test_a_job_whose_worker_is_stalled_goes_to_another(server, fleet):
    home, _ = turn(server.redis, "a")
    with fleet[home].paused():
        time.sleep(1.1)  # Its pop runs out.
        new_home, offered = turn(server.redis, "a")
        assert fleet[home].presence()
    assert (new_home != home, offered) == (True, True)


def test_one_hot_key_leaves_no_worker_idle(server, fleet):
    turn(server.redis, "hot")
    ids = [submit(server.redis, "m", ENDLESS, "AFFINITY", "hot") for _ in range(12)]
    assert collections.Counter(owner(server.redis, id) for id in ids) == dict.fromkeys(fleet, 4)
    assert sum(server.redis.hexists(f"tokenspool:job:{id}", "offered") for id in ids) <= 1


def test_a_key_follows_its_job_through_a_takeover(server, fleet):
    redis = server.redis
    id = submit(redis, "m", ENDLESS, "AFFINITY", "a")
    first = fleet[owner(redis, id)]
    first.process.terminate()
    first.process.wait()
    wait_for_chunk(redis, id, after=redis.xlen(f"tokenspool:stream:{id}"))
    second = owner(redis, id)
    fcall(redis, "cancel", id)
    assert {turn(redis, "a")[0] for _ in range(4)} == {second}


def test_cached_tokens_are_reported_only_on_request_and_count_the_shared_prefix(tiny_stack):
    ids = list(range(7000, 7200))
    job = {"max_tokens": 2, "include": ["cached_tokens"]}
    with Client(tiny_stack.url, tiny_stack.model) as client:
        first = client.submit(job | {"prompt_token_ids": ids[:128]})
        assert next(first.stream()).cached_tokens == first.result().cached_tokens == 0
        assert client.submit(job | {"prompt_token_ids": ids}).result().cached_tokens == 128
        scoring = {"prompt_token_ids": ids, "candidates": [[5, 6], [7]], "include": job["include"]}
        assert 128 <= client.submit(scoring).result().cached_tokens <= len(ids)
    plain = submit(tiny_stack.redis, tiny_stack.model, {"prompt_token_ids": ids, "max_tokens": 1})
    assert "cached_tokens" not in result(tiny_stack.redis, plain)
