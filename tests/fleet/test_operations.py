"""Finding, retrying and cancelling jobs, and hearing of their ends."""

import subprocess
import sys

import msgpack
import pytest

from support import plain, standin
from support.scraping import total
from support.stack import ROOT, free_port, wait_until
from tokenspool import InvalidJob, OutputChanged, UnknownJob
from tokenspool.schemas import ledger

NASTY = "\x1b[2J<b>a\nb"


def fill(redis, prefix, count, **options):
    payload = msgpack.packb({"prompt": "Hi"})
    calls = [ledger.submit("m", f"{prefix}{n:04}", payload, **options) for n in range(count)]
    assert set(ledger.execute(redis, calls)) == {b"queued"}


def test_a_failed_job_is_listed_logged_and_run_again_as_it_was_sent(
    cli, client, server, start_worker, tmp_path
):
    (cause := tmp_path / "secret-text").touch()
    worker = start_worker()
    options = {"group": "g", "tenant": "acme", "priority": "high", "notify": "n", "expires": 60}
    job = client.submit({"prompt": f"fail while {cause}", "seed": 3}, id=NASTY, **options)
    [last] = job.stream()
    [listed] = cli("jobs", "--state", "failed", "--json").lines
    assert 0 <= listed.pop("age") < 120
    described = {"id": NASTY, "model": "m", "state": "failed", "group": "g", "tenant": "acme"}
    assert listed == described | {"priority": "high", "error": last.error.model_dump()}
    table = cli("jobs").stdout
    assert (table.count("\n"), "\x1b" in table) == (2, False)
    assert cli("status", NASTY).stdout == f"failed: engine_failed: {last.error.message}\n"
    assert cli("status", NASTY, "--json").lines[0]["finish_reason"] == "error"
    assert plain.fcall(server.redis, "status", NASTY) == "done"
    [line] = [line for line in worker.log().splitlines() if "failed" in line]
    assert line.endswith(f"job {NASTY!r} failed: code=engine_failed model='m' tenant=acme")
    assert "secret-text" not in worker.log()

    cause.unlink()
    assert cli("retry", NASTY).stdout == "queued again\n"
    assert job.result().text == standin.text(3, 16)
    with pytest.raises(OutputChanged):
        list(job.stream(after=last.cursor))
    reasons = [notice.finish_reason for notice in client.consumer("n", "g").notices(timeout=0)]
    assert (reasons, cli("status", NASTY).stdout, [*client.jobs()]) == (
        ["error", "length"],
        "done\n",
        [],
    )
    again = cli("retry", NASTY, "nothing")
    assert (again.status, again.stderr.count("\n")) == (2, 2)
    assert "has not failed" in again.stderr


def test_a_failure_in_redis_is_logged_and_counted_by_exactly_one_worker(client, start_worker):
    ports = [free_port(), free_port()]
    workers = [start_worker(metrics_port=port) for port in ports]
    client.submit({"prompt": "Hi"}, id="late", model="unserved", expires=0.01)
    labels = {"model": "unserved", "priority": "normal", "code": "expired"}
    wait_until(lambda: any(total(port, "finished_jobs_total", **labels) for port in ports))
    for worker in workers:
        worker.process.terminate()
        worker.process.wait()
    assert "".join(each.log() for each in workers).count("job 'late' failed: code=expired") == 1


def test_a_retried_job_survives_a_takeover_and_keeps_no_trace_of_its_failure(
    client, server, start_worker
):
    job = client.submit({"prompt": "Hi", "max_tokens": 2000, "seed": 5}, expires=0.01)
    wait_until(lambda: job.status() == "done")
    assert job.retry()
    assert server.redis.ttl(f"tokenspool:job:{job.id}") == -1
    first = start_worker()
    plain.wait_for_chunk(server.redis, job.id, after=3)
    [running] = client.jobs(state="running")
    assert (running.worker, running.error) == (first.presence().name, None)
    first.stop()
    start_worker(step_seconds=0)
    assert job.result().text == standin.text(5, 2000)
    assert (job.retry(), job.release()) == (False, "done")
    with pytest.raises(UnknownJob):
        job.retry()


def test_many_jobs_are_listed_retried_and_cancelled_by_their_filters(cli, add_key, client, server):
    fill(server.redis, "a", 600, tenant="a", group="g", expires=0.001)
    fill(server.redis, "b", 600, tenant="b", group="g")
    fill(server.redis, "c", 300, group="h")
    wait_until(lambda: client.expire_overdue() or not [*client.jobs(tenant="a", state="queued")])
    assert [job.id[0] for job in client.jobs()] == [*"b" * 600, *"c" * 300, *"a" * 600]
    assert [job.id for job in client.jobs(group="h")] == [f"c{n:04}" for n in range(300)]
    assert not [*client.jobs(model="other")]

    add_key("a", "--max-jobs", 500)
    partly = cli("retry", "--failed", "--tenant", "a")
    assert (partly.status, partly.stdout) == (1, "retried 500 jobs\n")
    assert (
        "left 100 jobs as failed, for a later retry: the tenant a is at its limit" in partly.stderr
    )
    assert cli("cancel", "--group", "g", "--tenant", "b", "--json").lines == [{"cancelled": 600}]
    assert cli("status", "b0599").stdout == "cancelled\n"
    assert cli("cancel", "--group", "g").stdout == "cancelled 500 jobs\n"
    assert client.retry() == (100, 0, None)
    assert (
        cli("cancel", "c0000", "c0001").stdout.splitlines()[1] == "c0001: cancelled; it was queued"
    )
    assert sum(client.overview()["m"].queued.values()) == len([*client.jobs()]) == 398


