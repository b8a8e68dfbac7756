"""Starting a worker on a server: its flags, what it refuses, and a server of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.checkpoints import SMOL, tiny_model
from support.judge import judge
from support.plain import result, submit
from support.scraping import fetch
from support.servers.gguf_file import write_gguf
from support.servers.real import LlamaServer
from support.servers.standin import StandInServer, output_after
from support.stack import ROOT, Worker, clean_environment, free_port, is_alive, wait_until
from tokenspool import SetupError, local
from tokenspool.schemas.settings import EngineSettings
from tokenspool.worker.loading.remote import load_remote
from tokenspool.worker.models.files.hub import folder_of

JOB = {"prompt": "Hello", "max_tokens": 5, "logprobs": True, "include": ["token_ids"]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engine_url": "http://localhost:1"}, "needs --engine vllm or"),
        ({"engine": "llama.cpp"}, "needs --engine-url, or --engine-command"),
        ({"engine": "vllm", "engine_url": "localhost:8000"}, "must be a URL such as"),
        ({"engine": "vllm", "engine_url": "http://me:secret@localhost"}, "cannot hold a password"),
        ({"engine": "vllm", "engine_command": "vllm serve {model}"}, "needs {port}"),
        ({"engine": "vllm", "engine_command": "vllm 'serve {port}"}, "No closing quotation"),
        ({"engine": "vllm", "engine_command": "x {port}", "engine_url": "http://x"}, "not both"),
        ({"engine": "vllm", "exact": True}, "--exact is for our own engine"),
        ({"engine": "vllm", "engine_url": "http://x", "dtype": "float32"}, "--dtype cannot reach"),
    ],
)
def test_flags_that_cannot_be_followed_are_refused(settings, message):
    with pytest.raises(SetupError, match=message) as refusal:
        local(SMOL, **settings)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/"])
def test_a_url_may_be_pasted_from_an_openai_client(ending):
    settings = EngineSettings(engine="vllm", engine_url=f"https://localhost/qwen{ending}")
    assert settings.engine_url == "https://localhost/qwen"


@pytest.fixture(scope="module")
def llama(tmp_path_factory, tiny_gguf):
    with LlamaServer(tmp_path_factory.mktemp("llama"), tiny_gguf, *LlamaServer.EXACT) as server:
        yield server


def refusal(model, **settings):
    with pytest.raises(SetupError) as raised:
        load_remote(
            str(model),
            folder_of(str(model), None, False),
            "name",
            EngineSettings(**settings),
            None,
            2,
        )
    return str(raised.value)


def test_a_llama_cpp_with_another_model_is_refused(llama):
    with pytest.raises(SetupError, match=r"serves 'tiny\.gguf', with a hidden size of 64"):
        local(SMOL, **llama.settings)


def test_a_context_that_the_server_lacks_is_refused(llama, tiny_folder):
    assert "more than the 512 tokens" in refusal(tiny_folder, context=513, **llama.settings)


def test_a_server_with_two_tokens_swapped_is_refused(llama, tiny_folder, tmp_path):
    shutil.copytree(tiny_folder, tmp_path, dirs_exist_ok=True)
    described = json.loads((tmp_path / "tokenizer.json").read_text())
    ids = described["model"]["vocab"]
    ids["ĠParis"], ids["ĠLondon"] = ids["ĠLondon"], ids["ĠParis"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(described))
    assert "has another tokenizer" in refusal(tmp_path, **llama.settings)


def test_a_vllm_with_another_model_is_refused_and_so_is_the_wrong_engine(tiny_folder, tmp_path):
    with StandInServer(tmp_path, tiny_folder) as server:
        assert f"not {SMOL!r}; if they are the same" in refusal(SMOL, **server.settings)
        wrong = server.settings | {"engine": "llama.cpp"}
        assert "status 404; check --engine" in refusal(tiny_folder, **wrong)


def test_a_url_where_nothing_listens_is_given_up_after_the_step_timeout(tiny_folder):
    url = f"http://127.0.0.1:{free_port()}"
    assert f"{url} cannot be reached" in refusal(tiny_folder, engine="vllm", engine_url=url)


def test_a_command_that_fails_is_reported_with_its_last_error(tiny_folder):
    command = "llama-server --model /no/such.gguf --port {port}"
    message = refusal(tiny_folder, engine="llama.cpp", engine_command=command)
    assert "exited with status 1" in message
    assert "model" in message.partition("status 1")[2]


def test_its_own_server_is_given_up_if_it_listens_and_cannot_generate(tiny_folder):
    hung = (
        f"{sys.executable} -m support.servers.standin {{model}} --port {{port}} --step-seconds 99"
    )
    assert "not generated a token in 2 s" in refusal(
        tiny_folder, engine="vllm", engine_command=hung
    )


def test_a_worker_outlasts_a_wrong_server_and_takes_on_new_weights(server, tiny_folder, tmp_path):
    gguf = write_gguf(tiny_folder, tmp_path / "model.gguf")
    with (
        LlamaServer(tmp_path, gguf, *LlamaServer.EXACT) as llama,
        Worker(server, tiny_folder, **llama.settings) as worker,
    ):
        before = worker.presence().fingerprint

        def serve_instead(**shape):
            llama.stop()
            model = tiny_model(tmp_path / "-".join(shape), **shape)
            write_gguf(model, gguf)
            llama.start()
            return model

        serve_instead(hidden_size=32)
        id = submit(server.redis, worker.model, JOB)
        worker.wait_until(lambda: "hidden size of 32" in worker.log())
        deeper = serve_instead(num_hidden_layers=3)
        judge(deeper, JOB, result(server.redis, id))
        worker.wait_until(lambda: worker.presence().fingerprint != before)


def descendants(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(each) for task in tasks for each in task.read_text().split()]
    return [each for child in children for each in (child, *descendants(child))]


def test_its_own_server_is_locked_restarted_and_ends_with_a_killed_worker(
    server, tiny_folder, tiny_gguf
):
    # The shell stands for a server that has processes of its own.
    own = f"llama-server -m {tiny_gguf} -t 1 {' '.join(LlamaServer.EXACT)} --port {{port}}"
    settings = {"engine": "llama.cpp", "engine_command": f"sh -c '{own}; exit $?'"}
    with Worker(server, tiny_folder, **settings) as worker:
        *_, first = descendants(worker.process.pid)
        port = Path(f"/proc/{first}/cmdline").read_text().split("\0")[-2]
        assert fetch(port, "/slots")[0] == 401
        os.kill(first, signal.SIGKILL)
        judge(tiny_folder, JOB, result(server.redis, submit(server.redis, worker.model, JOB)))
        family = descendants(worker.process.pid)
        assert len(family) == 4  # The engine process, the guard, the shell and the server.
    wait_until(lambda: not any(map(is_alive, family)))


def test_run_starts_vllm_serve_with_our_flags_and_needs_no_torch_and_no_weights(
    tiny_folder, tmp_path
):
    model = shutil.copytree(tiny_folder, tmp_path / "a model; exit")
    (model / "model.safetensors").unlink()
    (tmp_path / "vllm").write_text(
        f'#!/bin/sh\nprintf "%s\\n" "$@" > {tmp_path}/words; shift\n'
        f'PYTHONPATH= exec {sys.executable} -m support.servers.standin "$@"\n'
    )
    (tmp_path / "vllm").chmod(0o755)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    (tmp_path / "jobs.jsonl").write_text(json.dumps(JOB | {"logprobs": False}))
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    command = [sys.executable, "-m", "tokenspool", "run", tmp_path / "jobs.jsonl", "--model", model]
    command += "--engine", "vllm", "--dtype", "float32", "--tensor-parallel", "2"
    environment = clean_environment(PATH=path, PYTHONPATH=str(tmp_path))
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (0, 1), done.stderr
    assert json.loads(done.stdout)["token_ids"] == output_after(19556, 5)
    words = (tmp_path / "words").read_text().splitlines()
    assert words[:4] == ["serve", str(model), "--host", "127.0.0.1"]
    assert words[-2:] == ["--dtype=float32", "--tensor-parallel-size=2"]
