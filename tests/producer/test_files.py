"""Files as people really save them. Prompts come back by `--echo`, through a real worker."""

import csv
import gzip
import io
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.producer.support import spawn, write_rows
from tokenspool.producer.run.job_builder import JobBuilder
from tokenspool.producer.run.readers.source import Source, Spelling
from tokenspool.producer.run.template import Template

TEXTS = ["Café, s'il vous plaît", 'a "quoted"; word', "two\nlines", "한글 🦜"]
ROWS = [{"prompt": text} for text in TEXTS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
QUICK = ("--echo", "--max-tokens", 2, "--seed", 1)


def table(delimiter=",", header=("n", "text"), rows=None):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerows([header, *(rows or enumerate(TEXTS))])
    return text.getvalue()


def parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


def prompts(outcome):
    return [line.get("prompt") for line in outcome.lines]


def save(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


SAVED_JOBS = {
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "powershell.jsonl": JSONL.replace("\n", "\r\n").encode("utf-16"),
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "blank-lines.jsonl": "\n \n" + JSONL.replace("\n", "\n\n"),
    "no-final-newline.jsonl": JSONL.rstrip(),
    "joined.jsonl": "".join("\ufeff" + line for line in JSONL.splitlines(keepends=True)),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "array.json": json.dumps(ROWS),
    "indented-array.json": json.dumps(ROWS, indent=2),
    "jq.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "no-suffix": JSONL,
    "fields.csv": table(header=["Prompt"], rows=[[text] for text in TEXTS]),
    "fields.parquet": parquet(ROWS),
}
SAVED_TABLES = {
    "clean.csv": table(),
    "semicolons.csv": table(";"),
    "tabs.tsv": table("\t"),
    "excel.csv": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode-text.txt": table("\t").replace("\n", "\r\n").encode("utf-16"),
    "title.csv": "Reviews for May,\n,\n" + table(),
    "sep.csv": "sep=;\n" + table(";"),
    "capitals.csv": table(header=("N", "TEXT")),
    "spaces.csv": table(header=(" n ", " text ")),
    "padded.csv": table().replace("n,text", "n, text").replace("0,", "0, ").replace("1,", "1, "),
    "empty-rows.csv": table() + ",\n\n,\n",
    "zipped.csv.gz": gzip.compress(table().encode()),
    "rows.jsonl": JSONL.replace('"prompt"', '"text"'),
    "rows.parquet": parquet([{"n": n, "text": text} for n, text in enumerate(TEXTS)]),
}


@pytest.mark.parametrize("name", SAVED_JOBS)
def test_a_job_file_as_people_save_it_gives_the_clean_file_s_results(run_tiny, name):
    clean = run_tiny(save("clean.jsonl", JSONL), *QUICK)
    outcome = run_tiny(save(name, SAVED_JOBS[name]), *QUICK)
    assert (outcome.status, prompts(outcome)) == (0, TEXTS)
    assert outcome.lines == clean.lines


@pytest.mark.parametrize("name", SAVED_TABLES)
def test_a_table_as_people_save_it_fills_the_template_alike(run_tiny, name):
    outcome = run_tiny(save(name, SAVED_TABLES[name]), "--template", "Q: {text}", *QUICK)
    assert (outcome.status, prompts(outcome)) == (0, [f"Q: {text}" for text in TEXTS])
    assert [line["id"] for line in outcome.lines] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("legacy.jsonl", '{"prompt": "plain"}\n\n{"prompt": "café"}\n', ()),
        ("legacy.json", '[\n{"prompt": "plain"},\n{"prompt": "café"}]', ()),
        ("legacy.csv", "n,text\n1,plain\n2,café\n", ("--template", "{text}")),
    ],
)
def test_a_legacy_code_page_names_the_line_and_the_flag(run_tiny, name, content, flags):
    save(name, content.encode("cp1252"))
    outcome = run_tiny(name, *flags, *QUICK)
    assert (outcome.status, prompts(outcome)) == (1, ["plain", None])
    assert f"{name} line 3: byte 0xe9" in outcome.stderr
    assert "--encoding" in outcome.stderr
    assert prompts(run_tiny(name, *flags, *QUICK, "--encoding", "cp1252")) == ["plain", "café"]


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        ('{"prompt": "cut sh', "invalid_job", "not valid JSON"),
        (json.dumps({"prompt": "word " * 3000}), "prompt_too_long", "2,048"),
        ('{"prompt": "half \\ud83d"}', "invalid_job", "lone surrogate"),
        ('{"prompt": "a", "max_new_tokens": 1}', "invalid_job", 'did you mean "max_tokens"'),
        ('{"prompt": "a", "temperature": NaN}', "invalid_job", "temperature"),
        ('"a string"', "invalid_job", "JSON object"),
        ("[" * 100_000, "invalid_job", "nested too deep"),
        (json.dumps({"prompt": "a" * 9 * 2**20}), "invalid_job", "the limit is"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_7_gets_an_error_and_the_rest_run(run_tiny, line, code, cause):
    good = '{"prompt": "fine"}\n'
    outcome = run_tiny(save("jobs.jsonl", good * 6 + line + "\n" + good * 2), *QUICK)
    assert outcome.status == 1
    assert ["error" in each for each in outcome.lines] == [False] * 6 + [True] + [False] * 2
    bad = outcome.lines[6]
    assert (bad["id"], bad["finish_reason"], bad["error"]["code"]) == (7, "error", code)
    assert bad["error"]["message"].startswith("line 7: ")
    assert cause in bad["error"]["message"].replace("2048", "2,048")


def test_cells_reach_the_prompt_and_the_meta_as_typed(run_tiny):
    cells = ["007", "NA", "1e5", "{text}", "{{", " padded ", "=1+1", "\\n", "null"]
    save("rows.csv", table(header=("temperature", "text"), rows=[("-1", cell) for cell in cells]))
    outcome = run_tiny("rows.csv", "--template", "{{{text}}}", *QUICK)
    assert prompts(outcome) == ["{" + cell + "}" for cell in cells]
    metas = [line["meta"] for line in outcome.lines]
    assert metas == [{"temperature": "-1", "text": cell} for cell in cells]


def test_a_cell_of_a_megabyte_is_read_whole(run_tiny):
    save("rows.csv", table(header=("notes", "text"), rows=[("x" * 2**20, "short")]))
    [line] = run_tiny("rows.csv", "--template", "{text}", *QUICK).lines
    assert (line["prompt"], len(line["meta"]["notes"])) == ("short", 2**20)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("2,unquoted, comma", "has 2 cells, this row 3"),
        ("2", "has 2 cells, this row 1"),
        ('2,"quoted" tail', "--no-quotes"),
        ("n,text", "the header is repeated"),
    ],
)
def test_a_table_row_of_the_wrong_shape_fails_alone(run_tiny, row, cause):
    save("rows.csv", f"n,text\n1,first\n{row}\n3,last\n")
    outcome = run_tiny("rows.csv", "--template", "{text}", *QUICK)
    assert prompts(outcome) == ["first", None, "last"]
    assert "rows.csv line 3: " in outcome.stderr
    assert cause in outcome.stderr


