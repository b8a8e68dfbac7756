"""Workers, engines and Redis that die, hang or stall, one fault at a time."""

import os
import signal
import time

import pytest

from support import standin
from support.plain import fcall, follow, published, result, stream, submit, wait_for_chunk
from support.stack import DURABLE, SHORT_LEASE, RedisServer, is_alive, wait_until
from tokenspool.schemas import ledger
from tokenspool.worker.delivery.connection import ask


def start_job(redis, tokens=100):
    id = submit(redis, "m", {"seed": 5, "max_tokens": tokens})
    wait_for_chunk(redis, id, after=3)
    return id


def assert_unbroken(redis, id, tokens=100):
    assert result(redis, id) == {
        "text": standin.text(5, tokens),
        "prompt_tokens": 1,
        "completion_tokens": tokens,
        "finish_reason": "length",
    }


def record(redis, id, field):
    return redis.hget(f"tokenspool:job:{id}", field)


def test_a_job_whose_every_step_outlasts_a_lease_runs_once(server, start_worker):
    redis = server.redis
    start_worker(step_seconds=SHORT_LEASE + 1)
    id = submit(redis, "m", {"seed": 5, "max_tokens": 1})
    wait_until(lambda: fcall(redis, "status", id) == "running")
    start_worker(step_seconds=SHORT_LEASE + 1)
    assert_unbroken(redis, id, 1)
    assert record(redis, id, "losses") is None


def test_after_sigkill_another_worker_goes_on_and_the_hung_engine_is_gone(server, start_worker):
    redis, victim = server.redis, start_worker()
    id, engine = start_job(redis), victim.engine_pid()
    os.kill(engine, signal.SIGSTOP)
    victim.process.kill()
    start_worker()
    assert_unbroken(redis, id)
    assert not is_alive(engine)


def test_a_stalled_worker_that_wakes_writes_nothing_and_serves_again(server, start_worker):
    redis, sleeper = server.redis, start_worker()
    id = start_job(redis)
    sleeper.process.send_signal(signal.SIGSTOP)
    other = start_worker()
    wait_for_chunk(redis, id, after=redis.xlen(stream(id)))
    sleeper.process.send_signal(signal.SIGCONT)
    assert_unbroken(redis, id)
    other.process.terminate()
    other.process.wait()
    assert_unbroken(redis, start_job(redis, 5), 5)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_stopped_worker_has_handed_its_jobs_back_at_no_cost(server, start_worker, stop):
    redis, worker = server.redis, start_worker()
    id = start_job(redis)
    os.kill(worker.engine_pid(), stop)  # As a terminal and systemd do.
    worker.process.send_signal(stop)
    assert worker.process.wait() == 0
    model = server.overview()["m"]
    assert (model.running, model.resuming, model.workers) == (0, 1, [])
    assert (fcall(redis, "status", id), record(redis, id, "losses")) == ("running", None)
    start_worker()
    assert_unbroken(redis, id)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_hung_engine_is_restarted_and_its_job_goes_on(server, start_worker, fault):
    worker = start_worker(step_timeout=2)
    id, engine = start_job(server.redis), worker.engine_pid()
    os.kill(engine, fault)
    assert_unbroken(server.redis, id)
    assert not is_alive(engine)


def deaths(worker):
    return worker.log().count("handing back")


def test_a_culprit_among_many_is_found_by_halving_and_the_others_are_not_run_alone(
    server, start_worker
):
    redis, worker = server.redis, start_worker(max_jobs=16, max_attempts=1, step_seconds=0.005)
    neighbours = [submit(redis, "m", {"seed": 5, "max_tokens": 10**6}) for _ in range(15)]
    wait_for_chunk(redis, neighbours[-1])
    poison = submit(redis, "m", {"prompt": "crash"})
    assert result(redis, poison)["error"]["code"] == "too_many_attempts"
    assert deaths(worker) <= 2 + 4 + 1  # To become a suspect, in crowds of 8, 4, 2 and 1, alone.
    for id in neighbours:  # They never end, so one that ran alone would block the others.
        wait_for_chunk(redis, id, after=redis.xlen(stream(id)) + 20)
        chunks = published(redis, id)
        assert "".join(chunk["text"] for chunk in chunks) == standin.text(5, len(chunks))


