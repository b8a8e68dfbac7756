"""What turns texts into hidden states."""

from collections.abc import Generator, Sequence
from typing import Protocol

from torch import Tensor

from tokenspool.worker.kernels.interface import Kernels
from tokenspool.worker.models.trials import Kinds
from tokenspool.worker.tokens import Text

# It pauses in the course of a long text, so that the worker can tell that it has not hung.
Work = Generator[None, None, Tensor]


class Encoder(Protocol):
    kernels: Kernels
    hidden: int

    def reserve(self, step_tokens: int) -> None:
        """Make room for that many tokens, and for the longest text."""

    def cost(self, tokens: int) -> int:
        """How much of a step a text of this length takes."""
        return tokens

    def run(self, texts: Sequence[Text], rows: Sequence[int] | None) -> Work:
        """The hidden states of all tokens, text after text, or only of those `rows`."""

    def trials(self, exact: bool) -> Kinds:
        return iter(())
