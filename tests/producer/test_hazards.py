"""Files that change, vanish or hold awkward cells. No row may run wrong, and no result be lost."""

import datetime
import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import standin
from support.stack import wait_until
from tests.producer.support import queued, read_rows, spawn, write_rows

QUICK = ("--echo", "--max-tokens", 1, "--seed", 1)
LONG_ROWS = [{"prompt": "a", "seed": n, "max_tokens": 1, "meta": "x" * 9000} for n in range(40)]


def run_around(edit, server, start_worker, name="jobs.jsonl"):
    """`edit` happens while the run waits for a worker, with its first rows read."""
    fleet = "--redis", server.url, "--model", "fast", "--window", 4
    process = spawn("run", name, "-o", "out.jsonl", *fleet)
    wait_until(lambda: queued(server) == 4)
    edit()
    start_worker(server)
    _, stderr = process.communicate(timeout=120)
    return process.returncode, stderr


@pytest.mark.parametrize(
    "saved", [LONG_ROWS[:20], LONG_ROWS[::-1]], ids=["shorter", "of the same size"]
)
def test_an_input_that_is_saved_again_stops_the_run(cli, server, start_worker, saved):
    write_rows("jobs.jsonl", LONG_ROWS)
    status, stderr = run_around(lambda: write_rows("jobs.jsonl", saved), server, start_worker)
    assert (status, "jobs.jsonl changed during the run" in stderr) == (2, True)
    texts = [line["text"] for line in read_rows("out.jsonl")]
    assert texts == [standin.text(n, 1) for n in range(len(texts))]

    fleet = "--redis", server.url, "--model", "fast"
    assert cli("run", "jobs.jsonl", "-o", "out.jsonl", *fleet).status == 0
    texts = [line["text"] for line in read_rows("out.jsonl")]
    assert texts == [standin.text(row["seed"], 1) for row in saved]


def test_a_save_that_changes_nothing_is_harmless_but_lost_results_are_reported(
    cli, server, start_worker
):
    def edit():
        write_rows("jobs.jsonl", LONG_ROWS)
        os.unlink("out.jsonl")

    write_rows("jobs.jsonl", LONG_ROWS)
    status, stderr = run_around(edit, server, start_worker)
    assert (status, "out.jsonl was changed during the run" in stderr) == (2, True)
    again = cli("run", "jobs.jsonl", "-o", "out.jsonl", "--model", "fast")
    assert "40 were in the journal" in again.stderr
    assert len(read_rows("out.jsonl")) == 40


@pytest.mark.parametrize(
    ("name", "before", "after", "cause"),
    [
        ("a.jsonl", '{"prompt": "a"}\n', "", "a.jsonl has no rows"),
        ("a.csv", "prompt\na\n", "prompt\n", "a.csv has no rows"),
        ("a.jsonl", '{"prompt": "a"}\n', "<html>\n502\n", "no row of a.jsonl can run (line 1: not"),
    ],
)
def test_an_input_with_nothing_to_run_never_replaces_results(run_tiny, name, before, after, cause):
    Path(name).write_text(before)
    assert run_tiny(name, "-o", "out.jsonl", *QUICK).status == 0
    results = Path("out.jsonl").read_bytes()
    Path(name).write_text(after)
    outcome = run_tiny(name, "-o", "out.jsonl", *QUICK)
    assert (outcome.status, cause in outcome.stderr) == (2, True)
    assert Path("out.jsonl").read_bytes() == results


