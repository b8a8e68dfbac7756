"""What a chat template is given of a job's efforts and earlier calls, and --response-template."""

import copy
import json

import pytest

from support.plain import result, submit
from support.replies import FAMILIES, tokenizer_of, tool
from support.stack import Stack
from tests.replies.scripted import QUESTION
from tokenspool.producer.openai.chat import ChatRequest
from tokenspool.schemas.errors import InvalidJob, SetupError
from tokenspool.schemas.job import parse_job
from tokenspool.worker.text.prompts.chat import ChatTemplate
from tokenspool.worker.text.replies.response_template import read_response_template

SPEC = FAMILIES["response template"].response_template
EACH_CALL = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% for c in m.tool_calls %}"
END = "{% endfor %}|{% endfor %}"


def rendered(template, messages=QUESTION, format=2, **fields):
    tokenizer = copy.copy(tokenizer_of("hermes"))
    tokenizer.chat_template = template
    return ChatTemplate(tokenizer, format).render(parse_job({"messages": messages, **fields}), 0)


def history(*ids):
    function = {"name": "f", "arguments": '{"city": "Köln"}'}
    calls = [{"id": id, "type": "function", "function": function} for id in ids]
    results = [{"role": "tool", "tool_call_id": id, "content": id} for id in ids]
    return [*QUESTION, {"role": "assistant", "content": None, "tool_calls": calls}, *results]


@pytest.mark.parametrize(
    "arguments",
    [
        "{{ c.function.arguments | tojson }}",
        "{{ '' + c.function.arguments }}",
        '{% for k, v in c.function.arguments.items() %}{"{{ k }}": "{{ v }}"}{% endfor %}',
    ],
)
def test_an_earlier_call_is_encoded_once_however_the_template_writes_it(arguments):
    text = rendered(EACH_CALL + arguments + END, history("a"))
    assert text == 'user: Well? |assistant:  {"city": "Köln"}|tool: a |'


def test_a_template_that_takes_one_call_a_turn_gets_each_before_its_result():
    template = f"{{# {FAMILIES['llama'].hint} #}}{EACH_CALL}{{{{ c.id }}}}{END}"
    text = rendered(template, history("a", "b"))
    assert text == "user: Well? |assistant:  a|tool: a |assistant:  b|tool: b |"


def test_mistral_gets_ids_of_nine_characters_that_still_match():
    template = (
        f"{{# [TOOL_CALLS] #}}{EACH_CALL}{{{{ c.id }}}} {END} {{{{ messages[2].tool_call_id }}}}"
    )
    *_, call, _, _, _, answer = rendered(template, history("call_from-elsewhere")).split()
    assert (call, len(call), call.isalnum()) == (answer, 9, True)


def chat(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def skipping(condition):
    rest = "{{ m.role }}: {{ m.content }}|{% endif %}{% endfor %}"
    return "{% for m in messages %}{% if not (" + condition + ") %}" + rest


def refusing(condition):
    return skipping(f"({condition}) and raise_exception('no')")


LATER_SYSTEM = "m.role == 'system' and not loop.first"
INSTRUCTED = chat(
    ("system", "S"), ("developer", "D"), ("user", "U"), ("developer", "E"), ("user", "V")
)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (skipping("false"), "system: S\n\nD|user: U|system: E|user: V|"),
        (skipping(LATER_SYSTEM), "system: S\n\nD\n\nE|user: U|user: V|"),
        (refusing(LATER_SYSTEM), "system: S\n\nD\n\nE|user: U|user: V|"),
        (skipping("m.role == 'system'"), "user: S\n\nD\n\nE\n\nU|user: V|"),
        (refusing("m.role == 'system'"), "user: S\n\nD\n\nE\n\nU|user: V|"),
    ],
)
def test_instructions_are_merged_until_the_template_keeps_them_all(template, text):
    assert rendered(template, INSTRUCTED) == text


def test_a_stored_job_of_format_1_has_the_prompt_that_it_started_with():
    text = rendered(skipping("m.role == 'developer'"), INSTRUCTED, format=1)
    assert text == "system: S|user: U|user: V|"


def test_a_message_that_the_template_would_skip_is_an_error():
    with pytest.raises(InvalidJob, match="leave out one whose role is 'tool'"):
        rendered(skipping("m.role == 'tool'"), chat(("user", "1"), ("tool", "1")))


def test_a_template_that_reads_only_parts_gets_parts():
    template = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    assert rendered(template) == "Well?"


@pytest.mark.parametrize("arguments", [None, "null", ""])
def test_a_call_with_no_arguments_and_a_result_with_no_content_render(arguments):
    messages = history("a")
    messages[1]["tool_calls"][0]["function"]["arguments"], messages[2]["content"] = arguments, None
    template = EACH_CALL + "{{ c.function.arguments.items() | list }}" + END
    assert rendered(template, messages) == "user: Well? |assistant:  []|tool:  |"


