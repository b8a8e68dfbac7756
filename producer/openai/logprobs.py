"""OpenAI's two shapes for logprobs, made from a chunk or from a whole result."""

from bisect import bisect_left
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
    tops: Iterable[list[Alternative]] = output.top_logprobs or repeat([])
    content = [
        _chat_entry(piece, logprob)
        | {"top_logprobs": [_chat_entry(each.piece, each.logprob) for each in top]}
        for piece, logprob, top in zip(pieces, output.logprobs or [], tops, strict=False)
    ]
    return {"content": content, "refusal": None}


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
