"""Results as Parquet and CSV, and folders of Parquet as input."""

import csv
import datetime
import decimal
import json
import resource
from pathlib import Path
from typing import Literal

import duckdb
import pandas
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel, Field

from support import standin
from support.replies import tool
from tests.producer.support import read_rows, spawn, write_rows
from tokenspool import Job
from tokenspool.producer.run.judging import judged

RESULT = ["text", "finish_reason", "prompt_tokens", "completion_tokens", "error"]
ONE = ("--max-tokens", 1, "--seed", 1)


@pytest.fixture
def run_fast(cli, fast_stack):
    return lambda *arguments: cli("run", "--redis", fast_stack.url, "--model", "fast", *arguments)


def read_csv(path, **dialect):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, **dialect))


def read_table(path):
    if path.endswith(".parquet"):
        return pq.read_table(path).to_pylist()
    return read_csv(path, delimiter="\t" if path.endswith(".tsv") else ",")


@pytest.mark.parametrize("output", ["out.parquet", "out.csv", "out.tsv"])
def test_a_csv_s_cells_come_back_as_typed_and_then_the_result_s(run_fast, output):
    Path("a.csv").write_text('zip,note\n007,"two\nlines, é"\n1e5,=1+1\ntoo,many,cells\nNA,\n')
    assert run_fast("a.csv", "--template", "{zip}", *ONE, "-o", output).status == 1
    first, second, torn, last = rows = read_table(output)
    assert list(first) == ["zip", "note", *RESULT]
    cells = [(row["zip"], row["note"]) for row in (first, second, last)]
    assert cells == [("007", "two\nlines, é"), ("1e5", "=1+1"), ("NA", "")]
    assert [row["text"] for row in rows] == [standin.text(1, 1)] * 2 + ["", standin.text(1, 1)]
    assert "line 5: the header has 2 cells" in str(torn["error"])
    assert not first["error"]


@pytest.mark.parametrize(
    ("output", "read"), [("out.parquet", pandas.read_parquet), ("out.csv", pandas.read_csv)]
)
def test_an_export_with_no_rows_keeps_its_columns(run_fast, output, read):
    Path("a.csv").write_text("zip,note,,\n")
    assert run_fast("a.csv", "--template", "{zip}", *ONE, "-o", output).status == 0
    assert list(read(output).columns) == ["zip", "note", *RESULT]


def test_parquet_columns_keep_their_types_and_values(run_fast):
    columns = {
        "q": pa.array(["a", "b"] * 50).dictionary_encode(),
        "small": pa.array([1, None] * 50, pa.int8()),
        "at": pa.array(range(100), pa.timestamp("ns", "Asia/Tokyo")),
        "price": pa.array([decimal.Decimal("1.10")] * 100),
        "picture": pa.array([b"\xff"] * 100),
        "nested": pa.array([{"days": [datetime.date(2024, 2, 29)]}] * 100),
    }
    pq.write_table(pa.table(columns), "a.parquet", row_group_size=70)
    assert run_fast("a.parquet", "--template", "{q}", *ONE, "-o", "out.parquet").status == 0
    assert pq.read_table("out.parquet").select(columns).equals(pq.read_table("a.parquet"))


def test_json_columns_get_the_type_that_holds_all_their_values(run_fast):
    early = {"prompt": "a", "id": 7, "meta": {"n": 1, "big": 2**53 + 1, "empty": {}, "tags": []}}
    late = {"prompt": "b", "id": "007", "meta": {"n": 0.5, "big": 0.5, "tags": ["\ud83d"]}}
    write_rows("a.jsonl", [early] * 70 + [late | {"seed": 3}])
    assert run_fast("a.jsonl", "--max-tokens", 1, "-o", "out.parquet").status == 0
    *_, early, late = read_table("out.parquet")
    assert [(row["id"], row["seed"]) for row in (early, late)] == [("7", None), ("007", 3)]
    assert early["meta"] == {"n": 1.0, "big": str(2**53 + 1), "empty": "{}", "tags": []}
    assert late["meta"] == {"n": 0.5, "big": "0.5", "empty": None, "tags": ["\\ud83d"]}


