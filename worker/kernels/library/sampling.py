"""Sampling and log-softmax for many rows at a time, by sorting each."""

import math

import torch
from torch import Tensor

from tokenspool.worker.kernels.interface import Samples, Scores
from tokenspool.worker.kernels.slots import SKIP

LOGITS_AT_ONCE = 2**22


def sample(logits: Tensor, parameters: Tensor, out: Samples) -> None:
    best, first_best = logits.max(1)
    sound, wanted = best.isfinite(), parameters[:, 0] != SKIP
    out.tokens[wanted] = first_best.where(sound, -1)[wanted].int()
    out.floors[wanted] = best[wanted]
    for rows in _in_parts(sound & (parameters[:, 0] > 0), logits):
        temperature, top_k, top_p, min_p, point = parameters[rows].double().split(1, dim=1)
        own = logits[rows]
        ranked = own.sort(descending=True).values
        weights = ((ranked.double() - best[rows, None]) / temperature).exp()

        floor = ranked.gather(1, (top_k.long() - 1) % ranked.shape[1])  # Top-k 0 keeps the last.
        mass = (weights * (ranked >= floor)).cumsum(1)
        nucleus = ranked.gather(1, torch.searchsorted(mass, top_p * mass[:, -1:]))
        likely = ranked.gather(1, (weights >= min_p).sum(1, keepdim=True) - 1)
        floor = nucleus.where(top_p < 1, floor).maximum(likely)

        mass = (((own.double() - best[rows, None]) / temperature).exp() * (own >= floor)).cumsum(1)
        out.tokens[rows] = torch.searchsorted(mass, point * mass[:, -1:], right=True)[:, 0].int()
        out.floors[rows] = floor[:, 0]


def score(logits: Tensor, rows: Tensor, targets: Tensor, tops: Tensor, out: Scores) -> None:
    for some in _in_parts(tops != SKIP, logits):
        own, target = logits[rows[some]], targets[some, None].clamp(min=0).long()
        logprobs = own.log_softmax(1)
        out.logprobs[some] = logprobs.gather(1, target)[:, 0]
        out.ranks[some] = 1 + (own > own.gather(1, target)).sum(1).int()
        if top := min(int(tops[some].max()), own.shape[1]):
            best = own.argsort(dim=1, descending=True, stable=True)[:, :top]
            out.top_ids[some, :top] = best.int()
            out.top_logprobs[some, top:] = -math.inf
            out.top_logprobs[some, :top] = logprobs.gather(1, best)


def _in_parts(chosen: Tensor, logits: Tensor) -> list[Tensor]:
    """The indices that are `chosen`, in parts whose rows of logits are not too many to sort."""
    parts = chosen.nonzero()[:, 0].split(max(LOGITS_AT_ONCE // logits.shape[1], 1))
    return [part for part in parts if len(part)]
