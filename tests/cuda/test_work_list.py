"""How attention is shared out, on a device the size of an H100."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenspool.worker.kernels.cuda.attention import work_list
from tokenspool.worker.kernels.cuda.attention.kernel import plan, query_tiles
from tokenspool.worker.kernels.layers import Attention

PROCESSORS = 132


def planned(spans, exact, kv_heads=8):
    """The items and the merges, for (position, length) pairs."""
    positions, lengths = np.array(spans, np.int32).T
    attention = Attention(32, kv_heads, 128, 0.09)
    tile = query_tiles(attention, 2, lengths.max() == 1, exact)[-1]
    work = plan({attention: tile}, positions, lengths, exact, PROCESSORS)
    assert len(work) <= work_list.most_words(lengths.sum())
    items = work[work_list.FIRST_ITEM :].reshape(work[0], work_list.ITEM_WORDS)
    return items, work[2 : 2 + work[1] * work_list.MERGE_WORDS].reshape(-1, work_list.MERGE_WORDS)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("kv_heads", [2, 8, 32])
@pytest.mark.parametrize(
    "others", [[], [(100, 1)] * 200, [(0, 300)]], ids=["alone", "among decodes", "beside a prefill"]
)
def test_a_long_context_is_split_until_it_fills_the_gpu(exact, kv_heads, others):
    items, _ = planned([(100_000, 1), *others], exact, kv_heads)
    assert (items[:, 2] == 0).sum() * kv_heads >= PROCESSORS


@pytest.mark.parametrize("exact", [False, True])
def test_a_step_that_fills_the_gpu_by_itself_is_not_split(exact):
    items, merges = planned([(1000, 1)] * 256, exact)
    assert (len(items), len(merges)) == (256, 0)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(
        st.tuples(st.integers(0, 300) | st.integers(0, 130_000), st.just(1) | st.integers(1, 200)),
        min_size=1,
        max_size=60,
    ),
    st.booleans(),
    st.sampled_from([1, 8]),
)
def test_each_row_gets_each_split_of_its_context_once_and_each_part_one_writer(
    spans, exact, kv_heads
):
    items, merges = planned(spans, exact, kv_heads)
    contexts = [position + at + 1 for position, length in spans for at in range(length)]
    splits_of, parts_of, cuts = ([[] for _ in contexts] for _ in range(3))
    for start, tokens, _, first, folds, splits, part, stride in items.tolist():
        for token in range(tokens):
            splits_of[start + token] += range(first, first + folds)
            parts_of[start + token] += [part + token * stride] * (part >= 0)
            cuts[start + token].append(splits)
    for context, own, [splits, *rest] in zip(contexts, splits_of, cuts, strict=True):
        assert own == list(range(len(own)))
        assert set(rest) <= {splits}
        if exact:  # Whatever else the step holds. Splits that have no key may be left out.
            assert splits == work_list.exact_splits(kv_heads)
            assert min(-(-context // 256), splits) <= len(own) <= splits
        else:
            assert len(own) == splits
    merged = {row: list(range(first, first + count)) for row, first, count in merges.tolist()}
    assert merged == {row: parts for row, parts in enumerate(parts_of) if parts}
    written = Counter(part for parts in parts_of for part in parts)
    assert set(written.values()) <= {1}
    assert max(written, default=0) < work_list.most_parts(len(contexts))
