"""What happens around sampling: a slot's bias, penalties and mask before, its records after.

Each row has one program, which ends at once unless the row's settings ask for something.
"""

import triton.language as tl
from torch import Tensor

from tokenspool.worker.kernels import slots
from tokenspool.worker.kernels.cuda.jit import INFINITY, SKIP, blocks, jit, only_if
from tokenspool.worker.kernels.cuda.sampling.logits import WARPS, WEIGHTLESS, lanes_for
from tokenspool.worker.kernels.cuda.sampling.uniform import uniform
from tokenspool.worker.kernels.interface import SampleRows, Samples, SlotTables

HASHED_AT_ONCE = 8  # Rows, of four words each: one warp.


def _word(name: str) -> tl.constexpr:
    return tl.constexpr((slots.SETTINGS.names or ()).index(name))


WORDS = tl.constexpr(slots.SETTING_WORDS)
TEMPERATURE, SEED, SCORING = _word("temperature"), _word("seed_low"), _word("scoring")
REPETITION, PRESENCE = _word("repetition_penalty"), _word("presence_penalty")
FREQUENCY, PENALISED = _word("frequency_penalty"), _word("penalised")
BIASED, MASKED_UNTIL = _word("biased"), _word("masked_until")
NO_DRAFT = tl.constexpr(slots.NO_DRAFT)
SCORED_RAW, SCORED_AS_SAMPLED = map(tl.constexpr, (slots.SCORED_RAW, slots.SCORED_AS_SAMPLED))


def process_logits(
    logits: Tensor, rows: SampleRows, tables: SlotTables, parameters: Tensor
) -> None:
    count, size = logits.shape
    _parameters[blocks(count, HASHED_AT_ONCE),](
        rows.slots, rows.positions, tables.settings, parameters, count, HASHED_AT_ONCE, num_warps=1
    )
    _process[count,](
        *(logits, *rows, tables.settings, tables.masks, tables.biases, tables.counts),
        *(tables.raw_logits, size, lanes_for(size)),
        num_warps=WARPS,
        enable_fp_fusion=False,  # Each operation then rounds as it does in the other back ends.
    )


def record_samples(logits: Tensor, rows: SampleRows, tables: SlotTables, samples: Samples) -> None:
    count, size = logits.shape
    _record[count,](
        *(logits, rows.slots, rows.positions, rows.draft_tokens, *samples),
        *(tables.settings, tables.last_sampled, tables.counts, tables.raw_logits),
        *(size, lanes_for(size)),
        num_warps=WARPS,
    )


@jit("slots", "positions", "rows")
def _parameters(
    slots: tl.tensor,
    positions: tl.tensor,
    settings: tl.tensor,
    parameters: tl.tensor,
    rows: tl.int32,
    ROWS: tl.constexpr,
) -> None:
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), rows - 1)[:, None]
    own, four = settings + tl.load(slots + row) * WORDS, tl.arange(0, 4)[None, :]
    tl.store(parameters + row * 5 + four, _float_at(own + TEMPERATURE + four))  # And its filters.
    points, sampled = tl.full((ROWS, 1), 0.0, tl.float32), _float_at(own + TEMPERATURE) > 0
    if tl.max(sampled.to(tl.int32)) > 0:
        low = tl.load(own + SEED).to(tl.uint32, bitcast=True).to(tl.uint64)
        high = tl.load(own + SEED + 1).to(tl.uint32, bitcast=True).to(tl.uint64)
        points = uniform(high << 32 | low, tl.load(positions + row).to(tl.uint64), ROWS)
    tl.store(parameters + row * 5 + 4, tl.where(sampled, points, 0.0))


