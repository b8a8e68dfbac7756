"""What `tokenspool run` makes of flags and rows."""

import json
import math
import os
import pty
import signal
from pathlib import Path

import pytest

from support import standin
from support.stack import free_port, wait_until
from tests.producer.support import job_ids, queued, read_rows, spawn, write_rows
from tokenspool import Client, Job


def first_job(cli, row, *flags):
    write_rows("jobs.jsonl", [row])
    outcome = cli("run", "jobs.jsonl", "--dry-run", *flags)
    assert outcome.status == 0, outcome.stderr
    return outcome.lines[0]


def test_flags_are_defaults_that_a_row_overrides(cli):
    row = {"prompt": "a", "max_tokens": 3, "seed": None}
    flags = "--max-tokens 9 --seed 4 --top-p .5 --logprobs --stop END --stop 1 --include ranks,seed"
    assert first_job(cli, row, *flags.split(), "--logit-bias", '{"5": -1}') == {
        "prompt": "a",
        "max_tokens": 3,
        "seed": 4,
        "top_p": 0.5,
        "logprobs": True,
        "stop": ["END", "1"],
        "include": ["ranks", "seed"],
        "logit_bias": {"5": -1},
    }


def test_a_default_that_a_row_rules_out_is_dropped(cli):
    row = {"prompt": "a", "candidates": ["b"]}
    assert first_job(cli, row, "--max-tokens", 9) == row


def test_chat_and_system_send_the_prompt_as_messages(cli):
    system, user = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi b"}
    flags = "--template", "Hi {a}"
    assert first_job(cli, {"a": "b"}, *flags, "--chat") == {"messages": [user]}
    assert first_job(cli, {"a": "b"}, *flags, "--system", "Be brief.")["messages"] == [system, user]
    own = {"messages": [system, user]}
    assert first_job(cli, own, "--system", "Another") == own


def test_without_a_template_a_table_s_columns_are_job_fields(cli):
    Path("jobs.csv").write_text("id,prompt,Max Tokens,echo,stop,seed\nx,007,5,TRUE,END,\n")
    job = {"prompt": "007", "max_tokens": 5, "echo": True, "stop": ["END"]}
    assert cli("run", "jobs.csv", "--dry-run").lines == [job]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--temperature", "-1"], '"temperature"'),
        (["--max-tokens", "many"], '"max_tokens" should be a number'),
        (["--json-schema", "{"], '"json_schema" should be JSON'),
        (["--candidates", "yes,no"], '["yes", "no"]'),
        (["--encoding", "rot13"], "unknown encoding"),
        (["-o", "out.xlsx"], "name the file .jsonl, .parquet or .csv"),
        (["--prefix", "m_"], "--prefix names a table's columns"),
        (["--json-schema", "@nope.json"], "cannot read nope.json"),
        (["--template", "{a}", "--template-file", "jobs.jsonl"], "not both"),
        (["-o", "no/such/out.jsonl"], "cannot write no/such/out.jsonl"),
        (["--redis", "localhost:1"], "is not a Redis URL"),
    ],
)
def test_a_bad_flag_gets_one_line_and_status_2(cli, flags, cause):
    write_rows("jobs.jsonl", [{"prompt": "a"}])
    outcome = cli("run", "jobs.jsonl", "--model", "never-loaded", *flags)
    assert (outcome.status, outcome.stdout, outcome.stderr.count("\n")) == (2, "", 1)
    assert cause in outcome.stderr


def test_a_missing_file_an_unnamed_model_and_a_dead_redis_each_get_one_line(cli):
    write_rows("jobs.jsonl", [{"prompt": "a"}])
    dead = f"redis://user:hunter2@127.0.0.1:{free_port()}"
    for arguments, cause in [
        (("nope.jsonl", "--model", "m"), "cannot read nope.jsonl: No such file"),
        (("jobs.jsonl",), "--model"),
        (("jobs.jsonl", "--model", "m", "--redis", dead), "cannot reach Redis"),
    ]:
        outcome = cli("run", *arguments)
        assert (outcome.status, outcome.stderr.count("\n")) == (2, 1)
        assert cause in outcome.stderr
        assert "hunter2" not in outcome.stderr


def test_a_dry_run_reports_every_bad_row_and_writes_nothing(cli):
    write_rows("jobs.jsonl", [{"promt": "a"}] * 12 + [{"prompt": "b"}, {"prompt": "c"}])
    outcome = cli("run", "jobs.jsonl", "--dry-run", "-o", "out.jsonl")
    assert (outcome.status, outcome.lines) == (1, [{"prompt": "b"}])
    assert outcome.stderr.count('did you mean "prompt"?') == 12
    assert os.listdir() == ["jobs.jsonl"]


def test_a_result_holds_only_what_was_asked_for_and_what_follows_from_it(run_tiny):
    write_rows(
        "jobs.jsonl",
        [
            {"prompt": "Once upon", "max_tokens": 2},
            {"prompt": "Say", "candidates": [" yes", " no"], "id": "c", "meta": {"k": 1}},
            {"prompt": "One two three", "max_tokens": 0, "prompt_logprobs": True},
            {"prompt": "a", "max_tokens": 1, "include": ["model"]},
        ],
    )
    plain, choice, score, named = run_tiny("jobs.jsonl").lines
    assert set(plain) == {"id", "text", "finish_reason", "prompt_tokens", "completion_tokens"}
    assert (choice["id"], choice["meta"], named["model"]["name"]) == ("c", {"k": 1}, "tiny")
    yes, no = map(math.exp, choice["candidate_logprobs"])
    assert choice["candidate_probs"] == pytest.approx(
        {" yes": yes / (yes + no), " no": no / (yes + no)}
    )
    assert score["perplexity"] == pytest.approx(math.exp(-sum(score["prompt_logprobs"][1:]) / 2))


