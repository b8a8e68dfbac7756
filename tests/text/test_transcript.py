from hypothesis import given, settings
from hypothesis import strategies as st

from tokenspool.worker.text.transcript import Transcript

ALPHABET = "ab é🦜"
fragments = st.sampled_from([*(each.encode() for each in ALPHABET), b"\xf0\x9f", b"\xa6", b"\xff"])


@st.composite
def tokens(draw):
    """Any bytes, cut anywhere, with empty tokens too."""
    data = b"".join(draw(st.lists(fragments, max_size=14)))
    cuts = sorted(draw(st.lists(st.integers(0, len(data)), max_size=12)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def decoded_at_once(pieces, stops, keep):
    """The tokens used and the text, by decoding ever longer prefixes from scratch."""
    for count in range(1, len(pieces) + 1):
        text = b"".join(pieces[:count]).decode(errors="replace")
        if found := [(text.find(stop), len(stop)) for stop in stops if stop in text]:
            start, length = min(found)
            return count, text[: start + length * keep]
    return len(pieces), text


@settings(derandomize=True, max_examples=1000, deadline=None)
@given(
    tokens(),
    st.lists(st.text(ALPHABET, min_size=1, max_size=3), max_size=3),
    st.booleans(),
    st.booleans(),
)
def test_releases_join_to_the_text_decoded_at_once_even_across_takeovers(
    pieces, stops, keep, take_over
):
    transcript, read, released, texts = Transcript(stops, keep), 0, 0, []
    while read < len(pieces):
        transcript.add(pieces[read])
        read += 1
        if transcript.stopped:
            break
        count, text = transcript.release()
        assert text == b"".join(pieces[released : released + count]).decode(errors="replace")
        released += count
        texts.append(text)
        if count and take_over:
            transcript, read = Transcript(stops, keep), released
    count, text = transcript.close()
    assert (released + count, "".join(texts) + text) == decoded_at_once(pieces, stops, keep)


@settings(derandomize=True, max_examples=500, deadline=None)
@given(tokens(), st.lists(st.text(ALPHABET, min_size=1, max_size=3), max_size=1), st.integers(1, 5))
def test_tokens_that_come_several_at_a_time_are_released_as_if_one_by_one(pieces, stops, size):
    together, singly = Transcript(stops), Transcript(stops)
    for start in range(0, len(pieces), size):
        taken = together.add_all(pieces[start : start + size])
        for piece in pieces[start : start + taken]:
            assert not singly.stopped
            singly.add(piece)
        if singly.stopped:
            break
        assert together.release() == singly.release()
    assert (together.stopped, together.close()) == (singly.stopped, singly.close())


def test_text_waits_only_while_it_could_still_become_a_stop_string():
    transcript, released = Transcript(["END"]), []
    for piece in (b"THE", b" ", b"EN", b"TRY"):
        transcript.add(piece)
        released.append(transcript.release())
    assert released == [(0, ""), (2, "THE "), (0, ""), (2, "ENTRY")]
