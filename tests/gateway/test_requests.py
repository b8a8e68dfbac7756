"""From a request's body to its jobs."""

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from tokenspool import InvalidJob, Job
from tokenspool.producer.openai.chat import ChatRequest
from tokenspool.producer.openai.completions import CompletionRequest

MESSAGES = [{"role": "user", "content": "Hi"}]


def jobs_of(chat, **parameters):
    prompt = {"messages": MESSAGES} if chat else {"prompt": "Hi"}
    request = (ChatRequest if chat else CompletionRequest).read(
        {"model": "m"} | prompt | parameters
    )
    return request.translate().jobs


def job_with(**fields):
    """Every answer has a `system_fingerprint` and a `usage`, so every job asks for those."""
    return Job(**fields, include=["model", "usage"])


def test_a_plain_request_asks_for_nothing_extra_and_only_completions_stop_at_16():
    assert jobs_of(chat=True) == [job_with(messages=MESSAGES)]
    assert jobs_of(chat=False) == [job_with(prompt="Hi", max_tokens=16)]


@pytest.mark.parametrize(
    ("chat", "shape"), [(True, chat_create_params), (False, completion_create_params)]
)
def test_every_parameter_that_the_openai_package_knows_may_be_null(chat, shape):
    names = shape.CompletionCreateParamsStreaming.__annotations__.keys()
    nulls = dict.fromkeys(names - {"model", "messages", "prompt"})
    assert jobs_of(chat, **nulls) == jobs_of(chat)


@pytest.mark.parametrize("chat", [True, False])
def test_parameters_without_an_effect_on_the_answer_pass(chat):
    idle = {"user": "u", "store": False, "metadata": {"a": "b"}, "tools": [], "n": 1, "best_of": 1}
    idle |= {"tool_choice": "none", "suffix": "", "echo": False, "logprobs": False}
    assert jobs_of(chat, **idle, response_format={"type": "text"}) == jobs_of(chat)


def test_sampling_parameters_and_our_extras_reach_the_job():
    fields = {"temperature": 0.5, "top_p": 0.9, "presence_penalty": 1, "frequency_penalty": -1}
    fields |= {"seed": 7, "top_k": 3, "min_p": 0.1, "repetition_penalty": 1.2, "min_tokens": 2}
    fields |= {"regex": "a+", "chat_template_kwargs": {"enable_thinking": False}}
    [job] = jobs_of(True, **fields, stop="x", logit_bias={"5": -100}, max_completion_tokens=9)
    assert job == job_with(
        messages=MESSAGES, **fields, stop=["x"], logit_bias={5: -100}, max_tokens=9
    )


def test_vllms_switches_pass_when_they_ask_for_what_we_do():
    begun = [*MESSAGES, {"role": "assistant", "content": "Well,"}]
    for messages, continuing in (begun, True), (MESSAGES, False):
        switches = {"continue_final_message": continuing, "add_generation_prompt": not continuing}
        switches |= {"add_special_tokens": False, "use_beam_search": False, "length_penalty": 1.0}
        assert jobs_of(True, messages=messages, **switches) == [job_with(messages=messages)]


def test_the_switches_for_special_tokens_reach_the_job():
    switches = {"add_special_tokens": False, "skip_special_tokens": False}
    assert jobs_of(False, **switches) == [job_with(prompt="Hi", max_tokens=16, **switches)]


@pytest.mark.parametrize(
    ("kind", "value", "field"),
    [
        ("json", {"type": "integer"}, {"json_schema": {"type": "integer"}}),
        ("json", '{"type": "integer"}', {"json_schema": {"type": "integer"}}),
        ("regex", "a+", {"regex": "a+"}),
        ("grammar", 'root ::= "a"', {"grammar": 'root ::= "a"'}),
        ("choice", ["a", "b"], {"regex": "a|b"}),
    ],
)
def test_vllms_constraints_are_ours_in_both_of_its_spellings(kind, value, field):
    options = {kind: value, "json_object": None, "disable_any_whitespace": True}
    for how in {"structured_outputs": options}, {f"guided_{kind}": value}:
        assert jobs_of(False, **how) == [job_with(prompt="Hi", **field)]


@pytest.mark.parametrize(("number", "priority"), [(-5, "high"), (0, None), (1, "low")])
def test_of_vllms_priorities_the_lowest_number_goes_first(number, priority):
    request = ChatRequest.read({"model": "m", "messages": MESSAGES, "priority": number})
    assert request.translate().options.get("priority") == priority


@pytest.mark.parametrize(
    ("parameters", "instead"),
    [
        ({"use_beam_search": True}, '"n" choices'),
        ({"return_tokens_as_token_ids": True}, '"return_token_ids"'),
        ({"structured_outputs": {"structural_tag": "{}"}}, '"tools" with "strict"'),
        ({"max_new_tokens": 5}, 'did you mean "max_tokens"'),
    ],
)
def test_a_refusal_names_what_to_use_instead(parameters, instead):
    with pytest.raises(InvalidJob, match=instead):
        jobs_of(True, **parameters)


