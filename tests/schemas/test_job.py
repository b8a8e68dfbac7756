import codecs
import re

import msgpack
import numpy as np
import pydantic
import pytest

from tokenspool.schemas.chunk import fold, piece_as_text
from tokenspool.schemas.codec import decode_job, encode_job
from tokenspool.schemas.errors import InvalidJob, JobFailed
from tokenspool.schemas.job import Job, parse_job


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"a": value}
    return value


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_new_tokens": 5}, 'unknown field "max_new_tokens"; did you mean "max_tokens"?'),
        ({"temprature": 1}, 'did you mean "temperature"?'),
        ({"logprobs": 5}, 'set "top_logprobs"'),
        ({"prompt_logprobs": 0}, 'set "prompt_top_logprobs"'),
        ({"top_logprobs": 101}, '"top_logprobs"'),
        ({"max_tokens": 2.5}, '"max_tokens"'),
        ({"max_tokens": True}, '"max_tokens"'),
        ({"seed": 2**64}, '"seed"'),
        ({"stop": ["a", ""]}, '"stop"[1]'),
        ({"stop": ["a"] * 65}, '"stop"'),
        ({"include": ["tokens"]}, '"include"[0]'),
        ({"logit_bias": {"cat": 1}}, '"logit_bias"'),
        ({"prompt": "\ud83d"}, '"prompt" has a lone surrogate'),
        ({"prompt": None}, "exactly one of"),
        ({"prompt_token_ids": [1]}, "exactly one of"),
        ({"prompt": None, "messages": [{"content": "x"}]}, '"messages"[0] needs a "role"'),
        ({"regex": "a", "grammar": "b"}, "at most one"),
        ({"json_schema": nested(70)}, '"json_schema" nests more than 64 deep'),
        ({"candidates": ["a"] * 1025}, '"candidates" takes 1 to 1024'),
        ({"candidates": [[1]]}, "id lists after"),
        ({"candidates": ["a"], "max_tokens": 3}, '"max_tokens" cannot go with "candidates"'),
        ({"min_tokens": 4, "max_tokens": 3}, '"min_tokens"'),
    ],
)
def test_a_bad_field_is_named_in_one_line(fields, message):
    with pytest.raises(InvalidJob, match=re.escape(message)) as refusal:
        parse_job({"prompt": "a"} | fields)
    assert "\n" not in str(refusal.value)


def test_a_job_as_javascript_writes_it_is_accepted():
    fields = {
        "prompt": "a",
        "temperature": 0,
        "seed": 2.0**40,
        "top_p": None,
        "logit_bias": {"7": 1},
    }
    expected = Job(prompt="a", temperature=0.0, seed=2**40, logit_bias={7: 1.0})
    assert decode_job(msgpack.packb(fields)) == expected


def test_a_default_is_sent_only_where_the_model_may_have_another():
    payload = encode_job(Job(prompt="a", top_p=1, min_tokens=0, stop="x", echo=None))
    assert msgpack.unpackb(payload) == {"prompt": "a", "stop": ["x"], "top_p": 1}


@pytest.mark.parametrize(
    "value",
    [[0] * 1_100_001, [[0] * 600_000] * 2, [[]] * 250_000, dict.fromkeys(range(275_001), 0)],
    ids=["a list", "two lists", "many lists", "a map"],
)
def test_a_job_with_too_many_items_is_refused_before_they_are_all_built(value):
    with pytest.raises(InvalidJob, match="at most 1,100,000 items"):
        decode_job(msgpack.packb({"prompt": "a", "candidates": value}))


def test_a_prompt_of_a_million_ids_is_within_the_limit():
    ids = [100_000] * 2**20
    assert decode_job(msgpack.packb({"prompt_token_ids": ids})).prompt_token_ids == ids


def test_a_job_over_the_size_limit_is_refused_before_it_is_sent():
    with pytest.raises(InvalidJob, match="the limit is 8,388,608"):
        encode_job(Job(prompt="a" * 2**23))


@pytest.mark.parametrize("piece", [b"\xf0\x9f", b"\\xf0", b"\\\xff", "é\n".encode()])
def test_a_pieces_bytes_can_be_recovered_from_its_json_form(piece):
    assert codecs.escape_decode(piece_as_text(piece).encode())[0] == piece


