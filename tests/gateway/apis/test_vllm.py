"""vLLM's routes and fields, decisions and /openapi.json, with transformers as the oracle."""

import json

import jsonschema
import openai
import pytest
import torch
from fastapi.openapi.models import OpenAPI

from support import oracle
from support.checkpoints import SMOL
from tests.gateway.apis.shapes import posted
from tests.gateway.apis.test_same_tokens import CHAT, MESSAGES, RESPONSES
from tests.gateway.shapes import check

HI = [{"role": "user", "content": "Hi 🦜"}]
TINY = {"model": "tiny", "seed": 1, "max_tokens": 4}


def chat_ids(messages, **how):
    how = how or {"add_generation_prompt": True}
    return oracle.tokenizer(SMOL).apply_chat_template(messages, **how).input_ids


def events_of(gateway, path, **body):
    lines = gateway.http.post(path, json=body | {"stream": True}).text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


@pytest.mark.parametrize("text", ["", " Hi 🦜<|im_end|>\n", "word " * 3000], ids=len)
def test_tokenize_and_detokenize_are_the_tokenizers_even_past_the_context(tiny, text):
    ids = oracle.tokenizer(SMOL).encode(text)
    expected = {"count": len(ids), "max_model_len": 2048, "tokens": ids, "token_strs": None}
    assert posted(tiny, "/tokenize", prompt=text) == expected
    assert posted(tiny, "/detokenize", model="tiny", tokens=ids) == {"prompt": text}


def test_tokenize_renders_a_chat_and_detokenize_refuses_an_unknown_id(tiny):
    answer = posted(tiny, "/tokenize", messages=HI, return_token_strs=True)
    assert (answer["tokens"], answer["token_strs"][0]) == (chat_ids(HI), "<|im_start|>")
    assert tiny.openai.models.retrieve("tiny").max_model_len == 2048
    assert "vocabulary ends at" in tiny.http.post("/detokenize", json={"tokens": [10**6]}).text


def check_prompt_logprobs(folder, ids, positions, alternatives):
    table = oracle.logits(folder, ids).log_softmax(-1)
    assert (positions[0], len(positions)) == (None, len(ids))
    for id, row, entries in zip(ids[1:], table, positions[1:], strict=False):
        assert {*map(int, entries)} == {id, *row.topk(alternatives).indices.tolist()}
        for other, entry in entries.items():
            logprob = row[int(other)].item()
            assert entry["logprob"] == pytest.approx(logprob, abs=1e-3)
            assert (row > logprob + 1e-3).sum() < entry["rank"] <= (row > logprob - 1e-3).sum()


def test_a_chat_reports_token_ids_and_prompt_logprobs_where_vllm_does(tiny, tiny_folder):
    asked = TINY | {"messages": HI, "return_token_ids": True}
    body = posted(tiny, "/v1/chat/completions", **asked, prompt_logprobs=2)
    [choice] = body["choices"]
    assert body["prompt_token_ids"] == chat_ids(HI)
    assert oracle.tokenizer(SMOL).decode(choice["token_ids"]) == choice["message"]["content"]
    check_prompt_logprobs(tiny_folder, chat_ids(HI), body["prompt_logprobs"], 2)

    options = {"include_usage": True, "continuous_usage_stats": True}
    *events, last = events_of(tiny, "/v1/chat/completions", **asked, stream_options=options)
    assert events[0]["prompt_token_ids"] == chat_ids(HI)
    ids = []
    for event in events:
        ids += event["choices"][0].get("token_ids", [])
        counts = len(chat_ids(HI)), len(ids), len(chat_ids(HI)) + len(ids)
        assert tuple(event["usage"].values()) == counts
    assert (ids, last["usage"]["completion_tokens"]) == (choice["token_ids"], 4)


@pytest.mark.parametrize("echo", [False, True])
def test_prompt_logprobs_leave_a_completions_own_logprobs_as_they_were(tiny, tiny_folder, echo):
    asked = TINY | {
        "prompt": [5, 6, 7, 8],
        "truncate_prompt_tokens": 3,
        "logprobs": 1,
        "echo": echo,
    }
    [plain] = posted(tiny, "/v1/completions", **asked)["choices"]
    [choice] = posted(tiny, "/v1/completions", **asked, prompt_logprobs=3, return_token_ids=True)[
        "choices"
    ]
    assert (choice["logprobs"], choice["prompt_token_ids"]) == (plain["logprobs"], [6, 7, 8])
    check_prompt_logprobs(tiny_folder, [6, 7, 8], choice["prompt_logprobs"], 3)


