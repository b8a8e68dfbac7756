"""JSON Schemas as zod and pydantic write them: enforced, or refused with a place and a way out."""

import enum
import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import UUID4, Field, StringConstraints, TypeAdapter, create_model

from support.driving import engine_for, result_of, results_of

DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
STRING = {"type": "string"}
Digit = Annotated[int, Field(ge=0, le=9)]


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


def outputs(model, schema, **fields):
    job = {"prompt": "a", "json_schema": schema, "max_tokens": 80, **fields}
    results = results_of(engine_for(model), *[job | {"seed": seed} for seed in range(6)])
    assert [each.error for each in results] == [None] * 6
    return [each.text for each in results]


@pytest.mark.parametrize(
    ("schema", "idle"),
    [
        ({"type": "object", "additionalProperties": DIGIT}, {"propertyNames": STRING}),
        ({"type": "object"}, {"dependentRequired": {}, "unevaluatedProperties": True}),
        ({"type": "array", "items": DIGIT}, {"uniqueItems": False, "minContains": 2}),
        (STRING, {"uniqueItems": True, "format": "path", "if": {"const": "a"}, "not": False}),
    ],
)
def test_a_keyword_that_restricts_nothing_changes_nothing(tiny_folder, schema, idle):
    def inside(each):  # A property may be named as a keyword is.
        return {"type": "object", "properties": {"if": each}, "required": ["if"]}

    expected = outputs(tiny_folder, inside(schema), max_tokens=12)
    assert outputs(tiny_folder, inside(schema | idle), max_tokens=12) == expected
    assert all(text.startswith('{"if": ') for text in expected)


@pytest.mark.parametrize(
    "kind",
    [
        UUID4,
        Annotated[Path, Field(json_schema_extra={"maxLength": 5})],
        Annotated[bytes, Field(json_schema_extra={"maxLength": 5})],
        dict[Colour, Digit],
        dict[Literal["x", "y"], Digit],
        dict[Literal["x"], Digit],
    ],
)
def test_the_output_for_a_pydantic_type_is_accepted_by_pydantic(tiny_folder, kind):
    adapter = TypeAdapter(kind)
    values = [adapter.validate_json(each) for each in outputs(tiny_folder, adapter.json_schema())]
    assert any(values)


def test_a_decimal_whose_pattern_looks_ahead_is_written_as_a_number(tiny_folder):
    text = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}  # As in pydantic 2.12.
    texts = outputs(tiny_folder, {"anyOf": [{"type": "number"}, text]}, logit_bias={2: 100})
    assert all(TypeAdapter(Decimal).validate_json(each) == Decimal(each) for each in texts)


def test_keys_follow_the_pattern_of_property_names(tiny_folder):
    schema = {"type": "object", "propertyNames": {"pattern": "^k[0-9]$"}, "maxProperties": 2}
    texts = outputs(tiny_folder, schema | {"additionalProperties": DIGIT})
    keys = [key for text in texts for key in json.loads(text)]
    assert keys
    assert all(re.fullmatch("k[0-9]", key) for key in keys)


def test_zods_optional_is_its_other_side(tiny_folder):
    assert all(map(str.isdigit, outputs(tiny_folder, {"anyOf": [{"not": {}}, DIGIT]})))


@pytest.mark.parametrize("named", [{}, {"properties": {"n": {"minimum": 5}}}])
def test_a_key_pattern_that_only_a_required_key_matches_gets_an_answer(tiny_folder, named):
    schema = {"type": "object", "required": ["n"], "additionalProperties": False, **named}
    texts = outputs(tiny_folder, schema | {"patternProperties": {"^n$": DIGIT}})
    assert set(texts) <= {f'{{"n": {digit}}}' for digit in range(5 if named else 0, 10)}


def test_a_dead_end_in_mid_output_says_what_to_look_for(tiny_folder):
    schema = {"type": "object", "required": ["n"], "additionalProperties": False}
    job = {"prompt": "a", "json_schema": schema | {"patternProperties": {"^[n]$": DIGIT}}}
    error = result_of(engine_for(tiny_folder), **job, logit_bias={28: 100}).error  # A comma.
    assert error.code == "invalid_job"
    assert '"patternProperties" that leave no key' in error.message


Tags = create_model("Tags", name=(str, ...), ids=(set[int] | None, ...))
ShortKeys = dict[Annotated[str, StringConstraints(max_length=3)], int]


@pytest.mark.parametrize(
    ("schema", "place", "way_out"),
    [
        (TypeAdapter(list[Tags]).json_schema(), "#/$defs/Tags/properties/ids/anyOf/0", "a list"),
        (TypeAdapter(list[ShortKeys]).json_schema(), "#/items", '"enum" of strings'),
        ({"properties": {"a/b": {"pattern": "(?=a)"}}}, "#/properties/a~1b", "remove the pattern"),
        ({"items": {"oneOf": [STRING, {"maxLength": 3}]}}, "#/items", 'use "anyOf"'),
        ({"$defs": {"unused": {"contains": DIGIT}}, "not": STRING}, "#", "remove it"),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_its_place_and_a_way_out(
    tiny_folder, schema, place, way_out
):
    error = result_of(engine_for(tiny_folder), prompt="a", json_schema=schema).error
    assert error.code == "invalid_job"
    assert f'"json_schema" cannot be enforced at {place}: ' in error.message
    assert way_out in error.message


def test_a_keyword_with_a_value_of_any_type_is_the_jobs_fault_at_worst(tiny_folder):
    keywords = ["propertyNames", "uniqueItems", "format", "anyOf", "not", "type", "required"]
    keywords += ["patternProperties", "properties", "$defs", "$ref", "x-guidance"]
    values = [None, 1, "a", [], [[]], [{}, {}], {"a": 1}, {"$ref": 1}, {"enum": 1}]
    schema = {"patternProperties": {"^n$": {}}, "additionalProperties": False, "required": ["n"]}
    schemas = [base | {k: v} for base in ({}, schema) for k in keywords for v in values]
    jobs = [{"prompt": "a", "json_schema": each, "max_tokens": 1} for each in schemas]
    codes = {each.error and each.error.code for each in results_of(engine_for(tiny_folder), *jobs)}
    assert codes == {None, "invalid_job"}