def test_an_engine_that_dies_at_every_step_stops_its_worker_and_fails_no_job(server, start_worker):
    redis, broken = server.redis, start_worker("broken", name="m", max_attempts=1)
    ids = [submit(redis, "m", {"seed": 5, "max_tokens": 3}) for _ in range(3)]
    assert broken.process.wait(60) == 2
    assert "exited with status 1 while running a two-token test job" in broken.log()
    start_worker()
    for id in ids:
        assert_unbroken(redis, id, 3)


def test_a_started_job_goes_on_only_with_the_same_weights_and_dtype(server, start_worker):
    redis, first = server.redis, start_worker(dtype="float32", max_jobs=1)
    id = start_job(redis, 10**6)
    same = start_worker(dtype="float32", max_jobs=1)
    blocker = submit(redis, "m", {"prompt": "mute"})
    wait_until(lambda: fcall(redis, "status", blocker) == "running")
    start_worker("other-weights", name="m", dtype="float32")
    start_worker(dtype="bfloat16")

    first.process.terminate()
    wait_until(lambda: redis.hexists("tokenspool:parked:m", id))
    count = redis.xlen(stream(id))
    fcall(redis, "cancel", blocker)
    wait_for_chunk(redis, id, after=count)

    same.process.terminate()
    same.process.wait()
    before = published(redis, id)[: int(record(redis, id, "seq"))]
    *after, last = follow(redis, id)
    assert (after, last["error"]["code"]) == (before, "model_changed")
    assert last["error"]["message"].endswith("--dtype float32")


def test_a_redis_outage_longer_than_a_lease_costs_no_job_its_owner(tmp_path, start_worker):
    with RedisServer(tmp_path, *DURABLE) as server:
        workers = [start_worker(on=server) for _ in range(2)]
        ids = [start_job(server.redis, 400) for _ in range(2)]
        server.stop()
        with pytest.raises(TimeoutError):
            wait_until(
                lambda: any(w.process.poll() is not None for w in workers), SHORT_LEASE + 0.5
            )
        server.start()
        for id in ids:
            assert_unbroken(server.redis, id, 400)
            assert record(server.redis, id, "losses") is None


def test_after_an_outage_a_short_lease_leaves_callers_time_to_renew_theirs(server, start_worker):
    redis = server.redis
    ledger.load(redis)
    caller = submit(redis, "m", {"max_tokens": 10**6}, "CALLER", "gateway", "LEASE", 0.001)
    orphan = submit(redis, "m", {"seed": 5, "max_tokens": 3})
    ask(redis, "claim", jobs=[(orphan, "dead", "5")], model="m", weights="w", slots=1, lease=1)
    began = time.monotonic()
    start_worker(lease=0.5)  # To a worker that starts, Redis may be only just back.
    assert_unbroken(redis, orphan, 3)
    wait_until(lambda: fcall(redis, "status", caller) == "unknown")
    assert time.monotonic() - began >= 5  # A slow machine can only make it later.


def test_when_redis_comes_back_empty_the_worker_reloads_the_ledger(server, start_worker):
    worker = start_worker(max_jobs=1)
    id = start_job(server.redis, 10**6)
    server.stop()
    server.start()
    wait_until(server.redis.function_list)
    assert fcall(server.redis, "status", id) == "unknown"
    assert_unbroken(server.redis, start_job(server.redis, 5), 5)
    assert not server.redis.exists(stream(id))
    assert worker.process.poll() is None


def test_when_the_end_of_the_aof_is_cut_off_every_surviving_job_ends(tmp_path, start_worker):
    with RedisServer(tmp_path, *DURABLE) as server:
        redis = server.redis
        start_worker(on=server, max_jobs=3)
        sizes = (60, 300, 300, 20, 20)  # To be: ended, running twice, ended after it, queued.
        ids = [submit(redis, "m", {"seed": 5, "max_tokens": tokens}) for tokens in sizes]
        wait_for_chunk(redis, ids[0])
        [aof] = tmp_path.glob("appendonlydir/*.incr.aof")
        kept = aof.stat().st_size + 37
        follow(redis, ids[3])
        server.stop()
        os.truncate(aof, kept)
        server.start()
        for id, tokens in zip(ids, sizes, strict=True):
            assert_unbroken(redis, id, tokens)
        assert "truncat" in (tmp_path / "redis.log").read_text().lower()
