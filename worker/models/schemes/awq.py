"""AWQ: a 32-bit word holds one input of eight outputs, the even ones first."""

from typing import Any

import torch
from torch import Tensor

from tokenspool.worker.kernels.quantised import Quantised, bytes_of, nibbles_of
from tokenspool.worker.models.schemes.scheme import Scheme, Shape, integers, require, skip_zero_bias
from tokenspool.worker.models.tensors import Stored

LAYOUTS = None, "gemm", "GEMM"


def scheme(settings: dict[str, Any]) -> Scheme:
    require("awq", settings, bits=(4,), zero_point=(None, True), rotation=(None,), adapter=(None,))
    require("awq", settings, version=LAYOUTS, format=LAYOUTS, checkpoint_format=LAYOUTS)
    require("awq", settings, backend=(None, "auto", "autoawq"))

    def read(stored: Stored, name: str, shape: Shape) -> Quantised | None:
        module, (outputs, inputs) = name.removesuffix(".weight"), shape[-2:]
        if not stored.has(f"{module}.qweight"):
            return None
        words = stored.tensor(f"{module}.qweight", inputs, outputs // 8, dtype=torch.int32)
        scales = stored.tensor(f"{module}.scales", -1, outputs)
        zeros = stored.tensor(f"{module}.qzeros", len(scales), outputs // 8, dtype=torch.int32)
        skip_zero_bias(stored, module)
        codes = bytes_of(_by_output(words))
        return integers(name, codes, scales.T, _by_output(zeros), settings.get("group_size"))

    return read


def _by_output(words: Tensor) -> Tensor:
    """From [rows, outputs / 8] to [outputs, rows]."""
    return torch.unflatten(nibbles_of(words), 1, (-1, 2, 4)).transpose(2, 3).flatten(1).T
