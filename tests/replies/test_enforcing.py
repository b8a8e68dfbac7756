"""Random weights know no syntax, so whatever structure a reply has is its grammar's."""

import json
import random

import jsonschema
import numpy as np
import pytest

from support.drafts import informed, key_of
from support.driving import assignment, drain, engine_for, results_of, unpack
from support.replies import BUILT_IN, FAMILIES, VOCABULARY, family_model, tokenizer_of, tool
from tests.replies.scripted import EOS, QUESTION, chunks_for, ids_of, plan_for, planner_of
from tokenspool.schemas.chunk import fold
from tokenspool.schemas.errors import InvalidJob

SHORT = {"type": "string", "maxLength": 5}
BOOK = tool(
    "book",
    city=SHORT | {"minLength": 2},
    nights={"type": "integer", "minimum": 1, "maximum": 30},
    room={"$ref": "#/$defs/room"},
    code={"type": "string", "pattern": "^[0-9]{3}$"},
    note={"anyOf": [SHORT, {"type": "null"}]},
    guests={"type": "array", "items": {"$ref": "#/$defs/guest"}, "maxItems": 2},
)
BOOK["function"]["parameters"] |= {
    "required": ["city", "nights", "room", "code", "guests"],
    "$defs": {
        "room": {"enum": ["single", "🦜", "7"]},
        "guest": {"type": "object", "properties": {"name": SHORT}, "required": ["name"]},
    },
}
EITHER = tool("either")
EITHER["function"]["parameters"] = {
    "anyOf": [tool("", **{key: {"type": "boolean"}})["function"]["parameters"] for key in "ab"]
}
TOOLS = [BOOK, EITHER, tool("ping")]
STRICT = [each | {"function": each["function"] | {"strict": True}} for each in TOOLS]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
ANSWER = SCHEMAS["book"] | {"additionalProperties": False}
ANSWER["properties"] = ANSWER["properties"] | {"guests": {"const": []}}
JOB = {"messages": QUESTION, "max_tokens": 600, "include": ["token_ids", "reasoning_tokens"]}
THINKING = [name for name in FAMILIES if FAMILIES[name].thinking]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {}

    def model(name):
        if name not in folders:
            folders[name] = family_model(tmp_path_factory.mktemp("family"), name)
        return folders[name]

    return model


def eager_to(name, marker, bias=100):
    """A `logit_bias` toward each of the marker's tokens."""
    return dict.fromkeys(map(str, ids_of(name, marker)[:-1]), bias)


def check_calls(result):
    assert (result.finish_reason, result.error, result.text) == ("stop", None, "")
    assert result.tool_calls
    for call in result.tool_calls:
        jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])


