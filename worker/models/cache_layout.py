"""How a model's layers share the KV cache, so that those with a window can give pages back.

A page holds 16 tokens for some of the layers, and a sequence has a page table for each such group
of layers. All tables take pages from one pool, so a page that one gives back can serve any other.

Most models have one group. Gemma 3, with five windowed layers for each full one, has six. Gemma 4's
two kinds of layer differ in size, so there several of the smaller lie where one of the larger does.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tokenspool.worker.kernels.interface import Kernels
from tokenspool.worker.kernels.layers import Attention, Cache

_UNPADDED = 32  # No back end pads a head whose size is a multiple of this.


class Place(NamedTuple):
    table: int
    cache: int
    part: int = 0  # Of that cache's pages, if the layer's own are smaller.


class CacheLayout(NamedTuple):
    windows: tuple[int, ...]  # For each page table, how far back its layers see; 0 for all the way.
    caches: list[Attention]  # The shape of each cache.
    places: list[Place]  # For each layer.

    def token_bytes(self, itemsize: int) -> int:
        """What a token takes while every layer can see it."""
        return len(self.windows) * sum(2 * _size(each) for each in self.caches) * itemsize

    def host_of(self, layer: int, attention: Attention) -> Attention | None:
        """The shape of the layer's cache, if that is not its own."""
        host = self.caches[self.places[layer].cache]
        return None if _shape(host) == _shape(attention) else host

    def cache_of(
        self, layer: int, attention: Attention, caches: Sequence[Cache], kernels: Kernels
    ) -> Cache:
        _, cache, part = self.places[layer]
        if self.host_of(layer, attention):
            return caches[cache].part(part, kernels.new_cache(attention, 1))
        return caches[cache]


def cache_layout(attentions: Sequence[Attention], context: int) -> CacheLayout:
    storing = {at: each for at, each in enumerate(attentions) if each.stores}
    windowed = {at: each for at, each in storing.items() if 0 < each.window < context}
    full = {at: each for at, each in storing.items() if at not in windowed}
    if _can_share([*full.values()], [*windowed.values()]):
        host = max(storing.values(), key=_size)
        caches = [host] * -(-sum(map(_size, full.values())) // _size(host))
        places: dict[int, Place] = {}
        for first_table, kind in enumerate((full, windowed)):
            for nth, (layer, each) in enumerate(kind.items()):
                cache, part = divmod(nth, _size(host) // _size(each))
                places[layer] = Place(first_table + cache // len(caches), cache % len(caches), part)
    else:
        caches = [*storing.values()]
        places = {layer: Place(0, cache) for cache, layer in enumerate(storing)}

    def window_of(table: int) -> int:
        group = {layer for layer, place in places.items() if place.table == table}
        return max(windowed[each].window for each in group) if group <= windowed.keys() else 0

    def source_of(layer: int) -> int:
        """A layer that stores nothing reads the last one before it with the same window."""
        window = attentions[layer].window
        return max(at for at, each in storing.items() if at <= layer and each.window == window)

    tables = range(1 + max((each.table for each in places.values()), default=0))
    layers = range(len(attentions))
    return CacheLayout((*map(window_of, tables),), caches, [places[source_of(at)] for at in layers])


def _can_share(full: list[Attention], windowed: list[Attention]) -> bool:
    """Groups have equal pages, so a small one would waste more than its window could save."""
    if not 0 < sum(map(_size, full)) <= sum(map(_size, windowed)):
        return False
    if any(len({*map(_shape, kind)}) > 1 for kind in (full, windowed)):
        return False
    small, large = sorted((full[0], windowed[0]), key=_size)
    unpadded = small.head_size % _UNPADDED == large.head_size % _UNPADDED == 0
    return _shape(small) == _shape(large) or (unpadded and _size(large) % _size(small) == 0)


def _shape(attention: Attention) -> tuple[int, int]:
    return attention.kv_heads, attention.head_size


def _size(attention: Attention) -> int:
    return attention.kv_heads * attention.head_size
