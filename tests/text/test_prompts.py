"""Prompts and tokenizers: byte-level BPE, and SentencePiece with byte fallback."""

import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer
from transformers import LlamaTokenizer

from support import oracle
from support.checkpoints import GPT2, SMOL, random_model, tiny_model
from support.driving import (
    assignment,
    chunks_of,
    drain,
    engine_for,
    result_of,
    results_of,
    saying,
    unpack,
)
from tokenspool.worker.text.pieces import Pieces
from tokenspool.worker.text.prompts.candidates import continuations

HELLO = [{"role": "user", "content": "Hello"}]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ mark }}</s>{% endfor %}"
    "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
)


def write_sentencepiece(folder, template):
    """Llama 2's kind of tokenizer, which adds BOS, under a model with 40 spare logits."""
    merges = []
    for word in ("▁Hello", "▁world"):
        merges += [(word[:end], word[end]) for end in range(1, len(word))]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    names += [*dict.fromkeys("▁Helloworldi"), *map("".join, merges)]
    vocabulary = {name: id for id, name in enumerate(names)}
    tokenizer = LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    random_model(vocab_size=len(names) + 40).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llama2(tmp_path_factory):
    return write_sentencepiece(tmp_path_factory.mktemp("llama2"), TEMPLATE)


@pytest.mark.parametrize("model", [SMOL, GPT2])
def test_every_byte_level_piece_decodes_as_the_tokenizer_decodes_it(model):
    tokenizer = oracle.tokenizer(model).backend_tokenizer
    ids = range(tokenizer.get_vocab_size())
    pieces = Pieces(tokenizer, len(ids))
    expected = tokenizer.decode_batch([[id] for id in ids], skip_special_tokens=False)
    assert [pieces[id].decode(errors="replace") for id in ids] == expected


def test_sentencepiece_keeps_the_leading_space_and_joins_fallback_bytes(llama2):
    ids = oracle.tokenizer(llama2).encode("world 🦜", add_special_tokens=False)
    job = {"prompt": "Hello", "max_tokens": len(ids), "include": ["pieces"]}
    result = result_of(saying(llama2, ids, prompt_tokens=2), **job)
    assert result.text == " world 🦜"
    assert result.pieces == [b" world", b" ", b"\xf0", b"\x9f", b"\xa6", b"\x9c"]


def test_a_constraint_works_over_sentencepiece(llama2):
    assert result_of(engine_for(llama2), prompt="Hello", regex=" world 🦜").text == " world 🦜"


def test_echo_returns_the_same_characters_and_the_count_includes_bos(llama2):
    job = {"prompt": "  Hi\r\n", "max_tokens": 0, "echo": True, "include": ["prompt_pieces"]}
    result = result_of(engine_for(llama2), **job)
    assert result.prompt == "  Hi\r\n"
    assert result.prompt_pieces[0] == b"<s>"
    assert result.prompt_tokens == len(oracle.tokenizer(llama2).encode("  Hi\r\n"))


def test_a_template_that_writes_bos_gets_no_second_one(llama2):
    job = {"messages": HELLO, "max_tokens": 0, "echo": True, "include": ["prompt_pieces"]}
    result = result_of(engine_for(llama2), **job, chat_template_kwargs={"mark": "!"})
    assert result.prompt == "<s>Hello!</s>"
    assert result.prompt_pieces.count(b"<s>") == 1


def test_a_prompt_that_has_its_own_bos_can_ask_for_no_second_one(llama2):
    job = {"prompt": "<s>Hello", "max_tokens": 0, "include": ["prompt_pieces"]}
    own = job | {"add_special_tokens": False}
    scoring = own | {"candidates": [" world"], "include": ["candidate_token_ids", "prompt_pieces"]}
    results = results_of(engine_for(llama2), job, own, scoring)
    assert [each.prompt_pieces.count(b"<s>") for each in results] == [2, 1, 1]
    world = oracle.tokenizer(llama2).convert_tokens_to_ids("▁world")
    assert results[2].candidate_token_ids == [[world]]


def test_a_template_prints_the_time_of_submission_in_utc(tmp_path, monkeypatch):
    template = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y, %H:%M') }}{% endif %}"
    engine = engine_for(write_sentencepiece(tmp_path, template))
    job = {"messages": HELLO, "max_tokens": 0, "echo": True}
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "NZST-12")
        time.tzset()
        engine.start(assignment("job", job, submitted=1_700_000_000))
        [chunk] = unpack(drain(engine)["job"])
    time.tzset()
    assert chunk["prompt"] == "14 Nov 2023, 22:13"


