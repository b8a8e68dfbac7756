"""One reader of each kind. Each runs a few jobs at once, and gives each one's text."""

import asyncio
import contextlib
import functools
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx
import openai

from support import batches
from support.gateway import Gateway, events
from support.stack import ROOT, clean_environment
from tokenspool import AsyncClient, Client

MODEL = "tiny"
NODE_JOB = {"prompt": "Once upon a time,", "max_tokens": 400, "ignore_eos": True, "seed": 7}


class Place(NamedTuple):
    folder: Path
    url: str
    client: Client
    gateway: Gateway


class Explained(NamedTuple):
    """A stream that ended with an error, after this much text."""

    text: str
    cause: str


def job(rng):
    return NODE_JOB | {"max_tokens": rng.randint(300, 400), "seed": rng.getrandbits(53)}


def one_each(read):
    """From a reader of one job, one of several."""

    @functools.wraps(read)
    def read_all(place, jobs):
        with ThreadPoolExecutor(len(jobs)) as pool:
            return [*pool.map(functools.partial(read, place), jobs)]

    return read_all


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, env=clean_environment(), **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def command(place, *arguments):
    return output_of(sys.executable, "-m", "tokenspool", *arguments, "--redis", place.url)


@one_each
def client_result(place, job):
    return place.client.submit(job).result().text


@one_each
def client_stream(place, job):
    return "".join(chunk.text for chunk in place.client.submit(job).stream())


def async_client_stream(place, jobs):
    async def read(client, job):
        return "".join([chunk.text async for chunk in (await client.submit(job)).stream()])

    async def read_all():
        async with AsyncClient(place.url, MODEL) as client:
            return await asyncio.gather(*(read(client, job) for job in jobs))

    return asyncio.run(read_all())


def client_map(place, jobs):
    return [result.text for result in place.client.map(jobs)]


def run(place, jobs):
    rows = place.folder / f"{os.urandom(8).hex()}.jsonl"
    rows.write_bytes(batches.jsonl(jobs))
    command(place, "run", rows, "-o", output := rows.with_suffix(".out"), "--model", MODEL)
    return [json.loads(line)["text"] for line in output.read_bytes().splitlines()]


@one_each
def tail(place, job):
    lines = command(place, "tail", place.client.submit(job).id, "--json").split("\n")[:-1]
    return "".join(json.loads(line).get("text", "") for line in lines)


@one_each
def completion(place, job):
    body = {"model": MODEL, **job}
    return place.gateway.http.post("/v1/completions", json=body).json()["choices"][0]["text"]


@one_each
def streamed_completion(place, job):
    create = place.gateway.openai.completions.create
    stream = create(model=MODEL, prompt=job["prompt"], stream=True, extra_body=job)
    return "".join(event.choices[0].text for event in stream)


def _events(place, job, per_connection):
    """As an EventSource reads them, on connections that end after so many."""
    http, text, headers = place.gateway.http, "", {}
    url = http.post("/jobs", json={"model": MODEL, **job}).json()["events"]
    while True:
        with (
            contextlib.suppress(httpx.TransportError),
            http.stream("GET", url, headers=headers) as answer,
        ):
            assert answer.status_code in (200, 503), answer.read()
            for _, (id, chunk) in zip(range(per_connection), events(answer), strict=False):
                if error := chunk.get("error"):
                    return Explained(text, error["code"])
                text, headers = text + chunk.get("text", ""), {"Last-Event-ID": id}
                if chunk.get("finish_reason"):
                    return text
        time.sleep(0.05)


@one_each
def job_events(place, job):
    return _events(place, job, per_connection=10**6)


@one_each
def job_events_resumed(place, job):
    return _events(place, job, per_connection=4)


def batch(place, jobs):
    lines = [batches.line(str(index), model=MODEL, **job) for index, job in enumerate(jobs)]
    created, ended = batches.create(place.gateway, batches.jsonl(lines)), None
    while not ended:
        with contextlib.suppress(openai.InternalServerError):  # A 503, while Redis is away.
            ended = batches.wait_for(place.gateway, created, interval=0.2)
    answers, errors = batches.answers(place.gateway, ended)
    assert not errors, errors
    return [*map(batches.text_of, sorted(answers, key=lambda each: int(each["custom_id"])))]


@one_each
def node(place, job):
    """It has a job of its own."""
    arguments = place.url, MODEL, str(NODE_JOB["max_tokens"])
    return output_of("node", "stream.js", *arguments, cwd=ROOT / "examples/node").removesuffix("\n")


WHOLE = client_result, client_map, run, completion, batch
STREAMS = client_stream, async_client_stream, tail, streamed_completion, node
KINDS = *WHOLE, *STREAMS, job_events, job_events_resumed