def test_n_gives_one_line_a_row_with_the_samples_that_the_client_draws(run_tiny, tiny_stack):
    job = {"prompt": "Once", "max_tokens": 4, "seed": 3}
    write_rows("jobs.jsonl", [job])
    [line] = run_tiny("jobs.jsonl", "--n", 3).lines
    with Client(tiny_stack.url, tiny_stack.model) as client:
        texts = [result.text for result in client.sample(Job(**job), 3)]
        assert client.submit(job).result().text == texts[0]
    assert [sample["text"] for sample in line["samples"]] == texts
    assert len(set(texts)) == 3


def test_equal_rows_without_a_seed_are_separate_samples(run_tiny):
    write_rows("jobs.jsonl", [{"prompt": "Once", "max_tokens": 4}] * 5)
    assert len({line["text"] for line in run_tiny("jobs.jsonl").lines}) == 5


def test_openai_batch_lines_are_answered_in_their_format_and_resume(cli, tiny_stack):
    def line(custom_id, **body):
        body = {"model": "tiny", "max_tokens": 2, **body}
        return {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}

    write_rows("batch.jsonl", [line("a", prompt=["x", "y"], n=2), line("b", prompt="w " * 3000)])
    with open("batch.jsonl", "a") as file:
        file.write('{"custom_id": "cut sh\n')
    command = "run", "batch.jsonl", "-o", "out.jsonl", "--redis", tiny_stack.url
    assert cli(*command).status == 1
    good, long, cut = read_rows("out.jsonl")
    assert (good["custom_id"], len(good["response"]["body"]["choices"])) == ("a", 4)
    assert (long["custom_id"], long["response"]["status_code"]) == ("b", 400)
    assert [each["error"]["message"][:7] for each in (long, cut)] == ["line 2:", "line 3:"]
    assert "2 were in the journal" in cli(*command).stderr
    assert read_rows("out.jsonl")[0] == good


def test_rows_wait_at_low_priority_in_a_bounded_window_with_a_warning(
    tmp_path, server, start_worker
):
    write_rows(tmp_path / "jobs.jsonl", [{"prompt": "a", "seed": n} for n in range(40)])
    fleet = "--redis", server.url, "--model", "fast"
    process = spawn("run", tmp_path / "jobs.jsonl", *fleet, "--window", 8)
    assert "no worker serves 'fast'" in process.stderr.readline()
    wait_until(lambda: queued(server) >= 8)
    assert server.overview()["fast"].queued == {"high": 0, "normal": 0, "low": 8}
    start_worker(server)
    stdout, _ = process.communicate(timeout=120)
    texts = [json.loads(line)["text"] for line in stdout.splitlines()]
    assert texts == [standin.text(n, 16) for n in range(40)]
    assert not job_ids(server.redis)
    assert not server.redis.keys("tokenspool:done:*")


def test_a_slow_row_holds_up_no_other_and_finished_rows_leave_redis(tmp_path, server, start_worker):
    start_worker(server)
    write_rows(tmp_path / "jobs.jsonl", [{"prompt": "mute"}] + [{"prompt": "a"}] * 50)
    fleet = "--redis", server.url, "--model", "fast"
    process = spawn("run", "jobs.jsonl", "-o", "out.jsonl", *fleet, "--window", 4, cwd=tmp_path)
    journal = tmp_path / "out.jsonl.journal"
    wait_until(lambda: journal.exists() and journal.read_text().count('"answer"') == 50)
    wait_until(lambda: len(job_ids(server.redis)) == 1)
    with Client(server.url) as client:
        client.job(*job_ids(server.redis)).cancel()
    process.communicate(timeout=120)
    lines = read_rows(tmp_path / "out.jsonl")
    assert (process.returncode, lines[0]["error"]["code"]) == (1, "cancelled")
    assert [line["id"] for line in lines] == list(range(1, 52))


def test_a_full_queue_slows_a_run_and_fails_no_row(cli, server, start_worker):
    start_worker(server, max_queued=3, max_jobs=2)
    write_rows("jobs.jsonl", [{"prompt": "a", "seed": n} for n in range(20)])
    outcome = cli("run", "jobs.jsonl", "--redis", server.url, "--model", "fast")
    assert [line["text"] for line in outcome.lines] == [standin.text(n, 16) for n in range(20)]


def test_a_terminal_gets_a_bar_and_ctrl_c_cancels_what_cannot_be_resumed(tmp_path, server):
    write_rows(tmp_path / "jobs.jsonl", [{"prompt": "a"}] * 3)
    screen, terminal = pty.openpty()
    fleet = "--redis", server.url, "--model", "fast"
    process = spawn("run", tmp_path / "jobs.jsonl", *fleet, stderr=terminal, env={"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    while b"0/3 rows, 0 failed" not in shown:
        shown += os.read(screen, 4096)
    wait_until(lambda: queued(server) == 3)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=120)
    os.close(screen)
    assert (process.returncode, job_ids(server.redis)) == (130, set())
