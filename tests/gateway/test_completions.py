"""/v1/completions through the `openai` package, on real weights."""

import openai
import pytest
import torch

from support import oracle
from support.checkpoints import SMOL
from tests.gateway.shapes import check_error, complete, counts, joined, stream_completion
from tokenspool import Client, Job

# The package marks the whole completions route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

PROMPT = "The capital of France is"


@pytest.fixture(scope="module")
def tokenizer():
    return oracle.tokenizer(SMOL)


def test_echo_on_token_ids_gives_the_prompts_entries_then_one_more(smol, tokenizer):
    ids = tokenizer(PROMPT).input_ids
    body = complete(smol, SMOL, prompt=ids, echo=True, logprobs=1, max_tokens=1, temperature=0)

    scores = oracle.logits(SMOL, ids).log_softmax(-1)
    every = [*ids, int(scores[-1].argmax())]
    expected = [float(row[id]) for row, id in zip(scores, every[1:], strict=True)]
    [choice] = body["choices"]
    logprobs = choice["logprobs"]
    assert choice["text"] == tokenizer.decode(every)
    assert logprobs["tokens"] == [tokenizer.decode([id]) for id in every]
    assert logprobs["text_offset"] == [len(tokenizer.decode(every[:i])) for i in range(len(every))]
    assert logprobs["token_logprobs"][0] is None
    assert logprobs["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)
    # This is how lm-evaluation-harness tells a greedy token.
    pairs = zip(logprobs["token_logprobs"][1:], logprobs["top_logprobs"][1:], strict=True)
    greedy = [logprob == max(top.values()) for logprob, top in pairs]
    assert greedy == (scores.argmax(-1) == torch.tensor(every[1:])).tolist()
    assert set(greedy) == {True, False}
    assert counts(body) == {"prompt_tokens": 5, "completion_tokens": 1, "total_tokens": 6}


def test_logprobs_0_gives_the_chosen_tokens_logprobs(tiny):
    [choice] = complete(tiny, "tiny", prompt=PROMPT, logprobs=0, seed=1)["choices"]
    logprobs = choice["logprobs"]
    assert len(logprobs["tokens"]) == 16
    assert all(logprob < 0 for logprob in logprobs["token_logprobs"])
    pairs = zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)
    assert logprobs["top_logprobs"] == [dict([pair]) for pair in pairs]


@pytest.mark.parametrize("logprobs", [None, 2])
def test_max_tokens_0_with_echo_only_scores(tiny, logprobs):
    request = {"prompt": "  Hi\r\n", "echo": True, "max_tokens": 0, "logprobs": logprobs}
    body = complete(tiny, "tiny", **request)
    [choice] = body["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("  Hi\r\n", "length")
    assert body["usage"]["completion_tokens"] == 0
    if logprobs is None:
        assert choice["logprobs"] is None
    else:
        assert "".join(choice["logprobs"]["tokens"]) == "  Hi\r\n"


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("stop", [None, ["e ", "ing"]])
def test_a_seeded_request_gives_the_same_streamed_and_not(tiny, echo, stop):
    request = {"prompt": ["🦜 한글<|im_end|>", PROMPT], "n": 3, "seed": 5, "max_tokens": 150}
    request |= {"logprobs": 2, "echo": echo, "stop": stop}
    body = complete(tiny, "tiny", **request)
    *events, last = stream_completion(
        tiny, "tiny", **request, stream_options={"include_usage": True}
    )
    assert len(body["choices"]) == 6 < len(events)
    for index, choice in enumerate(body["choices"]):
        assert choice["index"] == index
        assert joined(events, index) == (
            choice["text"],
            choice["logprobs"],
            choice["finish_reason"],
        )
    assert (last["choices"], counts(last)) == ([], counts(body))
    entries = sum(len(choice["logprobs"]["tokens"]) for choice in body["choices"])
    usage = body["usage"]
    assert entries == usage["completion_tokens"] + echo * 3 * usage["prompt_tokens"]


def test_choices_are_each_prompts_samples_as_the_python_client_draws_them(tiny, tiny_stack):
    prompts = [[100, 200], [300]]
    body = complete(tiny, "tiny", prompt=prompts, n=2, seed=9, max_tokens=4)
    with Client(tiny_stack.url, "tiny") as client:
        jobs = [Job(prompt_token_ids=ids, seed=9, max_tokens=4) for ids in prompts]
        texts = [result.text for job in jobs for result in client.sample(job, n=2)]
    assert [choice["text"] for choice in body["choices"]] == texts
    assert len(set(texts)) == 4
    assert counts(body) == {"prompt_tokens": 3, "completion_tokens": 16, "total_tokens": 19}


def test_text_offset_never_goes_back_inside_a_character(tiny):
    request = {"prompt": "a🦜b", "echo": True, "logprobs": 0, "max_tokens": 30, "seed": 0}
    [choice] = complete(tiny, "tiny", **request, extra_body={"regex": "🦜 한글"})["choices"]
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert choice["text"] == "a🦜b🦜 한글"
    assert offsets == sorted(offsets)
    assert (tokens[-1], offsets[-1]) == ("<|im_end|>", len(choice["text"]))
    inside = tokens.index("b")
    assert inside > 2
    assert all(token.startswith("bytes:\\x") for token in tokens[1:inside])
    assert offsets[: inside + 2] == [0, *[1] * (inside - 1), 2, 3]


def test_the_tokens_of_a_cut_stop_string_keep_their_entries(smol):
    request = {"prompt": "1, 2, 3,", "stop": "5, 6", "temperature": 0, "logprobs": 0}
    [choice] = complete(smol, SMOL, **request)["choices"]
    assert (choice["text"], choice["finish_reason"]) == (" 4, ", "stop")
    assert choice["logprobs"]["tokens"] == [" ", "4", ",", " ", "5", ",", " ", "6"]
    assert choice["logprobs"]["text_offset"] == [0, 1, 2, 3, 4, 4, 4, 4]


def test_logit_bias_forces_a_token(tiny, tokenizer):
    [id] = tokenizer(" Paris").input_ids
    body = complete(tiny, "tiny", prompt=PROMPT, max_tokens=2, logit_bias={str(id): 100})
    assert body["choices"][0]["text"] == " Paris Paris"


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_gets_a_400_streamed_or_not(tiny, stream):
    with pytest.raises(openai.BadRequestError) as failure:
        tiny.openai.completions.create(model="tiny", prompt=[5] * 2049, stream=stream)
    assert check_error(failure.value.response)["code"] == "context_length_exceeded"


def test_an_answer_past_the_limit_is_refused_before_anything_is_queued(gateway):
    request = {"model": "standin", "prompt": "mute " * 2000, "echo": True, "logprobs": 100, "n": 32}
    response = gateway.http.post("/v1/completions", json=request)
    assert response.status_code == 400
    assert "the limit is 1,000,000" in response.json()["error"]["message"]