PARTS = [
    "the",
    " the",
    "re",
    " ",
    " " * 150,
    "\n",
    "1",
    "12" * 70,
    "'s",
    "é",
    "🦜",
    "Hello",
    " world",
    "<|im_end|>",
    "<|im_",
    "end|>",
    "</s>",
    "!",
    "a" * 90,
]
texts = st.lists(st.sampled_from(PARTS), min_size=1, max_size=3).map("".join)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(texts, max_size=30).map("".join), st.lists(texts, min_size=1, max_size=4))
def test_a_candidates_tokens_are_those_of_the_whole_prompt_with_it(llama2, ending, candidates):
    text = "Hello world. " * 9 + ending
    for tokenizer in map(oracle.tokenizer, (SMOL, GPT2, llama2)):
        ids = tokenizer.encode(text)
        found = continuations(text, ids, candidates, lambda texts, t=tokenizer: t(texts).input_ids)
        wholes = [ids[: each.kept] + each.ids for each in found]
        assert wholes == [tokenizer.encode(text + each) for each in candidates]


def test_a_final_assistant_message_is_continued(tiny_folder):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    job = {"messages": messages, "max_tokens": 0, "echo": True}
    said_so = job | {"chat_template_kwargs": {"continue_final_message": True}}
    for result in results_of(engine_for(tiny_folder), job, said_so):
        assert result.prompt.endswith("<|im_start|>assistant\nWell,")


def test_ids_are_echoed_as_decoded(tiny_folder):
    ids = oracle.tokenizer(tiny_folder).encode("<|im_start|>Hi , you")
    result = result_of(engine_for(tiny_folder), prompt_token_ids=ids, max_tokens=0, echo=True)
    assert result.prompt == "<|im_start|>Hi , you"


def test_an_id_that_the_tokenizer_lacks_has_an_empty_piece(llama2):
    spare = len(oracle.tokenizer(llama2)) + 5
    job = {"prompt_token_ids": [spare], "max_tokens": 1, "echo": True, "top_logprobs": 1}
    result = result_of(saying(llama2, [spare]), **job, include=["pieces", "prompt_pieces"])
    assert (result.text, result.pieces, result.prompt_pieces) == ("", [b""], [b""])
    assert result.top_logprobs == [[(spare, b"", 0)]]


def test_messages_for_a_model_with_no_template_are_refused(tmp_path):
    result = result_of(engine_for(write_sentencepiece(tmp_path, None)), messages=HELLO)
    assert result.error.code == "invalid_job"
    assert "no chat template" in result.error.message


def test_a_templates_own_complaint_is_passed_on(llama2):
    result = result_of(engine_for(llama2), messages=[{"role": "system", "content": "x"}])
    assert "no system role" in result.error.message


@pytest.mark.parametrize(
    "more", [{}, {"max_tokens": 50}, {"max_tokens": 1, "prompt_logprobs": True}]
)
def test_a_prompt_that_leaves_no_room_for_output_is_too_long(tiny_folder, more):
    result = result_of(engine_for(tiny_folder), prompt_token_ids=[50] * 2048, **more)
    assert result.error.code == "prompt_too_long"


