import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.replies import FAMILIES, hermes, tokenizer_of, tool, xml
from tests.replies.scripted import EOS, QUESTION, chunks_for, ids_of, planner_of, read
from tokenspool.schemas.chunk import fold

TOOLS = [
    tool("rm", path={"type": "string"}, dry_run={"type": "boolean"}),
    tool("add", terms={"type": "array"}, scale={"type": "number"}),
    tool("ping"),
]
JOB = {"messages": QUESTION, "tools": TOOLS, "reasoning": True}
RM = ("rm", {"path": "/tmp/é", "dry_run": True})

# Words that are not markers, though some start like one.
WORDS = ["Yes", "é", "🦜", "<", "<tool", "</th", "[TOOL", "}", '"', "\\", "12", "a\n\nb", "null"]
texts = st.lists(st.sampled_from(WORDS), max_size=5).map(" ".join)
calls = st.one_of(
    st.tuples(st.just("rm"), st.fixed_dictionaries({"path": texts, "dry_run": st.booleans()})),
    st.tuples(st.just("add"), st.fixed_dictionaries({"terms": st.lists(texts, max_size=2)})),
    st.just(("add", {"scale": 1.5})),
    st.just(("ping", {})),
)


def calls_in(result):
    return [(call.name, json.loads(call.arguments)) for call in result.tool_calls]


def folded_however_it_is_cut(family, ids, job, data):
    planner, job = planner_of(family), job | {"include": ["token_ids", "reasoning_tokens"]}
    whole = fold("job", chunks_for(planner, ids, job))
    cuts, everywhere = data.draw(st.sets(st.integers(1, len(ids)))), range(len(ids))
    assert fold("job", chunks_for(planner, ids, job, cuts)) == whole
    assert fold("job", chunks_for(planner, ids, job, cuts, takeovers=cuts)) == whole
    assert fold("job", chunks_for(planner, ids, job, everywhere, takeovers=everywhere)) == whole
    assert whole.token_ids == ids[: whole.completion_tokens]
    return whole


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(thought=texts, text=texts, made=st.lists(calls, max_size=3), data=st.data())
def test_any_chunks_and_takeovers_give_what_the_model_meant(name, thought, text, made, data):
    family = FAMILIES[name]
    thought, made = thought if family.thinking else None, made[: family.most_calls]
    result = folded_however_it_is_cut(
        name, ids_of(name, family.write(thought, text, made)), JOB, data
    )
    assert (result.reasoning, result.text, calls_in(result)) == (thought, text, made)
    assert len({call.id for call in result.tool_calls}) == len(made)
    assert result.finish_reason == "stop"


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_a_damaged_reply_is_also_read_the_same_however_it_is_cut(name, data):
    family = FAMILIES[name]
    thought = "Hm 🦜" if family.thinking else None
    ids = ids_of(name, family.write(thought, "So 🦜:", [RM, ("ping", {})][: family.most_calls]))
    for _ in range(data.draw(st.integers(0, 3))):
        at = data.draw(st.integers(0, len(ids) - 1))
        ids[at : at + 1] = data.draw(st.lists(st.sampled_from(ids), min_size=1, max_size=2))
    options = st.fixed_dictionaries(
        {
            "stop": st.sampled_from([[], ["🦜:x"], [":"], ["\n"]]),
            "parallel_tool_calls": st.booleans(),
            "skip_special_tokens": st.booleans(),
        }
    )
    folded_however_it_is_cut(name, ids, JOB | data.draw(options), data)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_is_cut_off_anywhere_stays_text(name):
    family, tokenizer = FAMILIES[name], tokenizer_of(name)
    before = family.thinking.format("Hm") if family.thinking else ""
    ids, start = ids_of(name, before + family.write_calls([RM]))[:-1], len(ids_of(name, before))
    for length in range(start, len(ids)):
        result = fold("job", chunks_for(planner_of(name), ids[:length], JOB, range(length)))
        assert (result.tool_calls, result.finish_reason) == ([], "length")
        # Special tokens are shown once they have opened a call, and skipped until then.
        written = [tokenizer.decode(ids[start:length], skip) for skip in (False, True)]
        if "rm" in written[0]:
            assert result.text.endswith(tuple(each[-2:] for each in written))
            assert "rm" in result.text


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("hermes", '<tool_call>\n{"name": "rm", "arguments": {"path": }}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "rm", "arguments": {"path": NaN}}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "rm", "arguments": ["a"]}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "rm", "path": "a"}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "unheard_of", "arguments": {}}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "ping", "arguments": {}\n'),
        ("hermes", "<tool_call></tool_call>"),
        ("hermes", f"<tool_call>{'[' * 3000}</tool_call>"),
        ("xml", "<tool_call>\n<function=rm>\n<parameter=path>\na\n</parameter>\n</tool_call>"),
        ("xml", "Use <function=unheard_of></function> for that."),
        ("xml", "<tool_call>\n<function=rm>\nplease\n</function>\n</tool_call>"),
        ("llama", '{"name": "Ada", "born": 1815}'),
        ("llama", 'Write {"name": "ping", "parameters": {}}'),
        ("mistral", '[TOOL_CALLS]rm[ARGS]{"path": "a"'),
        ("mistral array", '[TOOL_CALLS] [{"name": "ping", "arguments": {}}, 5]'),
        ("response template", '<act>rm{"path"}</act>'),
    ],
    ids=lambda value: value[:50],
)
def test_a_malformed_call_stays_text(name, reply):
    result = read(name, ("</think>" if name == "xml" else "") + reply, **JOB)
    assert (result.text, result.tool_calls) == (reply, [])


