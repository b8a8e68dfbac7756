"""The two logprob shapes, for tokens that are hard to get from a model on demand."""

import pytest

from tokenspool import Job, Result
from tokenspool.producer.openai.logprobs import chat_logprobs, completion_logprobs
from tokenspool.producer.openai.offsets import offsets


def result(text, pieces, finish_reason="stop", **fields):
    ids, logprobs = list(range(len(pieces))), [-1.0] * len(pieces)
    arrays = {"pieces": pieces, "token_ids": ids, "logprobs": logprobs}
    return Result(id="", text=text, finish_reason=finish_reason, **arrays, **fields)


@pytest.mark.parametrize(
    ("text", "pieces", "expected"),
    [
        ("Hi Hi Hi", [b"<s>", b" Hi", b" Hi", b" Hi"], [0, 0, 2, 5]),
        ("a<s>b", [b"<s>", b"a", b"<s>", b" b"], [0, 0, 1, 4]),
        ("a<b", [b"a", b"<|end|>", b"<", b"b"], [0, 1, 1, 2]),
        ("a 🦜b", [b"a", b" \xf0\x9f", b"\xa6", b"\x9c", b"b"], [0, 1, 2, 2, 3]),
        ("\ufffda\ufffdb", [b"\xe2\x82", b"a", b"\x80", b"b"], [0, 1, 2, 3]),
        ("ab", [b"a", b"", b"b"], [0, 1, 1]),
        ("한ab", [b"\xed\x95", b"<s>", b"\x9c", b"a", b"b"], [0, 0, 0, 1, 2]),
        ("cafe\u0301 au lait", [b"caf", "é".encode(), b" au", b" lait"], [0, 3, 5, 8]),
    ],
)
def test_offsets_find_the_tokens_in_a_text_that_is_not_their_join(text, pieces, expected):
    assert offsets(text, pieces) == expected


@pytest.mark.parametrize(
    ("text", "pieces", "stop", "kept"),
    [
        ("", [b"<|end|>"], "END", 0),
        ("Hi", [b"Hi", b"<|end|>"], "END", 1),
        ("Hi", [b"Hi", b"E", b"ND."], "END", 1),
        ("Hi ", [b"Hi", b" E", b"N", b"D"], "END", 2),
        ("Hi.", [b"Hi", b".END"], "END", 2),
        ("HiEND", [b"Hi", b"E", b"ND"], "END", 3),
        ("EN", [b"E", b"N", b"E", b"N", b"D"], "END", 2),
        ("Hi", [b"Hi", b"<|start|>", b"E", b"ND"], "END", 2),
        ("Hi ", [b"Hi", b" \xed", b"\x95", b"\x9c"], "한", 2),
        ("한", [b"\xed", b"\x95\x9c", b"<|end|>"], "글", 2),
        ("\ufffd", [b"\xed", b"<|end|>"], "한", 1),
    ],
)
def test_chat_drops_only_the_entries_of_what_was_cut(text, pieces, stop, kept):
    entries = chat_logprobs(result(text, pieces), Job(prompt="a", stop=stop))["content"]
    assert [bytes(entry["bytes"]) for entry in entries] == pieces[:kept]


def test_two_alternatives_that_print_the_same_are_both_kept():
    # A SentencePiece vocabulary has both the token "A" and the byte 0x41.
    output = result("A", [b"A"], top_logprobs=[[(0, b"A", -1.0), (68, b"A", -2.0)]])
    assert completion_logprobs(output, 0)["top_logprobs"] == [{"A": -1.0, "token_id:68": -2.0}]
    [entry] = chat_logprobs(output, Job(prompt="a"))["content"]
    tops = [(top["token"], top["logprob"]) for top in entry["top_logprobs"]]
    assert tops == [("A", -1.0), ("A", -2.0)]


def test_a_backslash_is_one_character_in_both_shapes():
    output = result("\\n", [b"\\n"], "length")
    assert completion_logprobs(output, 0)["tokens"] == ["\\n"]
    assert chat_logprobs(output, Job(prompt="a"))["content"][0]["token"] == "\\n"
