"""Tenants' shares of the queue, and the count of what they have used."""

import collections
import datetime

import msgpack
import pyarrow.parquet

from support import plain, standin
from tests.delivery.test_ledger import claim, pop
from tests.producer.support import read_rows, write_rows
from tokenspool.schemas import ledger


def submit(redis, tenant, jobs, groups):
    calls = [
        ledger.submit("m", f"{tenant}-{n}", msgpack.packb({}), tenant=tenant, group=str(n % groups))
        for n in range(jobs)
    ]
    assert set(ledger.execute(redis, calls)) == {b"queued"}


def start(redis, count):
    """The ids of the next jobs, as a worker would take them."""
    ids = []
    for _ in range(count):
        ids.append(pop(redis))
        assert claim(redis, ids[-1], "lease")
    return ids


def test_more_groups_buy_a_tenant_no_larger_share(server, client):
    submit(server.redis, "big", 3000, groups=1000)
    start(server.redis, 50)
    submit(server.redis, "small", 20, groups=1)
    submit(server.redis, None, 20, groups=2)
    start(server.redis, 4)  # These were on Celery's list already.
    ids = start(server.redis, 60)
    assert [id.partition("-")[0] for id in ids] == ["big", "small", "None"] * 20
    assert ids[::3] == [f"big-{n}" for n in range(54, 74)]  # One from each of its groups.
    assert client.cancel(model="m") == 3040
    assert {key.split(b":")[1] for key in server.redis.scan_iter()} <= {
        b"job",
        b"stream",
        b"usage",
        b"capacity",
    }


def test_usage_counts_each_job_once_however_it_ends(cli, client, server, start_worker):
    first, long = start_worker(), {"prompt": "Hi", "max_tokens": 2000, "seed": 1}
    jobs = {name: client.submit(long, tenant=name) for name in ("taken-over", "cancelled")}
    jobs["failed"] = client.submit({"prompt": "fail"}, tenant="failed")
    jobs["expired"] = client.submit({"prompt": "Hi"}, model="a b", tenant="expired", expires=0.01)
    jobs[None] = client.submit({"prompt": "Hi", "max_tokens": 3})
    for name in ("taken-over", "cancelled"):
        plain.wait_for_chunk(server.redis, jobs[name].id, after=3)
    first.stop()
    jobs["cancelled"].cancel()
    start_worker(step_seconds=0)

    results = {name: plain.result(server.redis, job.id) for name, job in jobs.items()}
    assert results["taken-over"]["text"] == standin.text(1, 2000)
    counted = collections.Counter()
    for row in cli("usage", "--json").lines:
        assert abs(datetime.date.fromisoformat(row.pop("day")) - datetime.date.today()).days <= 1
        assert row.pop("model") == ("a b" if row["tenant"] == "expired" else "m")
        tenant = row.pop("tenant")
        counted.update({(tenant, name): count for name, count in row.items()})
    assert counted == {
        (name, count): (result | {"jobs": 1}).get(count, 0)
        for name, result in results.items()
        for count in ("jobs", "prompt_tokens", "completion_tokens")
    }
    assert cli("usage", "--tenant", "failed").stdout.split()[-3:] == ["1", "1", "1"]


def test_a_real_worker_s_usage_is_the_sum_over_a_run_s_results(plain_cli, tiny_stack):
    rows = [
        {"prompt": "Hi", "max_tokens": 5},
        {"prompt": "A stop string ends this one", "max_tokens": 40, "stop": ["e"], "seed": 1},
        {"prompt": "Scored", "candidates": ["a", "b c"]},
        {"prompt": "word " * 3000},
    ]
    write_rows("rows.jsonl", rows)
    fleet = "--redis", tiny_stack.url, "--model", "tiny", "--tenant", "counted"
    summary = plain_cli("run", "rows.jsonl", "-o", "out.jsonl", *fleet).stderr
    totals = [
        sum(row.get(f"{n}_tokens", 0) for row in read_rows("out.jsonl"))
        for n in ("prompt", "completion")
    ]
    usage = plain_cli("usage", "--json", *fleet).lines
    assert [
        sum(row[n] for row in usage) for n in ("jobs", "prompt_tokens", "completion_tokens")
    ] == [4, *totals]
    words = "{} prompt tokens and {} completion tokens".format(*totals)
    assert words in summary
    assert words in plain_cli("run", "rows.jsonl", "-o", "out.jsonl", *fleet).stderr


def test_a_parquet_file_records_how_it_was_made(plain_cli, tiny_stack):
    write_rows("rows.jsonl", [{"text": "Hi"}])
    template, worker = 'Is "{text}" spam?\nIt is', tiny_stack.worker.presence()
    fleet = "--redis", tiny_stack.url, "--model", "tiny", "--max-tokens", 1
    plain_cli("run", "rows.jsonl", "-o", "out.parquet", "--template", template, *fleet)
    metadata = pyarrow.parquet.read_schema("out.parquet").metadata
    facts = [
        metadata[b"tokenspool_" + name].decode() for name in (b"model", b"fingerprint", b"template")
    ]
    assert facts == ["tiny", worker.fingerprint, template]