def test_a_row_that_fills_no_hole_fails(cli):
    save("rows.csv", "n,text\n1,first\nTotal,\n")
    outcome = cli("run", "rows.csv", "--template", "Is {text} spam?", "--dry-run")
    assert (outcome.status, outcome.lines) == (1, [{"prompt": "Is first spam?"}])
    assert "line 3: all the columns that the template names are empty" in outcome.stderr


def test_a_typed_newline_is_refused_and_there_is_a_way_to_mean_those_two_characters(cli):
    save("rows.csv", "text\nfirst\n")
    for flags in ["--template", r"{text}\n"], ["--template", "{text}", "--stop", r"\n"]:
        outcome = cli("run", "rows.csv", *flags, "--dry-run")
        assert (outcome.status, "holds a backslash and an n" in outcome.stderr) == (2, True)
    save("template", r"{text}\n")
    flags = "--template-file", "template", "--stop", r'["\\n", "\n"]'
    [job] = cli("run", "rows.csv", *flags, "--dry-run").lines
    assert job == {"prompt": r"first\n", "stop": [r"\n", "\n"]}


def test_quotes_can_be_plain_text(run_tiny):
    save("rows.tsv", 'n\ttext\n1\t"Hello," she said\n2\t"open\n')
    outcome = run_tiny("rows.tsv", "--template", "{text}", "--no-quotes", *QUICK)
    assert prompts(outcome) == ['"Hello," she said', '"open']


