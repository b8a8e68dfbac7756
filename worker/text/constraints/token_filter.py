"""`allowed_token_ids` and `bad_words`, as a mask that depends on the last few tokens."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import llguidance
import numpy as np

from tokenspool.schemas.job import Job
from tokenspool.worker.tokens import Mask, without


class TokenFilter(NamedTuple):
    field: str  # The one to name in an error.
    always: Mask  # Without the bad words that are a single token.
    banned_after: Mapping[tuple[int, ...], list[int]]  # A word's last token, by those before it.
    lengths: frozenset[int]  # Of the keys of `banned_after`.
    recent: tuple[int, ...] = ()  # The end of the output, as long as the longest of those keys.

    @property
    def allowed(self) -> Mask:
        endings = (self.recent[-length:] for length in self.lengths)
        banned = [token for ending in endings for token in self.banned_after.get(ending, ())]
        return without(self.always, banned) if banned else self.always

    def after(self, tokens: Sequence[int]) -> Self:
        if not self.lengths:
            return self
        return self._replace(recent=(*self.recent, *tokens)[-max(self.lengths) :])


def filter_for(job: Job, tokens: llguidance.LLTokenizer, anything: Mask) -> TokenFilter | None:
    """As in vLLM, a word is banned as the tokenizer spells it, alone and after a space."""
    if not (job.allowed_token_ids or job.bad_words):
        return None
    always, width = anything, 32 * len(anything)
    if job.allowed_token_ids:
        listed = np.zeros(width, bool)
        listed[job.allowed_token_ids] = True
        always = np.packbits(listed, bitorder="little").view(np.int32)
    banned_after: dict[tuple[int, ...], list[int]] = {}
    for word in job.bad_words:
        for space in "", " ":
            ids = tokens.tokenize_str(space + word.lstrip(" "), parse_special=True)
            if ids and ids[-1] < width:  # A tokenizer may have more tokens than the model can draw.
                banned_after.setdefault(tuple(ids[:-1]), []).append(ids[-1])
    always = without(always, banned_after.pop((), ()))
    field = "allowed_token_ids" if job.allowed_token_ids else "bad_words"
    return TokenFilter(field, always, banned_after, frozenset(map(len, banned_after)))
