"""`slots.uniform` for several rows at once: BLAKE2b (RFC 7693) of a seed and a position.

The hash's state is a 4 by 4 matrix of 64-bit words. Here each of its rows is a tensor [ROWS, 4].
"""

import triton.language as tl

from tokenspool.worker.kernels.cuda.jit import jit

# A round adds the block's 16 words in an order of its own, and all but two of ours are zero. These
# say where those two come, with a hex digit for each of the 12 rounds, from the right.
SEED_AT, POSITION_AT = tl.constexpr(0xA0F69841D3A0), tl.constexpr(0x816C52E93D81)


@jit()
def uniform(seed: tl.tensor, position: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """From two uint64 [ROWS, 1] to float32 [ROWS, 1]."""
    column = tl.broadcast_to(tl.arange(0, 4)[None, :], (ROWS, 4))
    c = _row(column, 0x6A09E667F3BCC908, 0xBB67AE8584CAA73B, 0x3C6EF372FE94F82B, 0xA54FF53A5F1D36F1)
    b = _row(column, 0x510E527FADE682D1, 0x9B05688C2B3E6C1F, 0x1F83D9ABFB41BD6B, 0x5BE0CD19137E2179)
    a = c ^ _row(column, 0x01010003, 0, 0, 0)  # Depth 1, fan-out 1, no key, a digest of 3 bytes.
    d = b ^ _row(column, 16, 0, 0xFFFFFFFFFFFFFFFF, 0)  # 16 bytes so far, in the last block.
    first = a
    for round in range(12):
        seed_at = tl.full((), SEED_AT, tl.int64) >> 4 * round & 15
        position_at = tl.full((), POSITION_AT, tl.int64) >> 4 * round & 15
        # Two words go into each column, and then two into each diagonal.
        for quarter in tl.static_range(4):
            word = quarter // 2 * 8 + 2 * column + quarter % 2
            a += b + tl.where(word == seed_at, seed, tl.where(word == position_at, position, 0))
            d = _rotate_right(d ^ a, 16 if quarter % 2 else 32)
            c += d
            b = _rotate_right(b ^ c, 63 if quarter % 2 else 24)
            if quarter % 2:  # Turn the diagonals into columns, or back.
                b = tl.gather(b, (column + quarter) % 4, 1)
                c = tl.gather(c, (column + 2 * quarter) % 4, 1)
                d = tl.gather(d, (column + 3 * quarter) % 4, 1)
    low = ((first ^ a ^ c) & 0xFFFFFF).to(tl.int32)
    digest = tl.sum(tl.where(column == 0, low, 0), 1, keep_dims=True)
    return ((digest & 0xFF) << 16 | digest & 0xFF00 | digest >> 16).to(tl.float32) * 2.0**-24


@jit()
def _row(
    column: tl.tensor, W: tl.constexpr, X: tl.constexpr, Y: tl.constexpr, Z: tl.constexpr
) -> tl.tensor:
    left = tl.where(column == 0, tl.full((), W, tl.uint64), tl.full((), X, tl.uint64))
    right = tl.where(column == 2, tl.full((), Y, tl.uint64), tl.full((), Z, tl.uint64))
    return tl.where(column < 2, left, right)


@jit()
def _rotate_right(x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return x >> BITS | x << 64 - BITS