def allows(matcher, token):
    return bool(int(matcher.allowed[token // 32]) >> token % 32 & 1)


def steered(name, wish, fields, seed=0):
    """The result of a model that writes `wish` as far as it may, and then draws at random."""
    planner, draws, ids = planner_of(name), random.Random(seed), []
    _, plan = plan_for(planner, fields)
    wished, matcher, tokenizer = ids_of(name, wish), plan.constraint, tokenizer_of(name)
    while not ids or ids[-1] not in plan.requests[0].stop_ids:
        if wished[1:] and not allows(matcher, wished[0]):  # Forced text has only one spelling.
            joined = "".join(tokenizer.convert_ids_to_tokens(wished[:2]))
            wished[:2] = [tokenizer.convert_tokens_to_ids(joined)]
        if not (wished and allows(matcher, token := wished.pop(0))):
            allowed = np.unpackbits(matcher.allowed.view(np.uint8), bitorder="little").nonzero()[0]
            wished, token = [], EOS if allows(matcher, EOS) else int(draws.choice(allowed))
        ids.append(token)
        if token not in plan.requests[0].stop_ids:
            assert matcher.advance_all([matcher], [token]) == [None]
    return fold("job", chunks_for(planner, ids, fields))


@pytest.mark.parametrize("name", BUILT_IN)
def test_required_and_a_named_function_give_valid_arguments_on_random_weights(models, name):
    named = {"type": "function", "function": {"name": "book"}}
    # Left to chance, random weights might go on making calls until they are cut off.
    job = JOB | {"tools": TOOLS, "reasoning_budget": 5, "logit_bias": {str(EOS): 100}}
    results = results_of(
        engine_for(models(name), kv_tokens=16384),
        *(job | {"tool_choice": named, "seed": seed} for seed in range(2)),
        *(job | {"tool_choice": "required", "seed": seed} for seed in range(3)),
    )
    for result in results:
        check_calls(result)
    assert [[call.name for call in each.tool_calls] for each in results[:2]] == [["book"]] * 2


@pytest.mark.parametrize("name", ["hermes", "xml", "llama", "mistral", "mistral array"])
def test_strict_gives_valid_arguments_on_random_weights(models, name):
    marker = {"llama": "<|python_tag|>", "hermes": "<tool_call>", "xml": "<tool_call>"}
    bias = eager_to(name, marker.get(name, "[TOOL_CALLS]"))
    job = JOB | {"tools": STRICT, "reasoning_budget": 0, "logit_bias": bias}
    job["parallel_tool_calls"] = False
    for result in results_of(engine_for(models(name)), *(job | {"seed": n} for n in range(4))):
        check_calls(result)


@pytest.mark.parametrize("name", BUILT_IN)
def test_strict_leaves_text_and_good_calls_alone_and_steers_bad_ones(name):
    family, job = FAMILIES[name], {"messages": QUESTION, "tools": STRICT, "reasoning": True}
    thought = "Hm 🦜" if family.thinking else None
    good = {"city": "Rome", "nights": 2, "room": "7", "code": "123", "guests": [{"name": "Al"}]}
    plain = steered(name, family.write(thought, "No <b>need</b> {}.", []), job)
    assert (plain.reasoning, plain.text, plain.tool_calls) == (thought, "No <b>need</b> {}.", [])

    written = good | {"code": '"123"'} if name == "xml" else good
    written = (
        dict(sorted(good.items())) if name == "gemma" else written
    )  # As its template has them.
    called = steered(name, family.write(thought, "", [("book", written)]), job)
    assert [json.loads(call.arguments) for call in called.tool_calls] == [good]
    for seed, bad in enumerate([good | {"nights": 99}, good | {"city": "Constantinople"}, {}]):
        check_calls(steered(name, family.write(thought, "", [("book", bad)]), job, seed))


@pytest.mark.parametrize("name", BUILT_IN)
def test_with_tools_and_a_schema_the_reply_is_a_call_or_fits_the_schema(name):
    family, schema = FAMILIES[name], tool("", name=SHORT)["function"]["parameters"]
    job = {"messages": QUESTION, "tools": TOOLS, "reasoning": True, "json_schema": schema}
    thought = "Hm" if family.thinking else None
    assert steered(name, family.write(thought, '{"name": "Al"}', []), job).text == '{"name": "Al"}'
    call = family.write(thought, "", [("ping", {})])
    check_calls(steered(name, "<|python_tag|>" * (name == "llama") + call, job))


@pytest.mark.parametrize("name", ["hermes", "xml", "mistral", "harmony", "response template"])
def test_a_json_schema_holds_after_thinking_on_random_weights(models, name):
    opener = {"hermes": "<think>", "mistral": "[THINK]", "response template": "<muse>"}
    bias = eager_to(name, opener.get(name, "analysis"), 20) if name != "xml" else {}
    job = JOB | {"json_schema": ANSWER, "reasoning_budget": 12, "logit_bias": bias}
    for result in results_of(engine_for(models(name)), *(job | {"seed": n} for n in range(3))):
        jsonschema.validate(json.loads(result.text), ANSWER)
        assert result.reasoning
        assert result.reasoning_tokens == 12


@pytest.mark.parametrize("name", THINKING)
@pytest.mark.parametrize(
    ("constraint", "answer"),
    [
        ({"regex": r"\n yes"}, "\n yes"),
        ({"grammar": 'start: "(" start ")" | "x"'}, "((x))"),
        ({"grammar": 'root ::= ("yes" | "no") "!"'}, "no!"),
    ],
)
def test_a_constraint_applies_to_the_answer_alone(name, constraint, answer):
    job = {"messages": QUESTION, "reasoning": True, **constraint}
    result = steered(name, FAMILIES[name].write("Any <b>thing</b> 🦜", answer, []), job)
    assert (result.reasoning, result.text) == ("Any <b>thing</b> 🦜", answer)


@pytest.mark.parametrize("name", THINKING)
@pytest.mark.parametrize("constraint", [{}, {"regex": "yes"}], ids=["free", "constrained"])
def test_a_budget_closes_the_thinking_even_inside_a_character(name, constraint):
    wish = FAMILIES[name].write("🦜" * 9, "yes", [])
    for budget in range(6):
        job = JOB | {"reasoning_budget": budget, **constraint}
        result = steered(name, wish, job)
        assert result.reasoning_tokens <= budget
        assert result.text == constraint.get("regex", "")
        closing = FAMILIES[name].thinking.partition("{}")[2].strip()
        assert closing in tokenizer_of(name).decode(result.token_ids)


def test_a_budget_changes_no_token_before_it_is_spent(models):
    job = JOB | {"seed": 1, "max_tokens": 30, "logprobs": True}
    free, limited = results_of(
        engine_for(models("xml")), job | {"reasoning": True}, job | {"reasoning_budget": 20}
    )
    assert (limited.token_ids[:20], limited.logprobs[:20]) == (
        free.token_ids[:20],
        free.logprobs[:20],
    )
    assert limited.token_ids[20] == ids_of("xml", "</think>")[0]
    assert (free.reasoning_tokens, limited.reasoning_tokens) == (30, 20)
    assert limited.text


BUDGETED = [
    JOB | {"reasoning_budget": 9, "seed": 0, "max_tokens": 30, "logprobs": True},
    JOB | {"reasoning_budget": 7, "seed": 1, "json_schema": ANSWER},
    JOB | {"reasoning_budget": 8, "seed": 2, "tools": [BOOK], "tool_choice": "required"},
    JOB | {"reasoning_budget": 3, "seed": 3, "tools": STRICT, "max_tokens": 20},
]
BUDGETED[2]["parallel_tool_calls"] = False


@pytest.mark.parametrize("loop", [(), (True, [8, 64, 512])], ids=["plain", "as on a GPU"])
@pytest.mark.parametrize("right", [1, 0.6])
def test_speculation_changes_no_token_of_a_job_with_a_budget(models, right, loop):
    expected, outputs = results_of(engine_for(models("xml")), *BUDGETED), {}
    for job, result in zip(BUDGETED, expected, strict=True):
        request = plan_for(planner_of("xml"), job)[1].requests[0]
        outputs[key_of(request)] = [*request.prompt, *result.token_ids]
    engine = engine_for(models("xml"), loop=loop)
    engine.core.speculator = informed(outputs, right, VOCABULARY)
    assert results_of(engine, *BUDGETED) == expected
    assert engine.core.accepted_tokens > 20
    assert [each.reasoning_tokens for each in expected] == [9, 7, 8, 3]


def test_a_crowd_and_a_takeover_at_any_chunk_change_nothing(models, monkeypatch):
    monkeypatch.setattr("tokenspool.worker.text.text_engine.CHUNK_INTERVAL", 0)
    plain = {"prompt": "a", "max_tokens": 40, "regex": "[a-z ]*"}
    crowded = results_of(engine_for(models("xml")), *BUDGETED, plain)
    for job, expected in zip(BUDGETED, crowded, strict=False):
        engine = engine_for(models("xml"), kv_tokens=16384)
        engine.start(assignment("alone", job))
        chunks, published = drain(engine)["alone"], []
        assert fold("job", unpack(chunks)) == expected
        for count, chunk in enumerate(chunks[:-1], 1):
            published = [*published, *chunk.token_ids]
            engine.start(assignment(count, job, token_ids=published, first_token=0.1))
        rests = drain(engine)
        assert len(rests) >= 5
        for count, rest in rests.items():
            assert fold("job", unpack(chunks[: int(count)] + rest)) == expected


@pytest.mark.parametrize("name", THINKING)
def test_a_plain_chats_schema_waits_for_thinking_that_has_begun_or_always_comes(name):
    thought = "Hm, {no}" if name in ("xml", "harmony") else None
    job = {"messages": QUESTION, "json_schema": {"type": "integer"}}
    result = steered(name, FAMILIES[name].write(thought, "1234", []), job)
    assert (result.text, result.reasoning, result.error) == ("1234", None, None)


def test_a_strict_schema_that_nothing_fits_is_refused_with_its_function():
    tools = [tool("ping"), tool("pick", True, id={"type": "integer", "minimum": 2, "maximum": 1})]
    with pytest.raises(InvalidJob, match=r"parameters of pick cannot be enforced.*Unsatisfiable"):
        plan_for(planner_of("hermes"), {"messages": QUESTION, "tools": tools})


def required_call(name, function, arguments):
    job = {"messages": QUESTION, "tools": [function], "tool_choice": "required"}
    job |= {"parallel_tool_calls": False, "reasoning": True}
    thought = "Hm" if FAMILIES[name].thinking else None
    return steered(name, FAMILIES[name].write(thought, "", [("pick", arguments)]), job)


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("strict", [None, True])
def test_a_required_call_is_enforced_as_far_as_can_be_and_a_strict_one_is_checked(name, strict):
    ids = {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True, "maxItems": 2}
    function = tool("pick", strict, ids=ids, never={"type": "string", "enum": [1]})
    function["function"]["parameters"]["required"] = ["ids"]
    assert required_call(name, function, {"ids": [2, 1]}).error is None
    [call] = required_call(name, function, {"ids": [7], "never": "a"}).tool_calls
    assert json.loads(call.arguments).keys() == {"ids"}
    assert 7 not in json.loads(call.arguments)["ids"]
    error = required_call(name, function, {"ids": [1, 1]}).error
    assert (error and error.code) == (strict and "invalid_output")


@pytest.mark.parametrize("name", BUILT_IN)
def test_optional_arguments_may_come_in_any_order(name):
    function = tool("pick", True, a=SHORT, b={"type": "integer"}, c=SHORT)
    function["function"]["parameters"]["required"] = ["b"]
    [call] = required_call(name, function, {"c": "z", "b": 1, "a": "x"}).tool_calls
    assert call.arguments == '{"c": "z", "b": 1, "a": "x"}'


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ({"tools": STRICT}, "strict"),
        ({"tools": TOOLS, "regex": "a"}, "regex"),
    ],
)
def test_a_response_template_cannot_enforce_calls_and_says_so(fields, named):
    with pytest.raises(InvalidJob, match=f'"{named}" cannot be .* response template'):
        plan_for(planner_of("response template"), {"messages": QUESTION, **fields})
