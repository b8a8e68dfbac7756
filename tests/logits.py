"""The sampling and scoring kernels of any back end, as functions that return their results."""

import hashlib
import struct
from itertools import product

import numpy as np
import torch

from tokenspool.worker.kernels.interface import SampleRows, Samples, Scores, SlotTables
from tokenspool.worker.kernels.slots import NO_DRAFT, SETTINGS

SEEDS, POSITIONS = [0, 1, 2**31, 2**53 - 7, 2**63, 2**64 - 1], [1, 255, 2**31 - 1]
# Started jobs depend on these, so they are spelled out here and not taken from the product.
EXPECTED_UNIFORM_NUMBERS = [
    int.from_bytes(hashlib.blake2b(struct.pack("<QQ", *each), digest_size=3).digest()) / 2**24
    for each in product(SEEDS, POSITIONS)
]


def sample(kernels, logits, parameters):
    samples = Samples.empty(len(logits), logits.device)
    kernels.sample(logits, parameters, samples)
    return samples


def score(kernels, logits, rows, targets, top):
    scores = Scores.empty(len(rows), top, logits.device)
    kernels.score(logits, rows, targets, torch.full_like(rows, top), scores)
    return scores


def uniform_numbers(kernels):
    """For each of SEEDS at each of POSITIONS."""
    settings = np.zeros(len(SEEDS), SETTINGS)
    settings["temperature"] = 1
    settings["seed_high"], settings["seed_low"] = np.transpose([divmod(s, 2**32) for s in SEEDS])
    tables = SlotTables.empty(len(SEEDS), len(SEEDS), 0, 1, 8, kernels.device)
    tables.settings.view(-1).copy_(torch.from_numpy(settings.view(np.int32)))
    pairs = tables.settings.new_tensor([*product(range(len(SEEDS)), POSITIONS)])
    logits, parameters = (torch.zeros(len(pairs), n, device=kernels.device) for n in (8, 5))
    slots, positions = pairs.T.contiguous()
    rows = SampleRows(slots, positions, torch.full_like(slots, NO_DRAFT), slots)
    kernels.process_logits(logits, rows, tables, parameters)
    return parameters[:, 4].tolist()
