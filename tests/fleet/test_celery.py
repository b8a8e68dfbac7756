"""Celery's own command, and a real Flower, on a fleet."""

import json
import subprocess
import sys
from urllib.parse import quote

import httpx
import pytest
from playwright.sync_api import expect

from support import plain
from support.stack import Program, clean_environment, free_port, wait_until
from tests.gateway.page import *  # noqa: F403

CELERY = (sys.executable, "-m", "celery", "-A", "tokenspool.monitor")
MARKUP = '<img src=x onerror="document.title=1">/é'


def celery(url, *arguments):
    environment = clean_environment(TOKENSPOOL_REDIS=url)
    ran = subprocess.run([*CELERY, *arguments], env=environment, capture_output=True, text=True)
    return ran.stdout if ran.returncode == 0 else None


def node(worker):
    return f"tokenspool@{worker.presence().name}"


def test_inspect_tells_of_jobs_and_no_command_stops_a_worker(client, server, start_worker):
    worker, other = start_worker(max_jobs=7), start_worker("other")
    job = client.submit({"prompt": "mute"}, id="a b", tenant="acme")
    wait_until(lambda: job.status() == "running")
    name, both = node(worker), f"{node(worker)},{node(other)}"
    server.redis.publish("tokenspool:/0.celery.pidbox", b"\xff not a command")

    def inspect(command, nodes=name):
        return json.loads(celery(server.url, "inspect", command, "-j", "-t", "60", "-d", nodes))

    assert inspect("ping", both) == dict.fromkeys(both.split(","), {"ok": "pong"})  # noqa: RUF024
    [active] = inspect("active")[name]
    assert (active["id"], active["kwargs"]["tenant"]) == ("a%20b", "acme")
    stats = inspect("stats")[name]
    assert (stats["pid"], stats["pool"]["max-concurrency"]) == (worker.process.pid, 7)
    assert stats["total"] == {"tokenspool.job": 1}
    assert "answers only" in celery(server.url, "control", "pool_grow", "1", "-t", "60", "-d", name)
    assert celery(f"{server.url}/1", "inspect", "ping", "-t", "0.3") is None
    celery(server.url, "control", "shutdown", "-t", "0.1")
    celery(server.url, "control", "revoke", "a%20b", "-t", "60", "-d", node(other))
    assert (job.result().finish_reason, worker.process.poll()) == ("cancelled", None)
    assert not server.redis.exists("tokenspool:events")


@pytest.fixture
def flower(server, monkeypatch):
    monkeypatch.setenv("FLOWER_UNAUTHENTICATED_API", "true")
    port = free_port()
    command = "env", f"TOKENSPOOL_REDIS={server.url}", *CELERY, "flower", "--address=127.0.0.1"
    with (
        Program(server.folder, (*command, f"--port={port}"), {}) as program,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
    ):
        program.wait_until(lambda: server.redis.pubsub_numpat())
        yield http
        assert "Traceback" not in program.log(), program.log()


def test_flower_shows_workers_and_each_job_s_state_and_revokes(
    flower, page, client, server, start_worker
):
    def states():
        return {id: task["state"] for id, task in flower.get("/api/tasks").json().items()}

    def online():
        return {
            each["hostname"]
            for each in flower.get("/workers?json=1").json()["data"]
            if each["status"]
        }

    worker = start_worker()  # Flower itself turns its events on.
    name = node(worker)
    wait_until(lambda: online() == {name})
    secret, running = "private words", quote(MARKUP, safe="")
    client.submit({"prompt": secret, "max_tokens": 2}, id="good")
    client.submit({"prompt": "fail"}, id="bad")
    client.submit({"prompt": "mute"}, id=MARKUP)
    client.submit({"prompt": "mute"}, id="moved")
    client.submit({"prompt": secret}, id="waiting", model="unserved")
    client.submit({"prompt": secret}, id="late", model="unserved", expires=0.01)
    expected = {"good": "SUCCESS", "bad": "FAILURE", "waiting": "PENDING", "late": "FAILURE"}
    expected |= {running: "STARTED", "moved": "STARTED"}
    wait_until(lambda: states() == expected)
    tasks = flower.get("/api/tasks")
    assert (tasks.json()["bad"]["exception"], tasks.json()["good"]["worker"]) == (
        "engine_failed",
        name,
    )
    assert secret not in tasks.text
    for path in (f"/worker/{name}", *(f"/task/{id}" for id in ("good", "bad", "waiting"))):
        assert flower.get(path).status_code == 200, path

    page.goto(f"{flower.base_url}/tasks")
    page.get_by_role("link", name=running[:12]).click()
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Terminate").click()
    flower.post("/api/task/revoke/waiting")
    for id in (MARKUP, "waiting"):
        assert plain.result(server.redis, id)["finish_reason"] == "cancelled"
    expect(page.locator("img[src=x]")).to_have_count(0)

    client.job("late").retry()
    worker.process.terminate()
    expected |= {running: "REVOKED", "waiting": "REVOKED", "moved": "RETRY", "late": "RETRY"}
    wait_until(lambda: states() == expected and not online())
    successor = start_worker(events=True)
    wait_until(lambda: flower.get("/api/task/info/moved").json()["worker"] == node(successor))
    assert states()["moved"] == "STARTED"
