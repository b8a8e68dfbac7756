"""A limit on one answer, so that a request of a few kilobytes cannot ask for gigabytes.

Logprobs are nearly all of a large answer. The gateway has no tokenizer and cannot know where an
output will end, so it counts them by a rule that a caller can follow too.
"""

from collections.abc import Iterable

from tokenspool.schemas.content import parts_of
from tokenspool.schemas.errors import ApiError
from tokenspool.schemas.job import Job

MAX_LOGPROBS = 1_000_000
BYTES_PER_TOKEN = 4  # Of a prompt that is text.
IMAGE_TOKENS = 1024
OPEN_ENDED_TOKENS = 4096  # For an output with no `max_tokens`.


def check_answer_size(jobs: Iterable[Job], n: int) -> None:
    """Each job is sampled `n` times."""
    if (count := n * sum(map(_logprobs_asked, jobs))) > MAX_LOGPROBS:
        raise ApiError(
            f"the answer could hold {count:,} logprobs (choices x tokens x alternatives), and the"
            f' limit is {MAX_LOGPROBS:,}; lower "n", "max_tokens" or the number of alternatives,'
            " or send several requests",
            field="logprobs",
        )


def _logprobs_asked(job: Job) -> int:
    count = 0
    if job.logprobs:
        tokens = OPEN_ENDED_TOKENS if job.max_tokens is None else job.max_tokens
        count += tokens * max(job.top_logprobs, 1)
    if job.prompt_logprobs:
        parts = [part for each in job.messages or () for part in parts_of(each.get("content"))]
        text = job.prompt or "".join(each.get("text", "") for each in parts)
        tokens = len(job.prompt_token_ids or ()) + len(text.encode()) // BYTES_PER_TOKEN
        tokens += IMAGE_TOKENS * sum(each["type"] == "image" for each in parts)
        count += tokens * max(job.prompt_top_logprobs, 1)
    return count
