"""`tokenspool worker`, when it cannot start."""

import socket
import subprocess
import sys

import pytest

from support.stack import WORKER, clean_environment, free_port


def refusal(*flags, command=WORKER, **variables):
    """The one line with which the command gives up."""
    environment = clean_environment(**variables)
    done = subprocess.run(
        [*command, *map(str, flags)], env=environment, capture_output=True, text=True, timeout=240
    )
    lines = [line for line in done.stderr.splitlines(True) if " INFO loading " not in line]
    assert (done.returncode, done.stdout, len(lines)) == (2, "", 1), done.stderr
    return lines[0]


def test_an_unreachable_redis_is_named_without_its_password():
    port = free_port()
    line = refusal(TOKENSPOOL_MODEL="m", TOKENSPOOL_REDIS=f"redis://:secret@127.0.0.1:{port}")
    assert f"cannot reach Redis at redis://:***@127.0.0.1:{port}" in line


@pytest.mark.parametrize("url", ["127.0.0.1:1", "redis://:secret/x@127.0.0.1:1"])
def test_a_malformed_url_is_refused_without_its_password(url):
    line = refusal("--model", "m", "--redis", url)
    assert "is not a Redis URL such as redis://" in line
    assert "secret" not in line


def test_a_missing_model_is_named(server, tmp_path):
    assert "no-model" in refusal("--model", tmp_path / "no-model", "--redis", server.url)


def test_a_metrics_port_in_use_is_named(server):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = refusal("--model", "m", "--redis", server.url, "--metrics-port", port)
    assert f"cannot serve metrics on 127.0.0.1:{port}" in line


def test_without_the_worker_extra_the_command_says_what_to_install():
    program = (
        "import sys; sys.modules.update(celery=None, kombu=None, torch=None);"
        "from tokenspool.__main__ import main; main()"
    )
    line = refusal("worker", "--model", "m", command=(sys.executable, "-c", program))
    assert "tokenspool[worker]" in line
