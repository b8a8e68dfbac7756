import math
import random

import pytest
import torch

from tests.cuda.device.launches import Chooses
from tokenspool.worker.kernels.check.comparison import TOLERANCE, worst_error
from tokenspool.worker.kernels.check.layers import LayerCheck
from tokenspool.worker.kernels.cuda.attention import work_list
from tokenspool.worker.kernels.layers import Attention, Rotation
from tokenspool.worker.kernels.paging import PAGE_TOKENS, pages_for
from tokenspool.worker.kernels.reference import attention as reference_attention
from tokenspool.worker.kernels.reference.backend import ReferenceKernels
from tokenspool.worker.kernels.synthetic import batch_of

SHAPES = [
    Attention(2, 2, 8, 0.3),
    Attention(6, 2, 64, 0.125, window=20),
    Attention(7, 1, 80, 0.11, soft_cap=1.5),
    Attention(4, 1, 128, 0.09),
    Attention(2, 1, 256, 0.06, window=64, soft_cap=50.0),
    Attention(17, 1, 24, 0.2),  # A group larger than a tile.
]


class Contexts:
    """Random sequences on shuffled pages. Every slot after a step's last token holds NaN."""

    def __init__(self, kernels, attention, lengths):
        self.kernels, self.attention = kernels, attention
        free = list(range(sum(map(pages_for, lengths))))
        random.Random(0).shuffle(free)
        self.size = len(free)
        self.pages = [[free.pop() for _ in range(pages_for(length))] for length in lengths]
        self.qkvs = [
            torch.randn(length, attention.qkv_size, device=kernels.device).to(kernels.dtype)
            for length in lengths
        ]

    def attend(self, spans, kernels=None):
        """The cache is filled directly: the interpreter is slow at storing a token at a time."""
        kernels, attention = kernels or self.kernels, self.attention
        cache = kernels.new_cache(attention, self.size)
        before = batch_of(kernels, [attention], [range(span.stop) for span in spans], self.pages)
        stored = self._rows([range(span.stop) for span in spans]).to(kernels.dtype)
        heads = stored.unflatten(1, (-1, attention.head_size))[:, attention.heads :]
        for half, rows in zip(cache, heads.chunk(2, dim=1), strict=True):
            half.fill_(math.nan)
            half[before.locations // PAGE_TOKENS, :, before.locations % PAGE_TOKENS] = rows
        qkv = self._rows(spans).to(kernels.dtype)
        out = qkv.new_full((len(qkv), attention.heads * attention.head_size), math.nan)
        kernels.attend(
            qkv, attention, cache, batch_of(kernels, [attention], spans, self.pages), out
        )
        return out

    def error(self, spans):
        expected = self.attend(spans, ReferenceKernels(self.kernels.device, torch.float32))
        return ((self.attend(spans) - expected).norm(dim=1) / expected.norm(dim=1)).max().item()

    def _rows(self, spans):
        return torch.cat([self.qkvs[i][span.start : span.stop] for i, span in enumerate(spans)])


def merges(kernels, attention, spans):
    """How many rows of this step are computed in parts."""
    return int(batch_of(kernels, [attention], spans, [[0] * 999] * len(spans)).work[1])


@pytest.mark.parametrize("attention", SHAPES, ids=lambda each: f"{each.head_size}")
def test_ragged_batches_match_the_reference_around_page_edges(kernels_for, dtype, attention):
    spans = [range(129, 130), range(16), range(15, 17), range(1), range(47, 65), range(31, 32)]
    contexts = Contexts(kernels_for(dtype), attention, [span.stop for span in spans])
    assert contexts.error(spans) < TOLERANCE[dtype]
    assert contexts.error([span[-1:] for span in spans[:2]]) < TOLERANCE[dtype]


@pytest.mark.parametrize("attention", SHAPES, ids=lambda each: f"{each.head_size}")
def test_so_do_the_librarys_kernels_in_calls_of_any_size(kernels_for, half, attention, monkeypatch):
    spans = [range(129, 130), range(16), range(15, 17), range(1), range(47, 65), range(31, 32)]
    contexts = Contexts(kernels_for(half), attention, [span.stop for span in spans])
    ours = contexts.attend(spans)
    for at_once in 2**25, 3000:
        monkeypatch.setattr(reference_attention, "AT_ONCE", at_once)
        theirs = contexts.attend(spans, kernels_for(half, attention="library"))
        assert worst_error(theirs, ours) < TOLERANCE[half]


def test_a_wide_tile_matches_the_reference_on_inner_blocks_and_at_both_edges(kernels_for, half):
    kernels, attention = kernels_for(half), Attention(1, 1, 16, 0.25, window=300)
    kernels.tuner = Chooses(lambda tiles: tiles[-1])
    kernels.tune(attention)
    work = batch_of(kernels, [attention], [range(128)], [[0] * 8]).work
    assert work[work_list.FIRST_ITEM + 1] == 128
    assert Contexts(kernels, attention, [640]).error([range(383, 640)]) < TOLERANCE[half]


@pytest.mark.parametrize(("processors", "window"), [(1, 300), (1, 0), (4, 1300), (50, 0)])
def test_a_long_context_matches_the_reference_however_it_is_split(
    kernels_for, half, processors, window
):
    attention = Attention(2, 1, 16, 0.25, window)
    contexts = Contexts(kernels_for(half, processors=processors), attention, [2200, 3])
    assert contexts.error([range(2199, 2200), range(2, 3)]) < TOLERANCE[half]
    assert contexts.error([range(2197, 2200), range(3)]) < TOLERANCE[half]


@pytest.mark.parametrize("window", [0, 500])
def test_exact_attention_gives_the_same_bits_in_prefill_and_decode_split_or_not(
    kernels_for, dtype, window, monkeypatch
):
    monkeypatch.setattr(work_list, "MOST_SPLITS", 16)
    at = 4352  # Where a stretch begins, after every split has had one.
    idle, busy = (kernels_for(dtype, exact=True, processors=count) for count in (100, 1))
    contexts = Contexts(idle, Attention(6, 2, 16, 0.25, window), [at + 2, 40])
    mixed = [range(at - 1, at + 2), range(33, 40)]
    prefill = contexts.attend(mixed, busy)
    assert [merges(each, contexts.attention, mixed) for each in (idle, busy)] == [3, 0]
    assert torch.equal(contexts.attend(mixed), prefill)
    assert torch.equal(contexts.attend([range(at - 1, at)])[0], prefill[0])
    assert torch.equal(contexts.attend([range(at, at + 1), range(39, 40)], busy), prefill[[1, -1]])
    assert contexts.error([range(at + 1, at + 2)]) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("attention", "normed"), [(SHAPES[2], True), (SHAPES[1], False)], ids=["normed", "plain"]
)
def test_rotated_and_stored_tokens_are_attended_to_as_in_the_reference(
    kernels_for, half, attention, normed
):
    norm_weights = [torch.ones(attention.head_size)] * 2 if normed else []
    rotation = Rotation(torch.ones(1, attention.head_size), *norm_weights)
    LayerCheck(kernels_for(half)).attention(attention, rotation, context=33)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("library", [None, "rope", "attention"])
