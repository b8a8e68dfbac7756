"""Failovers, refusals and slow links, as workers, `run`, both clients and the gateway meet them."""

import contextlib
import os
import signal
import threading

import pytest
from redis import ResponseError

from support import standin
from support.failover import MovingAddress, WithSentinel
from support.network import TEN_MEGABITS, Proxy
from support.plain import fcall, published, result, stream, submit, wait_for_chunk
from support.stack import wait_until
from support.users import Users
from tokenspool import Client, RedisUnreachable
from tokenspool.schemas import ledger

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

ENDLESS = {"seed": 1, "max_tokens": 10**6}


@contextlib.contextmanager
def in_use(redis, start_worker):
    """A worker and all kinds of user, who must get through whatever happens meanwhile."""
    worker = start_worker(on=redis, step_seconds=0.005)
    with Users(redis.folder, redis.url, "m", max_tokens=10, logprobs=False) as users:
        long_job = submit(redis.redis, "m", ENDLESS)
        yield users
        users.check()
        assert users.gateway.http.get("/health").status_code == 200
    wait_for_chunk(redis.redis, long_job, after=redis.redis.xlen(stream(long_job)))
    chunks = published(redis.redis, long_job)
    assert "".join(chunk["text"] for chunk in chunks) == standin.text(1, len(chunks))
    assert not redis.redis.hexists(f"tokenspool:job:{long_job}", "losses")
    assert "lost Redis" in worker.log()
    for unwanted in ("ERROR", "Traceback", "s3cret"):
        assert unwanted not in worker.log()


@pytest.mark.parametrize("kind", [MovingAddress, WithSentinel])
def test_everybody_follows_a_failover(tmp_path, start_worker, kind):
    with kind(tmp_path) as pair, in_use(pair, start_worker):
        pair.fail_over()


def test_everybody_waits_out_a_redis_that_answers_but_cannot_serve(server, start_worker):
    def health():
        return users.gateway.http.get("/health").status_code

    def spin():
        with contextlib.suppress(ResponseError):
            redis.eval("while true do end", 0)

    redis = server.redis
    with in_use(server, start_worker) as users:
        redis.config_set("min-replicas-to-write", 1)
        assert health() == 503
        redis.config_set("min-replicas-to-write", 0, "busy-reply-threshold", 100)
        users.wait_for_results()
        threading.Thread(target=spin).start()
        wait_until(lambda: health() == 503)
        redis.script_kill()
    assert {"errorstat_NOREPLICAS", "errorstat_BUSY"} <= redis.info("errorstats").keys()


def test_a_refusal_that_outlasts_a_client_s_patience_is_named(server):
    with Client(server.url, "m", patience=0.2) as client:
        handle = client.submit({"prompt": "a"})
        server.redis.config_set("min-replicas-to-write", 1)
        with pytest.raises(RedisUnreachable, match="NOREPLICAS"):
            handle.cancel()


def test_a_worker_that_starts_during_a_refusal_waits_for_its_end(server, start_worker):
    server.redis.config_set("min-replicas-to-write", 1)
    worker = start_worker(wait=False)
    worker.wait_until(lambda: "NOREPLICAS" in worker.log())
    server.redis.config_set("min-replicas-to-write", 0)
    wait_until(worker.presence)


def test_a_worker_whose_acl_is_taken_away_says_so_and_goes_on_when_it_is_back(server, start_worker):
    def allow(*rules):
        server.redis.execute_command("ACL", "SETUSER", "ann", *rules)

    allow("on", ">pw", "~*", "&*", "+@all")
    worker = start_worker(redis=server.url.replace("//", "//ann:pw@"))
    allow("-fcall")
    worker.wait_until(lambda: "ERROR Redis refuses this worker" in worker.log())
    allow("+fcall")
    assert result(server.redis, submit(server.redis, "m", {"seed": 1}))["text"] == standin.text(
        1, 16
    )
    assert "lost Redis" not in worker.log()


def test_a_bug_in_the_ledger_is_reported_as_one_and_stops_the_worker(server, start_worker):
    worker = start_worker()
    buggy = ledger.source().replace("lease = request.worker,", "lease = request.typo,")
    server.redis.function_load(buggy, replace=True)
    assert worker.process.wait(60) == 1
    assert "a call to the ledger failed in Redis" in worker.log()
    assert "attempt to index" in worker.log()
    assert "lost Redis" not in worker.log()