@pytest.mark.parametrize("choice", ["a+b (c) [d]{2} ^$.*?|\\", 'x/y -#&~ "é"\n'])
def test_a_choice_is_taken_letter_for_letter(tiny, choice):
    for how in {"guided_choice": [choice]}, {"structured_outputs": {"choice": [choice]}}:
        body = posted(tiny, "/v1/completions", model="tiny", prompt="A", **how)
        assert body["choices"][0]["text"] == choice


def test_include_reasoning_shows_the_thinking_under_vllms_name_or_hides_it(thinker):
    def message(**more):
        asked = TINY | {"model": "thinker", "messages": HI, "max_tokens": 8}
        body = posted(thinker, "/v1/chat/completions", **asked, thinking_token_budget=3, **more)
        return body["choices"][0]["message"]

    shown, hidden = message(include_reasoning=True), message(include_reasoning=False)
    assert shown.pop("reasoning") == shown.pop("reasoning_content") > ""
    assert shown == hidden


def test_a_decisions_probabilities_are_those_of_transformers(tiny, tiny_folder):
    def expected(question, *answers):
        messages = [{"role": "user", "content": f"Hi\n\nQuestion about the text above: {question}"}]
        messages.append({"role": "assistant", "content": "Answer:"})
        prompt = chat_ids(messages, continue_final_message=True)
        wholes = [prompt + oracle.tokenizer(SMOL).encode(" " + each) for each in answers]
        sums = [sum(oracle.logprobs(tiny_folder, each)[len(prompt) - 1 :]) for each in wholes]
        return pytest.approx(torch.tensor(sums).softmax(0).tolist(), rel=1e-2)

    choices = [{"value": "true"}, {"value": True, "description": "Really."}]
    questions = [
        {"type": "predicate", "instructions": "Is it?", "name": "it"},
        {
            "type": "choice",
            "instructions": [{"type": "input_text", "text": "Which?"}],
            "choices": choices,
        },
        {"type": "score", "instructions": "How much?", "levels": [{"label": "1"}, {"label": "2"}]},
    ]
    decision = tiny.openai.decisions.create(model="tiny", input="Hi", questions=questions)
    check(openai.types.Decision, decision.to_dict())
    predicate, choice, score = decision.answers
    shares = [predicate.probability, 1 - predicate.probability]
    assert (predicate.name, shares) == ("it", expected("Is it?\nAnswer Yes or No.", "Yes", "No"))
    listed = "\nAnswer with exactly one of these:\n"
    shares = [each.probability for each in choice.probabilities]
    assert shares == expected(f'Which?{listed}- "true"\n- true: Really.', '"true"', "true")
    assert (choice.choice, choice.confidence) == (
        choices[shares.index(max(shares))]["value"],
        max(shares),
    )
    assert [1 - score.score, score.score] == expected(
        f'How much?{listed}- "1"\n- "2"', '"1"', '"2"'
    )


def test_the_openapi_description_is_valid_and_fits_real_requests(gateway):
    description = gateway.http.get("/openapi.json").json()
    OpenAPI.model_validate(description)
    posts = {path: each["post"] for path, each in description["paths"].items() if "post" in each}
    assert {path for path in posts if "requestBody" not in posts[path]} == {
        "/jobs/retry",
        "/jobs/{id}/retry",
        "/v1/batches/{id}/cancel",
        "/v1/responses/{id}/cancel",
    }
    extras = {"model": "m", "top_k": 3, "priority": -1}
    for path, body in {
        "/v1/chat/completions": CHAT | {"stop": "x", "guided_regex": "a"},
        "/v1/responses": RESPONSES,
        "/v1/messages": MESSAGES,
        "/jobs": {"prompt": "Hi", "priority": "low"},
    }.items():
        schema = posts[path]["requestBody"]["content"]["application/json"]["schema"] | description
        jsonschema.validate(extras | body, schema)
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(extras | body | {"temperature": -1}, schema)
