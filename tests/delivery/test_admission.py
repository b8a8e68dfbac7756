"""A worker takes only jobs that it has pages for, and gives away those that lose them."""

import pytest

from support.plain import fcall, result, submit
from support.scraping import total
from support.stack import SHORT_LEASE, Worker, free_port, wait_until
from tokenspool.schemas import ledger
from tokenspool.schemas.ledger.overview import WorkerOverview
from tokenspool.worker.delivery.admission import Admission
from tokenspool.worker.handoff import Load, Profile

PROFILE = Profile("0123", "float32", "cpu", "c", max_jobs=64, context=2048, kv_tokens=4096)
IDLE = Load(0.0, False, 4096, 0, [], 0, 0, 0)


def test_jobs_on_their_way_to_the_engine_count_until_it_reports_them():
    admission = Admission()
    for _ in range(4):
        assert admission.room(PROFILE, IDLE, held=0, now=0) == 64
        admission.sent(payload_bytes=3 * 1000, tokens=24)
    assert admission.room(PROFILE, IDLE, held=4, now=0) == 0
    shorter_than_they_looked = IDLE._replace(started=3, free_tokens=3000)
    assert admission.free_bytes(shorter_than_they_looked) == 3 * (3000 - 1024)
    admission.new_engine(IDLE)
    assert admission.free_bytes(IDLE) == 3 * 4096


@pytest.mark.parametrize(
    ("changes", "passed_on"),
    [
        ({}, ["c", "d"]),
        ({"running": 63}, ["c"]),
        ({"kv_use": 0.8}, []),
        ({"ready": False}, []),
        ({"dtype": "bfloat16"}, []),
        ({"backend": "triton"}, []),
        ({"kv_tokens": 1024}, []),
    ],
)
def test_stalled_jobs_go_only_to_a_worker_that_can_run_them(changes, passed_on):
    idle = {"name": "other", "ready": True, "running": 0, "kv_use": 0.0, **PROFILE._asdict()}
    admission, load = Admission(), IDLE._replace(starved=True, stalled=[*"abcd"])
    assert admission.pass_on(PROFILE, load, [WorkerOverview(**idle | changes)], now=5) == passed_on
    assert admission.room(PROFILE, IDLE, held=2, now=5.5) == (0 if passed_on else 62)
    assert admission.room(PROFILE, IDLE, held=2, now=6) == 62


def start(server, folder, kv_tokens, **settings):
    settings |= {"threads": 1, "lease": SHORT_LEASE}
    return Worker(server, folder, name="tiny", kv_tokens=kv_tokens, **settings)


def test_a_burst_that_would_overfill_the_cache_stays_in_the_queue(server, tiny_folder):
    redis, job = server.redis, {"max_tokens": 40, "ignore_eos": True}
    ledger.load(redis)
    ids = [submit(redis, "tiny", job | {"prompt_token_ids": [300 + n] * 600}) for n in range(24)]
    held = []

    def all_done():
        held.append(redis.zcard("tokenspool:leases:tiny"))
        return fcall(redis, "status", ids[-1]) == "done"

    with start(server, tiny_folder, kv_tokens=2048):
        wait_until(all_done, interval=0.001)
        assert {result(redis, id)["finish_reason"] for id in ids} == {"length"}
    assert 3 <= max(held) <= 5  # Three fit, the next waits for pages, and one may have just ended.


def test_jobs_that_outgrow_one_cache_move_to_an_idle_worker_with_the_same_bits(server, tiny_folder):
    redis, port = server.redis, free_port()
    job = {"max_tokens": 500, "ignore_eos": True, "logprobs": True, "frequency_penalty": 0.3}
    jobs = [job | {"prompt": f"Job {seed}", "seed": seed} for seed in range(12)]
    with start(server, tiny_folder, 16384, metrics_port=port) as roomy:
        expected = [result(redis, id) for id in [submit(redis, "tiny", each) for each in jobs]]
        with start(server, tiny_folder, 1024):
            with roomy.paused():  # So that the small worker takes them all.
                wait_until(lambda: roomy.presence() is None)
                ids = [submit(redis, "tiny", each) for each in jobs]
                wait_until(lambda: redis.exists(f"tokenspool:stream:{ids[-1]}"))
            assert [result(redis, id) for id in ids] == expected
            assert total(port, "takeovers_total") > 0