def test_an_empty_turn_renders_where_a_template_refuses_one():
    messages = chat(("user", "U"), ("assistant", None), ("user", "V"))
    assert rendered(refusing("not m.content"), messages) == "user: U|assistant:  |user: V|"


def test_refusal_and_thinking_parts_render():
    parts = [{"type": "thinking", "thinking": "Hm"}, {"type": "refusal", "refusal": "No"}]
    body = {"model": "m", "messages": chat(("user", "U"), ("assistant", parts), ("user", "V"))}
    [job] = ChatRequest.read(body).translate().jobs
    template = "{% for m in messages %}{{ m.reasoning_content }}/{{ m.content }} {% endfor %}"
    assert rendered(template, job.messages) == "/U Hm/No /V "


def test_a_tool_with_no_parameters_renders_where_a_template_needs_them():
    template = "{{ tools[0].function.parameters.properties | tojson }}{{ messages[0].content }}"
    assert rendered(template, tools=[{"type": "function", "function": {"name": "f"}}]) == "{}Well?"


# These two are as strict as gpt-oss's template is.
HARMONY = f"{{# {FAMILIES['harmony'].hint} #}}"


def test_harmony_gets_its_own_reply_back_with_thinking_text_and_a_call():
    messages = history("a")
    messages[1] |= {"content": "On it.", "reasoning_content": "Hm"}
    thought = "(m.thinking or m.reasoning_content)"
    template = HARMONY + refusing(f"m.content and {thought}") + "{{ messages[1].thinking }}"
    assert rendered(template, messages).endswith("|Hm\n\nOn it.")


def test_harmony_is_shown_the_types_behind_references_and_any_default():
    each = "{{ k }} {{ p.type }} {{ p.description }} {{ '' + p.default if p.enum }};"
    template = HARMONY + "{% for k, p in tools[0].function.parameters.properties.items() %}"
    template += each + "{% endfor %}{{ messages[0].content }}"
    function = tool(
        "f",
        size={"type": "integer", "enum": [1, 2, 3], "default": 1},
        node={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]},
    )
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}
    function["function"]["parameters"]["$defs"] = {"node": node}
    assert (
        rendered(template, tools=[function]) == "size integer One of: 1, 2, 3 1;node object  ;Well?"
    )


def test_granite_3_is_shown_its_earlier_calls():
    text = rendered(f"{{# {FAMILIES['granite array'].hint} #}}" + skipping("false"), history("a"))
    assert '<|tool_call|>[{"name": "f", "arguments": {"city": "Köln"}}]' in text


@pytest.mark.parametrize(("effort", "switch"), [("none", "False"), ("low", "True"), (None, "")])
def test_an_effort_sets_the_switch_of_a_template_like_qwens(effort, switch):
    assert rendered("<{{ enable_thinking }}>", reasoning_effort=effort) == f"<{switch}>"


@pytest.mark.parametrize(("effort", "level"), [("minimal", "low"), ("high", "high")])
def test_a_template_with_levels_gets_the_nearest_that_it_has(effort, level):
    assert rendered("{{ reasoning_effort }}", reasoning_effort=effort) == level


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        ("{", "is no response template"),
        ("[]", "is no response template"),
        (json.dumps(SPEC | {"fields": {"content": {}}}), 'no field named "tool_calls"'),
        (json.dumps(SPEC | {"fields": {"tool_calls": {"open_pattern": "("}}}), "is no response"),
    ],
)
def test_a_faulty_response_template_is_refused(tmp_path, content, message):
    if content:
        (tmp_path / "template.json").write_text(content)
    with pytest.raises(SetupError, match=message):
        read_response_template(tmp_path / "template.json")


def test_a_response_template_file_teaches_a_worker_its_models_calls(tmp_path, tiny_folder):
    function = {"name": "f", "arguments": {"said": "{content}"}}
    call = {"open": "@", "close": "#", "transform": {"function": function}}
    spec = {"start_anchor": "<|im_start|>assistant\n", "fields": {"tool_calls": call}}
    (path := tmp_path / "template.json").write_text(json.dumps(spec), encoding="utf-8-sig")
    # Penalties make a random model say each of three tokens once, in the order of their biases.
    ids = [tokenizer_of("hermes").convert_tokens_to_ids(each) for each in "@x#"]
    job = {"messages": QUESTION, "tools": [tool("f", said={"type": "string"})], "max_tokens": 3}
    job |= {"logit_bias": dict(zip(map(str, ids), (100, 70, 40), strict=True))}
    job |= {"temperature": 0, "repetition_penalty": 100}
    with Stack(tmp_path, tiny_folder, name="m", threads=1, response_template=path) as stack:
        [made] = result(stack.redis, submit(stack.redis, "m", job))["tool_calls"]
    assert (made["name"], json.loads(made["arguments"])) == ("f", {"said": "x"})
