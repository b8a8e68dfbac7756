"""8-bit floats, with a scale for each block, each output or the whole matrix."""

from collections.abc import Sequence
from typing import Any

import torch

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.kernels.quantised import Format, Quantised
from tokenspool.worker.models.schemes.scheme import Scheme, Shape, group_size, require
from tokenspool.worker.models.tensors import Stored, Transposed


def scheme(settings: dict[str, Any]) -> Scheme:
    require("fp8", settings, fmt=(None, "e4m3"), expert_dtype=(None, "fp8"))
    block = settings.get("weight_block_size")
    return lambda stored, name, shape: read(stored, name, shape, block)


def read(
    stored: Stored, name: str, shape: Shape, block: Sequence[int] | None, integers: bool = False
) -> Quantised | None:
    """8-bit `integers` are stored in the same way."""
    # Whichever name it has, the scale multiplies.
    scale_name = next(filter(stored.has, (f"{name}_scale_inv", f"{name}_scale")), None)
    if scale_name is None:
        return None
    format, dtype = (Format.INT8, torch.int8) if integers else (Format.FP8, torch.float8_e4m3fn)
    codes = stored.tensor(name, *shape, dtype=dtype).view(torch.uint8)
    if not integers and (codes & 127).max() == 127:
        raise SetupError(f"{name} holds NaN")

    (*experts, outputs, inputs), scales = shape, stored.tensor(scale_name).float()
    scales = scales.reshape(*scales.shape, *[1] * (len(shape) - scales.ndim))
    *leading, down, across = scales.shape
    height, width = block or (outputs, inputs)
    if block and isinstance(stored, Transposed):
        height, width = width, height
    if (down, across) in ((1, 1), (outputs, 1)):
        height, width = outputs // down, inputs
    if [*leading, down, across] != [*experts, -(-outputs // height), -(-inputs // width)]:
        found = f"{scale_name} has shape {tuple(scales.shape)}"
        raise SetupError(f"{found}, which does not fit a weight of {shape} in blocks of {block}")
    scales = scales.repeat_interleave(height, -2)[..., :outputs, :]
    return Quantised(format, group_size(name, inputs, across, width), codes, scales)
