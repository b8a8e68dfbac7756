"""How a model's layers share the KV cache, so that those with a window can give pages back.

A page holds 16 tokens for some of the layers, and a sequence has a page table for each such group
of layers. All tables take pages from one pool, so a page that one gives back can serve any other.

Most models have one group. Gemma 3, with five windowed layers for each full one, has six.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tokenspool.worker.kernels.layers import Attention


class Place(NamedTuple):
    table: int
    cache: int


class CacheLayout(NamedTuple):
    windows: tuple[int, ...]  # For each page table, how far back its layers see; 0 for all the way.
    caches: list[Attention]  # The shape of each cache. Every group has one layer in it, at most.
    places: list[Place]  # For each layer.

    def token_bytes(self, itemsize: int) -> int:
        """What a token takes while every layer can see it."""
        in_a_page = sum(2 * each.kv_heads * each.head_size for each in self.caches)
        return len(self.windows) * in_a_page * itemsize


def cache_layout(attentions: Sequence[Attention], context: int) -> CacheLayout:
    layers = range(len(attentions))
    windowed = [index for index in layers if 0 < attentions[index].window < context]
    full = [index for index in layers if index not in windowed]
    groups = [[*layers]]
    alike = len({(each.kv_heads, each.head_size) for each in attentions}) == 1
    # Groups have equal pages, so a small one would waste more than its window could save.
    if alike and 0 < len(full) <= len(windowed):
        size = len(full)
        groups = [full, *(windowed[at : at + size] for at in range(0, len(windowed), size))]

    def window_of(group: list[int]) -> int:
        return max(attentions[each].window for each in group) if set(group) <= {*windowed} else 0

    place_of = {
        layer: Place(table, cache)
        for table, group in enumerate(groups)
        for cache, layer in enumerate(group)
    }
    caches = [attentions[layer] for layer in groups[0]]
    return CacheLayout(tuple(map(window_of, groups)), caches, [place_of[each] for each in layers])
