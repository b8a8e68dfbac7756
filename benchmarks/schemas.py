"""Real JSON Schemas and real tools: how many are accepted, and whether any output breaks one.

    python -m benchmarks.schemas --schemas SCHEMAS.jsonl.gz
    python -m benchmarks.schemas --tools TOOLS.jsonl.gz [--template FILE.jinja]...

A line of the first file has a `schema`, as JSONSchemaBench's do. A line of the second has a list of
them as its `function`, as the Berkeley Function Calling Leaderboard's do.
"""

import copy
import gzip
import json
from collections import Counter
from pathlib import Path

import jsonschema
import typer

from support.checkpoints import SMOL
from support.driving import assignment, engine_for, results_of
from support.replies import BUILT_IN, VOCABULARY, tokenizer_of
from tokenspool.schemas.job import parse_job
from tokenspool.schemas.json_schema import subschemas
from tokenspool.worker.text.plan import Planner
from tokenspool.worker.text.replies.syntaxes import built_in_syntax

TYPES = {"dict": "object", "float": "number", "tuple": "array"}  # The leaderboard's own names.
ASKING = [{"role": "user", "content": "Give a short example, as JSON."}]


def read(path, key):
    with gzip.open(path) as lines:
        return [json.loads(line)[key] for line in lines]


def outcome(schema, result):
    if result.error:
        return "refused" if not result.completion_tokens else f"failed: {result.error.code}"
    if result.finish_reason != "stop":
        return "cut short"
    oracle = jsonschema.validators.validator_for(schema)(schema)
    return "valid" if oracle.is_valid(json.loads(result.text)) else "SUCCEEDED, BUT IS NOT VALID"


def run_schemas(schemas, max_tokens):
    job = {"messages": ASKING, "max_tokens": max_tokens, "seed": 0}
    engine = engine_for(SMOL, dtype="auto", kv_tokens=32768)
    results = results_of(engine, *(job | {"json_schema": each} for each in schemas))
    return Counter(map(outcome, schemas, results))


def as_tool(function):
    for _, each in subschemas(function["parameters"]):
        if each.get("type") == "any":
            del each["type"]
        elif each.get("type") in [*TYPES]:
            each["type"] = TYPES[each["type"]]
    return {"type": "function", "function": function}


def plan_tools(tokenizer, cases):
    """Each case is rendered, and its grammar for a required call compiled."""
    planner, outcomes = Planner(tokenizer, [2], VOCABULARY, 2**17), Counter()
    for tools in cases:
        fields = {"messages": ASKING, "tools": tools, "tool_choice": "required"}
        [plan] = planner([(parse_job(fields), assignment("job", fields))])
        if isinstance(plan, Exception):
            outcomes[str(plan)[:120]] += 1
        else:
            shown = all(each["function"]["name"] in plan.prompt.text for each in tools)
            outcomes["accepted" if shown else "NOT IN THE PROMPT"] += 1
    return outcomes


def with_template(path):
    """A test tokenizer that has the markers of the template's family."""
    family = built_in_syntax(template := path.read_text()).family
    tokenizer = copy.copy(tokenizer_of(family.replace("_", " ")))
    tokenizer.chat_template = template
    return tokenizer


def main(
    schemas: Path | None = None,
    tools: Path | None = None,
    template: list[Path] | None = None,
    max_tokens: int = 256,
):
    if schemas:
        print(dict(run_schemas(read(schemas, "schema"), max_tokens)))
    if tools:
        cases = [[*map(as_tool, functions)] for functions in read(tools, "function")]
        real = {path.name: with_template(path) for path in template or ()}
        for name, tokenizer in (real or {name: tokenizer_of(name) for name in BUILT_IN}).items():
            print(f"{name}: {dict(plan_tools(tokenizer, cases))}", flush=True)


if __name__ == "__main__":
    typer.run(main)
