"""Rows that `run` must not pass off as good, and inputs that must not cost it much."""

import json
import signal
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from support import batches
from support.stack import wait_until
from tests.producer.support import job_ids, queued, spawn, write_rows
from tokenspool import Job
from tokenspool.producer.run.judging import judged

QUESTION = [{"role": "user", "content": "Well?"}]


def schema(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


def test_a_number_that_its_column_cannot_hold_fails_its_row(run_tiny):
    nines = {"prompt": "a", "logit_bias": {"41": 50, "2": 100}}  # The tokens "9" and EOS.
    write_rows("in.jsonl", [nines | {"min_tokens": digits} for digits in (3, 25, 400)])
    assert (
        run_tiny("in.jsonl", "-o", "out.parquet", "--json-schema", '{"type": "integer"}').status
        == 1
    )
    rows = pyarrow.parquet.read_table("out.parquet").to_pylist()
    assert [(row["text"], row["parsed"]) for row in rows[:2]] == [("999", 999), ("9" * 25, None)]
    assert [row["error"] and row["error"]["code"] for row in rows] == [
        None,
        *["invalid_output"] * 2,
    ]


def test_a_number_that_no_float_can_hold_fails_its_row():
    answer = judged(
        Job(prompt="a", json_schema={}), {"text": "[1e999]", "finish_reason": "stop"}, True
    )
    assert (answer["error"]["code"], answer["text"]) == ("invalid_output", "[1e999]")


def test_a_chat_that_is_cut_short_in_thinking_that_it_did_not_ask_for_fails():
    answer = judged(Job(messages=QUESTION), {"text": "", "finish_reason": "length"}, False)
    assert answer["error"]["code"] == "incomplete_output"


def test_an_openai_line_that_is_cut_short_fails_and_keeps_its_text(run_tiny):
    body = {"model": "tiny", "prompt": "a", "regex": "[0-9]{40}", "max_tokens": 5}
    write_rows("in.jsonl", [batches.line("1", **body)])
    outcome = run_tiny("in.jsonl")
    [line] = outcome.lines
    assert (outcome.status, line["error"]["code"]) == (1, "incomplete_output")
    assert batches.text_of(line).isdigit()


def test_the_nulls_with_which_parquet_pads_a_schema_are_no_part_of_it(run_tiny):
    schemas = [schema(a={"type": "boolean"}), schema(b={"enum": ["x"]})]
    rows = [{"prompt": "a", "json_schema": each} for each in schemas]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "in.parquet")
    assert [[*json.loads(line["text"])] for line in run_tiny("in.parquet").lines] == [["a"], ["b"]]


@pytest.mark.parametrize("first", [True, False])
def test_an_endless_line_fails_alone_and_is_never_in_memory(cli, first):
    with open("in.jsonl", "w") as file:
        file.write('{"prompt": "a"}\n' * (not first) + '{"prompt": "')
        file.writelines(["a" * 2**20] * 200)
        file.write('"}\n{"prompt": "b"}\n')
    tracemalloc.start()
    try:
        outcome, peak = cli("run", "in.jsonl", "--dry-run"), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert f"line {2 - first}: it is over the limit of 33,554,432 characters" in outcome.stderr
    assert f"{2 - first} of {3 - first} rows are valid" in outcome.stderr
    assert peak < 150 * 2**20


def test_jobs_of_an_interrupted_run_are_cancelled_only_if_their_rows_have_changed(server, tmp_path):
    write_rows(tmp_path / "in.jsonl", [{"text": str(number)} for number in range(20)])

    def jobs_left_by(template, is_sent):
        flags = "-o", "out.jsonl", "--redis", server.url, "--model", "fast", "--window", 8
        with spawn("run", "in.jsonl", "--template", template, *flags, cwd=tmp_path) as run:
            wait_until(lambda: is_sent(run) and queued(server) == 8)
            run.send_signal(signal.SIGINT)
        return job_ids(server.redis)

    first = jobs_left_by("A {text}", lambda _: True)
    assert jobs_left_by("A {text}", lambda run: "no worker" in run.stderr.readline()) == first
    assert len(jobs_left_by("B {text}", lambda _: not job_ids(server.redis) & first)) == 8
