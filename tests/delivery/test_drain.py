"""--drain-seconds. A stand-in's weights are named by its --model, and it serves the name "m"."""

import threading

import pytest

from support import standin
from support.plain import fcall, result, submit, wait_for_chunk
from support.stack import wait_until
from tokenspool import Client

ENDLESS = {"max_tokens": 10**6}


@pytest.fixture
def start(start_worker):
    def start(weights, drain_seconds=600, **settings):
        return start_worker(weights, name="m", drain_seconds=drain_seconds, **settings)

    return start


def speaking(redis, job):
    wait_for_chunk(redis, id := submit(redis, "m", job))
    return id


def test_the_last_worker_with_its_weights_finishes_its_jobs_and_takes_no_new_one(server, start):
    redis, worker = server.redis, start("old")
    id = speaking(redis, {"max_tokens": 150, "seed": 1})
    worker.process.terminate()
    wait_until(lambda: not worker.presence().ready)
    late = [submit(redis, "m", {}, "PRIORITY", priority) for priority in ("normal", "high")]
    assert worker.process.wait(timeout=60) == 0
    assert fcall(redis, "status", id) == "done"
    assert result(redis, id)["text"] == standin.text(1, 150)
    assert [fcall(redis, "status", each) for each in late] == ["queued"] * 2


@pytest.mark.parametrize("cause", ["a successor", "a second signal", "the deadline"])
def test_a_drain_ends_early_with_the_jobs_handed_back(server, start, cause):
    redis, worker = server.redis, start("old", 1.5 if cause == "the deadline" else 600)
    id = speaking(redis, ENDLESS)
    worker.process.terminate()
    wait_until(lambda: not worker.presence().ready)
    if cause == "a successor":
        start("old")
    elif cause == "a second signal":
        worker.process.terminate()
    assert worker.process.wait(timeout=60) == 0
    assert (fcall(redis, "status", id), redis.hget(f"tokenspool:job:{id}", "losses")) == (
        "running",
        None,
    )
    wait_until(lambda: server.overview()["m"].resuming == (0 if cause == "a successor" else 1))


def test_a_worker_also_finishes_the_jobs_that_were_left_to_it_while_it_was_full(server, start):
    redis, ids, workers = server.redis, [], []
    for seed in range(2):
        workers.append(start("old", max_jobs=1))
        ids.append(speaking(redis, {"max_tokens": 10**6 if seed else 400, "seed": seed}))
    for worker in workers:
        worker.process.terminate()
        wait_until(lambda worker=worker: not (presence := worker.presence()) or not presence.ready)
        assert worker is workers[1] or worker.process.wait(timeout=60) == 0
    fcall(redis, "cancel", ids[1])
    assert workers[1].process.wait(timeout=60) == 0
    assert fcall(redis, "status", ids[0]) == "done"
    assert result(redis, ids[0])["text"] == standin.text(0, 400)


@pytest.mark.parametrize("one_by_one", [True, False])
def test_a_rolling_change_of_weights_under_load_fails_no_job(server, start, one_by_one):
    results, stopping = [], threading.Event()

    def jobs():
        for seed in range(10**6):
            if stopping.is_set():
                return
            yield {"prompt": "Hi", "seed": seed, "max_tokens": 20 + seed * 37 % 100}

    def load():
        with Client(server.url, "m") as client:
            results.extend(client.map(jobs(), window=24))

    old = [start("old", max_jobs=4) for _ in range(2)]
    (loading := threading.Thread(target=load, daemon=True)).start()
    wait_until(lambda: results)
    for worker in old:
        start("new", max_jobs=4)
        if one_by_one:
            worker.process.terminate()
            assert worker.process.wait(timeout=60) == 0
    for worker in old:
        worker.process.terminate()
    assert [worker.process.wait(timeout=60) for worker in old] == [0, 0]
    stopping.set()
    loading.join(60)
    assert not loading.is_alive()
    for seed, each in enumerate(results):
        assert (each.error, each.text) == (None, standin.text(seed, 20 + seed * 37 % 100))
