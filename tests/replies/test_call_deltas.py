"""Calls that stream as they are written, in every syntax."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.replies import BUILT_IN, FAMILIES, tool, xml
from tests.replies.scripted import QUESTION, chunks_for, ids_of, planner_of, read
from tests.replies.test_parsing import TOOLS, calls, texts
from tokenspool.schemas.chunk import fold

JOB = {"messages": QUESTION, "tools": TOOLS, "reasoning": True}
STREAMING = JOB | {"include": ["tool_call_deltas"]}
LONG = ("rm", {"path": 'a "long" path\nof <b>two</b> lines 🦜', "dry_run": True})


def gathered(result):
    """Each call that was begun, as its deltas add up."""
    begun = []
    for delta in result.tool_call_deltas:
        if delta.id:
            begun.append({"id": delta.id, "name": delta.name, "arguments": "", "status": None})
        assert (delta.index, begun[-1]["status"]) == (len(begun) - 1, None)
        begun[-1] |= {"arguments": begun[-1]["arguments"] + delta.arguments, "status": delta.status}
    return begun


def check_against_whole_calls(result):
    """The complete ones are the job's `tool_calls`, and no other could be taken for a call."""
    begun = gathered(result)
    whole = [call.model_dump() | {"status": "completed"} for call in result.tool_calls]
    assert [each for each in begun if each["status"] != "incomplete"] == whole
    assert len({each["id"] for each in begun}) == len(begun)
    for each in begun:
        if each["status"] == "incomplete":
            with pytest.raises(json.JSONDecodeError):
                json.loads(each["arguments"])
    return begun


def written(name, made, thought="Hm", text=""):
    family = FAMILIES[name]
    return ids_of(name, family.write(thought if family.thinking else None, text, made))


def however_it_is_cut(name, ids, job):
    planner, everywhere = planner_of(name), range(len(ids))
    whole = fold("job", chunks_for(planner, ids, job))
    assert fold("job", chunks_for(planner, ids, job, everywhere, everywhere[::3])) == whole
    return whole


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(text=texts, made=st.lists(calls, min_size=1, max_size=3))
def test_deltas_add_up_to_the_calls_and_change_nothing_else_across_takeovers(name, text, made):
    ids = written(name, made[: FAMILIES[name].most_calls], text=text)
    result, plain = (
        however_it_is_cut(name, ids, STREAMING),
        fold("job", chunks_for(planner_of(name), ids, JOB)),
    )
    assert len(check_against_whole_calls(result)) == len(plain.tool_calls) > 0
    assert result.model_dump(exclude={"tool_call_deltas"}) == plain.model_dump()
    assert {delta.text_offset for delta in result.tool_call_deltas if delta.id} == {len(text)}


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_a_damaged_call_is_whole_only_if_it_would_have_been_without_deltas(name, data):
    ids = written(name, [LONG, ("ping", {})][: FAMILIES[name].most_calls])
    for _ in range(data.draw(st.integers(1, 2))):
        at = data.draw(st.integers(0, len(ids) - 2))
        ids[at : at + 1] = data.draw(st.lists(st.sampled_from(ids[:-1]), max_size=2))
    result, plain = (
        however_it_is_cut(name, ids, STREAMING),
        fold("job", chunks_for(planner_of(name), ids, JOB)),
    )
    check_against_whole_calls(result)
    assert [(c.name, c.arguments) for c in result.tool_calls] == [
        (c.name, c.arguments) for c in plain.tool_calls
    ]


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_call_is_published_as_it_is_written_and_is_incomplete_wherever_it_is_cut_off(name):
    ids, planner = written(name, [LONG])[:-1], planner_of(name)
    chunks = chunks_for(planner, ids[:-1], STREAMING, range(len(ids)))
    before_the_end = fold("job", chunks[:-1])
    assert gathered(before_the_end)[0]["arguments"].startswith(json.dumps(LONG[1])[:40])
    assert sum("tool_call_deltas" in chunk for chunk in chunks) > 10
    for length in range(1, len(ids)):
        result = fold("job", chunks_for(planner, ids[:length], STREAMING))
        if check_against_whole_calls(result):
            assert (result.tool_calls, result.text) == ([], "")
            assert "rm" in result.tool_call_deltas[-1].written


@pytest.mark.parametrize(
    "value",
    ["", "null", " None ", "nullish", "a\n</parameter>\nb", "x\n\n", "</function> <parameter"],
)
@pytest.mark.parametrize("kind", ["string", ["string", "null"], "array"])
def test_an_xml_value_streams_as_what_it_turns_out_to_be(value, kind):
    offered = tool("f", a={"type": kind}, b={"type": "array"}, c={"type": kind})
    given = {"a": value, "b": ["</parameter>\n<parameter=c>", "<parameter=c>"], "c": value}
    result = read("xml", "</think>" + xml([("f", given)]), **STREAMING | {"tools": [offered]})
    assert [each["status"] for each in check_against_whole_calls(result)] == ["completed"]


def test_a_raw_newline_streams_escaped_and_a_call_that_changes_its_mind_begins_again():
    reply = '<tool_call>{"name": "rm", "arguments": {"path": "a\nb"}, "arguments": {}}</tool_call>'
    first, second = check_against_whole_calls(read("hermes", reply, **STREAMING))
    assert (first["arguments"], first["status"]) == ('{"path": "a\\nb"', "incomplete")
    assert (second["arguments"], second["status"]) == ("{}", "completed")