def test_a_slip_cancels_nothing(cli, client, server, start_gateway):
    fill(server.redis, "a", 3, group="g")
    for arguments in (
        ["cancel"],
        ["cancel", "--group", ""],
        ["cancel", "--tenant", "", "--model", "m"],
        ["cancel", "--group", "x", "--group", "g"],
        ["cancel", "a0000", "--group", "g"],
        ["retry"],
        ["retry", "--group", "g"],
    ):
        assert cli(*arguments).status == 2, arguments
    for filters in ({}, {"group": None}, {"grup": "x", "model": "m"}):
        with pytest.raises(InvalidJob):
            client.cancel(**filters)
    http = start_gateway().http
    for query in ("", "?group=", "?grup=x&model=m", "?group=x&group=g", "?state=failed"):
        assert http.delete(f"/jobs{query}").status_code == 400, query
    assert http.request("DELETE", "/jobs?model=m", json={"group": "x"}).status_code == 400
    assert len([*client.jobs(state="queued")]) == 3


def test_http_pages_through_jobs_and_acts_on_them(client, server, start_gateway):
    fill(server.redis, "late", 5, expires=0.001)
    fill(server.redis, "é", 5, group="g")
    http, ids, page = start_gateway().http, [], {"next": ""}
    wait_until(lambda: len(http.get("/jobs?state=failed&group=&model=").json()["jobs"]) == 5)
    while page["next"] is not None:
        page = http.get("/jobs", params={"limit": 3, "after": page["next"]}).json()
        ids += [job["id"] for job in page["jobs"]]
    assert ids == [job.id for job in client.jobs()]
    assert len({*ids}) == 10
    assert http.get("/jobs?after=nonsense").json()["error"]["param"] == "after"
    assert http.post("/jobs/late0000/retry").json() == {"id": "late0000", "status": "queued"}
    assert http.post("/jobs/late0000/retry").json()["error"]["code"] == "job_not_failed"
    assert http.post("/jobs/retry").json()["retried"] == 4
    assert http.delete("/jobs?group=g").json() == {"cancelled": 5}


def test_a_failed_job_goes_after_the_retention_with_all_that_lists_it(client, server, start_worker):
    with start_worker(retention=1):
        list(client.submit({"prompt": "fail"}, tenant="acme").stream())
    wait_until(lambda: server.redis.keys() == server.redis.keys("tokenspool:usage:*"))


def test_consumers_share_notices_and_take_over_those_of_one_that_died(client, server):
    dying, living = (client.consumer("n", "service", redeliver_after=s) for s in (600, 0.2))
    fill(server.redis, "", 3, notify="n")
    client.cancel(model="m")
    taken = next(dying.notices())
    heard = []
    for notice in living.notices(timeout=60):
        living.ack(notice)
        if len(heard := [*heard, notice]) == 3:
            break
    assert (taken in heard, {each.finish_reason for each in heard}) == (True, {"cancelled"})
    assert not [*living.notices(timeout=0.3)]
    assert len([*client.consumer("n", "another").notices(timeout=0)]) == 3

    server.stop()  # It comes back empty.
    server.start()
    client.submit({"prompt": "Hi"}, id="after", notify="n").cancel()
    assert next(living.notices()).id == "after"


def test_the_example_service_hears_of_jobs_sent_over_http(server, start_gateway, start_worker):
    start_worker()
    job = {"model": "m", "notify": "orders", "seed": 1, "max_tokens": 2}
    http = start_gateway().http
    for prompt in ("Hi", "fail"):
        http.post("/jobs", json=job | {"id": prompt, "prompt": prompt})
    command = sys.executable, ROOT / "examples/notify.py", server.url
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as service:
        lines = {service.stdout.readline().strip() for _ in range(2)}
        service.kill()
    assert lines == {f"'Hi' length {standin.text(1, 2)!r}", "'fail' failed: engine_failed"}


def test_a_worker_that_is_loading_says_so_and_is_sent_no_job(cli, start_gateway, start_worker):
    worker = start_worker("slow to load", wait=False)
    wait_until(lambda: "loading the model" in cli("status").stdout)
    assert "loading 'slow to load'" in worker.log()
    [model] = cli("status", "--json").lines[0]["models"]
    assert (model["workers"], len(model["loading"])) == ([], 1)
    answer = start_gateway().http.post("/jobs", json={"model": "slow to load", "prompt": "Hi"})
    assert (answer.status_code, answer.json()["error"]["code"]) == (503, "model_loading")
    worker.process.terminate()
    wait_until(lambda: "no workers and no jobs" in cli("status").stdout)
