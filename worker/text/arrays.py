"""The per-token arrays of a chunk. The prompt's are the same five, under a prefix."""

from collections.abc import Sequence
from typing import Any

from tokenspool.schemas.job import Job
from tokenspool.worker.engine.interface import Score
from tokenspool.worker.text.pieces import Pieces

_ARRAYS = ("token_ids", "pieces", "ranks", "logprobs", "top_logprobs")
_ALL = {prefix + name for prefix in ("", "prompt_") for name in _ARRAYS}


def arrays_wanted(job: Job) -> set[str]:
    switches = {
        "logprobs": job.logprobs,
        "top_logprobs": job.top_logprobs,
        "prompt_logprobs": job.prompt_logprobs,
        "prompt_top_logprobs": job.prompt_top_logprobs,
    }
    return {*job.include, *filter(switches.get, switches)} & _ALL


def token_arrays(
    wanted: set[str], prefix: str, ids: list[int], scores: Sequence[Score | None], pieces: Pieces
) -> dict[str, list[Any]]:
    """Exactly the arrays that the job asked for. `prefix` is "prompt_" or nothing."""
    arrays: dict[str, list[Any]] = {}
    if not wanted:
        return arrays
    spelled = pieces.spelled
    if (key := prefix + "token_ids") in wanted:
        arrays[key] = ids
    if (key := prefix + "pieces") in wanted:
        arrays[key] = [spelled[id] for id in ids]
    if (key := prefix + "ranks") in wanted:
        arrays[key] = [score and score.rank for score in scores]
    if (key := prefix + "logprobs") in wanted:
        arrays[key] = [score and score.logprob for score in scores]
    if (key := prefix + "top_logprobs") in wanted:
        arrays[key] = [
            score and [(id, spelled[id], logprob) for id, logprob in score.top] for score in scores
        ]
    return arrays