def test_an_alternatives_piece_has_that_form_too():
    top = [[7, b"\\\xc2", -1.0]]
    result = fold("story", [{"top_logprobs": [top], "prompt_top_logprobs": [None, top]}])
    as_json, escaped = result.model_dump(mode="json"), [[7, r"\\\xc2", -1.0]]
    assert (as_json["top_logprobs"], as_json["prompt_top_logprobs"]) == ([escaped], [None, escaped])
    assert result.top_logprobs[0][0].piece == b"\\\xc2"


def test_the_fold_joins_text_and_arrays_and_ignores_unknown_keys():
    chunks = [
        {"prompt_tokens": 5, "text": " there", "logprobs": [-1.0], "from_a_later_release": 1},
        {"text": " was", "logprobs": [-2.0], "finish_reason": "length", "stop_reason": None},
    ]
    result = fold("story", chunks)
    assert result.ranks is None
    assert result.model_dump() == {
        "id": "story",
        "prompt_tokens": 5,
        "text": " there was",
        "logprobs": [-1.0, -2.0],
        "finish_reason": "length",
        "stop_reason": None,
    }


@pytest.mark.parametrize(
    ("name", "numpy", "python"),
    [
        ("max_tokens", np.int64(5), 5),
        ("seed", np.uint64(2**64 - 1), 2**64 - 1),
        ("temperature", np.float32(0.5), 0.5),
        ("echo", np.True_, True),
        ("prompt_token_ids", np.array([1, 2], np.int32), [1, 2]),
        ("stop_token_ids", [np.int16(1), 2], [1, 2]),
        ("stop", np.array(["a", "b"]), ["a", "b"]),
        ("candidates", np.array([[1], [2]]), [[1], [2]]),
        ("candidates", [np.array([1]), np.array([2, 3])], [[1], [2, 3]]),
        ("logit_bias", {np.int64(7): np.float16(2)}, {7: 2.0}),
        ("json_schema", {"enum": np.arange(2)}, {"enum": [0, 1]}),
    ],
)
def test_numpys_values_are_sent_as_pythons_are(name, numpy, python):
    fields = {"prompt_token_ids": [9]}
    sent, expected = (encode_job(Job(**fields | {name: value})) for value in (numpy, python))
    assert sent == expected


class Author(pydantic.BaseModel):
    name: str


class Review(pydantic.BaseModel):
    author: Author
    properties: dict[str, int] = {"properties": 1}


def test_a_pydantic_class_becomes_its_schema_with_only_its_own_objects_closed():
    expected = Review.model_json_schema() | {"additionalProperties": False}
    expected["$defs"]["Author"]["additionalProperties"] = False
    Job(prompt="a", json_schema=Review).json_schema["$defs"].clear()  # Jobs share nothing.
    assert Job(prompt="a", json_schema=Review).json_schema == expected


def test_a_result_parses_into_a_class_only_if_it_is_complete():
    def parse(**ending):
        return fold("job", [{"text": '{"author": {"name": "Ann"}}', **ending}]).parse(Review)

    assert parse(finish_reason="stop") == Review(author=Author(name="Ann"))
    with pytest.raises(JobFailed, match='raise "max_tokens"') as cut:
        parse(finish_reason="length")
    with pytest.raises(JobFailed) as failed:
        parse(finish_reason="error", error={"code": "expired", "message": ""})
    assert (cut.value.code, failed.value.code) == ("incomplete_output", "expired")


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt_token_ids": [-1] * 5000},
        {"messages": [1] * 5000},
        {"prompt": "a", "include": ["nothing"] * 5000},
        {"prompt": "a", "stop": [1] * 5000},
        {"prompt": "a", "stop_token_ids": [-1] * 5000},
        {"prompt": "a", "tools": [1] * 5000},
        {"prompt": "a", "logit_bias": dict.fromkeys(range(5000), 101)},
        {"prompt_token_ids": [1], "candidates": [[-1] * 100] * 100},
    ],
    ids=lambda fields: [*fields][-1],
)
def test_a_field_that_is_wrong_in_every_item_makes_no_error_for_each(fields):
    with pytest.raises(pydantic.ValidationError) as raised:
        Job.model_validate(fields)
    assert raised.value.error_count() <= 2  # One for each side of a union.
