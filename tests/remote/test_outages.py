"""A server that is down, slow, full or answers nonsense costs no job."""

import pytest

from support.checkpoints import POISON, SMOL
from support.judge import judge
from support.plain import fcall, published, result, submit, wait_for_chunk
from support.scraping import fetch
from support.servers.proxy import FAULTS, FaultyProxy
from support.servers.real import HAS_VLLM, LlamaServer, VllmServer
from support.servers.standin import output_after
from support.stack import WORKER_PYTHON, Stack, Worker, free_port, wait_until

JOB = {"prompt": "Once upon a time,", "max_tokens": 80, "ignore_eos": True, "logprobs": True}
JOB |= {"include": ["token_ids"]}


@pytest.fixture(scope="module", params=["llama.cpp", *["vllm"] * HAS_VLLM])
def stack(request, tmp_path_factory, tiny_folder, tiny_gguf):
    folder, port = tmp_path_factory.mktemp("stack"), free_port()
    if request.param == "vllm":
        model, timeout, server = SMOL, 30, VllmServer(folder, SMOL)
    else:
        model, timeout, server = tiny_folder, 3, LlamaServer(folder, tiny_gguf, *LlamaServer.EXACT)
    settings = {"step_timeout": timeout, "metrics_port": port, "max_attempts": 1}
    with (
        server,
        FaultyProxy(server) as proxy,
        Stack(folder, model, **proxy.settings, **settings) as stack,
    ):
        stack.proxy, stack.folder, stack.port = proxy, model, port
        yield stack


@pytest.mark.parametrize("fault", FAULTS)
def test_jobs_go_back_to_the_queue_and_end_rightly_once_the_server_is_well(stack, fault):
    redis, proxy = stack.redis, stack.proxy
    started = submit(redis, stack.model, JOB)
    wait_for_chunk(redis, started)
    proxy.fault = fault
    try:
        later = [submit(redis, stack.model, JOB | {"max_tokens": count}) for count in (1, 5)]
        wait_until(lambda: not (stack.worker.presence().ready or stack.worker.presence().running))
        wait_until(lambda: fetch(stack.port, "/health")[0] == 503)
        if fault != "silence":  # It keeps testing the server, and gives it no job meanwhile.
            tested = proxy.completions
            wait_until(lambda: proxy.completions >= tested + 3)
            assert not stack.worker.presence().ready
        assert fcall(redis, "status", later[-1]) != "done"
    finally:
        proxy.fault = None
    for id, count in zip([started, *later], (80, 1, 5), strict=True):
        judge(stack.folder, JOB | {"max_tokens": count}, result(redis, id))
    assert "Once upon" not in stack.worker.log()
    assert "Traceback" not in stack.worker.log()


def test_slots_that_overflow_a_shared_kv_cache_take_turns(server, tmp_path, tiny_folder, tiny_gguf):
    """Each of four slots may use all 256 cells, and llama.cpp fails them all if those run out."""
    options = *LlamaServer.EXACT, "--kv-unified"
    with (
        LlamaServer(tmp_path, tiny_gguf, *options, slots=4, context=64) as llama,
        Worker(server, tiny_folder, **llama.settings) as worker,
    ):
        jobs = [
            JOB
            | {"prompt": f"Job {number}:", "max_tokens": 200, "logprobs": False, "temperature": 0}
            for number in range(6)
        ]
        with worker.paused():
            ids = [submit(server.redis, worker.model, job) for job in jobs]
        for id, job in zip(ids, jobs, strict=True):
            judge(tiny_folder, job, result(server.redis, id))
        wait_until(lambda: worker.presence().max_jobs < 4)


def test_a_job_that_kills_the_server_fails_alone(server, tiny_folder):
    command = f"{WORKER_PYTHON} -m support.servers.standin {{model}} --port {{port}}"
    settings = {"engine": "vllm", "engine_command": f"{command} --step-seconds 0.01"}
    with Worker(server, tiny_folder, max_attempts=1, **settings) as worker:
        fields = {"max_tokens": 100, "include": ["token_ids"]}
        others = {
            token: submit(server.redis, worker.model, fields | {"prompt_token_ids": [token]})
            for token in (5, 6, 7)
        }
        wait_until(lambda: all(published(server.redis, id) for id in others.values()))
        culprit = submit(server.redis, worker.model, fields | {"prompt_token_ids": [POISON]})
        assert result(server.redis, culprit)["error"]["code"] == "too_many_attempts"
        for token, id in others.items():
            assert result(server.redis, id)["token_ids"] == output_after(token, 100)
        assert "exited with status 1" in worker.log()