@pytest.mark.parametrize("output", ["out.parquet", "out.csv"])
def test_a_result_column_whose_name_is_taken_gets_another(run_fast, output):
    Path("a.csv").write_text("Text,text_2,error,m_error\na,b,c,d\n")
    inputs = {"Text": "a", "text_2": "b", "error": "c", "m_error": "d"}
    for flags, names in [
        ((), ["text_3", *RESULT[1:-1], "error_2"]),
        (("--prefix", "m_"), [*(f"m_{name}" for name in RESULT[:-1]), "m_error_2"]),
    ]:
        assert run_fast("a.csv", "--template", "{Text}", *ONE, "-o", output, *flags).status == 0
        [row] = read_table(output)
        assert (list(row), row[names[0]]) == ([*inputs, *names], standin.text(1, 1))
        assert row.items() >= inputs.items()


class Place(BaseModel):
    city: Literal["Paris", "Rome"]


class Tree(BaseModel):
    below: list["Tree"] = Field(max_length=0)


class Review(BaseModel):
    stars: int = Field(ge=1, le=5)
    score: Literal[0.5, 1]
    good: bool
    place: Place | None
    pair: tuple[bool, bool]
    either: bool | Literal["no"]
    tree: Tree
    counts: dict[str, int] = Field(max_length=0)


def closed(schema):
    for each in [schema, *schema.get("$defs", {}).values()]:
        each["additionalProperties"] = False
    return json.dumps(schema)


def test_parsed_is_typed_from_the_schema_and_the_next_run_reaches_into_it(run_tiny):
    write_rows("a.jsonl", [{"prompt": "a", "seed": n} for n in range(8)])
    Path("schema.json").write_text(closed(Review.model_json_schema()), "utf-8-sig")
    for output in ("out.parquet", "out.csv", "out.jsonl"):
        outcome = run_tiny("a.jsonl", "--json-schema", "@schema.json", "--parse-json", "-o", output)
        assert outcome.status == 0, outcome.stderr
    [(kind,)] = duckdb.sql("SELECT DISTINCT typeof(parsed) FROM 'out.parquet'").fetchall()
    assert kind == (
        "STRUCT(stars BIGINT, score DOUBLE, good BOOLEAN, place STRUCT(city VARCHAR), "
        "pair BOOLEAN[], either VARCHAR, tree STRUCT(below VARCHAR[]), counts MAP(VARCHAR, BIGINT))"
    )
    written = [json.loads(line["text"]) for line in read_rows("out.jsonl")]
    assert [line["parsed"] for line in read_rows("out.jsonl")] == written
    assert [json.loads(row["parsed"]) for row in read_csv("out.csv")] == written
    typed = [each | {"either": json.dumps(each["either"]), "counts": []} for each in written]
    assert [row["parsed"] for row in read_table("out.parquet")] == typed

    cities = [each["place"] and each["place"]["city"] for each in written]
    assert None in cities
    assert any(cities)
    Path("next.txt").write_bytes(b"In\r\n{parsed.place.city}\r\n\r\n")
    for output in ("out.parquet", "out.csv", "out.jsonl"):
        lines = run_tiny(output, "--template-file", "next.txt", "--echo", *ONE).lines
        assert [line.get("prompt") for line in lines] == [c and f"In\n{c}" for c in cities]
        assert "column 'parsed.place' is null" in lines[cities.index(None)]["error"]["message"]
        outcome = run_tiny(output, "--template", "{parsed.star}")
        assert (outcome.status, "fields of 'parsed' are 'stars'" in outcome.stderr) == (2, True)


