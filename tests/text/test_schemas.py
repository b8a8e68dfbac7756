"""JSON Schemas as zod and pydantic write them: enforced as far as can be, and then checked."""

import enum
import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import UUID4, Field, StringConstraints, TypeAdapter, create_model

from support.driving import assignment, drain, engine_for, result_of, results_of, saying, unpack
from support.oracle import tokenizer
from tokenspool import Job
from tokenspool.schemas.chunk import fold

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


def wishing(model, text, schema, **changes):
    """The result of a model that writes `text`, as far as the schema lets it."""
    engine = saying(model, [*tokenizer(model).encode(text), 2])
    job = {"prompt": "a", "json_schema": schema, "max_tokens": 60, "temperature": 0}
    engine.start(assignment("job", job, **changes))
    return fold("job", unpack(drain(engine)["job"]))


PAIR = {"type": "object", "properties": {"a": DIGIT, "b": DIGIT}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (Tags.model_json_schema(), '{"name": "", "ids": [1, 2]}', '{"name": "", "ids": [1, 1]}'),
        (TypeAdapter(ShortKeys).json_schema(), '{"abc": 1}', '{"abcd": 1}'),
        ({"type": "string", "pattern": "^(?!a)"}, '"ba"', '"ab"'),
        ({"oneOf": [STRING, {"maxLength": 3}]}, '"four"', '"one"'),
        ({"type": "integer", "not": {"const": 3}}, "4", "3"),
        (PAIR | {"dependentRequired": {"a": ["b"]}}, '{"a": 1, "b": 1}', '{"a": 1}'),
        (PAIR | {"if": {"required": ["a"]}, "then": {"required": ["b"]}}, '{"b": 1}', '{"a": 1}'),
        (PAIR | {"additionalProperties": True}, '{"a": 1, "c": "x"}', '{"a": 1, "\\u0061": "x"}'),
    ],
)
def test_what_a_grammar_cannot_enforce_is_checked_at_the_end(tiny_folder, schema, good, bad):
    oracle = jsonschema.Draft202012Validator(schema)
    assert [oracle.is_valid(json.loads(each)) for each in (good, bad)] == [True, False]
    passed, failed = (wishing(tiny_folder, each, schema) for each in (good, bad))
    assert (passed.text, passed.error, passed.finish_reason) == (good, None, "stop")
    assert (failed.text, failed.error.code) == (bad, "invalid_output")


def test_the_check_covers_what_an_earlier_owner_published(tiny_folder):
    begun = {"token_ids": tokenizer(tiny_folder).encode("[1,"), "first_token": 0.1}
    schema = {"type": "array", "items": DIGIT, "uniqueItems": True}
    assert wishing(tiny_folder, "[1, 2]", schema, **begun).error is None
    assert (
        "#: [1,1] has non-unique" in wishing(tiny_folder, "[1, 1]", schema, **begun).error.message
    )


@pytest.mark.parametrize("reference", ["http://127.0.0.1:1/schema", "file:///etc/hostname"])
def test_a_reference_outside_the_schema_is_refused_and_not_fetched(tiny_folder, reference):
    schema = {"not": {"$ref": reference}}
    error = result_of(engine_for(tiny_folder), prompt="a", json_schema=schema).error
    assert error.code == "invalid_job"
    assert "must stay within its schema" in error.message


def test_an_object_is_closed_unless_it_says_otherwise_or_its_job_is_of_format_1(tiny_folder):
    text = '{"a": 1, "c": 2}'
    assert json.loads(wishing(tiny_folder, text, PAIR).text).keys() <= {"a", "b"}
    assert wishing(tiny_folder, text, PAIR, format=1).text == text
    inherited = {"allOf": [{"$ref": "#/$defs/pair"}], "properties": {"c": DIGIT}}
    assert wishing(tiny_folder, text, inherited | {"$defs": {"pair": PAIR}}).text == text


def test_optional_keys_come_in_any_order_and_required_ones_in_theirs(tiny_folder):
    pairs = {"type": "array", "items": {"$ref": "#/$defs/pair"}}
    members = {"why": STRING, "note": {"anyOf": [pairs, {"type": "null"}]}, "verdict": DIGIT}
    schema = {"type": "object", "properties": members, "required": ["why", "verdict"]}
    schema["$defs"] = {"pair": PAIR}
    text = '{"note": [{"b": 1, "a": 2}, {}], "why": "", "verdict": 3}'
    assert wishing(tiny_folder, text, schema).text == text
    assert not wishing(tiny_folder, '{"verdict": 3, "why": ""}', schema).text.startswith('{"ver')
    for each in outputs(tiny_folder, PAIR):
        assert len(json.loads(each, object_pairs_hook=list)) == len(json.loads(each))


def test_a_decimal_field_gets_a_number(tiny_folder):
    Price = create_model("Price", price=(Decimal, ...))
    result = wishing(tiny_folder, '{"price": " "}', Job(prompt="a", json_schema=Price).json_schema)
    assert re.match(r'{"price": -?\d', result.text)


def test_a_keyword_with_a_value_of_any_type_is_the_jobs_fault_at_worst(tiny_folder):
    keywords = ["propertyNames", "uniqueItems", "format", "anyOf", "not", "type", "required"]
    keywords += ["patternProperties", "properties", "$defs", "$ref", "x-guidance"]
    values = [None, 1, "a", [], [[]], [{}, {}], {"a": 1}, {"$ref": 1}, {"enum": 1}]
    schema = {"patternProperties": {"^n$": {}}, "additionalProperties": False, "required": ["n"]}
    schemas = [base | {k: v} for base in ({}, schema) for k in keywords for v in values]
    jobs = [{"prompt": "a", "json_schema": each, "max_tokens": 1} for each in schemas]
    codes = {each.error and each.error.code for each in results_of(engine_for(tiny_folder), *jobs)}
    assert codes == {None, "invalid_job", "invalid_output"}