def test_a_call_after_a_malformed_one_is_still_read():
    broken = '<tool_call>\n{"name": "rm\n</tool_call>'
    result = read("hermes", f"{broken}\n{hermes([RM])}\nDone.", **JOB)
    assert (result.text, calls_in(result)) == (f"{broken}\nDone.", [RM])


@pytest.mark.parametrize("name", FAMILIES)
def test_markers_inside_an_argument_do_not_end_its_call(name):
    made = [("add", {"terms": ["</tool_call> </parameter> </act> [TOOL_CALLS] <|call|> <think>"]})]
    family, tokenizer = FAMILIES[name], tokenizer_of(name)
    reply = family.write("" if family.thinking else None, "", made)
    before, quoted, after = reply.partition(made[0][1]["terms"][0])
    spelled = [id for character in quoted for id in tokenizer.encode(character)]
    ids = [*tokenizer.encode(before), *spelled, *tokenizer.encode(after), EOS]
    assert calls_in(fold("job", chunks_for(planner_of(name), ids, JOB))) == made


def test_a_special_token_that_is_only_spelled_out_starts_no_call():
    quoted = "[TOOL_CALLS]ping[ARGS]{}"
    ids = [*(id for each in quoted for id in tokenizer_of("mistral").encode(each)), EOS]
    result = fold("job", chunks_for(planner_of("mistral"), ids, JOB))
    assert (result.text, result.tool_calls) == (quoted, [])


def test_arguments_keep_the_numbers_that_the_model_wrote():
    arguments = '{"scale": 1e999, "terms": [0.10000000000000000000001]}'
    reply = f'<tool_call>{{"arguments": {arguments}, "name": "add"}}</tool_call>'
    assert read("hermes", reply, **JOB).tool_calls[0].arguments == arguments


def test_an_xml_value_gets_the_type_of_its_schema():
    optional = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    typed = {
        "zip": ({"type": "string"}, "123"),
        "code": ({"type": "string", "pattern": "^[0-9]+$"}, "45"),
        "quoted": ({"type": "string"}, '  "x"\n'),
        "count": ({"$ref": "#/$defs/count"}, 3),
        "none": (optional, None),
        "some": (optional, "true"),
        "flag": ({"type": "boolean"}, False),
        "wrong": ({"type": "integer"}, "many"),
    }
    function = tool("f", **{key: schema for key, (schema, _) in typed.items()})
    function["function"]["parameters"]["$defs"] = {"count": {"type": "integer"}}
    made = [("f", {key: value for key, (_, value) in typed.items()})]
    assert calls_in(read("xml", "</think>" + xml(made), tools=[function], reasoning=True)) == made


