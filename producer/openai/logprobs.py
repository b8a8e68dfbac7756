"""OpenAI's two shapes for logprobs, made from a chunk or from a whole result."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, repeat
from typing import Any

from tokenspool.producer.openai.offsets import offsets
from tokenspool.schemas.chunk import Alternative, Chunk, Result
from tokenspool.schemas.job import Job


def chat_logprobs(output: Chunk | Result, job: Job) -> dict[str, Any]:
    """An entry for each token, but for those that ended the text without being part of it."""
    pieces = output.pieces or []
    if "stop_reason" in job.include:
        pieces = pieces[: _ending_of_reply(output, pieces, job)]
    elif output.finish_reason == "stop":
        pieces = pieces[: _ending(output.text, pieces, job.stop)]
    return {"content": _chat_entries(output, range(len(pieces))), "refusal": None}


def text_logprobs(output: Chunk | Result, text: str) -> list[dict[str, Any]]:
    """Entries as for a chat, of only those tokens that wrote `text`, a part of the output's own."""
    if not output.pieces:
        return []
    written, wanted = b"".join(output.pieces), text.encode()
    thought = (output.reasoning or "").encode()
    earliest = max(written.find(thought), 0) + len(thought)
    starts = [0, *accumulate(map(len, output.pieces))]
    aligned = (at for at in starts if at >= earliest and written.startswith(wanted, at))
    if (start := next(aligned, written.find(wanted, earliest))) < 0:
        # Something that is not text, such as a special token, stands in its midst.
        return _chat_entries(output, [i for i, each in enumerate(output.pieces) if each in wanted])
    first, end = bisect_right(starts, start) - 1, bisect_left(starts, start + len(wanted))
    return _chat_entries(output, range(first, end))


def _chat_entries(output: Chunk | Result, indices: Iterable[int]) -> list[dict[str, Any]]:
    pieces, logprobs, tops = output.pieces or [], output.logprobs or [], output.top_logprobs
    return [
        _chat_entry(pieces[index], logprobs[index])
        | {"top_logprobs": [_chat_entry(*each[1:]) for each in (tops[index] if tops else ())]}
        for index in indices
    ]


def _ending(text: str, pieces: Sequence[bytes], stops: Sequence[str]) -> int:
    """The index of the first token of what was left out: EOS, a stop id or a stop string."""
    for index, offset in enumerate(offsets(text, pieces, cut=True)):
        if offset < len(text):
            continue
        # A special token just before a stop string also stands at the end, but is no part of it.
        piece = pieces[index]
        if index == len(pieces) - 1 or (piece and any(piece in stop.encode() for stop in stops)):
            return index
    return len(pieces)


def _ending_of_reply(output: Chunk | Result, pieces: Sequence[bytes], job: Job) -> int:
    """As `_ending`, but from the last token, since thinking and calls are not in the text."""
    if output.stop_reason in ("eos", "token"):
        shown = output.stop_reason == "token" or not job.skip_special_tokens
        return len(pieces) - (not (shown and output.text.encode().endswith(pieces[-1])))
    if output.stop_reason != "string" or job.include_stop_str_in_output:
        return len(pieces)
    written, stops = b"".join(pieces), [stop.encode() for stop in job.stop]
    # The stop string ends in the last token. An earlier one was in the thinking or in a call.
    last = len(written) - len(pieces[-1])
    found = (written.find(stop, max(last - len(stop) + 1, 0)) for stop in stops)
    start = min((at for at in found if at >= 0), default=last)
    return bisect_left([0, *accumulate(map(len, pieces))], start)


def _chat_entry(piece: bytes, logprob: float) -> dict[str, Any]:
    token = piece.decode(errors="backslashreplace")
    return {"token": token, "bytes": list(piece), "logprob": logprob}


def completion_logprobs(output: Chunk | Result, start: int) -> dict[str, list[Any]]:
    """An entry for every token. `start` is the length of the choice's text before `output`."""
    prompt = output.prompt or ""
    cut = output.finish_reason == "stop"
    text_offset = [start + offset for offset in offsets(prompt, output.prompt_pieces or [])]
    start += len(prompt)
    text_offset += [start + offset for offset in offsets(output.text, output.pieces or [], cut=cut)]

    tokens, token_logprobs = [], []
    top_logprobs: list[dict[str, float] | None] = []
    for id, piece, logprob, top in _scored_tokens(output):
        tokens.append(_completion_token(piece))
        token_logprobs.append(logprob)
        if logprob is None:
            top_logprobs.append(None)
        else:
            # As at OpenAI, the chosen token is listed even if it is not among the likeliest.
            top_logprobs.append(_completion_top([*(top or ()), Alternative(id, piece, logprob)]))
    return {
        "tokens": tokens,
        "token_logprobs": token_logprobs,
        "top_logprobs": top_logprobs,
        "text_offset": text_offset,
    }


def _scored_tokens(
    output: Chunk | Result,
) -> Iterator[tuple[int, bytes, float | None, list[Alternative] | None]]:
    yield from zip(
        output.prompt_token_ids or [],
        output.prompt_pieces or [],
        output.prompt_logprobs or [],
        output.prompt_top_logprobs or repeat(None),
        strict=False,
    )
    yield from zip(
        output.token_ids or [],
        output.pieces or [],
        output.logprobs or [],
        output.top_logprobs or repeat(None),
        strict=False,
    )


def _completion_top(alternatives: Sequence[Alternative]) -> dict[str, float]:
    top: dict[str, float] = {}
    for id, piece, logprob in {each.id: each for each in alternatives}.values():
        token = _completion_token(piece)
        top[f"token_id:{id}" if token in top else token] = logprob
    return top


def _completion_token(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + piece.decode("ascii", errors="backslashreplace")
