"""Which columns a table of results has, and what they are called."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from tokenspool.producer.run.readers.record import ColumnCheck, Input, column_key
from tokenspool.producer.run.readers.source import Source
from tokenspool.producer.run.writers.shapes import (
    Map,
    Shape,
    Vector,
    merge,
    shape_of_schema,
    shape_of_value,
)
from tokenspool.schemas.chunk import Result

_ALWAYS = {
    "generate": ("text", "parsed", "finish_reason", "prompt_tokens", "completion_tokens"),
    "embed": ("embedding", "finish_reason", "prompt_tokens"),
    "rerank": ("scores", "finish_reason", "prompt_tokens"),
}
_ALTERNATIVES = [[{"id": "integer", "piece": "string", "logprob": "number"}]]


def input_shapes(source: Input, check: ColumnCheck) -> dict[str, Shape]:
    """Every column that any record has, or the header's if a table has no good row."""
    shapes: dict[str, Shape] = {}
    for record in source.records(check):
        if isinstance(record.value, dict):
            for name, cell in record.value.items():
                shapes[name] = merge(shapes.get(name), shape_of_value(cell))
    if not shapes and isinstance(source, Source):
        return dict.fromkeys(source.header, "string")
    # Among numbers, an id such as 007 stays as it is, with no quotes around it.
    return {name: "string" if shape == "json" else shape for name, shape in shapes.items()}


def result_shapes(
    results: Iterable[Mapping[str, Any]], parsed: Shape, sampled: bool, kind: str = "generate"
) -> dict[str, Shape]:
    """Every key that any result has, and those that it would have had if its row had run."""
    known = shape_of_schema(Result.model_json_schema(mode="serialization"))
    known |= {"top_logprobs": _ALTERNATIVES, "prompt_top_logprobs": _ALTERNATIVES, "parsed": parsed}
    known["embedding"] = None
    shapes = {name: known[name] for name in _ALWAYS[kind] if parsed or name != "parsed"}
    has_nulls = False
    for result in results:
        has_nulls |= "embedding" not in result
        for output in result.get("samples", ()) if sampled else [result]:
            for name, value in output.items():
                if name == "embedding":
                    shapes[name] = merge(shapes.get(name), Vector(len(value) // 4))
                elif name in known:
                    shapes[name] = known[name]
                elif name == "candidate_probs":
                    # A struct is the easier to use, but needs the same candidates in every row.
                    shape = dict.fromkeys(value, "number")
                    shapes[name] = shape if shapes.get(name, shape) == shape else Map("number")
                elif name != "meta":
                    shapes[name] = merge(shapes.get(name), shape_of_value(value))
    if "embedding" in shapes:
        shapes["embedding"] = Vector(getattr(shapes["embedding"], "size", None), has_nulls)
    shapes = {name: shape for name, shape in shapes.items() if name not in ("id", "error")}
    error = {"error": known["error"]}
    return ({"samples": [shapes | error]} if sampled else shapes) | error


def result_names(keys: Iterable[str], inputs: Iterable[str], prefix: str) -> list[str]:
    """Names that differ from the input's by more than case, which SQL would not tell apart."""
    taken, names = set(map(column_key, inputs)), []
    for key in keys:
        numbered = (f"{prefix}{key}_{number}" for number in itertools.count(2))
        tried = itertools.chain([prefix + key], numbered)
        names.append(next(name for name in tried if column_key(name) not in taken))
        taken.add(column_key(names[-1]))
    return names
