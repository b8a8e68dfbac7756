"""A job keeps to one version of its adapter, on whichever worker it goes on."""

import shutil
import subprocess
import sys

import pytest
from transformers import AutoModelForImageTextToText

from support.adapters import adapt
from support.plain import fcall, fold, follow, result, submit, wait_for_chunk
from support.seeing import picture, seeing_model, user
from support.stack import ROOT, SHORT_LEASE, Worker, wait_until

JOB = {"adapter": "a", "messages": [user(picture(1), "What is this?")], "seed": 1}
JOB |= {"max_tokens": 900, "ignore_eos": True, "logprobs": True, "include": ["token_ids", "model"]}
BRIEF = JOB | {"max_tokens": 2}


def version_of(result):
    return result["model"]["adapter"]["fingerprint"]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_job_with_an_image_goes_on_with_its_version_or_fails_if_no_worker_has_it(
    server, tmp_path
):
    redis, base, folder = server.redis, tmp_path / "base", tmp_path / "adapters"
    seeing_model(base, "qwen3_vl")
    for name in "first", "second", "third":
        adapt(base, tmp_path / name, AutoModelForImageTextToText, target_modules=["qkv", "v_proj"])
    folder.mkdir()

    def save(name):
        shutil.copytree(tmp_path / name, folder / "a", dirs_exist_ok=True)

    def start(adapters=folder):
        settings = {"name": "m", "threads": 1, "lease": SHORT_LEASE, "drain_seconds": 60}
        return Worker(server, base, lora_dir=adapters, **settings)

    def under_way_on(*workers):
        """Returns the job's id, and the worker that has it."""
        wait_for_chunk(redis, id := submit(redis, "m", JOB), after=1)
        holder = redis.hget(f"tokenspool:job:{id}", "worker").decode()
        return id, next(each for each in workers if f":{each.process.pid}:" in holder)

    with start() as one, start() as other:
        missing = result(redis, submit(redis, "m", BRIEF))["error"]
        assert (missing["code"], "'a'" in missing["message"]) == ("invalid_job", True)

        save("first")
        wait_until(lambda: one.presence().adapters and other.presence().adapters)
        calm = result(redis, submit(redis, "m", JOB, "PIN", "p"))
        id, holder = under_way_on(one, other)
        holder.stop()
        save("second")
        assert fcall(redis, "status", id) == "running"
        assert fold(follow(redis, id)) == calm
        assert version_of(result(redis, submit(redis, "m", BRIEF, "PIN", "p"))) == version_of(calm)
        assert version_of(result(redis, submit(redis, "m", BRIEF))) != version_of(calm)
        id, _ = under_way_on(one, other)

    save("third")
    with start() as last:
        changed = result(redis, id)["error"]
        assert (changed["code"], "'a'" in changed["message"]) == ("model_changed", True)
        assert result(redis, submit(redis, "m", BRIEF))["finish_reason"] == "length"

        (empty := tmp_path / "empty").mkdir()
        with start(empty):  # It passes jobs on, and is no successor for them.
            with last.paused():
                soon = [submit(redis, "m", BRIEF) for _ in range(3)]
                wait_until(lambda: redis.hlen("tokenspool:parked:m") >= 1)
            assert {result(redis, id)["finish_reason"] for id in soon} == {"length"}
            id, _ = under_way_on(last)
            last.process.terminate()
            assert result(redis, id)["finish_reason"] == "length"


def test_the_training_example_samples_from_each_version_that_it_saves(
    server, tiny_folder, tmp_path
):
    (folder := tmp_path / "adapters").mkdir()
    with Worker(server, tiny_folder, threads=1, lora_dir=folder):
        command = [sys.executable, ROOT / "examples/train.py", server.url, tiny_folder, folder, "3"]
        lines = [line.split() for line in subprocess.check_output(command, text=True).splitlines()]
    assert len({words[1] for words in lines}) == 3
    assert all(float(words[-1]) < 1e-3 for words in lines), "the logprobs are the trainer's own"
