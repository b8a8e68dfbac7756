"""compressed-tensors, which llm-compressor writes: FP8, W8A8, and packed 4-bit integers."""

import re
from typing import Any

import torch

from tokenspool.worker.kernels.quantised import Quantised, nibbles_of
from tokenspool.worker.models.schemes import fp8
from tokenspool.worker.models.schemes.scheme import Scheme, Shape, integers, require, unsupported
from tokenspool.worker.models.tensors import Stored

METHOD = "compressed-tensors"
FORMATS = (
    None,
    "mixed-precision",
    *(f"{each}-quantized" for each in ("float", "int", "naive", "pack")),
)
STRATEGIES = "tensor", "channel", "group", "block"

Group = dict[str, Any]  # Modules, and how they are quantised.


def scheme(settings: dict[str, Any]) -> Scheme:
    require(METHOD, settings, format=FORMATS, transform_config=(None, {}))
    require(METHOD, settings, moe_sparsity_config=(None,))
    require(METHOD, settings.get("sparsity_config") or {}, format=(None, "dense"))
    by_bits: dict[int, list[Group]] = {4: [], 8: []}
    for each in settings.get("config_groups", {}).values():
        weights = each.get("weights") or {}
        kind = weights.get("num_bits"), weights.get("type")
        if kind == (8, "int") and each.get("input_activations"):  # W8A8.
            require(METHOD, weights, strategy=("tensor", "channel"), symmetric=(None, True))
        elif kind not in ((8, "float"), (4, "int")):
            alone = " beside 16-bit activations" if kind == (8, "int") else ""
            raise unsupported(f"{METHOD} and {kind[0]}-bit {kind[1]} weights{alone}")
        require(METHOD, each, format=FORMATS)
        require(METHOD, weights, strategy=STRATEGIES if kind[0] == 8 else ("channel", "group"))
        by_bits[weights["num_bits"]].append(each)

    def read(stored: Stored, name: str, shape: Shape) -> Quantised | None:
        if stored.has(f"{name}_packed"):
            weights = _settings_for(name, by_bits[4])
            symmetric = weights.get("symmetric", True)
            return _packed(stored, name, shape, weights.get("group_size"), symmetric)
        weights, block = _settings_for(name, by_bits[8]), None
        if weights.get("strategy") in ("group", "block"):
            block = weights.get("block_structure") or (1, weights["group_size"])
        return fp8.read(stored, name, shape, block, integers=weights.get("type") == "int")

    return read


def _settings_for(name: str, groups: list[Group]) -> dict[str, Any]:
    """Of the group that targets this weight's module: by name, by pattern, or else by class."""
    module = name.removesuffix(".weight")

    def rank(target: str) -> int:
        if target.startswith("re:"):
            return 1 if re.match(target.removeprefix("re:"), module) else 3
        return 0 if target == module else 3 if "." in target else 2

    best = min(groups, key=lambda each: min(map(rank, each.get("targets") or [""])), default={})
    return dict(best.get("weights", {}))


def _packed(
    stored: Stored, name: str, shape: Shape, group: int | None, symmetric: bool
) -> Quantised:
    """Codes and zeros are both stored plus 8, which cancels."""
    outputs, inputs = shape[-2:]
    words = stored.tensor(f"{name}_packed", outputs, inputs // 8, dtype=torch.int32)
    scales = stored.tensor(f"{name}_scale", outputs, -1)
    zeros, group_of = torch.full_like(scales, 8, dtype=torch.uint8), None
    if stored.has(zeros_name := f"{name}_zero_point") or not symmetric:
        packed = stored.tensor(zeros_name, -(-outputs // 8), scales.shape[1], dtype=torch.int32)
        zeros = nibbles_of(packed.T).T[:outputs]
    if stored.has(f"{name}_g_idx"):
        group_of = stored.tensor(f"{name}_g_idx", inputs, dtype=torch.int32)
    return integers(name, words.view(torch.uint8), scales, zeros, group, group_of)
