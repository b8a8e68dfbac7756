"""A worker that is full of jobs still takes those of a higher priority."""

import pytest

from support.plain import fcall, result, submit, wait_for_chunk
from support.scraping import total
from support.stack import Worker, free_port, wait_until
from tests.delivery.test_admission import IDLE, PROFILE
from tokenspool.worker.delivery.admission import Admission
from tokenspool.worker.handoff import HIGH, LOW, NORMAL

ENDLESS = {"max_tokens": 10**6}


def start_all(redis, count, priority, model="m", job=ENDLESS):
    ids = [submit(redis, model, job | {"seed": n}, "PRIORITY", priority) for n in range(count)]
    for id in ids:
        wait_for_chunk(redis, id)
    return ids


def test_only_jobs_of_the_same_priority_or_a_higher_one_stand_in_a_job_s_way():
    def rooms(load):
        return [admission.room(PROFILE, load, 0, 0, each) for each in (LOW, NORMAL, HIGH)]

    admission, full = Admission(), IDLE._replace(free_tokens=-50, preemptible_tokens=(0, 40, 4000))
    assert rooms(full) == [0, 0, 64]
    assert rooms(IDLE._replace(starved=True, starved_priority=NORMAL)) == [0, 0, 64]
    admission.sent(3 * 5000, 0, LOW)
    assert rooms(IDLE) == [0, 64, 64]


def test_each_priority_has_all_the_slots_and_no_more(server, start_worker):
    redis = server.redis
    start_worker(max_jobs=2)
    waiting = []
    for priority in ("low", "normal", "high"):
        running = start_all(redis, 2, priority)
        waiting.append(submit(redis, "m", ENDLESS, "PRIORITY", priority))
    wait_for_chunk(redis, running[0], after=30)
    assert [fcall(redis, "status", id) for id in waiting] == ["queued"] * 3
    fcall(redis, "cancel", running[0])
    wait_for_chunk(redis, waiting[-1], after=30)
    assert [fcall(redis, "status", id) for id in waiting[:2]] == ["queued"] * 2


def test_a_high_job_that_is_taken_over_pauses_others_again(server, start_worker):
    first = start_worker(max_jobs=1)
    [high] = start_all(server.redis, 1, "high", job={"max_tokens": 10**6})
    start_worker(max_jobs=1)
    start_all(server.redis, 1, "low")
    first.process.terminate()
    assert first.process.wait() == 0
    wait_for_chunk(server.redis, high, after=server.redis.xlen(f"tokenspool:stream:{high}"))


def test_no_job_is_paused_while_another_worker_has_room(server, start_worker):
    redis, full = server.redis, start_worker(max_jobs=2)
    start_all(redis, 2, "low")
    roomy = start_worker(max_jobs=8)
    for _ in range(6):
        [id] = start_all(redis, 1, "high")
        owner = redis.hget(f"tokenspool:job:{id}", "owner").decode()
        assert owner.startswith(roomy.presence().name[-12:])
    assert full.presence().running == 2


@pytest.mark.parametrize("short_of", [{"max_jobs": 3}, {"kv_tokens": 2048}], ids=["slots", "pages"])
def test_a_high_job_ends_before_running_low_ones_which_keep_their_bits(
    server, tiny_folder, short_of
):
    redis, port = server.redis, free_port()
    sampled = {"ignore_eos": True, "logprobs": True, "frequency_penalty": 0.3}
    lows = [
        sampled | {"prompt_token_ids": [300 + n] * 400, "max_tokens": 270, "seed": n}
        for n in range(3)
    ]
    high = sampled | {"prompt_token_ids": [400] * 900, "max_tokens": 4, "seed": 9}
    settings = {"name": "tiny", "threads": 1, "metrics_port": port, **short_of}
    with Worker(server, tiny_folder, **settings):
        ids = [submit(redis, "tiny", job, "PRIORITY", "low", "NOTIFY", "n") for job in lows]
        wait_for_chunk(redis, ids[-1])
        ids.append(submit(redis, "tiny", high, "PRIORITY", "high", "NOTIFY", "n"))
        crowded = [result(redis, id) for id in ids]
        assert redis.xrange("tokenspool:done:n")[0][1][b"id"].decode() == ids[-1]
        wait_until(lambda: total(port, "preemptions_total") > 0, timeout=10)
        assert crowded == [result(redis, submit(redis, "tiny", job)) for job in [*lows, high]]
