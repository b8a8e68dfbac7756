"""Stores what a release leaves behind when it is killed in mid-work, with a real model.

    python -m tests.stored.snapshot REVISION

It writes tests/stored/REVISION/real: a `run` of six rows and a streamed job named "story", both cut
off, and in calm.jsonl what the same release makes of them when it is left alone.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from support.checkpoints import SMOL
from support.plain import fcall, submit, wait_for_chunk
from support.releases import export, import_path
from support.stack import WORKER, RedisServer, Worker, wait_until
from tests.producer.support import read_rows, spawn, write_rows

ROW = {"prompt": "Once upon a time,", "max_tokens": 24, "ignore_eos": True}
ROWS = [{"id": f"row {seed}", **ROW, "seed": seed} for seed in range(6)]
STORY = ROW | {"seed": 9, "max_tokens": 48, "frequency_penalty": 0.5}


def snapshot(source, folder):
    def run(jobs, output):
        flags = "--redis", server.url, "--model", "smol"
        return spawn("run", jobs, "-o", output, *flags, cwd=folder, env={"PYTHONPATH": source})

    write_rows(folder / "jobs.jsonl", ROWS)
    write_rows(folder / "all.jsonl", [*ROWS, {"id": "story", **STORY}])
    command = ("env", f"PYTHONPATH={source}", *WORKER)
    settings = {"name": "smol", "dtype": "float32", "max_jobs": 1}
    with RedisServer(folder) as server:
        redis, output = server.redis, folder / "out.jsonl"
        # Waiting for the worker would load our ledger, and the release's is to be stored.
        with Worker(server, SMOL, command=command, wait=False, **settings):
            assert run("all.jsonl", "calm.jsonl").wait() == 0
            with run("jobs.jsonl", output.name) as running:
                wait_until(lambda: output.exists() and len(read_rows(output)) >= 2)
                running.kill()
            submit(redis, "smol", STORY, "PRIORITY", "high", id="story")
            wait_for_chunk(redis, "story", after=3)
        assert fcall(redis, "status", "story") == "running"
        for key in redis.keys("tokenspool:job:*") + redis.keys("tokenspool:stream:*"):
            redis.persist(key)
        redis.save()


if __name__ == "__main__":
    [revision] = sys.argv[1:]
    target = Path(__file__).parent / revision / "real"
    target.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        snapshot(import_path(export(revision, folder / "release")), folder)
        for file in ("dump.rdb", "jobs.jsonl", "out.jsonl", "out.jsonl.journal", "calm.jsonl"):
            shutil.copy(folder / file, target)
