"""The keys that vLLM's `return_token_ids` and `prompt_logprobs` add to an answer."""

from itertools import repeat
from typing import Any, NamedTuple

from tokenspool.schemas.chunk import Chunk, Result


class Reports(NamedTuple):
    token_ids: bool = False
    prompt_logprobs: int | None = None  # How many alternatives each of the prompt's tokens has.

    def of_output(self, output: Chunk | Result) -> dict[str, Any]:
        return {"token_ids": output.token_ids or []} if self.token_ids else {}

    def of_prompt(self, output: Chunk | Result) -> dict[str, Any]:
        """Nothing, for any chunk but the first."""
        keys: dict[str, Any] = {}
        if self.token_ids and output.prompt_token_ids:
            keys["prompt_token_ids"] = output.prompt_token_ids
        if self.prompt_logprobs is not None and output.prompt_logprobs:
            keys["prompt_logprobs"] = _prompt_logprobs(output, self.prompt_logprobs)
        return keys


def _prompt_logprobs(output: Chunk | Result, most: int) -> list[dict[int, Any] | None]:
    """For each token but the first: itself and then the likeliest others, by their ids."""
    positions: list[dict[int, Any] | None] = []
    for id, piece, logprob, rank, top in zip(
        output.prompt_token_ids or [],
        output.prompt_pieces or [],
        output.prompt_logprobs or [],
        output.prompt_ranks or [],
        output.prompt_top_logprobs or repeat(None),
        strict=False,
    ):
        if logprob is None:
            positions.append(None)
            continue
        entries = {id: _entry(piece, logprob, rank)}
        for place, other in enumerate((top or [])[:most], 1):
            entries.setdefault(other.id, _entry(other.piece, other.logprob, place))
        positions.append(entries)
    return positions


def _entry(piece: bytes, logprob: float, rank: int | None) -> dict[str, Any]:
    return {"logprob": logprob, "rank": rank, "decoded_token": piece.decode(errors="replace")}
