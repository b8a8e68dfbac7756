"""The registry of native families: every module here that has a `FAMILY`."""

import importlib
import pkgutil
from collections.abc import Mapping
from functools import cache
from typing import Any

from torch import Tensor

from tokenspool.worker.kernels.interface import Kernels
from tokenspool.worker.kernels.quantised import Format
from tokenspool.worker.models.adapters import Adapters
from tokenspool.worker.models.decoder import Decoder
from tokenspool.worker.models.family import Family
from tokenspool.worker.models.files.checkpoint import context_of
from tokenspool.worker.models.ranks import ALONE, Ranks
from tokenspool.worker.models.reader import Reader
from tokenspool.worker.models.tensors import Stored, refuse_unused


@cache
def families() -> dict[str, Family]:
    """Every native family, by the `model_type` of its text model."""
    modules = [each.name for each in pkgutil.iter_modules(__path__, f"{__name__}.")]
    every: list[Family] = [importlib.import_module(name).FAMILY for name in modules]
    return {model_type: family for family in every for model_type in family.model_types}


def family_of(config: Any) -> Family | None:
    """The family that does all that the configuration asks. With none, transformers may.

    Remote code may reuse a family's name for another architecture, so it is never native.
    """
    text = config.get_text_config()
    family = families().get(text.model_type)
    if family is None or getattr(config, "auto_map", None):
        return None
    ours = text is config or config.model_type in family.wrappers
    return family if ours and family.understands(text) else None


def build_decoder(
    config: Any,
    tensors: Mapping[str, Tensor],
    kernels: Kernels,
    context: int | None = None,
    ranks: Ranks = ALONE,
    quantize: Format | None = None,
    adapters: Adapters | None = None,
) -> Decoder:
    family = family_of(config)
    assert family
    stored, context = Stored(tensors), context_of(config.get_text_config(), context)
    decoder = family.build(Reader(config, stored, kernels, context, ranks, quantize, adapters))
    if adapters:
        adapters.finish()
    refuse_unused(stored.unused)
    return decoder
