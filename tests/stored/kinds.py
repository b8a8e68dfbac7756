"""Stores one of each kind of thing that a release can leave half done, with a real model.

    python -m tests.stored.kinds REVISION

It writes tests/stored/REVISION/kinds. Its Redis has a backlog with groups, a started job, a job in
an `@2` lane, one with `USAGE`, and a Batch. Beside it are a Parquet run and a run of OpenAI's
lines, each with its journal. endings.json has what the same release makes of them all.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import msgpack
import pyarrow.parquet

from support import batches
from support.checkpoints import SMOL
from support.gateway import SERVE, Gateway
from support.plain import fcall, result, submit, wait_for_chunk
from support.releases import export, import_path
from support.stack import WORKER, RedisServer, Worker, wait_until
from tests.producer.support import read_rows, spawn, write_rows

JOB = {"prompt": "Once upon a time,", "max_tokens": 10, "ignore_eos": True}
NAMED = ["started", "edition 2", "usage", *(f"{group}{n}" for group in "ab" for n in range(3))]
RUNS = {"rows.jsonl": "rows.parquet", "openai.jsonl": "answers.jsonl"}
FILES = ["dump.rdb", *RUNS, "answers.jsonl", *(f"{each}.journal" for each in RUNS.values())]


class Release:
    """The commands of the release whose source is at `source`, or of this checkout."""

    def __init__(self, server, source=None):
        self.server, self._env = server, {"PYTHONPATH": str(source)} if source else {}
        self._prefix = ("env", f"PYTHONPATH={source}") if source else ()

    def worker(self):
        # Waiting for it would load our ledger, and the release's is to be stored.
        settings = {"name": "smol", "dtype": "float32", "max_jobs": 1, "wait": False}
        return Worker(self.server, SMOL, command=(*self._prefix, *WORKER), **settings)

    def gateway(self):
        settings = {"redis": self.server.url, "expect_model": "smol"}
        return Gateway(self.server.folder, command=(*self._prefix, *SERVE), **settings)

    def run(self, jobs):
        flags = "-o", RUNS[jobs], "--redis", self.server.url, "--model", "smol"
        return spawn("run", jobs, *flags, cwd=self.server.folder, env=self._env)


def keys_in(journal):
    lines = journal.read_text().split("\n")[:-1] if journal.exists() else []
    return [record["key"] for record in map(json.loads, lines) if "key" in record]


def leave_half_done(release):
    folder, redis = release.server.folder, release.server.redis
    lines = [batches.line(str(seed), model="smol", **JOB, seed=seed) for seed in range(6)]
    write_rows(folder / "rows.jsonl", [JOB | {"seed": seed, "logprobs": True} for seed in range(6)])
    write_rows(folder / "openai.jsonl", lines)
    with release.worker(), release.gateway() as gateway:
        for jobs, output in RUNS.items():
            with release.run(jobs) as running:
                wait_until(lambda name=output: len(keys_in(folder / f"{name}.journal")) >= 2)
                running.kill()
        batch = batches.create(gateway, batches.jsonl(lines))
        batches.wait_for(gateway, batch, lambda now: now.request_counts.completed >= 2)
        gateway.stop()
        submit(redis, "smol", JOB | {"seed": 1, "max_tokens": 48}, "PRIORITY", "high", id="started")
        wait_for_chunk(redis, "started", after=3)
    assert fcall(redis, "status", "started") == "running"

    submit(redis, "smol", JOB | {"seed": 2, "skip_special_tokens": False}, id="edition 2")
    claim = {"jobs": [("edition 2", "old", "0")], "model": "smol", "weights": "", "slots": 1}
    redis.fcall("tokenspool_worker_claim", 0, msgpack.packb(claim))  # As by a first-edition worker.
    assert redis.hget("tokenspool:job:edition 2", "lane") == b"normal@2"
    submit(redis, "smol", JOB | {"seed": 3}, "USAGE", "yes", id="usage")
    for seed, id in enumerate(NAMED[3:]):
        submit(redis, "smol", JOB | {"seed": seed}, "GROUP", id[0], id=id)
    assert redis.zcard("tokenspool:turns:normal:smol") >= 2
    for key in redis.scan_iter():
        if not key.startswith(b"tokenspool:worker"):
            redis.persist(key)
    redis.save()


def finish(release):
    """How everything ends. What depends on the clock or on the prefix cache is left out."""
    folder, redis = release.server.folder, release.server.redis
    [batch] = redis.keys("tokenspool:batch:*")
    redis.hset(batch, "expires_at", 2**41)  # Or its day would be long over.
    with release.worker(), release.gateway() as gateway:
        assert [release.run(jobs).wait(timeout=300) for jobs in RUNS] == [0, 0]
        [batch] = gateway.openai.batches.list()
        answers, errors = batches.answers(gateway, batches.wait_for(gateway, batch))
        jobs = {id: result(redis, id) for id in NAMED}
    assert jobs["usage"].pop("cached_tokens") >= 0

    def texts(lines):
        return sorted([each["custom_id"], batches.text_of(each)] for each in lines)

    table = pyarrow.parquet.read_table(folder / "rows.parquet")
    return {
        "jobs": jobs,
        "batch": texts(answers + errors),
        "openai": texts(read_rows(folder / "answers.jsonl")),
        "parquet": {"columns": table.column_names, "texts": table["text"].to_pylist()},
        "journal keys": {jobs: sorted(keys_in(folder / f"{RUNS[jobs]}.journal")) for jobs in RUNS},
    }


if __name__ == "__main__":
    [revision] = sys.argv[1:]
    target = Path(__file__).parent / revision / "kinds"
    target.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as name:
        source = import_path(export(revision, Path(name, "release")))
        with RedisServer(Path(name, "first")) as server:
            leave_half_done(Release(server, source))
            for file in FILES:
                shutil.copy(server.folder / file, target)
        with RedisServer(shutil.copytree(target, Path(name, "second"))) as server:
            endings = finish(Release(server, source))
    (target / "endings.json").write_text(json.dumps(endings, indent=1) + "\n")
