"""What the device keeps about a sequence while it runs. The scheduler writes it, with no torch.

A sequence gets a slot when it is admitted: one row in each of the tables of `SlotTables`.
"""

import hashlib
import struct

import numpy as np

# Rows that only pad a step to a captured size belong to this slot. It is never handed out.
PADDING_SLOT = 0
# In the table of adapters, the slot of jobs that name none. It is empty unless the model is one.
BASE_SLOT = 0
# In place of a token that the host has not seen yet: the one that its slot sampled last.
LAST_SAMPLED = -1
# In place of a temperature, or of a number of alternatives: this row wants no sample, or no score.
SKIP = -1
# In place of a draft token: no later row builds on this one. Not -1, which is a failed sample.
NO_DRAFT = -2

# Which distribution a sampled token's logprob is taken from.
UNSCORED, SCORED_RAW, SCORED_AS_SAMPLED = range(3)

# Every field is one 4-byte word. `Settings` in logits_processors.c has the same, in this order.
SETTINGS = np.dtype(
    [
        ("temperature", np.float32),
        ("top_k", np.float32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("seed_low", np.uint32),
        ("seed_high", np.uint32),
        ("repetition_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("penalised", np.int32),  # Whether the slot's row of `counts` is in use,
        ("biased", np.int32),  # and its row of `biases`.
        ("masked_until", np.int32),  # A mask applies to the tokens before this position.
        ("scoring", np.int32),
    ]
)
SETTING_WORDS = SETTINGS.itemsize // 4


def uniform(seed: int, position: int) -> float:
    """The number in [0, 1) that picks the token at a position. Each back end computes the same.

    It is a hash and not a generator's state, so no batch, preemption or takeover can change it.
    Started jobs go on across an upgrade, so these values must never change.
    """
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24