def test_stop_strings_and_calls_count_only_in_the_answer():
    thought = f"STOP {hermes([RM])}"
    made = [("rm", {"path": "STOP"})]
    reply = f"<think>{thought}</think>{hermes(made)}Done STOP more"
    result = read("hermes", reply, **JOB, stop=["STOP"], include=["stop_reason"])
    assert (result.reasoning, calls_in(result)) == (thought, made)
    assert (result.text, result.stop_reason) == ("Done ", "string")


def test_in_a_stored_job_of_format_1_thinking_is_text_and_a_call_in_it_is_no_call():
    thinking = f"<think>\n{hermes([RM])}\n</think>"
    ids = ids_of("hermes", f"{thinking}\n\n{hermes([('ping', {})])}")
    job = {"messages": QUESTION, "tools": TOOLS}
    result = fold("job", chunks_for(planner_of("hermes"), ids, job, format=1))
    assert (result.text, result.reasoning, calls_in(result)) == (thinking, None, [("ping", {})])


@pytest.mark.parametrize("name", [name for name in FAMILIES if FAMILIES[name].thinking])
def test_a_plain_chats_text_is_its_answer_alone_across_any_takeover(name):
    ids, everywhere = ids_of(name, FAMILIES[name].write("Hm. STOP", "Four. STOP no", [])), range(99)
    job = {"messages": QUESTION, "stop": "STOP"}
    result = fold("job", chunks_for(planner_of(name), ids, job, everywhere, everywhere))
    assert (result.text, result.reasoning) == ("Four. ", None)


def test_the_text_of_a_raw_prompt_keeps_its_thinking():
    assert read("hermes", "<think>Hm</think>Yes", prompt="Q").text == "<think>Hm</think>Yes"


def test_a_tag_in_the_question_or_later_in_the_answer_opens_no_thinking():
    asked = [{"role": "user", "content": "What is <think>"}]
    result = read("hermes", "A <think> tag.", messages=asked, reasoning=True)
    assert (result.text, result.reasoning) == ("A <think> tag.", "")


def test_a_prompt_may_open_the_thinking_itself():
    result = read("hermes", " see.</think>\n\nYes", prompt="Q <think>Let me", reasoning=True)
    assert (result.reasoning, result.text) == (" see.", "Yes")


def test_thinking_that_is_cut_off_is_reasoning():
    job = {"reasoning": True, "include": ["reasoning_tokens"]}
    result = read("hermes", "<think>one two", ended=False, **job)
    assert (result.reasoning, result.text, result.reasoning_tokens) == ("one two", "", 2)


@pytest.mark.parametrize("name", ["hermes", "hermes spelled out"])
def test_reasoning_tokens_leave_out_the_markers(name):
    result = read(name, "<think> a b c</think> d", reasoning=True, include=["reasoning_tokens"])
    assert result.reasoning_tokens == 3


@pytest.mark.parametrize("name", ["hermes", "llama", "mistral", "mistral array"])
def test_without_parallel_calls_the_turn_ends_at_the_first(name):
    reply = FAMILIES[name].write_calls([RM, ("ping", {})])
    result = read(name, reply, **JOB, parallel_tool_calls=False)
    assert (calls_in(result), result.text, result.finish_reason) == ([RM], "", "stop")


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.ping<|channel|>commentary json<|message|>",
        "<|channel|>commentary to=functions.ping<|constrain|>json<|message|>",
        "<|channel|>analysis to=functions.ping code<|message|>",
    ],
)
def test_harmony_may_name_the_function_on_either_side_of_the_channel(header):
    result = read("harmony", header + "{}<|call|>", **JOB)
    assert (calls_in(result), result.text, result.reasoning) == ([("ping", {})], "", "")


def test_a_call_has_another_id_in_the_next_turn():
    later = [*QUESTION, {"role": "assistant", "content": "What?"}, *QUESTION]
    first, second = (
        read("hermes", hermes([RM]), messages=each, tools=TOOLS) for each in (QUESTION, later)
    )
    assert first.tool_calls[0].id != second.tool_calls[0].id