def test_a_job_whose_key_somebody_spoilt_fails_alone_and_is_named(server, start_worker):
    redis, worker = server.redis, start_worker()
    with worker.paused():
        gone, failing, sound = (submit(redis, "m", {"seed": 1}) for _ in range(3))
        redis.set(f"tokenspool:job:{gone}", "not a hash")
        redis.hset(f"tokenspool:tokens:{failing}", "not", "a string")
    assert result(redis, sound)["text"] == standin.text(1, 16)
    assert published(redis, failing)[-1]["error"]["code"] == "ledger_failed"
    for id in (gone, failing):
        assert f"failed on job {id!r}: WRONGTYPE" in worker.log()


def assert_no_lease_lapses_until(redis, condition):
    def check():
        (seconds, micros), leases = (
            redis.pipeline().time().zrange("tokenspool:leases:m", 0, -1, withscores=True).execute()
        )
        assert all(end > 1000 * seconds + micros / 1000 for _, end in leases)
        return condition()

    wait_until(check)


def test_on_a_slow_link_large_chunks_and_jobs_get_through_and_others_go_on(server, start_worker):
    redis = server.redis
    with Proxy(server.port, TEN_MEGABITS) as link:
        start_worker(redis=link.url)
        neighbour = submit(redis, "m", ENDLESS)
        wait_for_chunk(redis, neighbour)
        large = submit(redis, "m", {"prompt": "large", "seed": 2, "max_tokens": 3})
        wait_until(lambda: redis.keys("tokenspool:part:*"))
        before = redis.xlen(stream(neighbour))
        wait_for_chunk(redis, neighbour, after=before + 20)
        redis.delete(*redis.keys("tokenspool:part:*"))  # As a failover may lose it.
        assert not redis.exists(stream(large))
        assert_no_lease_lapses_until(redis, lambda: fcall(redis, "status", large) == "done")
        answer = result(redis, large)
        assert (answer["text"], answer["prompt"] == standin.large_text()) == (
            standin.text(2, 3),
            True,
        )

        cancelled = submit(redis, "m", {"prompt": "large"})
        wait_until(lambda: redis.keys("tokenspool:part:*"))
        fcall(redis, "cancel", cancelled)
        wait_until(lambda: not redis.keys("tokenspool:part:*"), timeout=30)

        long = submit(redis, "m", {"prompt": standin.large_text()[: 7 * 2**20], "seed": 3})
        assert_no_lease_lapses_until(redis, lambda: fcall(redis, "status", long) == "done")
        assert result(redis, long)["text"] == standin.text(3, 16)


def test_the_backlog_of_an_outage_goes_in_small_calls(server, start_worker):
    redis = server.redis
    start_worker(step_seconds=0, max_jobs=64)
    ids = [submit(redis, "m", {"seed": 1, "max_tokens": 700}) for _ in range(64)]
    wait_for_chunk(redis, ids[-1])
    redis.config_set("min-replicas-to-write", 1, "client-query-buffer-limit", "1mb")
    wait_until(
        lambda: redis.info("errorstats").get("errorstat_NOREPLICAS", {}).get("count", 0) > 20
    )
    redis.config_set("min-replicas-to-write", 0)
    wait_until(lambda: not redis.exists("tokenspool:leases:m"), timeout=60)
    assert {result(redis, id)["text"] for id in ids[::16]} == {standin.text(1, 700)}


def test_a_client_s_timeout_is_for_silence_and_not_for_a_whole_job_or_result(server, start_worker):
    start_worker()
    with (
        Proxy(server.port) as link,
        Client(f"{link.url}?socket_timeout=1.5", "m", patience=0) as client,
    ):
        link.bytes_per_second = TEN_MEGABITS
        assert client.submit({"prompt": "x" * 2_500_000}, model="unserved").status() == "queued"
        link.bytes_per_second = 6 * TEN_MEGABITS
        handle = client.submit({"prompt": "large", "max_tokens": 1})
        wait_until(lambda: handle.status() == "done")
        assert handle.result().prompt == standin.large_text()
        os.kill(server.process.pid, signal.SIGSTOP)
        with pytest.raises(RedisUnreachable, match="no answer for"):
            handle.status()