def test_a_column_with_a_dot_in_its_name_wins_over_a_field(cli):
    write_rows("a.jsonl", [{"a": {"b": "field", "c.d": "inner"}, "a.b": "column"}])
    outcome = cli("run", "a.jsonl", "--template", "{a.b} {A.c.d}", "--dry-run")
    assert outcome.lines == [{"prompt": "column inner"}]


def test_a_value_that_its_column_cannot_hold_fails_its_row(run_tiny):
    write_rows("a.jsonl", [{"prompt": "a", "json_schema": {"type": "integer", "minimum": 1}}])
    run_tiny("a.jsonl", *ONE, "-o", "out.parquet")
    journal = Path("out.parquet.journal")
    records = [json.loads(line) for line in journal.read_text().splitlines()]
    for record in records:
        record.get("answer", {}).update(text="9" * 30, finish_reason="stop")
    write_rows(journal, records)
    outcome = run_tiny("a.jsonl", *ONE, "-o", "out.parquet")
    [row] = read_table("out.parquet")
    assert (row["text"], row["parsed"], outcome.status) == ("9" * 30, None, 1)
    assert "cannot hold the output" in outcome.stderr


def test_samples_scores_and_candidates_are_typed_too(run_tiny):
    write_rows("a.jsonl", [{"prompt": "a b", "seed": 1}, {"promt": "a"}])
    flags = "--n", 2, "--max-tokens", 2, "--top-logprobs", 1, "--prompt-logprobs"
    expected = run_tiny("a.jsonl", *flags).lines[0]["samples"][1]
    run_tiny("a.jsonl", *flags, "-o", "samples.parquet")
    good, bad = read_table("samples.parquet")
    assert (list(bad)[-2:], bad["samples"]) == (["samples", "error"], None)
    names = ("id", "piece", "logprob")
    top = [[dict(zip(names, best, strict=True))] for [best] in expected["top_logprobs"]]
    assert good["samples"][1] == expected | {"top_logprobs": top, "error": None}

    write_rows("b.jsonl", [{"prompt": "a", "candidates": [c, " z"]} for c in (" x", " y")])
    expected = [line["candidate_probs"] for line in run_tiny("b.jsonl").lines]
    run_tiny("b.jsonl", "-o", "choices.parquet")
    assert [dict(row["candidate_probs"]) for row in read_table("choices.parquet")] == expected


def test_a_model_s_text_cannot_become_a_formula_even_one_run_later(run_tiny):
    formulas, others = ["=1+1", " @SUM(A1)", "-2+3", "+cmd", "\tx"], ["-5", "a=1"]
    grammars = [f"start: {json.dumps(text)}" for text in formulas + others]
    write_rows("a.jsonl", [{"prompt": "=A1", "grammar": each} for each in grammars])
    safe = ["'" + text for text in formulas] + others
    for output in ("out.csv", "out.parquet"):
        assert run_tiny("a.jsonl", "-o", output).status == 0
    assert [(row["prompt"], row["text"]) for row in read_csv("out.csv")] == [
        ("=A1", t) for t in safe
    ]
    assert [row["text"] for row in read_table("out.parquet")] == formulas + others
    run_tiny("out.parquet", "--template", "{text}", *ONE, "-o", "next.csv")
    assert [row["text"] for row in read_csv("next.csv")] == safe


SHORT, LONG = "a", "b" + " word" * 20
CUT = "--json-schema", json.dumps({"enum": [SHORT, LONG]})


