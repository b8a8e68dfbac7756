"""What the readers of quantised weights have in common."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.kernels.quantised import ALIGNMENT, Format, Quantised, bytes_of, nibbles_of
from tokenspool.worker.models.tensors import Stored

Shape = tuple[int, ...]
# Given the name and the shape that a plain weight would have. Returns None if it is not quantised.
Scheme = Callable[[Stored, str, Shape], Quantised | None]


def unsupported(what: str) -> SetupError:
    known = "FP8, W8A8, MXFP4, and 4-bit integers from AWQ, GPTQ or compressed-tensors"
    return SetupError(f"the model is quantised with {what}, which is not supported; {known} are")


def require(method: str, settings: Mapping[str, Any], **allowed: tuple[object, ...]) -> None:
    """A setting that is absent counts as None."""
    for name, values in allowed.items():
        if (value := settings.get(name)) not in values:
            raise unsupported(f"{method} and {name}={value!r}")


def group_size(name: str, inputs: int, groups: int, stated: int | None) -> int:
    """The stated size if it gives that many groups. A module may have a size of its own."""
    size = stated if stated and stated > 0 and -(-inputs // stated) == groups else inputs // groups
    if inputs % ALIGNMENT or size % ALIGNMENT or not size or -(-inputs // size) != groups:
        raise unsupported(f"{inputs} inputs in {groups} groups in {name}")
    return size


def integers(
    name: str,
    codes: Tensor,  # [outputs, inputs / 2] uint8
    scales: Tensor,  # [outputs, groups]
    zeros: Tensor,
    stated_group: int | None,
    group_of: Tensor | None = None,  # [inputs]
) -> Quantised:
    """Act-order scatters each group over the inputs. Here the columns are sorted by group."""
    inputs = 2 * codes.shape[-1]
    group = group_size(name, inputs, scales.shape[-1], stated_group)
    matrix = Quantised(Format.INT4, group, codes, scales, zeros)
    in_order = torch.arange(inputs, device=codes.device) // group
    if group_of is None or (group_of == in_order).all():
        return matrix
    groups, order = group_of.sort(stable=True)
    if (groups != in_order).any():
        raise unsupported(f"groups of unequal sizes in {name}")
    return replace(matrix, codes=bytes_of(nibbles_of(codes)[:, order]), order=order.int())


def skip_zero_bias(stored: Stored, module: str) -> None:
    """Some quantisers give every module a bias, of zeros where the model has none."""
    if stored.has(bias := f"{module}.bias") and not stored.peek(bias).any():
        stored.tensor(bias)
