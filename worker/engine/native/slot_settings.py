"""A request's settings as the rows that its slot holds on the device."""

from typing import Any

import numpy as np
import numpy.typing as npt

from tokenspool.worker.engine.interface import Request
from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.engine.native.step import Admissions, Cells, Masks
from tokenspool.worker.kernels.ragged import Ints
from tokenspool.worker.kernels.slots import (
    SCORED_AS_SAMPLED,
    SCORED_RAW,
    SETTINGS,
    SKIP,
    UNSCORED,
)
from tokenspool.worker.tokens import mask_words, without

# Float32 logits cannot tell a temperature outside these from the bound itself.
COLDEST, HOTTEST = 1e-10, 1e30
FOR_EVER = 2**31 - 1

Row = tuple[npt.NDArray[Any], npt.NDArray[Any]]  # Token ids, and a value for each.


def admissions_of(sequences: list[Sequence], vocabulary: int) -> Admissions:
    requests = [each.request for each in sequences]
    masks = {
        each.slot: without(np.full(mask_words(vocabulary), -1, np.int32), each.request.stop_ids)
        for each in sequences
        if each.request.min_tokens and not each.request.constraint
    }
    return Admissions(
        slots=np.array([each.slot for each in sequences], np.int32),
        settings=np.array([_settings(each, vocabulary) for each in requests], SETTINGS),
        tops=np.array([SKIP if each.top is None else each.top for each in requests], np.int32),
        biases=_cells({s.slot: _bias(s) for s in sequences if s.request.sampling.logit_bias}),
        counts=_cells({s.slot: _counts(s) for s in sequences if s.request.sampling.penalised}),
        masks=masks_of(masks),
    )


def constraint_masks(sequences: list[Sequence]) -> Masks | None:
    """The mask for each one's next token. Unlike a slot's other rows, it changes every step."""
    masks = {
        each.slot: each.request.narrowed(each.request.constraint.allowed, each.generated)
        for each in sequences
        if each.request.constraint
    }
    return masks_of(masks)


def masks_of(masks: dict[int, Ints]) -> Masks | None:
    return Masks(np.array([*masks], np.int32), np.stack([*masks.values()])) if masks else None


def _settings(request: Request, vocabulary: int) -> tuple[float, ...]:
    sampling, seed = request.sampling, request.sampling.seed % 2**64
    filters: tuple[float, ...] = 0, 0, 1, 0
    if sampling.temperature >= COLDEST:
        top_k = sampling.top_k if 0 < sampling.top_k < vocabulary else 0
        filters = min(sampling.temperature, HOTTEST), top_k, sampling.top_p, sampling.min_p
    masked_until = len(request.prompt) + request.min_tokens if request.min_tokens else 0
    scoring = SCORED_AS_SAMPLED if request.score_as_sampled else SCORED_RAW
    return (
        *filters,
        *(seed % 2**32, seed >> 32),
        *(sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty),
        *(sampling.penalised, bool(sampling.logit_bias)),
        FOR_EVER if request.constraint else min(masked_until, FOR_EVER),
        UNSCORED if request.top is None else scoring,
    )


def _bias(sequence: Sequence) -> Row:
    bias = sequence.request.sampling.logit_bias
    return np.array([*bias]), np.array([*bias.values()])


def _counts(sequence: Sequence) -> Row:
    prompt = len(sequence.request.prompt)
    ids, which = np.unique(sequence.tokens, return_inverse=True)
    counts = np.bincount(which[prompt:], minlength=len(ids)).astype(np.float32)
    counts[which[:prompt]] += 0.5  # Once for an id, however often the prompt has it.
    return ids, counts


def _cells(rows: dict[int, Row]) -> Cells | None:
    if not rows:
        return None
    ids, values = zip(*rows.values(), strict=True)
    slots = np.repeat(np.array([*rows], np.int32), [len(each) for each in ids])
    return Cells(
        slots, np.concatenate(ids, dtype=np.int32), np.concatenate(values, dtype=np.float32)
    )
