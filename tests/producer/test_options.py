"""Every way to submit takes the same options, and each reaches the job's record in Redis."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import Celery

import tokenspool
from support.plain import fcall
from support.stack import wait_until
from tests.producer.support import job_ids, spawn, write_rows
from tokenspool import AsyncClient, Client, InvalidJob
from tokenspool.schemas.submission import OPTION_NAMES

JOB = {"prompt": "Hi"}
TRACE = f"00-{'1a' * 16}-{'2b' * 8}-01"
OPTIONS = {"priority": "high", "expires": 900, "group": "模", "affinity": "a", "interval": 0.5}
OPTIONS |= {"pin": "p", "trace": TRACE, "tenant": "acme"}


@pytest.fixture
def unstaffed(workerless):
    """Its Redis, with the gateway's HTTP client."""
    workerless.server.http = workerless.http
    return workerless.server


def by_submit(server, options):
    with Client(server.url, "m") as client:
        client.submit(JOB, **options)


def by_map(server, options):
    with Client(server.url, "m") as client:
        list(client.map([JOB], **options))


def by_async_sample(server, options):
    async def sample():
        async with AsyncClient(server.url, "m") as client:
            await client.sample(JOB, 1, **options)

    asyncio.run(sample())


def by_function(server, options):
    list(tokenspool.run([JOB], model="m", redis=server.url, progress=False, **options))


def by_command(server, options):
    write_rows(rows := server.folder / "rows.jsonl", [JOB])
    flags = [f"--{name}={value}" for name, value in options.items()]
    spawn("run", rows, "--model", "m", "--redis", server.url, *flags).communicate()


def by_celery_task(server, options):
    prefixed = {f"job_{name}": value for name, value in options.items()}
    tokenspool.celery_task(Celery(), server.url, "m", **prefixed).apply([JOB])


def by_jobs_route(server, options):
    server.http.post("/jobs", json={"model": "m"} | JOB | options)


def by_completions(server, options):
    server.http.post("/v1/completions", json={"model": "m"} | JOB | options)


IN_PYTHON = [by_submit, by_map, by_async_sample, by_function, by_celery_task]


def record_of(server, way, options):
    server.redis.flushall()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(way, server, options)
        [id] = wait_until(lambda: job_ids(server.redis) or (waiting.done() and waiting.result()))
        record = server.redis.hgetall(f"tokenspool:job:{id}")
        fcall(server.redis, "cancel", id)
    return {name.decode(): value.decode(errors="replace") for name, value in record.items()}


@pytest.mark.parametrize("way", [*IN_PYTHON, by_command, by_jobs_route, by_completions])
def test_every_option_reaches_the_record(unstaffed, way):
    assert OPTIONS.keys() == set(OPTION_NAMES)
    record = record_of(unstaffed, way, OPTIONS)
    assert int(record["deadline"]) - int(record["submitted"]) == 900_000
    found = [record[name] for name in ("lane", "group", "affinity", "interval", "pin", "trace")]
    assert found == ["high", "模", "a", "500", "p", TRACE]
    assert record["tenant"] == "acme"


@pytest.mark.parametrize(
    ("way", "priority"), [(by_submit, "normal"), (by_map, "normal"), (by_function, "low")]
)
def test_an_option_that_is_none_has_its_default(unstaffed, way, priority):
    record = record_of(unstaffed, way, dict.fromkeys(OPTIONS))
    assert (record["lane"], record.keys() & {"deadline", "pin", "trace"}) == (priority, set())


@pytest.mark.parametrize("way", IN_PYTHON)
@pytest.mark.parametrize(("name", "value"), [("priority", "top"), ("expires", 0), ("trace", "x")])
def test_a_bad_option_is_refused_by_name_before_anything_is_sent(unstaffed, way, name, value):
    unstaffed.redis.flushall()
    with pytest.raises(tokenspool.TokenspoolError, match=f'"{name}"'):
        way(unstaffed, {name: value})
    assert not job_ids(unstaffed.redis)


@pytest.mark.parametrize(
    ("job", "options", "field"),
    [
        (JOB, {"usage": True}, "usage"),
        (JOB, {"lease": -1}, "lease"),
        (JOB | {"top_p": 2}, {}, "top_p"),
        (JOB | {"max_new_tokens": 2}, {}, "max_new_tokens"),
        (JOB | {"min_tokens": 3, "max_tokens": 2}, {}, "min_tokens"),
        ({"messages": [{"content": "Hi"}]}, {}, "messages"),
        ({"messages": [{"role": "user", "content": "Hi"}], "tools": [{}]}, {}, "tools"),
    ],
)
def test_a_refusal_carries_its_field_as_data(unstaffed, job, options, field):
    with Client(unstaffed.url, "m") as client, pytest.raises(InvalidJob) as refusal:
        client.submit(job, **options)
    assert (refusal.value.code, refusal.value.field) == ("invalid_job", field)