def test_top_p_0_is_greedy():
    assert jobs_of(True, top_p=0, temperature=0.7) == [job_with(messages=MESSAGES, temperature=0)]


def test_a_json_schema_format_with_no_schema_asks_for_any_json():
    format = {"type": "json_schema", "json_schema": {"name": "x"}}
    assert jobs_of(True, response_format=format) == [job_with(messages=MESSAGES, json_schema={})]


@pytest.mark.parametrize(
    ("chat", "parameters", "most"),
    [
        (False, {"prompt": [5] * 1984, "echo": True, "logprobs": 100}, 5),
        (False, {"prompt": ["word" * 984] * 2, "echo": True, "logprobs": 100}, 5),
        (False, {"prompt": "word" * 984, "logprobs": 100}, 625),
        (True, {"logprobs": True, "top_logprobs": 20}, 12),
        (
            True,
            {"messages": [{"role": "user", "content": "word" * 2000}], "prompt_logprobs": 100},
            5,
        ),
        (True, {"logprobs": True, "max_tokens": 10_000}, 100),
    ],
)
def test_an_answer_may_hold_a_million_logprobs_and_no_more(chat, parameters, most):
    assert jobs_of(chat, **parameters, n=most)
    with pytest.raises(InvalidJob, match="the limit is 1,000,000"):
        jobs_of(chat, **parameters, n=most + 1)


def test_content_parts_and_the_developer_role_become_what_templates_know():
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    messages = [{"role": "developer", "content": parts, "name": None}]
    assert jobs_of(True, messages=messages)[0].messages == [
        {"role": "system", "content": "One\nTwo"}
    ]


@pytest.mark.parametrize(
    ("chat", "name", "value"),
    [
        (False, "tools", [{"type": "function", "function": {"name": "f"}}]),
        (True, "tools", [{"type": "custom", "custom": {"name": "f"}}]),
        (True, "tools", {}),
        (True, "functions", [{"name": "f"}]),
        (True, "tool_choice", "required"),
        (True, "modalities", ["text", "audio"]),
        (False, "reasoning_effort", "high"),
        (True, "reasoning_effort", "huge"),
        (True, "reasoning", "yes"),
        (True, "reasoning", {"exclude": True}),
        (True, "reasoning_budget", -1),
        (True, "echo", True),
        (True, "prompt", "Hi"),
        (True, "logprobs", 5),
        (True, "top_logprobs", 3),
        (True, "max_completion_tokens", -1),
        (True, "messages", []),
        (True, "messages", "Hi"),
        (True, "messages", [{"role": "user", "content": [{"type": "image_url"}]}]),
        (True, "messages", [{"role": "user", "content": ["Hi"]}]),
        (True, "messages", [{"content": "Hi"}]),
        (True, "response_format", {"type": "json_schema", "json_schema": {"schema": "x"}}),
        (True, "continue_final_message", True),
        (True, "add_generation_prompt", False),
        (True, "add_special_tokens", True),
        (False, "continue_final_message", True),
        (False, "use_beam_search", True),
        (False, "top_p", False),
        (True, "stream_options", {"include_timings": True}),
        (False, "suffix", "."),
        (False, "best_of", 3),
        (False, "max_new_tokens", 3),
        (False, "prompt_logprobs", -1),
        (False, "priority", 1.5),
        (False, "truncate_prompt_tokens", 0),
        (False, "bad_words", [" "]),
        (False, "guided_json", "{"),
        (False, "guided_choice", []),
        (True, "structured_outputs", {"regex": "a", "choice": ["a"]}),
        (True, "structured_outputs", {"regex": 5}),
        (False, "logprobs", True),
        (False, "logprobs", 101),
        (False, "n", 0),
        (False, "n", 1.5),
        (False, "n", float("nan")),
        (False, "n", 10**9),
        (False, "temperature", -1),
        (False, "temperature", "1"),
        (False, "logit_bias", {"a": 1}),
        (False, "stream", "yes"),
        (False, "model", 5),
        (False, "prompt", ""),
        (False, "prompt", []),
        (False, "prompt", [[1], []]),
        (False, "prompt", [1, "a"]),
        (False, "prompt", [-1]),
        (False, "prompt", "\ud83d"),
        (False, "prompt", ["a"] * 1025),
    ],
)
def test_a_parameter_that_is_wrong_or_not_honoured_is_refused_by_name(chat, name, value):
    with pytest.raises(InvalidJob, match=f'"{name}"') as refusal:
        jobs_of(chat, **{name: value})
    assert (refusal.value.code, refusal.value.field) == ("invalid_job", name)


def test_a_small_request_cannot_put_gigabytes_into_redis():
    with pytest.raises(InvalidJob, match="bytes in all"):
        jobs_of(False, prompt="x" * 2**20, n=1000)
