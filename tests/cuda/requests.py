"""Requests that between them take every path through the sampler, and a way to run them."""

import copy
import random

import numpy as np

from tokenspool.worker.engine.interface import Request, Sampling
from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.models.families import build_decoder


class Alternating:
    """A constraint that depends on the last token: an even id follows an odd one, and so on."""

    def __init__(self, vocabulary):
        self._ids = np.arange(-(-vocabulary // 32) * 32)
        self._allow(parity=0)

    def advance_all(self, constraints, tokens):
        for constraint, token in zip(constraints, tokens, strict=True):
            constraint._allow(parity=1 - token % 2)
        return [None] * len(tokens)

    def copy(self):
        return copy.copy(self)

    def skip(self, tokens):
        pass  # Only the last token matters.

    def _allow(self, parity):
        self.allowed = np.packbits(self._ids % 2 == parity, bitorder="little").view(np.int32)


def mixed_requests(vocabulary, seed=0, tokens=12):
    rng = random.Random(seed)
    shared = rng.choices(range(vocabulary), k=20)

    def request(sampling=None, **fields):
        prompt = shared * rng.randint(0, 1) + rng.choices(range(vocabulary), k=rng.randint(2, 18))
        sampling = Sampling(**{"temperature": 1.0, "seed": rng.getrandbits(53)} | (sampling or {}))
        usual = {"max_tokens": rng.randint(tokens // 2, tokens), "top": 2}
        return Request(prompt, sampling=sampling, **usual | fields)

    stops = frozenset(range(0, min(vocabulary, 512), 3))
    return [
        request({"temperature": 0}),
        request({"top_k": 20, "top_p": 0.9}, top=5, score_as_sampled=True),
        request({"min_p": 0.1}, top=None),
        request({"temperature": 0, "repetition_penalty": 1.5, "logit_bias": {7: 6.0, 9: 5.5}}),
        request({"presence_penalty": 0.5, "frequency_penalty": 0.7, "logit_bias": {8: 8.0}}),
        request(constraint=Alternating(vocabulary)),
        request(stop_ids=stops),
        request(stop_ids=stops, min_tokens=3),
        request(score_from=1, prompt_top=3),
        request(max_tokens=0, score_from=2, last_tokens=(4, 5)),
        request(max_tokens=1),
    ]


def decoder_of(peer, kernels, adapters=None):
    return build_decoder(peer.config, peer.state_dict(), kernels, adapters=adapters)


def outcomes(engine, requests, adapter_slots=()):
    sequences = [Sequence(request) for request in requests]
    for sequence, slot in zip(sequences, adapter_slots, strict=False):
        sequence.adapter_slot = slot
    for sequence in sequences:
        engine.add(sequence)
    while not engine.idle:
        engine.step()
    return [(each.tokens, each.prompt_scores, each.scores, each.fault) for each in sequences]
