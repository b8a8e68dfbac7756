"""The private stack, which must never outlive its user."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tokenspool
from support.stack import clean_environment, is_alive, wait_until
from tests.producer.support import read_rows, spawn, write_rows

# The thread that starts the stack ends, and a forked child outlives the process.
IN_A_THREAD = """
import os, sys, threading, tokenspool
clients = []
start = lambda: clients.append(tokenspool.local(sys.argv[1], dtype="float32", threads=1))
starter = threading.Thread(target=start)
starter.start()
starter.join()
if os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
job = tokenspool.Job(prompt="Hi", max_tokens=2, include=["model"])
print(clients[0].submit(job).result().model.dtype, flush=True)
sys.stdin.read()
"""


def stack_processes(owner):
    """The descendants of `owner` that are in another session, with their command lines."""
    found, parents = {}, [owner]
    while parents:
        for children in Path(f"/proc/{parents.pop()}/task").glob("*/children"):
            for pid in map(int, children.read_text().split()):
                parents.append(pid)
                if os.getsid(pid) != os.getsid(owner):
                    found[pid] = Path(f"/proc/{pid}/cmdline").read_text()
    return found


def sockets(folder):
    return list(folder.glob("tokenspool-*/redis.sock"))


@pytest.fixture
def temporary(tmp_path_factory):
    """A folder whose path is short enough to hold a socket."""
    return tmp_path_factory.mktemp("t")


def test_run_starts_a_stack_and_leaves_nothing_behind(tmp_path, temporary, tiny_folder):
    write_rows(tmp_path / "jobs.jsonl", [{"prompt": "Hi", "max_tokens": 2, "include": ["model"]}])
    (tmp_path / "torch.py").write_text("raise SystemExit('a file of the user was imported')")
    arguments = "jobs.jsonl", "-o", "out.jsonl", "--model", tiny_folder, "--dtype", "bfloat16"
    process = spawn("run", *arguments, cwd=tmp_path, env={"TMPDIR": str(temporary)})
    wait_until(lambda: sockets(temporary))
    assert sockets(temporary)[0].parent.stat().st_mode & 0o077 == 0
    started = wait_until(lambda: len(found := stack_processes(process.pid)) >= 4 and found)
    _, stderr = process.communicate(timeout=300)
    assert process.returncode == 0, stderr
    assert read_rows(tmp_path / "out.jsonl")[0]["model"]["dtype"] == "bfloat16"
    assert not list(temporary.glob("tokenspool-*"))
    assert wait_until(lambda: not any(map(is_alive, started)))


def test_local_outlives_the_thread_that_started_it_but_not_a_sigkill(temporary, tiny_folder):
    with subprocess.Popen(
        [sys.executable, "-c", IN_A_THREAD, tiny_folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=clean_environment(TMPDIR=str(temporary)),
    ) as process:
        assert process.stdout.readline() == b"float32\n"
        started = stack_processes(process.pid)
        assert len(started) >= 4  # The keeper, Redis, the worker and its engine.
        process.kill()
        assert wait_until(lambda: not any(map(is_alive, started)))
        assert not list(temporary.glob("tokenspool-*"))


def test_local_is_gone_after_its_block(tiny_folder, temporary, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    with tokenspool.local(model=tiny_folder, threads=1) as client:
        assert client.submit({"prompt": "Hi", "max_tokens": 1}).result().completion_tokens == 1
        assert sockets(temporary)
    assert not list(temporary.glob("tokenspool-*"))
    with pytest.raises(tokenspool.RedisUnreachable):
        client.overview()


def test_a_worker_that_is_killed_ends_the_command_with_one_line(tiny_folder):
    process = spawn("generate", "Hi", "--model", tiny_folder)

    def workers():
        started = stack_processes(process.pid).items()
        return [pid for pid, line in started if line.endswith("tokenspool\0worker\0")]

    os.kill(wait_until(workers)[0], signal.SIGKILL)
    _, stderr = process.communicate(timeout=120)
    assert (process.returncode, stderr.count("\n")) == (2, 1)
    assert "worker was killed" in stderr


def test_a_missing_model_gets_one_line_and_status_2(cli, tmp_path):
    write_rows("jobs.jsonl", [{"prompt": "Hi"}])
    outcome = cli("run", "jobs.jsonl", "-o", "out.jsonl", "--model", tmp_path / "no-such-model")
    assert (outcome.status, outcome.stderr.count("\n")) == (2, 1)
    assert "no-such-model" in outcome.stderr
    assert os.listdir() == ["jobs.jsonl"]


def test_without_a_server_on_the_path_the_error_says_how_to_install_one(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(tokenspool.SetupError, match="apt install"):
        tokenspool.local("model")


def test_local_refuses_an_unknown_setting_by_name():
    with pytest.raises(tokenspool.SetupError, match="dtyp"):
        tokenspool.local("model", dtyp="x")
