"""`tokenspool.celery_task`, on a user's own Celery worker that has one slot."""

import contextlib
import gc
import subprocess
import sys

import pytest
from celery import Celery, chord

import tokenspool
from support import standin
from support.stack import ROOT, clean_environment, wait_until
from tests.producer import shop
from tests.producer.support import endings, job_ids, queued
from tokenspool.producer.celery_task import TaskFailed

JOB = {"prompt": "a", "seed": 1, "max_tokens": 3}


@contextlib.contextmanager
def shop_worker(server):
    """It is stopped with SIGTERM, as a deployment stops it."""
    command = sys.executable, "-m", "celery", "-A", "tests.producer.shop", "worker"
    flags = "--concurrency", "1", "--without-mingle", "--without-gossip"
    environment = clean_environment(SHOP_REDIS=server.url)
    with subprocess.Popen([*command, *flags], cwd=ROOT, env=environment) as process:
        try:
            yield
        finally:
            process.terminate()


@pytest.fixture
def app(server):
    # Collecting a Celery result unsubscribes from it. If that interrupts another pub/sub call,
    # redis-py 5.3 to 6.3 waits for ever on its own lock.
    gc.disable()
    with shop.build(server.url) as app:
        yield app
        # Or a result that is collected later would unsubscribe, and retry while Redis is gone.
        app.backend.result_consumer.stop()
        app.backend.result_consumer._pubsub = None
    gc.enable()


def test_a_chord_of_200_leaves_the_slot_free_and_outlasts_a_restart(app, server, start_worker):
    job_for, generate, texts = (app.tasks[name] for name in ("job_for", "generate", "texts"))
    with shop_worker(server):
        whole = chord((job_for.s(n) | generate.s() for n in range(200)), texts.s(), app=app)()
        # No worker serves the model yet, so all 200 wait at once, and the slot runs another task.
        wait_until(lambda: queued(server) == 200)
        assert job_for.delay(1).get(timeout=120) == JOB
    start_worker(server)
    with shop_worker(server):
        assert whole.get(timeout=120) == [standin.text(n, 3) for n in range(200)]
    assert endings(server) == 200


def test_a_task_delivered_again_generates_nothing_and_a_failed_job_fails_it(
    app, server, start_worker
):
    generate, unseeded = app.tasks["generate"], {"prompt": "a", "max_tokens": 3}
    with shop_worker(server):
        lost = generate.apply_async([unseeded], task_id="same")
        cancelled = generate.delay({"prompt": "mute"})
        wait_until(lambda: queued(server) == 2)
        server.redis.flushdb()  # Redis loses the jobs. The app's broker is another database.
        start_worker(server)
        first = lost.get(timeout=120)
        assert (first["id"], first["completion_tokens"]) == ("same", 3)
        lost.forget()
        assert generate.apply_async([unseeded], task_id="same").get(timeout=120) == first
        assert endings(server) == 1

        wait_until(lambda: cancelled.id in job_ids(server.redis))
        with tokenspool.Client(server.url) as client:
            client.job(cancelled.id).cancel()
        with pytest.raises(tokenspool.JobFailed, match="the job was cancelled") as failure:
            cancelled.get(timeout=120)
        assert (failure.value.code, failure.value.result.id) == ("cancelled", cancelled.id)
        with pytest.raises(tokenspool.InvalidJob, match='did you mean "prompt"'):
            generate.delay({"promt": "a"}).get(timeout=120)


def test_run_in_place_it_waits_and_parses_or_fails(tiny_stack):
    app = Celery(set_as_current=False)
    generate = tokenspool.celery_task(app, tiny_stack.url, model="tiny", parse_json=True)
    job = {"prompt": "a", "json_schema": {"const": {"n": 1}}}
    assert generate(job)["parsed"] == {"n": 1}
    for fields, code in [
        ({"max_tokens": 1}, "incomplete_output"),
        ({"prompt": "word " * 3000}, "prompt_too_long"),
    ]:
        with pytest.raises(tokenspool.JobFailed) as failure:
            generate.apply([job | fields]).get()
        assert failure.value.code == code


def test_what_celery_logs_of_a_failed_task_holds_no_text():
    failed = TaskFailed({"id": "1", "text": "my PIN", "error": {"code": "c", "message": "m"}})
    assert "PIN" not in f"{failed!r} {failed}"
    assert TaskFailed(*failed.args).result.text == "my PIN"
