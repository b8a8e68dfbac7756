"""What earlier releases stored. Each folder was written by the commit that it is named for.

It holds an eight-row run, killed after three rows, and its Redis: a fourth row that has ended, a
fifth in mid-sentence, three queued, and a finished job named "story". The worker was the stand-in.
The expiry of jobs and streams was taken off before the snapshot; nothing else is ever edited.

Its folder `real` holds the same of a worker with a real model, and is made by snapshot.py. Its
folder `kinds` holds every other kind of unfinished work, and is made by kinds.py. A release may
have only some of the three.
"""

import json
import shutil
from pathlib import Path

import pytest

from support import standin
from support.checkpoints import SMOL
from support.plain import published
from support.stack import RedisServer, Worker
from tests.producer.support import job_ids, read_rows, spawn
from tests.stored import kinds
from tokenspool import Client


def releases_with(dump):
    return sorted(each for each in Path(__file__).parent.iterdir() if (each / dump).exists())


@pytest.fixture(params=releases_with("dump.rdb"), ids=lambda folder: folder.name)
def server(request, tmp_path):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    with RedisServer(tmp_path) as server:
        yield server


def test_a_finished_job_is_read_whole(server):
    with Client(server.url) as client:
        result = client.job("story").result(timeout=60)
    assert (result.text, result.finish_reason) == (standin.text(9, 4), "length")


def test_unfinished_jobs_are_listed_and_cancelled_as_new_ones_are(server):
    redis = server.redis
    waiting = {
        id for id in job_ids(redis) if redis.hget(f"tokenspool:job:{id}", "state") != b"done"
    }
    with Client(server.url) as client:
        assert {job.id for job in client.jobs()} == waiting
        assert client.cancel(model="fast") == len(waiting) == 4
        assert not client.overview()


def test_an_interrupted_run_resumes_and_no_token_is_made_twice(server):
    redis = server.redis
    lengths = [redis.xlen(f"tokenspool:stream:{id}") for id in job_ids(redis) - {"story"}]
    owed = [12 - length for length in lengths if length < 12]
    assert 0 < min(owed) < max(owed) == 12

    with Worker(server, "fast", command=standin.COMMAND):
        arguments = "jobs.jsonl", "-o", "out.jsonl", "--redis", server.url, "--model", "fast"
        _, stderr = spawn("run", *arguments, cwd=server.folder).communicate(timeout=120)
    assert "8 of 8 rows succeeded; 3 were in the journal" in stderr
    rows = [(row["id"], row["text"], row["meta"]) for row in read_rows(server.folder / "out.jsonl")]
    assert rows == [(f"row {n}", standin.text(n, 12), {"n": n}) for n in range(8)]
    assert job_ids(redis) == {"story"}
    # The stand-in sends a token a chunk, and a job that ends sends one notice.
    assert redis.info("commandstats")["cmdstat_xadd"]["calls"] == sum(owed) + len(owed)


@pytest.mark.parametrize("release", releases_with("real"), ids=lambda folder: folder.name)
def test_a_real_worker_ends_a_release_s_work_as_that_release_would_have(release, tmp_path):
    shutil.copytree(release / "real", tmp_path, dirs_exist_ok=True)
    *calm_rows, calm_story = read_rows(tmp_path / "calm.jsonl")
    with RedisServer(tmp_path) as server, Client(server.url) as client:
        begun = published(server.redis, "story")
        assert 0 < len("".join(chunk["text"] for chunk in begun)) < len(calm_story["text"])
        assert len(read_rows(tmp_path / "out.jsonl")) < len(calm_rows)
        with Worker(server, SMOL, name="smol", dtype="float32", threads=1):
            arguments = "jobs.jsonl", "-o", "out.jsonl", "--redis", server.url, "--model", "smol"
            assert spawn("run", *arguments, cwd=tmp_path).wait(timeout=120) == 0
            assert client.job("story").result(timeout=120).text == calm_story["text"]
        assert published(server.redis, "story")[: len(begun)] == begun
        assert job_ids(server.redis) == {"story"}
    assert read_rows(tmp_path / "out.jsonl") == calm_rows


@pytest.mark.parametrize("release", releases_with("kinds"), ids=lambda folder: folder.name)
def test_every_kind_of_unfinished_work_ends_as_its_release_ended_it(release, tmp_path):
    """That includes the journals' keys, which are digests of each job's bytes on the wire."""
    shutil.copytree(release / "kinds", tmp_path, dirs_exist_ok=True)
    with RedisServer(tmp_path) as server:
        endings = kinds.finish(kinds.Release(server))
    assert endings == json.loads((tmp_path / "endings.json").read_text())