def test_a_prompt_may_fill_the_context_but_not_pass_it(tiny_folder):
    full, nearly, over, huge = results_of(
        engine_for(tiny_folder),
        {"prompt_token_ids": [50] * 2048, "prompt_logprobs": True},
        {"prompt_token_ids": [50] * 2045, "max_tokens": 100, "ignore_eos": True},
        {"prompt_token_ids": [50] * 2049},
        {"prompt": "word " * 1_500_000},
    )
    assert (len(full.prompt_logprobs), full.completion_tokens) == (2048, 0)
    assert (nearly.completion_tokens, nearly.finish_reason) == (3, "length")
    assert over.error.code == huge.error.code == "prompt_too_long"
    assert over.error.message == "the prompt has 2049 tokens; the model's context holds 2048"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt": ""}, '"prompt" is empty'),
        ({"prompt": "a", "temperature": -1}, '"temperature"'),
        ({"prompt": "a", "temperature": float("nan")}, '"temperature"'),
        ({"prompt": "a", "top_p": 0}, '"top_p"'),
        ({"prompt": "a", "max_tokens": -1}, '"max_tokens"'),
        ({"prompt_token_ids": [49152]}, '"prompt_token_ids"'),
        ({"prompt": "a", "stop_token_ids": [49152]}, '"stop_token_ids"'),
        ({"prompt": "a", "logit_bias": {"49152": 1}}, '"logit_bias"'),
        ({"prompt_token_ids": [5], "candidates": [[49152]]}, '"candidates"'),
        ({"prompt": "th", "candidates": ["e"]}, '"candidates"'),
        ({"messages": HELLO, "chat_template_kwargs": {"chat_template": "x"}}, '"chat_template"'),
        ({"prompt": "a", "regex": "("}, '"regex"'),
        ({"prompt": "a", "json_schema": {"type": "nonsense"}}, '"json_schema"'),
        ({"prompt": "a", "json_schema": {"const": b"bytes"}}, '"json_schema"'),
        ({"prompt": "a", "grammar": "start: missing"}, '"grammar"'),
    ],
)
def test_a_bad_job_is_refused_by_field_and_its_batch_goes_on(tiny_folder, fields, named):
    good = {"prompt": "a", "max_tokens": 3}
    (bad,), others = chunks_of(engine_for(tiny_folder), fields, good)
    assert named in bad["error"].pop("message")
    assert bad == {
        "finish_reason": "error",
        "completion_tokens": 0,
        "error": {"code": "invalid_job"},
    }
    assert others[-1]["completion_tokens"] == 3


def test_jobs_that_are_tokenized_together_keep_their_own_tokens_and_faults(tiny_folder):
    asked, tokenizer = {"max_tokens": 0, "include": ["prompt_token_ids"]}, oracle.tokenizer(SMOL)
    messages = [{"role": "user", "content": "Hi"}]
    jobs = [{"prompt": "One two"}, {"prompt": "", "max_tokens": 1}, {"messages": messages}]
    jobs += [{"prompt": "x" * 10**4, "max_tokens": 1}, {"prompt_token_ids": [7]}]
    jobs += [{"prompt": "<|im_end|> three"}]
    results = results_of(engine_for(tiny_folder), *[asked | job for job in jobs])
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    first, last = tokenizer(["One two", "<|im_end|> three"]).input_ids
    expected = [first, "invalid_job", chat, "prompt_too_long", [7], last]
    assert [each.prompt_token_ids or each.error.code for each in results] == expected


def test_truncation_and_padding_in_a_tokenizers_file_are_ignored_as_by_transformers(tmp_path):
    folder = tiny_model(tmp_path)
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.enable_truncation(3)
    backend.enable_padding(length=40)
    backend.save(str(folder / "tokenizer.json"))
    text = "One two three four five six"
    result = result_of(engine_for(folder), prompt=text, max_tokens=0, include=["prompt_token_ids"])
    assert result.prompt_token_ids == oracle.tokenizer(SMOL)(text).input_ids


def test_a_prompt_is_truncated_to_its_last_tokens_before_it_is_scored(tiny_folder):
    text = "One two three four. " * 9000  # So long that it would be refused unread.
    ids, tokenizer = oracle.tokenizer(SMOL).encode(text), oracle.tokenizer(SMOL)
    asked = {"prompt": text, "echo": True, "include": ["prompt_token_ids"]}
    five, fitting, scored, nothing_left = results_of(
        engine_for(tiny_folder),
        asked | {"truncate_prompt_tokens": 5, "max_tokens": 1},
        asked
        | {"truncate_prompt_tokens": -1, "max_tokens": 2040, "stop_token_ids": [9]}
        | {"allowed_token_ids": [9]},
        {"prompt": text, "truncate_prompt_tokens": 4, "candidates": ["One", "two"]},
        {"prompt": text, "truncate_prompt_tokens": 1, "candidates": ["One", "two"]},
    )
    assert (five.prompt_token_ids, five.prompt) == (ids[-5:], tokenizer.decode(ids[-5:]))
    assert fitting.prompt_token_ids == ids[-(2048 - 2040) :]
    # The prompt's last token is a space, which merges with each candidate.
    joined = [ids[-4:-1] + tokenizer.encode(each) for each in (" One", " two")]
    expected = [oracle.logprobs(tiny_folder, each)[-1] for each in joined]
    assert scored.candidate_logprobs == pytest.approx(expected, abs=1e-3)
    assert "leaves nothing before" in nothing_left.error.message
