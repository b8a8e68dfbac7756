"""A native decoder as an embedding model, which reads each text's last token."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch

from tokenspool.worker.kernels.paging import PAGE_TOKENS, pages_for
from tokenspool.worker.kernels.synthetic import batch_of
from tokenspool.worker.models.decoder import Decoder
from tokenspool.worker.models.pooling.interface import Encoder, Work
from tokenspool.worker.models.trials import Kinds, of_decoder
from tokenspool.worker.tokens import Text


class LastToken(Encoder):
    """Nothing outlasts a text, so every step uses the same pages afresh."""

    def __init__(self, decoder: Decoder) -> None:
        self.kernels, self.hidden, self._decoder = decoder.kernels, decoder.hidden, decoder

    def reserve(self, step_tokens: int) -> None:
        decoder, self._step_tokens = self._decoder, step_tokens
        self._table_pages = pages_for(max(step_tokens, decoder.context))
        pages = self._table_pages * len(decoder.layout.windows)
        decoder.reserve(pages, step_tokens, logit_rows=pages_for(step_tokens))

    def cost(self, tokens: int) -> int:
        return pages_for(tokens) * PAGE_TOKENS

    def run(self, texts: Sequence[Text], rows: Sequence[int] | None) -> Work:
        """A text that is longer than a step is alone, and goes through in parts."""
        for start in range(0, max(len(text.ids) for text in texts), self._step_tokens):
            if start:
                yield
            spans = [range(start, min(len(text.ids), start + self._step_tokens)) for text in texts]
            lasts = self._forward(texts, spans)
        return self._decoder.hidden_states(lasts)

    def trials(self, exact: bool) -> Kinds:
        return of_decoder(self._decoder, exact)

    def _forward(self, texts: Sequence[Text], spans: list[range]) -> torch.Tensor:
        """Returns each span's last row."""
        decoder, counts = self._decoder, [pages_for(len(text.ids)) for text in texts]
        ids = [
            id
            for text, span in zip(texts, spans, strict=True)
            for id in text.ids[span.start : span.stop]
        ]
        tokens, batches = torch.tensor(ids, dtype=torch.int32, device=self.kernels.device), []
        for table in range(len(decoder.layout.windows)):
            firsts = accumulate(counts, initial=table * self._table_pages)
            pages = [
                [*range(first, first + count)] for first, count in zip(firsts, counts, strict=False)
            ]
            batches.append(
                replace(batch_of(self.kernels, decoder.attentions, spans, pages), tokens=tokens)
            )
        decoder.forward(batches, lasts := batches[0].starts[1:] - 1)
        return lasts
