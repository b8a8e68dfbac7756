"""A worker takes only what its server can run, and an urgent job takes a slot from another."""

import pytest

from support.judge import judge
from support.plain import fcall, published, result, submit, wait_for_chunk
from support.scraping import total
from support.servers.chaos import REVIEW
from support.servers.proxy import FaultyProxy
from support.servers.real import LlamaServer
from support.servers.standin import StandInServer, output_after
from support.stack import Stack, free_port, wait_until
from tokenspool.worker.engine.remote.server import ServerLoad
from tokenspool.worker.engine.remote.slots import Slots

ENDLESS = {"prompt_token_ids": [5], "max_tokens": 8000, "include": ["token_ids"]}


def queued(stack):
    return sum(stack.server.overview()[stack.model].queued.values())


def test_a_high_job_pauses_a_low_one_under_a_schema_and_the_backlog_stays_in_redis(
    tmp_path, tiny_folder, tiny_gguf
):
    port, text = free_port(), {"type": "string", "minLength": 900, "maxLength": 900}
    schema = REVIEW | {"properties": REVIEW["properties"] | {"title": text}}
    low = {"prompt": "Low", "json_schema": schema, "logprobs": True, "include": ["token_ids"]}
    high = {"prompt": "High", "max_tokens": 3, "include": ["token_ids"]}
    with (
        LlamaServer(tmp_path, tiny_gguf, *LlamaServer.EXACT, slots=1, context=2048) as server,
        FaultyProxy(server) as proxy,
        Stack(tmp_path, tiny_folder, metrics_port=port, **proxy.settings) as stack,
    ):
        redis = stack.redis
        first, *_ = (
            submit(redis, stack.model, job, "PRIORITY", "low") for job in (low, high, high)
        )
        wait_for_chunk(redis, first)
        urgent = submit(redis, stack.model, high, "PRIORITY", "high")
        judge(tiny_folder, high, result(redis, urgent))
        assert (fcall(redis, "status", first), queued(stack)) == ("running", 2)
        judge(tiny_folder, low, result(redis, first))
        assert total(port, "preemptions_total") == 1


@pytest.fixture(scope="module")
def twenty_slots(tmp_path_factory, tiny_folder):
    """A vLLM that does not say that it runs 20 requests at once."""
    folder = tmp_path_factory.mktemp("stack")
    with (
        StandInServer(folder, tiny_folder, slots=20, step_seconds=0.02) as server,
        Stack(folder, tiny_folder, **server.settings) as stack,
    ):
        yield stack, server


def test_a_worker_finds_how_many_requests_vllm_runs_and_a_high_job_gets_in(twenty_slots):
    stack, server = twenty_slots
    ids = [submit(stack.redis, stack.model, ENDLESS, "PRIORITY", "low") for _ in range(200)]
    wait_until(lambda: sum(bool(published(stack.redis, id)) for id in ids) >= 20)
    wait_until(lambda: stack.worker.presence().max_jobs == server.requests() == 20)
    assert queued(stack) >= 200 - 64
    urgent = submit(stack.redis, stack.model, ENDLESS | {"max_tokens": 5}, "PRIORITY", "high")
    assert result(stack.redis, urgent)["token_ids"] == output_after(5, 5)
    for id in ids:
        assert fcall(stack.redis, "cancel", id) != "done"
        tokens = result(stack.redis, id).get("token_ids", [])
        assert tokens == output_after(5, len(tokens))
    wait_until(lambda: not server.requests())


def test_a_long_mask_is_never_sent_to_vllm_whose_gpu_engine_would_die_of_it(twenty_slots):
    """The stand-in draws what it likes, however it is biased, until it is given a list."""
    stack, server = twenty_slots
    job = {"prompt_token_ids": [5], "regex": "[A-Z][a-zA-Z]*", "max_tokens": 1}
    assert result(stack.redis, submit(stack.redis, stack.model, job))["text"].isupper()
    assert server.process.poll() is None


def test_the_count_of_slots_doubles_then_falls_back_to_what_ran_and_then_creeps():
    slots, counts = Slots(None, tells_load=True), []
    for second in range(9):
        slots.sent(sent := slots.count)
        slots.observe(ServerLoad(max(sent - 40, 0), 0, second), sent, min(sent, 40), second)
        counts.append(slots.count)
    assert counts == [16, 32, 64, 64, 40, 40, 45, 45, 40]


def test_short_jobs_may_wait_in_the_server_since_its_steps_would_otherwise_be_empty():
    slots = Slots(256, tells_load=True)
    for second in range(3):  # Each step takes 30 one-token jobs, and ends them.
        for _ in range(30):
            slots.ended()
        slots.observe(ServerLoad(slots.count - 30, 0, second), slots.count, 30, second)
    assert slots.count == 60


def test_a_report_from_before_the_servers_last_step_changes_nothing():
    slots = Slots(None, tells_load=True)
    for second in range(5):
        slots.sent(slots.count)
        slots.observe(ServerLoad(0, 0, steps=7), slots.count, 0, second)
    assert slots.count == 16
