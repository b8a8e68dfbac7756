"""GPTQ: a 32-bit word holds eight consecutive inputs of one output."""

from typing import Any

import torch

from tokenspool.worker.kernels.quantised import Quantised, nibbles_of
from tokenspool.worker.models.schemes.scheme import Scheme, Shape, integers, require, skip_zero_bias
from tokenspool.worker.models.tensors import Stored

FORMATS = None, "gptq", "gptq_v2"


def scheme(settings: dict[str, Any]) -> Scheme:
    require("gptq", settings, bits=(4,), checkpoint_format=FORMATS, format=FORMATS)
    require("gptq", settings, is_marlin_format=(None, False), pack_dtype=(None, "int32"))
    require("gptq", settings, rotation=(None,), adapter=(None,))
    # The first format stores each zero less one, subtracted from the whole word.
    second = "gptq_v2" in (settings.get("checkpoint_format"), settings.get("format"))
    offset = 0 if second else 0x11111111

    def read(stored: Stored, name: str, shape: Shape) -> Quantised | None:
        module, (outputs, inputs) = name.removesuffix(".weight"), shape[-2:]
        if not stored.has(f"{module}.qweight"):
            return None
        words = stored.tensor(f"{module}.qweight", inputs // 8, outputs, dtype=torch.int32)
        scales = stored.tensor(f"{module}.scales", -1, outputs)
        zeros = stored.tensor(f"{module}.qzeros", len(scales), -(-outputs // 8), dtype=torch.int32)
        group_of = None
        if settings.get("desc_act") or stored.has(f"{module}.g_idx"):
            group_of = stored.tensor(f"{module}.g_idx", inputs, dtype=torch.int32)
        skip_zero_bias(stored, module)
        codes, zeros = words.T.contiguous().view(torch.uint8), nibbles_of(zeros + offset).T
        return integers(
            name, codes, scales.T, zeros[:outputs], settings.get("group_size"), group_of
        )

    return read