@pytest.mark.parametrize(
    "flags", [("-o", "out.parquet"), ("-o", "out.csv"), ("-o", "out.jsonl", "--parse-json")]
)
def test_a_row_cut_short_fails_and_a_retry_with_more_tokens_redoes_only_those(run_tiny, flags):
    def results():
        return read_rows(flags[1]) if "--parse-json" in flags else read_table(flags[1])

    write_rows("a.jsonl", [{"prompt": "a", "seed": n} for n in range(12)])
    outcome = run_tiny("a.jsonl", *CUT, "--max-tokens", 6, *flags)
    cut = [row for row in results() if row["text"] != json.dumps(SHORT)]
    assert 0 < len(cut) < 12
    assert [row for row in results() if row.get("error")] == cut
    assert all("incomplete_output" in str(row["error"]) and row["text"][:2] == '"b' for row in cut)
    assert outcome.status == 1
    assert f"{len(cut)} have incomplete_output, and --retry-failed with a larger" in outcome.stderr

    outcome = run_tiny("a.jsonl", *CUT, "--max-tokens", 200, "--retry-failed", *flags)
    assert f"{12 - len(cut)} were in the journal; {len(cut)} ran" in outcome.stderr
    assert (outcome.status, sum(LONG in row["parsed"] for row in results())) == (0, len(cut))
    assert "12 were in the journal" in run_tiny("a.jsonl", *CUT, "--max-tokens", 200, *flags).stderr


def test_a_retry_keeps_no_row_whose_job_changed_in_another_way(run_tiny):
    def retry(*flags):
        return run_tiny(
            "a.jsonl", "-o", "out.jsonl", "--regex", "a", "--retry-failed", *flags
        ).stderr

    write_rows("a.jsonl", [{"prompt": "a"}])
    retry("--max-tokens", 8)
    assert "1 ran" in retry("--max-tokens", 7)
    assert "1 ran" in retry("--max-tokens", 9, "--seed", 1)
    assert "1 were in the journal" in retry()


def test_a_row_that_is_cut_short_fails_in_plain_lines_too_and_keeps_its_text(run_tiny):
    write_rows(
        "a.jsonl",
        [
            {"prompt": "a", "json_schema": {"const": LONG}, "max_tokens": 2},
            {"prompt": "a", "json_schema": {"const": LONG}, "stop": "word"},
            {"prompt": "a", "regex": LONG, "max_tokens": 2},
            {"prompt": "a", "regex": SHORT},
            {"prompt": "a", "max_tokens": 2},
        ],
    )
    outcome = run_tiny("a.jsonl")
    assert (outcome.status, "3 have incomplete_output" in outcome.stderr) == (1, True)
    assert all(line["text"] and "parsed" not in line for line in outcome.lines)
    for flags in ((), ("--parse-json",), ("--n", 2)):
        lines = run_tiny("a.jsonl", *flags).lines
        codes = [line.get("error", {}).get("code") for line in lines]
        assert codes == ["incomplete_output"] * 3 + [None] * 2


def test_generate_fails_if_its_constraint_is_cut_short(cli, tiny_stack):
    command = "generate", "a", "--redis", tiny_stack.url, "--model", "tiny", "--regex", LONG
    outcome = cli(*command, "--max-tokens", 2)
    assert (outcome.status, "incomplete_output" in outcome.stderr) == (1, True)
    assert cli(*command).status == 0


@pytest.mark.parametrize(
    ("fields", "output", "fails"),
    [
        ({"tool_choice": "required"}, {"text": "<tool_call>", "tool_calls": []}, True),
        ({"tool_choice": "required"}, {"text": "", "tool_calls": [{"name": "f"}]}, False),
        ({}, {"text": "Well,", "tool_calls": []}, False),
        ({"reasoning": True}, {"text": "", "reasoning": "Hm"}, True),
        ({"reasoning": True}, {"text": "Well,", "reasoning": "Hm"}, False),
    ],
)
def test_a_required_call_or_thinking_that_is_cut_short_fails_its_row(fields, output, fails):
    job = Job(messages=[{"role": "user", "content": "?"}], tools=[tool("f")], **fields)
    assert ("error" in judged(job, output | {"finish_reason": "length"}, parse=False)) == fails


