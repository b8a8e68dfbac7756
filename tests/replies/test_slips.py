"""Calls as models really write them, with the slips that other servers' users have reported."""

import json

import pytest

from support.replies import FAMILIES, hermes, tool, xml
from tests.replies.scripted import QUESTION, chunks_for, ids_of, plan_for, planner_of, read
from tokenspool.schemas.chunk import fold
from tokenspool.worker.text.replies.scanner import Scanner

STRING = {"type": "string"}
TOOLS = [tool("save", path=STRING, text=STRING, force={"type": "boolean"}, tags={"type": "array"})]
JOB = {"messages": QUESTION, "tools": TOOLS, "reasoning": True}
SAVE = ("save", {"path": "a.txt", "text": "hi"})
CALL = xml([SAVE])
THOUGHT = "Hm\n</think>\n\n"


def read_any_way(family, reply):
    """Its thinking, text and calls, which are the same with a takeover after every token."""
    ids, planner = ids_of(family, reply), planner_of(family)
    result = fold("job", chunks_for(planner, ids, JOB))
    everywhere = range(len(ids))
    assert fold("job", chunks_for(planner, ids, JOB, everywhere, everywhere)) == result
    calls = [(call.name, json.loads(call.arguments)) for call in result.tool_calls]
    return result.reasoning, result.text, calls


@pytest.mark.parametrize(
    "reply",
    [
        CALL.replace("</parameter>\n", "", 1),
        CALL.replace("</parameter>\n", ""),
        CALL.removeprefix("<tool_call>\n"),
        CALL.removesuffix("\n</tool_call>"),
        CALL.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>"),
    ],
    ids=["one closing", "any closing", "the opening", "the ending", "both outer tags"],
)
def test_xml_that_lacks_a_tag_is_still_the_call(reply):
    assert read_any_way("xml", THOUGHT + reply) == ("Hm", "", [SAVE])


def test_text_may_follow_calls_that_have_no_outer_tags():
    bare = CALL.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>")
    assert read_any_way("xml", f"{THOUGHT}{bare}\n{bare}\nDone.") == ("Hm", "Done.", [SAVE] * 2)


@pytest.mark.parametrize(
    "text",
    ["a </parameter> b", "</parameter> and </tool_call>\nb", "a\n<parameter=other>\nb", '5"'],
)
def test_an_xml_value_may_hold_tags(text):
    made = [("save", {"text": text, "path": "a.txt"})]
    assert read_any_way("xml", THOUGHT + xml(made))[1:] == ("", made)


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        ("force", "TRUE", True),
        ("tags", "['a', None, {'b': True}]", ["a", None, {"b": True}]),
        ("text", "TRUE", "TRUE"),
        ("text", "['a']", "['a']"),
    ],
)
def test_an_xml_value_in_another_notation_gets_the_type_of_its_schema(key, written, meant):
    calls = read_any_way("xml", THOUGHT + xml([("save", {key: written})]))[2]
    assert calls == [("save", {key: meant})]


@pytest.mark.parametrize("name", ["hermes", "llama", "mistral", "mistral array", "harmony"])
def test_a_raw_newline_in_a_json_string_is_a_newline(name):
    made = [("save", {"text": "one\n\ttwo"})]
    reply = FAMILIES[name].write_calls(made).replace("\\n\\t", "\n\t")
    assert read_any_way(name, reply)[1:] == ("", made)


def test_the_end_of_the_turn_closes_a_call_and_max_tokens_does_not():
    reply = hermes([SAVE]).removesuffix("</tool_call>")
    assert read_any_way("hermes", reply)[1:] == ("", [SAVE])
    assert read("hermes", reply, ended=False, **JOB).tool_calls == []


@pytest.mark.parametrize("ending", ["", "\n</think>", "\n</think>\n\n"])
@pytest.mark.parametrize("count", [1, 2])
def test_calls_that_end_the_turn_count_even_if_the_thinking_is_not_closed_first(ending, count):
    reply = f"I will save.\n\n{xml([SAVE] * count)}{ending}"
    assert read_any_way("xml", reply) == ("I will save.", "", [SAVE] * count)


def test_a_call_in_thinking_that_goes_on_or_is_cut_off_is_only_a_thought():
    assert read_any_way("xml", f"Maybe {CALL}\n</think>\n\nNo.") == (f"Maybe {CALL}", "No.", [])
    assert read_any_way("xml", f"Maybe {CALL} or not.")[1:] == ("", [])
    assert read("xml", f"Maybe {CALL}", ended=False, **JOB).tool_calls == []


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary<|channel|>commentary to=functions.save <|constrain|>json",
        "<|channel|>commentary to=functions.save<|channel|>commentary json",
        " to=functions.save<|channel|>analysis<|channel|>commentary",
    ],
)
def test_a_harmony_header_may_name_two_channels(header):
    thought = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
    reply = f"{thought}{header}<|message|>{json.dumps(SAVE[1])}<|call|>"
    assert read_any_way("harmony", reply) == ("Hm", "", [SAVE])
    answer = f"{thought}<|channel|>commentary<|channel|>final<|message|>Four."
    assert read_any_way("harmony", answer) == ("Hm", "Four.", [])


def test_granite_3_may_spell_out_another_marker_than_its_template_names():
    reply = FAMILIES["granite array"].write_calls([SAVE]).replace("<|tool_call|>", "<tool_call>")
    assert read_any_way("granite array", reply)[1:] == ("", [SAVE])


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('{ path: <|"|>a"b\n}<|"|>, force: True }', {"path": 'a"b\n}', "force": True}),
        (
            '{<|"|>path<|"|>:"a",tags:[None,{my key:-1e-07}]}',
            {"path": "a", "tags": [None, {"my key": -1e-07}]},
        ),
        ('{text:<|"|><tool_call|><|"|>}', {"text": "<tool_call|>"}),
        ("{path:a.txt}", None),
        ("{force:true}}", None),
    ],
)
def test_gemma_may_mix_its_notation_with_json_and_python(written, meant):
    reply = f"<|tool_call>call:save{written}<tool_call|>"
    assert read_any_way("gemma", reply)[1:] == (("", [("save", meant)]) if meant else (reply, []))


@pytest.mark.parametrize("name", ["hermes", "xml"])
def test_a_call_is_parsed_once_however_often_its_argument_has_the_closing_tag(name, monkeypatch):
    parsed, calls_in = [], Scanner.calls_in
    monkeypatch.setattr(Scanner, "calls_in", lambda *a: parsed.append(a) or calls_in(*a))
    made = [("save", {"text": "</tool_call>" * 300})]
    [call] = read(name, FAMILIES[name].write("Hm", "", made), **JOB).tool_calls
    assert (json.loads(call.arguments), len(parsed)) == (made[0][1], 1)


def test_a_brace_and_endless_newlines_are_not_kept_to_be_searched_again():
    reply = plan_for(planner_of("llama"), JOB)[1].reply
    reply.add_all(ids_of("llama", "{")[:-1] + ids_of("llama", "\n")[:-1] * 100)
    assert "".join(reply.whole_text).startswith("{" + "\n" * 50)
