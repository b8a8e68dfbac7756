"""What a chat template is given of a job's efforts and earlier calls, and --response-template."""

import copy
import json

import pytest

from support.plain import result, submit
from support.replies import FAMILIES, tokenizer_of, tool
from support.stack import Stack
from tests.replies.scripted import QUESTION
from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.job import parse_job
from tokenspool.worker.text.chat import ChatTemplate
from tokenspool.worker.text.replies.response_template import read_response_template

SPEC = FAMILIES["response template"].response_template
EACH_CALL = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% for c in m.tool_calls %}"
END = "{% endfor %}|{% endfor %}"


def rendered(template, messages=QUESTION, **fields):
    tokenizer = copy.copy(tokenizer_of("hermes"))
    tokenizer.chat_template = template
    return ChatTemplate(tokenizer).render(parse_job({"messages": messages, **fields}), 0)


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
    template = "{# [TOOL_CALLS] #}{{ messages[1].tool_calls[0].id }} {{ messages[2].tool_call_id }}"
    call, answer = rendered(template, history("call_from-elsewhere")).split()
    assert (call, len(call), call.isalnum()) == (answer, 9, True)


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
