"""Attention's work for one step, shared out on the host and read by the kernels as data.

An item is a tile of one sequence's tokens, and the keys that it goes through. Most items take a
whole context. One with more than its share of the step's keys would keep a few multiprocessors
busy while the others stand idle, so it is split: each split writes a part, and a merge folds them.

    [items, merges]  then  [MOST_MERGES, MERGE_WORDS]  then  [items, ITEM_WORDS]
"""

import numpy as np

from tokenspool.worker.kernels.ragged import Ints, first_of_each, places_within

# A merge: its row, its first part, and how many parts it has.
MERGE_WORDS = 3
# An item: its first row, its tokens, its sequence; its first split, how many it folds by itself,
# and of how many; its first token's part (-1 if it writes the result), and the parts a token.
ITEM_WORDS = 8

MOST_MERGES, MOST_PARTS, MOST_SPLITS = 128, 4096, 128
FIRST_ITEM = 2 + MOST_MERGES * MERGE_WORDS
FEWEST_KEYS = 64  # That are worth a split of their own.
EXACT_STRETCH = 256  # Under `exact`, the keys that are dealt to a split at once.


def exact_splits(kv_heads: int) -> int:
    """Enough for one long context to fill the largest GPU, with two programs a multiprocessor.

    They decide the order of sums, so they follow from the model alone.
    """
    return min(max(256 // kv_heads, 8), MOST_SPLITS)


def most_parts(tokens: int) -> int:
    return min(tokens * MOST_SPLITS, MOST_PARTS)


def most_words(tokens: int) -> int:
    return FIRST_ITEM + (tokens + most_parts(tokens)) * ITEM_WORDS


def work_list(
    positions: Ints,
    lengths: Ints,
    tile_tokens: int,
    at_once: int,
    fixed_splits: int | None,
    sees_ahead: bool = False,
) -> Ints:
    """For spans that start at `positions`, on a device that runs `at_once` items at a time.

    With `fixed_splits`, every context is cut the same way, whether one item folds all its splits or
    each has its own. Otherwise a context is cut only as far as this step needs. With `sees_ahead`,
    a token may see as far as the end of its span.
    """
    tiles = -(-lengths // tile_tokens)
    sequence = np.repeat(np.arange(len(lengths)), tiles)
    offset = places_within(tiles) * tile_tokens
    tokens = np.minimum(lengths[sequence] - offset, tile_tokens)
    keys = positions[sequence] + (lengths[sequence] if sees_ahead else offset + tokens)
    row = first_of_each(lengths)[sequence] + offset
    # The longest start first, so that the step does not end by waiting for one of them.
    row, tokens, sequence, keys = np.stack([row, tokens, sequence, keys])[:, np.argsort(-keys)]

    share = max(int(keys.sum()) // at_once, FEWEST_KEYS)
    pieces = np.minimum(-(-keys // share), MOST_SPLITS)
    if fixed_splits:
        filled = np.minimum(-(-keys // EXACT_STRETCH), fixed_splits)  # The other splits are empty.
        pieces = np.where(pieces > 1, filled, 1)
    pieces[(tokens.cumsum() > MOST_MERGES) | ((tokens * pieces).cumsum() > MOST_PARTS)] = 1
    split = int(np.count_nonzero(pieces > 1))  # They are the first ones.
    first_part = first_of_each(tokens * pieces)

    folds = np.where(pieces > 1, 1, filled) if fixed_splits else np.ones_like(pieces)
    splits = np.full_like(pieces, fixed_splits) if fixed_splits else pieces
    columns = [row, tokens, sequence, 0 * row, folds, splits, first_part, pieces]
    items = np.repeat(np.stack(columns, axis=1), pieces, axis=0)
    items[:, 3] = places_within(pieces)
    items[:, 6] = np.where(items[:, 7] > 1, items[:, 6] + items[:, 3], -1)

    tile, token = np.repeat(np.arange(split), tokens[:split]), places_within(tokens[:split])
    merges = np.zeros((MOST_MERGES, MERGE_WORDS), np.int32)
    merges[: len(tile)].T[:] = (
        row[tile] + token,
        first_part[tile] + token * pieces[tile],
        pieces[tile],
    )
    return np.concatenate([[len(items), len(tile)], merges.ravel(), items.ravel()], dtype=np.int32)
