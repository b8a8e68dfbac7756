"""A checkpoint's tensors. Each is used by the model, is known to be harmless, or is refused.

One that is left over means that the model which was trained is not the one that would run.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open

from tokenspool.schemas.errors import SetupError

_HARMLESS_NAMES = (
    # Tables that older versions of transformers saved, and that follow from the configuration.
    r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$",
    r"(attn|attention)\.(masked_)?bias$",
    # Heads that read the model's output: a critic from training, or a guess at further tokens.
    r"(v_head|value_head|mtp)\.",
    # The encoders of what is not text.
    r"(visual|vision_tower|vision_model|audio_tower|multi_modal_projector)\.",
)
_HARMLESS = re.compile(rf"(^|\.)({'|'.join(_HARMLESS_NAMES)})")
_UNQUANTISED = ("F64", "F32", "F16", "BF16")


def refuse_unused(names: Iterable[str]) -> None:
    if unused := sorted(name for name in names if not _HARMLESS.search(name)):
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise SetupError(
            f"the model that config.json describes has no place for the tensor {unused[0]}{more};"
            " correct config.json, or save the checkpoint without them"
        )


class Tensors(Mapping[str, torch.Tensor]):
    """By name, each read to the device only when it is asked for."""

    def __init__(self, shards: list[Path], device: torch.device) -> None:
        self._device = str(device)
        self._shard_of: dict[str, Path] = {}
        for shard in shards:
            with safe_open(shard, "pt") as file:
                self._shard_of.update(dict.fromkeys(file.keys(), shard))

    def __getitem__(self, name: str) -> torch.Tensor:
        with safe_open(self._shard_of[name], "pt", device=self._device) as file:
            if (kind := file.get_slice(name).get_dtype()) not in _UNQUANTISED:
                raise SetupError(f"{name} is quantised, as {kind}, which is not supported")
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._shard_of

    def __iter__(self) -> Iterator[str]:
        return iter(self._shard_of)

    def __len__(self) -> int:
        return len(self._shard_of)
