"""The reference kernels from logits to tokens and scores, a row at a time."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenspool.worker.kernels.interface import SampleRows, Samples, Scores, SlotTables
from tokenspool.worker.kernels.slots import (
    NO_DRAFT,
    SCORED_AS_SAMPLED,
    SCORED_RAW,
    SETTINGS,
    SKIP,
    uniform,
)


def process_logits(
    logits: Tensor, rows: SampleRows, tables: SlotTables, parameters: Tensor
) -> None:
    for index, slot, position, own in _each_row(rows, tables):
        seed = own["seed_high"] << 32 | own["seed_low"]
        filters = [own[name] for name in ("temperature", "top_k", "top_p", "min_p")]
        point = uniform(seed, position) if own["temperature"] > 0 else 0
        parameters[index] = parameters.new_tensor([*filters, point])

        row = logits[index]
        if _keeps_raw_logits(own, position):
            tables.raw_logits[index] = row
        if own["biased"]:
            row += tables.biases[slot]
        if own["penalised"]:
            counts = tables.counts[slot].clone()
            for earlier in _earlier_rows(rows, index):
                counts[rows.draft_tokens[earlier]] += 1
            repetition = row.new_tensor(own["repetition_penalty"])
            weaker = torch.where(row < 0, row * repetition, row / repetition)
            row.copy_(torch.where(counts > 0, weaker, row))
            presence = own["presence_penalty"] * (counts >= 1)
            row -= own["frequency_penalty"] * counts.floor() + presence
        if position < own["masked_until"]:
            ids, mask = torch.arange(len(row), device=row.device), tables.masks[rows.masks[index]]
            row.masked_fill_(mask[ids // 32] >> ids % 32 & 1 == 0, -math.inf)


def sample(logits: Tensor, parameters: Tensor, out: Samples) -> None:
    for index, own in enumerate(parameters.tolist()):
        if own[0] != SKIP:
            out.tokens[index], out.floors[index] = _sample_row(logits[index], *own)


def record_samples(logits: Tensor, rows: SampleRows, tables: SlotTables, samples: Samples) -> None:
    for index, slot, position, own in _each_row(rows, tables):
        if own["temperature"] == SKIP:
            continue
        row, token = logits[index], max(int(samples.tokens[index]), 0)
        earlier = _earlier_rows(rows, index)
        if all(samples.tokens[each] == rows.draft_tokens[each] for each in earlier):
            tables.last_sampled[slot] = token
            if own["penalised"]:
                tables.counts[slot, token] += 1
        if _keeps_raw_logits(own, position):
            row.copy_(tables.raw_logits[index])
        elif own["scoring"] == SCORED_AS_SAMPLED and own["temperature"] == 0:
            row.fill_(-math.inf)[token] = 0
        elif own["scoring"] == SCORED_AS_SAMPLED:
            tempered = (row - row.max()) / row.new_tensor(own["temperature"])
            # Below -87, float32 weighs a token as 0.
            possible = (row >= samples.floors[index]) & (tempered > -87)
            row.copy_(tempered.masked_fill_(~possible, -math.inf))


def score(logits: Tensor, rows: Tensor, targets: Tensor, tops: Tensor, out: Scores) -> None:
    wanted = zip(rows.tolist(), targets.clamp(min=0).tolist(), tops.tolist(), strict=True)
    for index, (row, target, top) in enumerate(wanted):
        if top == SKIP:
            continue
        logprobs = logits[row].log_softmax(0)
        out.logprobs[index] = logprobs[target]
        out.ranks[index] = 1 + (logits[row] > logits[row, target]).sum()
        if top:
            # topk orders ties as it likes, so it only narrows the field for a stable sort.
            (near,) = torch.where(~(logits[row] < logits[row].topk(top).values[-1]))
            best = near[logits[row, near].argsort(descending=True, stable=True)[:top]]
            out.top_ids[index, :top], out.top_logprobs[index, :top] = best, logprobs[best]


def _each_row(
    rows: SampleRows, tables: SlotTables
) -> Iterator[tuple[int, int, int, dict[str, Any]]]:
    """Yield each row's index, slot, position and settings."""
    records = np.ravel(tables.settings[rows.slots].cpu().numpy().view(SETTINGS)).tolist()
    places = zip(rows.slots.tolist(), rows.positions.tolist(), records, strict=True)
    for index, (slot, position, record) in enumerate(places):
        yield index, slot, position, dict(zip(SETTINGS.names or (), record, strict=True))


def _earlier_rows(rows: SampleRows, index: int) -> range:
    """The rows before this one whose draft tokens it builds on."""
    first = index
    while first and rows.draft_tokens[first - 1] != NO_DRAFT:
        first -= 1
    return range(first, index)


def _keeps_raw_logits(own: dict[str, Any], position: int) -> bool:
    changes = own["biased"] or own["penalised"] or position < own["masked_until"]
    return bool(changes and own["scoring"] == SCORED_RAW)


def _sample_row(
    logits: Tensor, temperature: float, top_k: float, top_p: float, min_p: float, point: float
) -> tuple[int, float]:
    best = logits.max().item()
    if not math.isfinite(best):
        return -1, math.nan
    if temperature == 0:
        return int(logits.argmax()), best
    weights = ((logits.double() - best) / temperature).exp()
    floor = logits.topk(int(top_k)).values[-1].item() if top_k else -math.inf
    if top_p < 1:
        ranked, order = logits.sort(descending=True)
        mass = (weights[order] * (ranked >= floor)).cumsum(0)
        floor = ranked[torch.searchsorted(mass, top_p * mass[-1])].item()
    if min_p:
        floor = max(floor, logits[weights >= min_p].min().item())
    mass = (weights * (logits >= floor)).cumsum(0)
    return int(torch.searchsorted(mass, point * mass[-1], right=True)), floor