@pytest.mark.parametrize("output", ["out.parquet", "out.csv"])
def test_only_a_run_s_own_table_is_replaced(run_fast, output):
    def run(count):
        write_rows("a.jsonl", [{"prompt": "a"}] * count)
        return run_fast("a.jsonl", "-o", output)

    run(2)
    before = read_table(output)
    assert "2 were in the journal; 1 ran" in run(3).stderr
    assert (run(0).status, read_table(output)[:2]) == (2, before)
    Path(output).write_text("my only copy")
    assert (run(3).status, Path(output).read_text()) == (2, "my only copy")
    Path(output).unlink()
    assert "3 ran" in run(3).stderr


def test_a_disk_that_fills_while_the_table_is_written_leaves_the_last_table(run_fast, fast_stack):
    write_rows("a.jsonl", [{"q": "a"}])
    command = "a.jsonl", "--template", "{q}", "-o", "out.csv"
    run_fast(*command)
    before = Path("out.csv").read_bytes()
    write_rows("a.jsonl", [{"q": "a", "notes": "x" * 20_000}])
    process = spawn(
        *("run", *command, "--model", "fast"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)),
    )
    _, stderr = process.communicate(timeout=120)
    assert (process.returncode, "cannot write out.csv" in stderr) == (2, True)
    assert Path("out.csv").read_bytes() == before
    assert sorted(map(str, Path().iterdir())) == ["a.jsonl", "out.csv", "out.csv.journal"]
    assert "1 were in the journal" in run_fast(*command).stderr


PARTITIONED = {"q": ["a", "b", "c"], "year": [9, 10, 10], "shop": ["007", "a/b é", None]}
WRITERS = {
    "pyarrow": lambda table: pq.write_to_dataset(table, "data", ["year", "shop"]),
    "pandas": lambda table: table.to_pandas().to_parquet("data", partition_cols=["year", "shop"]),
    "polars": lambda table: polars.DataFrame(table).write_parquet(
        "data", partition_by=["year", "shop"]
    ),
    "duckdb": lambda table: duckdb.from_arrow(table).write_parquet(
        "data", partition_by=["year", "shop"]
    ),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_partitioned_folder_is_one_table(run_fast, writer):
    WRITERS[writer](pa.table(PARTITIONED))
    Path("data/_SUCCESS").touch()
    outcome = run_fast("data", "--template", "{q} {year}", *ONE, "-o", "out.parquet")
    assert outcome.status == 0, outcome.stderr
    table = pq.read_table("out.parquet")
    assert table["year"].to_pylist() == [9, 10, 10]
    assert table.sort_by("q").select(PARTITIONED).to_pydict() == PARTITIONED
    assert len(pandas.read_parquet("out.parquet")) == 3


def test_a_folder_s_files_may_differ_in_columns_and_an_error_names_its_file(run_fast):
    Path("data").mkdir()
    pq.write_table(pa.table({"n": pa.array([1], pa.int8())}), "data/part-2")
    pq.write_table(pa.table({"q": ["a"], "n": [1000]}), "data/part-10")
    old, new = run_fast("data", "--template", "{q}", *ONE).lines
    assert old["error"]["message"] == "part-2 row 1: column 'q' is null"
    assert (old["meta"], new["meta"]) == ({"n": 1, "q": None}, {"n": 1000, "q": "a"})


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda: Path("data/b.csv").write_text("q\nb\n"), "cannot read data/b.csv"),
        (
            lambda: pq.write_table(pa.table({"q": [1]}), "data/b.parquet"),
            "b.parquet does not match",
        ),
        (lambda: Path("data/_delta_log").mkdir(), "a Delta table"),
        (lambda: Path("data/a.parquet").unlink(), "no Parquet file"),
        (lambda: Path("out.parquet").symlink_to("data/out.parquet"), "in the input's folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_folder_that_would_be_misread_is_refused(run_fast, spoil, cause):
    Path("data").mkdir()
    pq.write_table(pa.table({"q": ["a"]}), "data/a.parquet")
    spoil()
    outcome = run_fast("data", "--template", "{q}", "-o", "out.parquet")
    assert (outcome.status, outcome.stderr.count("\n"), cause in outcome.stderr) == (2, 1, True)
