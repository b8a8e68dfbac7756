"""gpt-oss's experts: blocks of 32 4-bit floats, each with a power of two for a scale."""

from typing import Any

import torch

from tokenspool.worker.kernels.quantised import Format, Quantised
from tokenspool.worker.models.schemes.scheme import Scheme, Shape
from tokenspool.worker.models.tensors import Stored

BLOCK = 32


def scheme(settings: dict[str, Any]) -> Scheme:
    return read


def read(stored: Stored, name: str, shape: Shape) -> Quantised | None:
    if not stored.has(f"{name}_blocks"):
        return None
    blocks = *shape[:-1], shape[-1] // BLOCK
    codes = stored.tensor(f"{name}_blocks", *blocks, BLOCK // 2, dtype=torch.uint8)
    exponents = stored.tensor(f"{name}_scales", *blocks, dtype=torch.uint8)
    scales = exponents.view(torch.float8_e8m0fnu).to(torch.bfloat16)  # Which holds each exactly.
    return Quantised(Format.FP4, BLOCK, codes.flatten(-2), scales)
