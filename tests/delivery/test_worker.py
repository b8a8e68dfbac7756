"""A worker at peace: what it takes, in which order, and what it tells its operator."""

import base64
import json
import subprocess

import msgpack
import pytest
from celery import Celery
from redis import OutOfMemoryError

from support import standin
from support.plain import fcall, follow, published, result, submit, wait_for_chunk
from support.scraping import fetch, scrape
from support.stack import RedisServer, free_port, wait_until
from tokenspool.schemas import ledger

SHORT = {"seed": 1, "max_tokens": 3}
MUTE = msgpack.packb({"prompt": "mute"})
ENDLESS = {"seed": 1, "max_tokens": 10**6}


def ended(redis, name):
    return [fields[b"id"].decode() for _, fields in redis.xrange(f"tokenspool:done:{name}")]


def test_waiting_jobs_start_by_priority_and_pause_none_of_their_own(server, start_worker):
    redis = server.redis
    start_worker(max_jobs=1)
    first = submit(redis, "m", ENDLESS, "PRIORITY", "high")
    wait_for_chunk(redis, first)
    for priority in ("low", "normal", "high"):
        submit(redis, "m", SHORT, "PRIORITY", priority, "NOTIFY", "n", id=priority)
    late = submit(redis, "m", SHORT, "EXPIRES", 0.1)
    wait_until(lambda: published(redis, late))
    assert published(redis, late)[0]["error"]["code"] == "expired"
    assert (ended(redis, "n"), fcall(redis, "cancel", first)) == ([], "running")
    follow(redis, "low")
    assert ended(redis, "n") == ["high", "normal", "low"]


def test_workers_share_a_burst_by_their_slots_and_none_takes_more(server, start_worker):
    workers = [start_worker(max_jobs=slots, step_seconds=0.2) for slots in (32, 32, 64)]

    def running_after(ids, expected):
        ledger.execute(server.redis, [ledger.submit("m", id, MUTE) for id in ids])
        wait_until(lambda: sum(worker.presence().running for worker in workers) == expected)
        return [worker.presence().running for worker in workers]

    assert running_after(map(str, range(64)), 64) == pytest.approx([16, 16, 32], abs=6)
    assert running_after(map(str, range(64, 200)), 128) == [32, 32, 64]
    assert server.overview()["m"].queued["normal"] == 72


def test_a_starved_worker_takes_no_job_until_it_has_pages_again(server, start_worker):
    redis, worker = server.redis, start_worker()
    hog = submit(redis, "m", {**ENDLESS, "prompt": "starve"})
    wait_for_chunk(redis, hog)
    waiting = submit(redis, "m", SHORT)
    wait_for_chunk(redis, hog, after=redis.xlen(f"tokenspool:stream:{hog}") + 120)
    assert (fcall(redis, "status", waiting), worker.presence().running) == ("queued", 1)
    fcall(redis, "cancel", hog)
    assert result(redis, waiting)["text"] == standin.text(1, 3)


def test_cancel_reaches_a_job_that_publishes_nothing_before_any_renewal_does(server, start_worker):
    redis = server.redis
    start_worker(max_jobs=1)
    ids = [submit(redis, "m", {"prompt": "mute"}) for _ in range(20)]
    renewals = set()
    for id in ids:
        wait_until(lambda id=id: fcall(redis, "status", id) == "running", interval=0.001)
        renewals.update(
            score for _, score in redis.zrange("tokenspool:workers", 0, 0, withscores=True)
        )
        fcall(redis, "cancel", id)
    assert len(renewals) < 10


def test_jobs_far_larger_than_the_pipe_pass_while_chunks_come_back(server, start_worker):
    redis = server.redis
    start_worker(step_seconds=0)
    chatty = submit(redis, "m", ENDLESS)
    large = [submit(redis, "m", {**SHORT, "prompt": "x" * 8_000_000}) for _ in range(3)]
    assert [result(redis, id)["text"] for id in large] == [standin.text(1, 3)] * 3
    assert fcall(redis, "cancel", chatty) == "running"


def test_odd_ids_and_model_names_work_and_touch_no_other_job(server, start_worker):
    redis, models = server.redis, ["a b,{c}:*/模型", "a b"]
    ids = ["x", "x:1", "{x}", "*", "x y", 'é"\\/\n\0', "🦜", "job:x"]
    for model in models:
        start_worker(model)
    for seed, id in enumerate(ids):
        submit(redis, models[seed % 2], {"seed": seed}, id=id)
    unserved = submit(redis, "a", SHORT)
    for seed, id in enumerate(ids):
        assert result(redis, id)["text"] == standin.text(seed, 16)
        assert fcall(redis, "release", id) == "done"
    assert fcall(redis, "status", unserved) == "queued"
    assert all(key.startswith(b"tokenspool:") for key in redis.scan_iter())


def test_garbage_and_unknown_tasks_in_our_list_are_logged_and_set_aside(server, start_worker):
    redis, worker = server.redis, start_worker()
    trap = server.folder / "unpickled"

    def message(task, id="x", body="[[],{},{}]", **properties):
        return json.dumps(
            {
                "body": body,
                "content-type": properties.pop("type", "application/json"),
                "content-encoding": "binary" if properties else "utf-8",
                "headers": {"task": task, "id": id},
                "properties": {"delivery_tag": "t", "delivery_info": {}, **properties},
            }
        )

    mkdir = base64.b64encode(f"cos\nmkdir\n(V{trap}\ntR.".encode()).decode()
    garbage = [
        b"\xff\x00 secret prompt",
        "[" * 100_000,
        "7",
        "{}",
        '{"headers": {"task": "tokenspool.take", "id": "x"}}',
        message("other.task"),
        message("celery.backend_cleanup"),
        message("tokenspool.take", id=7),
        message("tokenspool.take", id="\ud83d"),
        message("tokenspool.take", body="7"),
        message("tokenspool.take", body="{"),
        message("tokenspool.take", body="[[1],{},{}]"),
        message(
            "tokenspool.take",
            "x",
            mkdir,
            type="application/x-python-serialize",
            body_encoding="base64",
        ),
    ]
    redis.lpush("tokenspool:queue:m", *garbage)
    assert result(redis, submit(redis, "m", SHORT))["text"] == standin.text(1, 3)
    assert redis.llen("tokenspool:rejected:m") == worker.log().count("set aside") == len(garbage)
    assert "secret" not in worker.log()
    assert not trap.exists()


