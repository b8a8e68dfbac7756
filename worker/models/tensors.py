"""A checkpoint's tensors. Each is used by the model, is known to be harmless, or is refused.

One that is left over means that the model which was trained is not the one that would run.
"""

import re
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from tokenspool.schemas.errors import SetupError

_HARMLESS_NAMES = (
    # Tables that older versions of transformers saved, and that follow from the configuration.
    r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$",
    r"(attn|attention)\.(masked_)?bias$",
    # Heads that read the model's output: a critic from training, or a multi-token predictor.
    r"(v_head|value_head|mtp)\.",
    # The encoders of what is not text.
    r"(visual|vision_tower|vision_model|audio_tower|multi_modal_projector|connector)\.",
    r"(embed_vision|vision_embedder|embed_audio)\.",
    # For quantising activations and the KV cache, which stay in the model's dtype here.
    r"(input|output|activation|q|k|v|kv)_(scale|zero_point)$",
    r"weight_shape$",  # A packed weight's shape, which follows from the configuration.
)
_HARMLESS = re.compile(rf"(^|\.)({'|'.join(_HARMLESS_NAMES)})")
_MAPPED_BYTES = 2**25  # What has been read of a shard stays in memory until the shard is closed.
_PLAIN = torch.float64, torch.float32, torch.float16, torch.bfloat16
# What a multimodal checkpoint puts before the names of its text model, and what it stands for.
_PREFIXES = {
    "model.language_model.": "model.",
    "model.text_model.": "model.",
    "language_model.": "",
}


def is_harmless(name: str) -> bool:
    return bool(_HARMLESS.search(name))


def text_name(name: str) -> str:
    """What a text-only model would call this tensor or module."""
    for longer, plain in _PREFIXES.items():
        name = plain + name.removeprefix(longer) if name.startswith(longer) else name
    return name


def stored_name(names: Container[str], name: str) -> str | None:
    """A model saved without its head has no prefix, and a multimodal one has a longer one."""
    name = text_name(name)
    bare = name.removeprefix("model.")
    nested = f"model.language_model.{bare}", f"model.text_model.{bare}", f"language_model.{name}"
    spellings = name, bare, *nested
    return next((each for each in spellings if each in names), None)


def refuse_unused(names: Iterable[str]) -> None:
    if unused := sorted(name for name in names if not is_harmless(name)):
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise SetupError(
            f"the model that config.json describes has no place for the tensor {unused[0]}{more};"
            " correct config.json, or save the checkpoint without them"
        )


class Tensors(Mapping[str, torch.Tensor]):
    """A checkpoint's tensors by name. Each is read to the device only when it is asked for."""

    def __init__(self, shards: list[Path], device: torch.device) -> None:
        self._device = str(device)
        self._shard_of: dict[str, Path] = {}
        self._open: dict[Path, Any] = {}  # Opening a shard parses its header, of every tensor.
        self._bytes_read = 0
        for shard in shards:
            with safe_open(shard, "pt") as file:
                self._shard_of.update(dict.fromkeys(file.keys(), shard))

    def __getitem__(self, name: str) -> torch.Tensor:
        if self._bytes_read > _MAPPED_BYTES:
            self._open, self._bytes_read = {}, 0
        if (shard := self._shard_of[name]) not in self._open:
            self._open[shard] = safe_open(shard, "pt", device=self._device)
        tensor: torch.Tensor = self._open[shard].get_tensor(name)
        self._bytes_read += tensor.nbytes
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._shard_of

    def __iter__(self) -> Iterator[str]:
        return iter(self._shard_of)

    def __len__(self) -> int:
        return len(self._shard_of)


class Stored:
    """Tensors by the names of a text model. It checks each, and notes which were never read."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors, self.unused = tensors, set(tensors)

    def has(self, name: str) -> bool:
        return stored_name(self._tensors, name) is not None

    def ignore(self, prefix: str) -> None:
        """These tensors are harmless in this model."""
        self.unused -= {name for name in self.unused if text_name(name).startswith(prefix)}

    def peek(self, name: str) -> torch.Tensor:
        """Unchecked, and not counted as read."""
        return self._tensors[self._find(name)]

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A size of -1 is any. With no `dtype`, it must be of plain floats."""
        self.unused.discard(name := self._find(name))
        tensor = self._read(name)
        if dtype is None and tensor.dtype not in _PLAIN:
            raise SetupError(f"{name} is quantised, as {tensor.dtype}, in no way that is supported")
        if dtype and tensor.dtype != dtype:
            raise SetupError(f"{name} is of {tensor.dtype}; config.json implies {dtype}")
        sizes = zip(shape, tensor.shape, strict=False)
        if shape and (tensor.ndim != len(shape) or any(a not in (-1, b) for a, b in sizes)):
            raise SetupError(f"{name} has shape {tuple(tensor.shape)}; config.json implies {shape}")
        return tensor

    def _read(self, name: str) -> torch.Tensor:
        return self._tensors[name]

    def _find(self, name: str) -> str:
        if (stored := stored_name(self._tensors, name)) is None:
            raise SetupError(f"the checkpoint has no tensor named {name}")
        return stored


class Transposed(Stored):
    """The same tensors, for stacks of matrices that are stored as [experts, inputs, outputs]."""

    def __init__(self, stored: Stored) -> None:
        self._tensors, self.unused = stored._tensors, stored.unused

    def _read(self, name: str) -> torch.Tensor:
        tensor = self._tensors[name]
        return tensor.mT.contiguous() if tensor.ndim == 3 else tensor
