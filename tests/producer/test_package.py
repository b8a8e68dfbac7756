"""What is shipped: the wheel, the examples, and the JSON Schemas in docs/.

`python -m tests.producer.test_package` writes the schemas again.
"""

import json
import math
import subprocess
import sys
import zipfile

import duckdb
import pandas
import pytest

import tokenspool
from support import oracle
from support.checkpoints import SMOL
from support.stack import ROOT

EXAMPLES = ROOT / "examples"
SCHEMAS = {
    "job": tokenspool.Job,
    "embed-job": tokenspool.EmbedJob,
    "rerank-job": tokenspool.RerankJob,
}
SCHEMAS |= {"chunk": tokenspool.Chunk, "result": tokenspool.Result}


def schema_text(name):
    mode = "validation" if name.endswith("job") else "serialization"
    schema = SCHEMAS[name].model_json_schema(mode=mode)
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | schema, indent=2) + "\n"


def output_of(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("name", SCHEMAS)
def test_the_json_schemas_in_the_docs_are_current(name):
    assert (ROOT / f"docs/schemas/{name}.json").read_text() == schema_text(name)


def test_a_wheel_from_a_zip_of_the_repository_holds_every_source_file(tmp_path):
    folders = "src", "producer", "schemas", "worker"
    found = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file()]
    names = [str(path.relative_to(ROOT)) for path in found if path.suffix != ".pyc"]
    names = [name for name in names if ".egg-info" not in name]
    with zipfile.ZipFile(tmp_path / "main.zip", "w") as archive:
        for name in [*names, "pyproject.toml", "README.md", "LICENSE"]:
            archive.write(ROOT / name, f"tokenspool-main/{name}")
    offline = "--no-deps", "--no-build-isolation", "--no-index"
    output_of(sys.executable, "-m", "pip", "wheel", *offline, "main.zip", cwd=tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if name.startswith("tokenspool/")}
    assert {path.suffix for path in found} >= {".lua", ".c", ".h", ".html", ".js", ".typed"}
    assert shipped == {f"tokenspool/{name.removeprefix('src/tokenspool/')}" for name in names}


def test_importing_the_package_imports_nothing_heavy_until_a_name_is_used():
    heavy = "sorted({'pydantic', 'redis', 'torch', 'celery', 'pyarrow'} & set(sys.modules))"
    script = f"import sys, tokenspool; print({heavy}); from tokenspool import *; print({heavy})"
    assert output_of(sys.executable, "-c", script).stdout == "[]\n['pydantic', 'redis']\n"


def test_the_example_job_file_runs(cli, smol_stack):
    outcome = cli("run", EXAMPLES / "jobs.jsonl", "--redis", smol_stack.url, "--model", SMOL)
    lines = {line["id"]: line for line in outcome.lines}
    assert (outcome.status, "Paris" in lines["chat"]["text"]) == (0, True)
    assert json.loads(lines["json"]["text"]) == {"name": "Ada", "age": 36}
    assert lines["candidates"]["candidate_probs"][" positive"] > 0.5


def test_the_classify_example_labels_its_reviews(smol_stack):
    shown = output_of(sys.executable, EXAMPLES / "classify.py", smol_stack.url, SMOL).stdout
    assert [line.split()[1] for line in shown.splitlines()] == ["positive", "negative"] * 2


def test_the_pipeline_example_gives_a_table_that_pandas_and_duckdb_read_typed(smol_stack, tmp_path):
    output_of(sys.executable, EXAMPLES / "pipeline.py", smol_stack.url, SMOL, cwd=tmp_path)
    table = duckdb.read_parquet(str(tmp_path / "routed.parquet"))
    types = dict(zip(table.columns, map(str, table.types), strict=True))
    assert types["parsed"] == "STRUCT(product VARCHAR, quantity BIGINT)"
    assert types["team_candidate_probs"] == "STRUCT(kitchen DOUBLE, clothing DOUBLE)"
    assert (types["customer"], types["completion_tokens"]) == ("VARCHAR", "BIGINT")

    frame = pandas.read_parquet(tmp_path / "routed.parquet")
    assert list(frame["customer"]) == ["007", "012", "120", "341"]
    assert [order["quantity"] for order in frame["parsed"]] == [3, 2, 12, 5]
    teams = [max(shares, key=shares.get) for shares in frame["team_candidate_probs"]]
    assert teams == ["kitchen", "clothing"] * 2
    assert frame["completion_tokens"].dtype == "int64"


def test_the_perplexity_example_agrees_with_transformers(smol_stack):
    shown = output_of(sys.executable, EXAMPLES / "perplexity.py", smol_stack.url, SMOL).stdout
    scores = [line.split(maxsplit=1) for line in shown.splitlines()]
    assert len(scores) == 2
    for perplexity, text in scores:
        logprobs = oracle.logprobs(SMOL, oracle.tokenizer(SMOL).encode(text))
        expected = math.exp(-sum(logprobs) / len(logprobs))
        assert float(perplexity) == pytest.approx(expected, rel=1e-3)


def test_the_node_example_resumes_its_stream_without_a_gap_or_a_repeat(smol_stack):
    if not (EXAMPLES / "node/node_modules").exists():
        output_of("npm", "ci", "--no-audit", "--no-fund", cwd=EXAMPLES / "node")
    done = output_of("node", EXAMPLES / "node/stream.js", smol_stack.url, SMOL)
    job = tokenspool.Job(prompt="Once upon a time,", max_tokens=48, ignore_eos=True, seed=7)
    with tokenspool.Client(smol_stack.url, SMOL) as client:
        assert done.stdout == client.submit(job).result().text + "\n"
    seen = json.loads(done.stderr.removeprefix("resuming after "))
    assert seen
    assert done.stdout.startswith(seen)


if __name__ == "__main__":
    for name in SCHEMAS:
        (ROOT / f"docs/schemas/{name}.json").write_text(schema_text(name))