def test_a_bad_value_reaches_later_rows_and_no_earlier_one(kernels_for, device, half, bad, library):
    kernels = kernels_for(half, **{library: "library"} if library else {})
    attention = Attention(2, 1, 16, 0.25)
    qkv = torch.randn(9, attention.qkv_size, device=device).to(half)
    qkv[5, -1] = bad
    cache, batch = (
        kernels.new_cache(attention, 1),
        batch_of(kernels, [attention], [range(9)], [[0]]),
    )
    out = qkv.new_zeros(9, 32)
    kernels.rotate_and_store(qkv, attention, None, cache, batch)
    kernels.attend(qkv, attention, cache, batch, out)
    assert out.isfinite().all(1).tolist() == [True] * 5 + [False] * 4


def test_pages_past_two_billion_elements_are_reached(kernels_for, device, half):
    kernels, attention = kernels_for(half), Attention(2, 2, 128, 0.09)
    far = 2**31 // (2 * 128 * PAGE_TOKENS) + 1
    cache = kernels.new_cache(attention, far + 1)  # On a CPU, only touched memory is real.
    qkv = torch.randn(1, 768, device=device).to(half)
    batch = batch_of(kernels, [attention], [range(1)], [[far]])
    out = qkv.new_zeros(1, 256)
    kernels.rotate_and_store(qkv, attention, None, cache, batch)
    kernels.attend(qkv, attention, cache, batch, out)
    assert torch.equal(cache.values[far, :, 0].flatten(), qkv[0, 512:])
    assert torch.equal(out, qkv[:, 512:])
