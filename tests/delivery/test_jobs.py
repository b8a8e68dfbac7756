"""Jobs from a producer with only redis and msgpack, through a worker with the real engine."""

import os
import signal

import msgpack
import pytest

from support import oracle
from support.plain import fcall, fold, follow, published, result, submit, wait_for_chunk
from support.stack import Stack, wait_until


@pytest.fixture(scope="module")
def small_stack(tmp_path_factory, tiny_folder):
    """A KV cache of 1,024 tokens, on a worker that these tests may break."""
    folder = tmp_path_factory.mktemp("small")
    with Stack(folder, tiny_folder, name="tiny", threads=1, kv_tokens=1024) as stack:
        yield stack


def test_redis_and_msgpack_are_enough_to_submit_and_follow_a_job(tiny_stack, tiny_folder):
    redis, tokenizer = tiny_stack.redis, oracle.tokenizer(tiny_folder)
    job = {"prompt": "Once upon a time,", "max_tokens": 400, "ignore_eos": True, "seed": 1}
    id = submit(redis, "tiny", job | {"include": ["token_ids"]})
    chunks = follow(redis, id)
    folded = fold(chunks)
    assert chunks[0]["prompt_tokens"] == len(tokenizer(job["prompt"]).input_ids)
    assert (folded["finish_reason"], folded["completion_tokens"]) == ("length", 400)
    assert folded["text"] == tokenizer.decode(folded["token_ids"], skip_special_tokens=True)
    assert len(chunks) > 1
    assert [fcall(redis, each, id) for each in ("release", "status")] == ["done", "unknown"]


@pytest.mark.parametrize(
    "payload",
    [
        pytest.param(b"", id="empty"),
        pytest.param(b'{"prompt": "JSON"}', id="not msgpack"),
        pytest.param(msgpack.packb(["prompt"]), id="not a map"),
        pytest.param(b"\x81\xa6prompt" + b"\x91" * 10_000 + b"\xc0", id="10,000 deep"),
        pytest.param(b"\x81\xa6prompt\xdb\xff\xff\xff\xff", id="a 4 GB string"),
        pytest.param(b"\x81\xa6prompt\xdd\xff\xff\xff\xff", id="a 4 G array"),
    ],
)
def test_bytes_that_are_no_job_get_an_error_chunk_and_cost_no_memory(tiny_stack, payload):
    def peak_kilobytes():
        with open(f"/proc/{engine}/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmPeak"))

    engine = tiny_stack.worker.engine_pid()
    before = peak_kilobytes()
    [chunk] = follow(tiny_stack.redis, submit(tiny_stack.redis, "tiny", payload))
    assert (chunk["error"]["code"], chunk["completion_tokens"]) == ("invalid_job", 0)
    assert peak_kilobytes() - before < 200_000


def test_a_job_as_javascript_writes_it_gives_the_same_result(tiny_stack):
    job = {"prompt": "Hello", "max_tokens": 8, "temperature": 1.0, "seed": 2**40}
    from_javascript = job | {"temperature": 1, "seed": float(2**40), "stop": None, "messages": None}
    ours, theirs = (
        result(tiny_stack.redis, submit(tiny_stack.redis, "tiny", each))
        for each in (job, from_javascript)
    )
    assert (theirs, theirs["completion_tokens"]) == (ours, 8)


@pytest.mark.parametrize(("prompt", "max_tokens"), [(1500, 1), (1000, 500)])
def test_a_job_that_needs_more_pages_than_there_are_fails(small_stack, prompt, max_tokens):
    job = {"prompt_token_ids": [100] * prompt, "max_tokens": max_tokens, "ignore_eos": True}
    ended = result(small_stack.redis, submit(small_stack.redis, "tiny", job))
    assert ended["error"]["code"] == "out_of_memory"


def test_a_cancelled_job_counts_its_tokens_and_frees_its_pages(tiny_stack):
    redis = tiny_stack.redis
    id = submit(redis, "tiny", {"prompt": "Hi", "ignore_eos": True, "include": ["token_ids"]})
    wait_for_chunk(redis, id)
    assert fcall(redis, "cancel", id) == "running"
    ended = result(redis, id)
    assert ended["finish_reason"] == "cancelled"
    assert ended["completion_tokens"] == len(ended["token_ids"])
    wait_until(lambda: tiny_stack.worker.presence().kv_use == 0)


def test_a_takeover_keeps_the_drawn_seed_penalties_stops_constraint_and_clock(small_stack):
    redis = small_stack.redis
    base = {"prompt": "Hi", "max_tokens": 240, "logprobs": True, "include": ["seed", "token_ids"]}
    free = base | {"ignore_eos": True}
    text = result(redis, submit(redis, "tiny", free | {"seed": 3}))["text"]
    jobs = [
        free | {"repetition_penalty": 1.3, "presence_penalty": 1, "frequency_penalty": 0.5},
        free | {"seed": 3, "stop": text[-40:-20]},
        base | {"regex": "([a-m]{3} [n-z]{4} ){200}"},
        free | {"time_limit": 1000},
    ]
    ids = [submit(redis, "tiny", job) for job in jobs]
    engine = small_stack.worker.engine_pid()
    wait_until(lambda: all(redis.exists(f"tokenspool:stream:{id}") for id in ids), interval=0.001)
    os.kill(engine, signal.SIGKILL)
    redis.hincrby(f"tokenspool:job:{ids[-1]}", "started", -1_000_000)
    assert not any("finish_reason" in published(redis, id)[-1] for id in ids)

    *resumed, timed = (result(redis, id) for id in ids)
    assert timed["finish_reason"] == "time_limit"
    assert resumed[1]["text"] == text[:-40]
    for job, ended in zip(jobs, resumed, strict=False):
        assert ended == result(redis, submit(redis, "tiny", job | {"seed": ended["seed"]}))


def test_with_an_interval_the_same_result_comes_in_a_first_and_a_last_chunk(tiny_stack):
    redis = tiny_stack.redis
    job = {"prompt_token_ids": [5], "max_tokens": 400, "ignore_eos": True, "seed": 1}
    job |= {"logprobs": True, "stop": "never said"}
    streamed = follow(redis, submit(redis, "tiny", job))
    sparse = follow(redis, submit(redis, "tiny", job, "INTERVAL", 1e9))
    assert len(sparse) == 2 < len(streamed)
    assert fold(sparse) == fold(streamed)
