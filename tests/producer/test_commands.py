"""`generate`, `status`, `tail` and `cancel`."""

import os
import pty
import signal
import time
import tomllib

import pytest

from support import standin
from support.stack import ROOT, wait_until
from tests.producer.support import job_ids, queued, spawn
from tokenspool import Client, Job
from tokenspool.schemas import ledger


def test_generate_prints_the_text_and_leaves_nothing_in_redis(cli, fast_stack):
    before = job_ids(fast_stack.redis)
    fleet = "--redis", fast_stack.url, "--model", "fast"
    outcome = cli("generate", "Hi", *fleet, "--seed", 3, "--max-tokens", 5)
    assert (outcome.status, outcome.stdout, outcome.stderr) == (0, standin.text(3, 5) + "\n", "")
    assert job_ids(fast_stack.redis) == before


def test_generate_prints_json_when_asked_for_more_than_text_and_reports_a_failure(cli, tiny_stack):
    fleet = "--redis", tiny_stack.url, "--model", tiny_stack.model
    chunks = cli("generate", "Hi", *fleet, "--logprobs", "--max-tokens", 3, "--ignore-eos").lines
    assert sum(len(chunk.get("logprobs", ())) for chunk in chunks) == 3
    outcome = cli("generate", "word " * 3000, *fleet)
    assert (outcome.status, "prompt_too_long" in outcome.stderr) == (1, True)


def test_escapes_in_a_job_s_text_cannot_command_the_terminal(tiny_stack):
    screen, terminal = pty.openpty()
    fleet = "--redis", tiny_stack.url, "--model", tiny_stack.model
    process = spawn("generate", "\x1b[2J", *fleet, "--echo", "--max-tokens", 0, stdout=terminal)
    process.communicate(timeout=120)
    assert os.read(screen, 4096) == b"\\x1b[2J\r\n"
    os.close(screen)
    os.close(terminal)


def test_ctrl_c_cancels_generate_s_job(server):
    process = spawn("generate", "Hi", "--redis", server.url, "--model", "fast")
    assert "no worker serves 'fast'" in process.stderr.readline()
    wait_until(lambda: queued(server) == 1)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=120)
    assert (process.returncode, job_ids(server.redis)) == (130, set())


def test_ctrl_c_cancels_a_job_whose_submit_is_still_unanswered(server):
    server.overview()  # Loading the ledger is a write too.
    server.redis.client_pause(120_000, all=False)
    process = spawn("generate", "Hi", "--redis", server.url, "--model", "fast")
    assert "no worker serves 'fast'" in process.stderr.readline()
    wait_until(lambda: server.redis.info("clients")["blocked_clients"])
    process.send_signal(signal.SIGINT)
    server.redis.client_unpause()
    process.communicate(timeout=120)
    assert (process.returncode, job_ids(server.redis)) == (130, set())


def test_status_shows_queues_workers_and_single_jobs(cli, server, start_worker, monkeypatch):
    monkeypatch.setenv("TOKENSPOOL_REDIS", server.url)
    assert cli("status").stdout == "no workers and no jobs\n"
    start_worker(server, max_jobs=7)
    with Client(server.url) as client:
        client.submit(Job(prompt="a"), id="waiting", model="[red]\x9b", priority="high")
    shown = cli("status").stdout
    assert "[red]\\x9b\n  queued   1 (1 high)" in shown
    assert "no worker serves it" in shown
    assert "0/7 jobs" in shown
    [report] = cli("status", "--json").lines
    assert [(each["model"], len(each["workers"])) for each in report["models"]] == [
        ("[red]\x9b", 0),
        ("fast", 1),
    ]
    assert cli("status", "waiting").stdout == "queued\n"
    assert cli("status", "other", "--json").lines == [{"id": "other", "status": "unknown"}]


def test_status_ends_overdue_jobs_that_have_no_worker_and_does_not_count_them(cli, server):
    ledger.load(server.redis)
    calls = [ledger.submit("m", str(id), b"", notify="n", expires=0.001) for id in range(1500)]
    ledger.execute(server.redis, calls)
    time.sleep(0.002)
    assert cli("status", "--redis", server.url).stdout == "no workers and no jobs\n"
    assert server.redis.xlen("tokenspool:done:n") == 1500


def test_tail_follows_a_job_and_cancel_ends_one(cli, fast_stack, monkeypatch):
    monkeypatch.setenv("TOKENSPOOL_REDIS", fast_stack.url)
    with Client(fast_stack.url, "fast") as client:
        id = client.submit(Job(prompt="a", seed=2, max_tokens=20)).id
        waiting = client.submit(Job(prompt="a"), model="unserved").id
    assert cli("tail", id).stdout == standin.text(2, 20) + "\n"
    assert [chunk["seq"] for chunk in cli("tail", id, "--after", 18, "--json").lines] == [19, 20]
    assert cli("cancel", id).stdout == "already done\n"
    assert cli("cancel", waiting).stdout == "cancelled; it was queued\n"
    outcome = cli("tail", waiting)
    assert (outcome.status, outcome.stderr) == (1, "the job was cancelled\n")


@pytest.mark.parametrize("command", ["tail", "cancel"])
def test_an_unknown_id_gets_one_line_and_status_2(cli, fast_stack, command):
    outcome = cli(command, "never", "--redis", fast_stack.url)
    assert (outcome.status, outcome.stderr.count("\n")) == (2, 1)
    assert "job 'never' is unknown" in outcome.stderr


def test_help_lists_every_command(cli):
    listed = {line.split()[0] for line in cli("--help").stdout.splitlines() if line.strip()}
    assert listed >= {"run", "generate", "worker", "status", "tail", "cancel", "serve"}


def test_the_version_is_the_projects(cli):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    outcome = cli("--version")
    assert (outcome.status, outcome.stdout) == (0, f"tokenspool {project['version']}\n")
