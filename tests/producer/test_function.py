"""`tokenspool.run`."""

import asyncio
import datetime
import functools
import subprocess
import sys
from pathlib import Path

import numpy
import pandas
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel

import tokenspool
from support import standin
from support.stack import clean_environment, wait_until
from tests.producer.support import job_ids, read_rows, write_rows

ROWS = [{"prompt": "a", "seed": n, "max_tokens": 2} for n in range(5)]
TEXTS = [standin.text(n, 2) for n in range(5)]


@pytest.fixture
def run(cli, fast_stack):
    return functools.partial(tokenspool.run, redis=fast_stack.url, model="fast")


def saved(rows):
    write_rows("jobs.jsonl", rows)
    return Path("jobs.jsonl")


INPUTS = {
    "path": saved,
    "generator": iter,
    "jobs": lambda rows: [tokenspool.Job(**row) for row in rows],
    "numpy": lambda rows: [row | {"seed": numpy.int64(row["seed"])} for row in rows],
    "pandas": pandas.DataFrame,
    "pandas with mixed objects": lambda rows: pandas.DataFrame(rows).assign(
        meta=[1, "a", pandas.NA, pandas.NaT, numpy.nan]
    ),
    "polars": polars.DataFrame,
    "arrow": pa.Table.from_pylist,
}


@pytest.mark.parametrize("kind", INPUTS)
def test_any_kind_of_rows_gives_the_command_s_results(run, kind):
    results = list(run(INPUTS[kind](ROWS), "out.jsonl"))
    assert [(row["id"], row["text"]) for row in results] == list(enumerate(TEXTS, 1))
    assert results == read_rows("out.jsonl")


def test_the_function_and_the_command_resume_each_other_s_runs(run, cli):
    unseeded = saved([{"prompt": "a"}] * 3)
    first = list(run(unseeded, "out.jsonl", max_tokens=3, temperature=0.5))
    flags = "--model", "fast", "--max-tokens", 3, "--temperature", 0.5
    assert "3 were in the journal" in cli("run", unseeded, "-o", "out.jsonl", *flags).stderr
    assert list(run(unseeded, "out.jsonl", max_tokens=3, temperature=0.5)) == first


def test_a_frame_comes_back_with_its_index_and_types_after_the_last_result(run):
    frame = pandas.DataFrame(
        {
            "q": pandas.Categorical(["a", "b"]),
            "n": pandas.array([1, None], "Int64"),
            "at": pandas.to_datetime([1, 2], utc=True),
        },
        pandas.Index(["007", "008"], name="key"),
    )
    results = run(frame, "out.parquet", template="{q}", max_tokens=1)
    assert [next(results)["meta"]["key"] for _ in range(2)] == ["007", "008"]
    pandas.testing.assert_frame_equal(pandas.read_parquet("out.parquet")[frame.columns], frame)


def test_a_missing_value_or_a_row_that_is_no_dict_fails_alone(run):
    cells = [numpy.nan, pandas.NA, pandas.NaT, b"\xff", "\ud83d", datetime.date(2024, 1, 2)]
    *bad, good = run(["text", *({"q": cell} for cell in cells)], template="{q}")
    assert [row["error"]["code"] for row in bad] == ["invalid_job"] * 6
    assert ("error" in good, good["meta"]) == (False, {"q": "2024-01-02"})


def test_a_pydantic_class_types_the_parsed_column(cli, tiny_stack):
    class Verdict(BaseModel):
        spam: bool

    fleet = {"redis": tiny_stack.url, "model": "tiny"}
    [row] = tokenspool.run([{"prompt": "a"}], "out.parquet", json_schema=Verdict, **fleet)
    assert Verdict.model_validate_json(row["text"]).model_dump() == row["parsed"]
    assert pq.read_schema("out.parquet").field("parsed").type == pa.struct({"spam": pa.bool_()})


def test_it_works_inside_a_running_loop_and_draws_a_notebook_s_bar(run, capsys, monkeypatch):
    async def cell(**options):
        return [row["text"] for row in run(ROWS, **options)]

    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    assert asyncio.run(cell()) == TEXTS
    shown = capsys.readouterr().err
    assert "\r[                    ] 0/5 rows" in shown
    assert "\r5 of 5 rows succeeded" in shown
    assert (asyncio.run(cell(progress=False)), capsys.readouterr().err) == (TEXTS, "")


def test_results_come_while_later_rows_run_and_leaving_the_loop_stops_the_run(
    cli, server, start_worker
):
    start_worker(server)
    run = functools.partial(tokenspool.run, redis=server.url, model="fast")
    rows = [{"prompt": "a"}, {"prompt": "mute"}]
    for _ in run(rows):
        break
    assert not job_ids(server.redis)

    for first in run(rows, "out.parquet"):  # noqa: B007
        break
    assert not Path("out.parquet").exists()
    [waiting] = wait_until(lambda: job_ids(server.redis))
    with tokenspool.Client(server.url) as client:
        client.job(waiting).cancel()
    again, cancelled = run(rows, "out.parquet")
    assert (again, cancelled["error"]["code"]) == (first, "cancelled")


def test_a_run_that_nobody_iterates_over_says_so(run):
    with pytest.warns(RuntimeWarning, match="ran nothing"):
        run(ROWS, "out.jsonl")


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (ROWS, {"max_new_tokens": 1}, 'did you mean "max_tokens"'),
        (ROWS, {"temperature": -1}, '"temperature"'),
        (ROWS, {"temperature": numpy.nan}, '"temperature"'),
        (ROWS, {"dtype": "int3"}, '"dtype"'),
        (ROWS, {"prompt": "a"}, "template="),
        (ROWS, {"n": 0}, "n is from 1"),
        (ROWS, {"template": "{q}"}, "the columns are 'prompt', 'seed'"),
        (ROWS, {"redis": "localhost:1"}, "is not a Redis URL"),
        (ROWS[0], {}, "not dict"),
        (pandas.DataFrame([[1, 2]], columns=["q", "q"]), {}, "two columns are named 'q'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_argument_is_refused_by_name(run, rows, options, cause):
    with pytest.raises(tokenspool.SetupError, match=cause):
        list(run(rows, **options))


def test_without_pyarrow_a_frame_still_becomes_a_csv_and_an_open_run_ends_with_its_process(
    cli, fast_stack
):
    Path("pyarrow.py").write_text("raise ImportError")
    script = f"""
import polars, tokenspool
list(tokenspool.run(polars.DataFrame({ROWS}), "out.csv"))
left_open = tokenspool.run([{{"prompt": "a"}}, {{"prompt": "mute"}}])
next(left_open)
list(tokenspool.run({ROWS}, "out.parquet"))
"""
    before = job_ids(fast_stack.redis)
    environment = clean_environment(TOKENSPOOL_REDIS=fast_stack.url, TOKENSPOOL_MODEL="fast")
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.stderr.endswith('needs the "parquet" extra (pyarrow)\n')
    assert list(pandas.read_csv("out.csv", dtype=str)["text"]) == TEXTS
    assert job_ids(fast_stack.redis) <= before