@jit("slots", "positions", "draft_tokens", "mask_rows")
def _process(
    logits: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    draft_tokens: tl.tensor,
    mask_rows: tl.tensor,
    settings: tl.tensor,
    masks: tl.tensor,
    biases: tl.tensor,
    counts: tl.tensor,
    raw_logits: tl.tensor,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, slot = logits + index * SIZE, tl.load(slots + index).to(tl.int64)
    own = settings + slot * WORDS
    biased, penalised, masked = _changes(own, tl.load(positions + index))
    if not (biased | penalised | masked):
        return
    keeps_raw = tl.load(own + SCORING) == SCORED_RAW
    repetition = _float_at(own + REPETITION)
    presence, frequency = _float_at(own + PRESENCE), _float_at(own + FREQUENCY)
    mask = masks + tl.load(mask_rows + index).to(tl.int64) * ((SIZE + 31) // 32)
    for start in range(0, SIZE, LANES):
        ids = start + tl.arange(0, LANES)
        inside, at = ids < SIZE, slot * SIZE + ids
        some = tl.load(row + ids, inside, 0.0)
        tl.store(raw_logits + index * SIZE + ids, some, only_if(keeps_raw, inside))
        # A table that is not in use is not read. What stands in for it changes nothing.
        some += tl.load(biases + at, only_if(biased, inside), 0.0)
        count = tl.load(counts + at, only_if(penalised, inside), 0.0)
        earlier = index
        while penalised & _is_drafted(draft_tokens, earlier):
            earlier -= 1
            count += tl.where(ids == tl.load(draft_tokens + earlier), 1.0, 0.0)
        weaker = tl.where(some < 0, some * repetition, tl.div_rn(some, repetition))
        some = tl.where(count > 0, weaker, some)
        some -= frequency * tl.floor(count) + tl.where(count >= 1, presence, 0.0)
        words = tl.load(mask + ids // 32, only_if(masked, inside), -1)
        tl.store(row + ids, tl.where((words >> ids % 32 & 1) != 0, some, -INFINITY), inside)


@jit("slots", "positions", "draft_tokens")
def _record(
    logits: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    draft_tokens: tl.tensor,
    tokens: tl.tensor,
    floors: tl.tensor,
    settings: tl.tensor,
    last_sampled: tl.tensor,
    counts: tl.tensor,
    raw_logits: tl.tensor,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    index, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    row, slot = logits + index * SIZE, tl.load(slots + index).to(tl.int64)
    own = settings + slot * WORDS
    temperature, scoring = _float_at(own + TEMPERATURE), tl.load(own + SCORING)
    if temperature == SKIP:
        return
    token = tl.maximum(tl.load(tokens + index), 0)
    biased, penalised, masked = _changes(own, tl.load(positions + index))
    # A sequence's first row notes its samples, up to the first that differs from the draft.
    noting, later = not _is_drafted(draft_tokens, index), index
    while noting:
        sampled = tl.load(tokens + later)
        # The next step may be under way before the host learns that a sample failed.
        valid = tl.maximum(sampled, 0)
        tl.store(last_sampled + slot, valid)
        # With a load and a store, a slow thread could read what a fast one has stored.
        tl.atomic_add(counts + slot * SIZE + valid, 1.0, penalised, sem="relaxed")
        noting = sampled == tl.load(draft_tokens + later)
        later += 1

    if (biased | penalised | masked) & (scoring == SCORED_RAW):
        for start in range(0, SIZE, LANES):
            ids = start + lane
            tl.store(row + ids, tl.load(raw_logits + index * SIZE + ids, ids < SIZE), ids < SIZE)
    if scoring == SCORED_AS_SAMPLED:
        leaders, floor = tl.full((LANES,), -INFINITY, tl.float32), tl.load(floors + index)
        for start in range(0, SIZE, LANES):
            ids = start + lane
            leaders = tl.maximum(leaders, tl.load(row + ids, ids < SIZE, -INFINITY))
        best = tl.max(leaders)
        for start in range(0, SIZE, LANES):
            ids = start + lane
            some = tl.load(row + ids, ids < SIZE, -INFINITY)
            tempered = tl.div_rn(some - best, tl.where(temperature > 0, temperature, 1.0))
            possible = (some >= floor) & (tempered > WEIGHTLESS)
            if temperature == 0:
                possible = ids == token
            tl.store(row + ids, tl.where(possible, tempered, -INFINITY), ids < SIZE)


@jit()
def _float_at(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@jit()
def _is_drafted(draft_tokens: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Whether the row's input is a draft token, which the row before it has yet to confirm."""
    return tl.load(draft_tokens + index - 1, index > 0, NO_DRAFT) != NO_DRAFT


@jit()
def _changes(own: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Whether the row is biased, penalised and masked."""
    masked = position < tl.load(own + MASKED_UNTIL)
    return tl.load(own + BIASED) != 0, tl.load(own + PENALISED) != 0, masked