def test_another_celery_application_can_neither_stop_us_nor_lose_tasks(server, start_worker):
    redis, worker = server.redis, start_worker()
    with Celery(broker=server.url, set_as_current=False) as other:
        other.send_task("their.task")
        other.send_task("their.task", queue="queue:m")
        other.control.shutdown()
    assert result(redis, submit(redis, "m", {"max_tokens": 150}))["completion_tokens"] == 150
    assert worker.process.poll() is None
    assert (redis.llen("celery"), redis.llen("queue:m")) == (1, 1)
    ours = {"tokenspool:cancelled:m", f"tokenspool:offers:{worker.presence().name}"}
    ours.add("tokenspool:/0.celery.pidbox")
    assert ({*map(bytes.decode, redis.pubsub_channels())}, redis.pubsub_numpat()) == (ours, 0)


def test_at_maxmemory_running_jobs_finish_and_the_queue_drains(server, start_worker):
    redis = server.redis
    start_worker(max_jobs=2)
    ids = [submit(redis, "m", {"seed": seed, "max_tokens": 40}) for seed in range(6)]
    wait_for_chunk(redis, ids[0])
    redis.config_set("maxmemory", 1)
    redis.client_kill_filter(_type="normal", skipme=True)
    with pytest.raises(OutOfMemoryError):
        submit(redis, "m", SHORT)
    assert [result(redis, id)["text"] for id in ids] == [standin.text(n, 40) for n in range(6)]


def test_a_policy_that_could_evict_results_is_refused(server, start_worker):
    server.redis.config_set("maxmemory", "1gb", "maxmemory-policy", "volatile-lru")
    worker = start_worker(wait=False)
    assert worker.process.wait(120) == 2
    assert "maxmemory-policy is volatile-lru; set it to noeviction" in worker.log()


def test_a_finished_job_turns_unknown_and_a_dead_worker_leaves_no_lasting_key(server, start_worker):
    redis, worker = server.redis, start_worker(retention=1)
    id = submit(redis, "m", SHORT, "NOTIFY", "n", "EXPIRES", 60)
    wait_until(lambda: fcall(redis, "status", id) == "unknown")
    worker.stop()
    lives = [redis.ttl(key) for key in redis.scan_iter() if b":usage:" not in key]
    assert -1 not in lives
    assert max(lives) <= 5


def test_metrics_count_the_work_and_health_follows_redis(server, start_worker):
    redis, port = server.redis, free_port()
    start_worker(max_jobs=1, metrics_port=port)
    follow(redis, submit(redis, "m", SHORT))
    for priority in ("high", "low", "low"):
        submit(redis, "m", {"prompt": "mute"}, "PRIORITY", priority)
    wait_until(lambda: scrape(port)["tokenspool_kv_use_ratio", "m"] == 1)
    metrics = scrape(port)
    assert metrics["tokenspool_generated_tokens_total", "m"] == 3
    assert metrics["tokenspool_finished_jobs_total", "", "length", "m", "normal"] == 1
    assert metrics["tokenspool_first_token_seconds_count", "m", "normal"] == 1
    assert metrics["tokenspool_running_jobs", "m"] == 1
    assert metrics["tokenspool_queued_jobs", "m", "low"] == 2
    assert metrics["tokenspool_queue_age_seconds", "m"] > 0
    assert fetch(port, "/health")[0] == 200
    server.stop()
    wait_until(lambda: fetch(port, "/health")[0] == 503)
    assert ("tokenspool_queued_jobs", "m", "low") not in scrape(port)


@pytest.mark.parametrize("scheme", ["unix", "rediss"])
def test_an_acl_user_works_by_socket_and_by_tls_and_logs_no_secret(tmp_path, start_worker, scheme):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    request = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=localhost"
    files = ["-keyout", key, "-out", certificate, "-addext", "subjectAltName=DNS:localhost"]
    subprocess.run([*request.split(), *files], check=True, capture_output=True)
    options = ["--unixsocket", "r.sock", "--tls-port", port, "--tls-auth-clients", "no"]
    options += ["--tls-cert-file", certificate, "--tls-key-file", key]
    with RedisServer(tmp_path, *options) as server:
        rules = "on >s3cret/ ~tokenspool:* &tokenspool:* +@all -@dangerous"
        server.redis.execute_command("ACL", "SETUSER", "ann", *rules.split())
        url = {
            "unix": f"unix://ann:s3cret%2F@{tmp_path}/r.sock",
            "rediss": f"rediss://ann:s3cret%2F@localhost:{port}?ssl_ca_certs={certificate}",
        }[scheme]
        worker = start_worker(on=server, redis=url, log_level="debug")
        id = submit(server.redis, "m", {"prompt": "private words", "seed": 1, "max_tokens": 50})
        wait_for_chunk(server.redis, id)
        assert server.redis.client_kill_filter(user="ann") >= 3
        assert result(server.redis, id)["text"] == standin.text(1, 50)
        follow(server.redis, submit(server.redis, "m", SHORT))
        assert "s3cret" not in worker.log()
        assert "private words" not in worker.log()