@pytest.mark.parametrize("pandas", ["with pandas", "without pandas"])
def test_parquet_times_that_python_cannot_hold_are_read_as_text(tmp_path, fast_stack, pandas):
    year_10000 = 253_402_300_800
    nanoseconds = pa.timestamp("ns")
    columns = {
        "whole": (1_000_000_000, nanoseconds, "1970-01-01T00:00:01"),
        "fine": (1, nanoseconds, "1970-01-01T00:00:00.000000001"),
        "zoned": (0, pa.timestamp("ns", "Asia/Tokyo"), "1970-01-01T09:00:00+09:00"),
        "no such zone": (0, pa.timestamp("ms", "Mars/Olympus"), "1970-01-01T00:00:00.000Z"),
        "far": (year_10000 * 1000, pa.timestamp("ms"), "10000-01-01T00:00:00.000"),
        "infinity": (2**63 - 1, pa.timestamp("us"), None),
        "day": (year_10000 // 86_400, pa.date32(), "10000-01-01"),
        "clock": (1, pa.time64("ns"), "00:00:00.000000001"),
        "wait": (1, pa.duration("ns"), "1 ns"),
        "list": ([1, None], pa.list_(nanoseconds), ["1970-01-01T00:00:00.000000001", None]),
        "struct": ({"at": 0}, pa.struct({"at": nanoseconds}), {"at": "1970-01-01T00:00:00"}),
        "map": ([("k", 0)], pa.map_(pa.string(), nanoseconds), [["k", "1970-01-01T00:00:00"]]),
        "text": ("a", pa.string(), "a"),
    }
    table = pa.table({name: pa.array([cell], kind) for name, (cell, kind, _) in columns.items()})
    pq.write_table(table, tmp_path / "a.parquet")
    if pandas == "without pandas":
        (tmp_path / "pandas.py").write_text("raise ImportError")
    fleet = "--redis", fast_stack.url, "--model", "fast"
    process = spawn("run", "a.parquet", "--template", "{text}", *fleet, cwd=tmp_path)
    stdout, stderr = process.communicate(timeout=120)
    assert process.returncode == 0, stderr
    assert json.loads(stdout)["meta"] == {name: text for name, (_, _, text) in columns.items()}


def test_a_far_date_as_spark_writes_it_does_not_wrap_around(cli):
    table = pa.table({"until": [datetime.datetime(9999, 12, 31)]})
    pq.write_table(table, "a.parquet", use_deprecated_int96_timestamps=True)
    outcome = cli("run", "a.parquet", "--template", "{until}", "--dry-run")
    assert outcome.lines == [{"prompt": "9999-12-31T00:00:00"}]


@pytest.mark.parametrize("flags", [("--template", "{prompt}"), ()], ids=["template", "job field"])
@pytest.mark.parametrize("kind", [pa.binary(), pa.string()], ids=str)
def test_parquet_bytes_are_text_if_they_are_utf_8_and_else_fail_their_row(run_tiny, flags, kind):
    cells = pa.array(["café".encode(), b"\xff\xd8"]).view(kind)
    pq.write_table(pa.table({"prompt": cells}), "a.parquet")
    text, picture = run_tiny("a.parquet", *flags, *QUICK).lines
    assert text["prompt"] == "café"
    assert picture["error"]["message"].startswith("row 2: column 'prompt' holds bytes that are not")


def test_bytes_inside_a_cell_are_text_too(cli):
    pq.write_table(pa.table({"tags": [[{"name": b"red"}]]}), "a.parquet")
    outcome = cli("run", "a.parquet", "--template", "{tags}", "--dry-run")
    assert outcome.lines == [{"prompt": '[{"name": "red"}]'}]


def test_nan_and_infinity_never_reach_a_prompt(run_tiny):
    cells = ['"NaN"', "NaN", "-Infinity", "1e999", '[{"a": NaN}]']
    Path("a.jsonl").write_text("".join(f'{{"x": {cell}}}\n' for cell in cells))
    typed, *others = run_tiny("a.jsonl", "--template", "{x}", *QUICK).lines
    assert typed["prompt"] == "NaN"
    causes = [line["error"]["message"].partition(": ")[2] for line in others]
    assert causes == ["column 'x' holds NaN or an infinity"] * 4


@pytest.mark.parametrize("place", ["meta", "id", "a column"])
def test_all_that_a_row_holds_counts_against_the_window(tmp_path, server, place):
    row = {"prompt": "a", place: "x" * 2**20}
    write_rows(tmp_path / "jobs.jsonl", [row] * 70)
    flags = ("--template", "{prompt}") if place == "a column" else ()
    fleet = "--redis", server.url, "--model", "fast"
    with spawn("run", tmp_path / "jobs.jsonl", *fleet, *flags) as process:
        assert "no worker serves" in process.stderr.readline()
        wait_until(lambda: queued(server) >= 63)
        process.kill()
    assert queued(server) == 63  # The 64th would pass 64 MiB.
