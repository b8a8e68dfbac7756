"""The gated delta rule, which `layers.Recurrence` describes.

A program goes through one sequence's rows in order, with its state in registers. Each row takes the
same steps wherever in a step it comes, so it does not matter where a step ends.
"""

import triton.language as tl
from torch import Tensor

from tokenspool.worker.kernels.cuda.jit import blocks, jit, only_if, power_of_two
from tokenspool.worker.kernels.interface import Batch
from tokenspool.worker.kernels.layers import Recurrence, States

CONVOLUTION_BLOCK = 256


def recur(x: Tensor, recurrence: Recurrence, states: States, batch: Batch, out: Tensor) -> None:
    assert batch.states
    layer, where, sequences = recurrence, (batch.starts, *batch.states), len(batch.states.sources)
    sizes = layer.key_size, layer.value_size
    # Were a loop unrolled, its copies might fuse different multiplies and adds.
    options = {"enable_fp_fusion": False}
    _convolve[sequences, blocks(layer.convolved, CONVOLUTION_BLOCK)](
        *(x, states.tails, layer.taps, *where, layer.inputs, layer.convolved, CONVOLUTION_BLOCK),
        num_warps=2,
        **options,
    )
    _delta_rule[sequences, layer.heads](
        *(
            x,
            states.matrices,
            out,
            layer.rates,
            layer.offsets,
            layer.norm_weight,
            layer.eps,
            *where,
        ),
        *(layer.inputs, layer.key_heads, layer.heads, *sizes, *map(power_of_two, sizes)),
        num_warps=8,
        **options,
    )


@jit("starts", "sources", "targets")
def _convolve(
    x: tl.tensor,
    tails: tl.tensor,
    taps: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """In place, and with four taps written out."""
    sequence, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if start >= end:
        return
    inside, taps = column < WIDTH, taps + column
    tail = tails + tl.load(sources + sequence).to(tl.int64) * (3 * WIDTH) + column
    oldest, older, old = _three_rows(tail, inside, WIDTH)
    of_oldest, of_older, of_old = _three_rows(taps, inside, WIDTH)
    of_new = tl.load(taps + 3 * WIDTH, inside, 0.0)
    at = x + start.to(tl.int64) * INPUTS + column
    for row in range(start, end):
        new = tl.load(at, inside, 0.0).to(tl.float32)
        total = oldest * of_oldest + older * of_older + old * of_old + new * of_new
        tl.store(at, total / (1 + tl.exp(-total)), inside)
        oldest, older, old = older, old, new
        at += INPUTS
        target = tl.load(targets + row).to(tl.int64)
        saved, saving = tails + target * (3 * WIDTH) + column, only_if(target > 0, inside)
        tl.store(saved, oldest, saving)
        tl.store(saved + WIDTH, older, saving)
        tl.store(saved + 2 * WIDTH, old, saving)


@jit()
def _three_rows(at: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    first, second = tl.load(at, inside, 0.0), tl.load(at + WIDTH, inside, 0.0)
    return first, second, tl.load(at + 2 * WIDTH, inside, 0.0)


@jit("starts", "sources", "targets")
def _delta_rule(
    x: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    rates: tl.tensor,
    offsets: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.float32,
    starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    INPUTS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
) -> None:
    sequence, head = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if start >= end:
        return
    key, value = tl.arange(0, KEY_WIDTH)[:, None], tl.arange(0, VALUE_WIDTH)[None, :]
    is_key, is_value = key < KEY_SIZE, value < VALUE_SIZE
    cells = matrices + (head * KEY_SIZE + key) * VALUE_SIZE + value
    source = tl.load(sources + sequence).to(tl.int64)
    matrix = tl.load(cells + source * (HEADS * KEY_SIZE * VALUE_SIZE), is_key & is_value, 0.0)
    rate, offset = tl.load(rates + head), tl.load(offsets + head)
    norm_weights = tl.load(norm_weight + value, is_value, 0.0)

    # Where this head's inputs lie in a row.
    q_at = head // (HEADS // KEY_HEADS) * KEY_SIZE + key
    v_at = 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + value
    strength_at = 2 * (KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE) + head
    inputs = x + start.to(tl.int64) * INPUTS
    outputs = out + (start.to(tl.int64) * HEADS + head) * VALUE_SIZE + value
    for row in range(start, end):
        q = _unit(tl.load(inputs + q_at, is_key, 0.0))
        k = _unit(tl.load(inputs + KEY_HEADS * KEY_SIZE + q_at, is_key, 0.0))
        v = tl.load(inputs + v_at, is_value, 0.0).to(tl.float32)
        gates = tl.load(inputs + HEADS * VALUE_SIZE + v_at, is_value, 0.0).to(tl.float32)
        strength = 1 / (1 + tl.exp(-tl.load(inputs + strength_at).to(tl.float32)))
        fading = tl.load(inputs + strength_at + HEADS).to(tl.float32) + offset

        matrix *= tl.exp(-rate * tl.where(fading > 20, fading, tl.log(1 + tl.exp(fading))))
        matrix += k * ((v - tl.sum(matrix * k, 0, keep_dims=True)) * strength)
        read = tl.sum(matrix * q, 0, keep_dims=True) * KEY_SIZE**-0.5
        normed = read * tl.rsqrt(tl.sum(read * read) / VALUE_SIZE + eps) * norm_weights
        tl.store(outputs, normed * gates / (1 + tl.exp(-gates)), is_value)

        target = tl.load(targets + row).to(tl.int64)
        if target > 0:
            tl.store(cells + target * (HEADS * KEY_SIZE * VALUE_SIZE), matrix, is_key & is_value)
        inputs += INPUTS
        outputs += HEADS * VALUE_SIZE


@jit()
def _unit(vector: tl.tensor) -> tl.tensor:
    wide = vector.to(tl.float32)
    return wide * tl.rsqrt(tl.sum(wide * wide) + 1e-6)
