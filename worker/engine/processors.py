"""What changes a sequence's logits before temperature: bias, penalties and masks.

All of it is elementwise, so a row's bits do not depend on the rows beside it.
"""

import math
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from tokenspool.worker.engine.sequence import Sequence
from tokenspool.worker.engine.transfer import upload, upload_ints


def needs_processing(sequence: Sequence) -> bool:
    request = sequence.request
    sampling = request.sampling
    return bool(sampling.logit_bias or sampling.penalised or request.constraint or _early(sequence))


class Processors:
    def __init__(self, vocabulary: int, device: torch.device) -> None:
        self._vocabulary, self._device = vocabulary, device
        # Per token id: how often it was generated, plus one half if it is in the prompt. Keeping
        # it on the device makes a step's cost independent of the output's length.
        self._counts: WeakKeyDictionary[Sequence, Tensor] = WeakKeyDictionary()
        self._biases: WeakKeyDictionary[Sequence, tuple[Tensor, Tensor]] = WeakKeyDictionary()

    def apply(self, logits: Tensor, sequences: list[Sequence]) -> None:
        for row, sequence in enumerate(sequences):
            if sequence.request.sampling.logit_bias:
                logits[row].index_add_(0, *self._bias(sequence))
        penalised = [row for row, each in enumerate(sequences) if each.request.sampling.penalised]
        # A GPU wants few launches. On a CPU, a whole batch's temporaries would fragment the heap.
        at_once = 1 if self._device.type == "cpu" else len(sequences)
        for start in range(0, len(penalised), at_once):
            some = penalised[start : start + at_once]
            rows = upload_ints(some, self._device)
            logits[rows] = self._penalise(logits[rows], [sequences[row] for row in some])
        self._mask(logits, sequences)

    def count(self, sequences: list[Sequence], tokens: Tensor) -> None:
        if rows := [row for row, each in enumerate(sequences) if each in self._counts]:
            one = tokens.new_ones(1, dtype=torch.float32)
            for row in rows:
                self._counts[sequences[row]].index_add_(0, tokens[row : row + 1], one)

    def _penalise(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        samplings = [each.request.sampling for each in sequences]
        table = [[s.repetition_penalty, s.presence_penalty, s.frequency_penalty] for s in samplings]
        penalties = upload(torch.tensor(table, dtype=torch.float32), self._device)
        repetition, presence, frequency = penalties.T[:, :, None]  # each [rows, 1]
        counts = torch.stack([self._count_of(each) for each in sequences])  # [rows, vocabulary]
        weaker = torch.where(logits < 0, logits * repetition, logits / repetition)
        logits = torch.where(counts > 0, weaker, logits)
        logits -= frequency * counts.floor() + presence * (counts >= 1)
        return logits

    def _mask(self, logits: Tensor, sequences: list[Sequence]) -> None:
        stops: list[int] = []
        for row, sequence in enumerate(sequences):
            request, early = sequence.request, _early(sequence)
            if request.constraint:
                banned = np.frombuffer(request.constraint.allowed(), dtype=np.uint8) == 0
                if early:
                    longer = banned.copy()
                    longer[list(request.stop_ids)] = True
                    banned = banned if longer.all() else longer  # A complete output may end.
                logits[row].masked_fill_(upload(torch.from_numpy(banned), self._device), -math.inf)
            elif early:
                stops += [row * self._vocabulary + token for token in request.stop_ids]
        if stops:
            logits.view(-1).index_fill_(0, upload_ints(stops, self._device).long(), -math.inf)

    def _bias(self, sequence: Sequence) -> tuple[Tensor, Tensor]:
        if sequence not in self._biases:
            bias = sequence.request.sampling.logit_bias
            values = upload(torch.tensor(list(bias.values()), dtype=torch.float32), self._device)
            self._biases[sequence] = upload_ints(bias, self._device), values
        return self._biases[sequence]

    def _count_of(self, sequence: Sequence) -> Tensor:
        if sequence not in self._counts:
            prompt = sequence.request.prompt
            generated = np.array(sequence.tokens[len(prompt) :], dtype=np.int64)
            counts = np.bincount(generated, minlength=self._vocabulary).astype(np.float32)
            counts[prompt] += 0.5  # Once per id, however often the prompt has it.
            self._counts[sequence] = upload(torch.from_numpy(counts), self._device)
        return self._counts[sequence]


def _early(sequence: Sequence) -> bool:
    return sequence.generated < sequence.request.min_tokens
