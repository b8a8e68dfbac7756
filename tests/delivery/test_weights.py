"""Which workers may run a job that has started, or one of several that belong together."""

from support import standin
from support.plain import fcall, result, submit, wait_for_chunk
from support.stack import SHORT_LEASE, Worker, wait_until


def test_a_started_job_waits_for_a_worker_whose_context_can_hold_it(server, tiny_folder):
    redis, settings = server.redis, {"name": "m", "threads": 1, "lease": SHORT_LEASE}
    job = {"prompt": "a", "max_tokens": 700, "ignore_eos": True, "seed": 1}
    with Worker(server, tiny_folder, context=512, **settings) as small:
        with small.paused(), Worker(server, tiny_folder, **settings) as large:
            wait_for_chunk(redis, long := submit(redis, "m", job))
            large.process.terminate()
            large.process.wait()
        wait_until(lambda: redis.hexists("tokenspool:parked:m", long))
        assert result(redis, submit(redis, "m", job))["completion_tokens"] == 511
        assert fcall(redis, "status", long) == "running"
    with Worker(server, tiny_folder, **settings):
        assert result(redis, long) == result(redis, submit(redis, "m", job))


def test_the_jobs_of_a_pin_all_run_on_the_weights_that_took_the_first(server, start_worker):
    redis, job = server.redis, {"seed": 1, "max_tokens": 2}
    first = start_worker("one", name="m", max_jobs=1)
    result(redis, submit(redis, "m", job, "PIN", "p"))
    blocker = submit(redis, "m", {"max_tokens": 10**6})
    wait_for_chunk(redis, blocker)
    start_worker("other", name="m")
    pinned, orphan = (submit(redis, "m", job, "PIN", "p") for _ in range(2))
    result(redis, submit(redis, "m", job))
    assert [fcall(redis, "status", id) for id in (pinned, orphan)] == ["queued"] * 2
    assert fcall(redis, "cancel", orphan) == "queued"
    fcall(redis, "cancel", blocker)
    assert result(redis, pinned)["text"] == standin.text(1, 2)

    first.process.terminate()
    first.process.wait()
    assert result(redis, submit(redis, "m", job, "PIN", "p"))["error"]["code"] == "model_changed"