@pytest.mark.parametrize(
    ("name", "content", "template", "cause"),
    [
        ("a.csv", "n,body\n1,a\n", "{text}", "names 'text', but the columns are 'n', 'body'"),
        ("a.csv", "n;body\n1;a\n", "{text}", "the columns are 'n', 'body'"),
        ("a.jsonl", '{"n": 1, "body": "a"}', "{text}", "the columns are 'n', 'body'"),
        ("a.parquet", parquet([{"n": 1, "body": "a"}]), "{text}", "the columns are 'n', 'body'"),
        ("a.csv", "body,label\nhi,spam\nho,ham\n", "{spam}", "the columns are 'body', 'label'"),
        ("a.csv", "Export\ntext\nhi\n", "{text}", "If the header is line 2"),
        ("a.csv", "text,text\na,b\n", "{text}", "two columns are named 'text'"),
        ("a.csv", 'n,text\n1,"open\n2,b\n3,c\n', "{text}", "line 2: a quote is out of place"),
        ("a.csv", "n,text\n1,a\n", None, "--template"),
        ("a.csv", "n,text\n1,a\n", "no holes", "names no column"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "b"}', None, "no closing bracket"),
        ("a.json", '[{"prompt": "a"},\n{"prompt" "b"}]', None, "line 2: not valid JSON"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], None, "cannot read a.jsonl.gz"),
        ("a.parquet", parquet(ROWS)[:-9], None, "cannot read a.parquet"),
        ("a.xlsx", b"PK\x03\x04", "{text}", "save it as CSV"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_refused_before_anything_runs(
    cli, name, content, template, cause
):
    flags = ("--template", template) if template else ()
    outcome = cli("run", save(name, content), "-o", "out.jsonl", "--model", "never-loaded", *flags)
    assert (outcome.status, outcome.stderr.count("\n")) == (2, 1)
    assert cause in outcome.stderr
    assert [path.name for path in Path().iterdir()] == [name]


def test_the_input_cannot_be_the_output_under_any_name(cli):
    Path("link.jsonl").symlink_to(save("jobs.jsonl", JSONL))
    for output in ("jobs.jsonl", "link.jsonl"):
        outcome = cli("run", "jobs.jsonl", "-o", output, "--model", "never-loaded")
        assert (outcome.status, "names the input file" in outcome.stderr) == (2, True)
    assert Path("jobs.jsonl").read_text() == JSONL


@pytest.mark.parametrize(("name", "content"), [("a.jsonl", ""), ("a.csv", "\n"), ("a.json", "[]")])
def test_an_empty_input_gives_an_empty_output(cli, name, content):
    assert cli("run", save(name, content), "-o", "out.jsonl", "--model", "never-loaded").status == 0
    assert Path("out.jsonl").read_bytes() == b""


def test_rows_can_come_through_a_pipe(tiny_stack):
    fleet = "--redis", tiny_stack.url, "--model", tiny_stack.model
    process = spawn("run", "-", *fleet, "--template", "{text}", *QUICK, stdin=-1)
    stdout, _ = process.communicate(table(";"), timeout=120)
    assert [json.loads(line)["prompt"] for line in stdout.splitlines()] == TEXTS


def test_any_meta_comes_back_as_one_line_of_strict_json(run_tiny):
    text = "\u2028\x1b[2J\x9b\ud83d"
    write_rows("jobs.jsonl", [{"prompt": "a", "id": [0], "meta": [text, float("nan")]}])
    outcome = run_tiny("jobs.jsonl", *QUICK)
    assert (outcome.lines[0]["id"], outcome.lines[0]["meta"]) == ([0], [text, None])
    assert not set(outcome.stdout) & {"\u2028", "\x1b", "\x9b"}


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(st.text('ab ,;|\t"\n{}é', max_size=8), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_whatever_the_csv_module_writes_is_read_back(cells, delimiter, encoding):
    content = table(delimiter, rows=list(enumerate(cells))).encode(encoding)
    source = Source(io.BytesIO(content), "rows.csv", Spelling())
    rows = JobBuilder("model", {}, {}, Template("<{text}>")).rows(source)
    prompts = [row.jobs[0].prompt if row.jobs else None for row in rows]  # An empty cell fails.
    assert prompts == [f"<{cell}>" if cell else None for cell in cells]
