"""From a step's logits to its tokens and scores, each chosen by its own sequence's settings."""

import hashlib
import math
import struct
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenspool.worker.engine.logprobs import ScoreSheet
from tokenspool.worker.engine.processors import Processors, needs_processing
from tokenspool.worker.engine.request import Sampling
from tokenspool.worker.engine.sequence import Sequence, Span
from tokenspool.worker.engine.transfer import Download, upload, upload_ints
from tokenspool.worker.kernels.interface import Draws, Kernels

# Float32 logits cannot tell a temperature outside these from the bound itself.
COLDEST, HOTTEST = 1e-10, 1e30


@dataclass(frozen=True, slots=True)
class Outputs:
    """A launched step. Its results may still be on the device."""

    spans: list[Span]
    drawing: dict[Sequence, int]  # Each drawing sequence's row in `tokens`.
    tokens: Tensor  # On the device, and always valid as input to the next step.
    sheet: ScoreSheet
    download: Download  # The tokens (-1 for broken logits), then the sheet's tensors.


class Sampler:
    def __init__(self, kernels: Kernels, vocabulary: int) -> None:
        self._kernels, self._vocabulary = kernels, vocabulary
        self._processors = Processors(vocabulary, kernels.device)

    def __call__(self, logits: Tensor, spans: list[Span]) -> Outputs:
        sequences = [span.sequence for span in spans if span.draws]
        sheet = ScoreSheet(self._kernels)
        sheet.score_prompts(logits, spans, first_row=len(sequences))
        drawn = tokens = torch.empty(0, dtype=torch.int32, device=logits.device)
        if sequences:
            raw = processed = logits[: len(sequences)]
            if any(map(needs_processing, sequences)):
                processed = raw.clone()
                self._processors.apply(processed, sequences)
            settings = [self._parameters(each.request.sampling, each.length) for each in sequences]
            parameters = upload(torch.tensor(settings, dtype=torch.float32), logits.device)
            draws = self._kernels.sample(processed, parameters)
            drawn, tokens = draws.tokens, draws.tokens.clamp(min=0)

            wanted = [(row, s) for row, s in enumerate(sequences) if s.request.top is not None]
            sheet.score_draws(raw, tokens, [w for w in wanted if not w[1].request.score_as_sampled])
            if as_sampled := [each for each in wanted if each[1].request.score_as_sampled]:
                rows = upload_ints([row for row, _ in as_sampled], logits.device)
                tempered = _drawn_from(processed[rows], parameters[rows, :1], draws, rows)
                sheet.score_draws(tempered, tokens[rows], list(enumerate(s for _, s in as_sampled)))

        download = Download([drawn, *sheet.tensors])
        self._processors.count(sequences, tokens)  # Last, so that a failed step counts nothing.
        drawing = {sequence: row for row, sequence in enumerate(sequences)}
        return Outputs(spans, drawing, tokens, sheet, download)

    def _parameters(self, sampling: Sampling, position: int) -> tuple[float, ...]:
        if sampling.temperature < COLDEST:
            return 0, 0, 1, 0, 0
        top_k = sampling.top_k if 0 < sampling.top_k < self._vocabulary else 0
        temperature = min(sampling.temperature, HOTTEST)
        return temperature, top_k, sampling.top_p, sampling.min_p, _uniform(sampling.seed, position)


def _uniform(seed: int, position: int) -> float:
    """A hash, not a generator's state, so that no batch, preemption or takeover can change it."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed % 2**64, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


def _drawn_from(logits: Tensor, temperatures: Tensor, draws: Draws, rows: Tensor) -> Tensor:
    """Logits of the distribution that each row was drawn from: -inf for what could not be."""
    tempered = (logits - logits.amax(1, keepdim=True)) / temperatures.clamp(min=COLDEST)
    ids = torch.arange(logits.shape[1], device=logits.device)
    possible = torch.where(
        temperatures == 0,
        ids == draws.tokens[rows, None],
        (logits >= draws.floors[rows, None]) & (tempered > -87),  # Below, float32 weighs it as 0.
    )
    return tempered.masked_fill_(~possible, -math.inf)
