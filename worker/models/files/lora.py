"""A PEFT LoRA adapter, merged into each of its base's weights as that is read."""

import json
import math
import re
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.models.tensors import Tensors, is_harmless, stored_name

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_USED = {"peft_type", "base_model_name_or_path", "revision", "use_rslora"}
_USED |= {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "init_lora_weights"}
_HARMLESS = {
    # These say which tensors the adapter has, and it is the tensors that are followed.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "bias", "ensure_weight_tying"),
    *("lora_dropout", "eva_config", "inference_mode", "auto_mapping", "peft_version"),
    *("megatron_core", "qalora_group_size"),  # They count only beside a setting that is refused.
    "fan_in_fan_out",  # PEFT sets it anew by each module's type, and saves only the last value.
    "task_type",  # Another task's head is a tensor that the base lacks.
}
# Other ways to start, such as PiSSA, change the base's weights too.
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")


class Lora:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self._settings: dict[str, Any] = json.loads((folder / CONFIG).read_bytes())
        except ValueError as error:
            raise SetupError(f"{folder / CONFIG} is not JSON: {error}") from None
        settings = self._settings
        unknown = [name for name in settings.keys() - _USED - _HARMLESS if settings[name]]
        if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
            unknown = ["init_lora_weights"]
        if settings.get("peft_type") != "LORA":
            unknown = ["peft_type"]
        if unknown:
            found = f"the adapter has {min(unknown)}={settings.get(min(unknown))!r}"
            raise SetupError(f"{found}, which is not supported; merge it with PEFT first")
        if not settings.get("base_model_name_or_path"):
            raise SetupError(f"{folder / CONFIG} names no base_model_name_or_path")
        if not (folder / WEIGHTS).exists():
            raise SetupError(f"{folder} has no {WEIGHTS}; only safetensors are loaded")
        self.base: str = settings["base_model_name_or_path"]
        self.revision: str | None = settings.get("revision")
        self._tensors = Tensors([folder / WEIGHTS], torch.device("cpu"))

        # All by the name of the base's weight. The values are the adapter's own names.
        self.factors: dict[str, dict[str, str]] = {}
        self.replacements: dict[str, str] = {}
        self._of_embeddings: set[str] = set()
        for own in self._tensors:
            name = own.removeprefix("base_model.model.")
            if factor := _FACTOR.fullmatch(name):
                self.factors.setdefault(f"{factor[1]}.weight", {})[factor[3]] = own
                self._of_embeddings |= {f"{factor[1]}.weight"} if factor[2] else set()
            elif ".original_module." not in name:  # A copy of the one that was replaced.
                self.replacements[re.sub(r"\.(base_layer|modules_to_save)\.", ".", name)] = own

    @property
    def vocabulary(self) -> int | None:
        """The size of the adapter's own embedding, if it has one. It may have added tokens."""
        name = stored_name(self.replacements, EMBEDDING)
        return len(self._tensors[self.replacements[name]]) if name else None

    def merge(self, name: str, weight: Tensor, transposed: bool) -> Tensor:
        """A `transposed` weight is [inputs, outputs]."""
        if name in self.replacements:
            weight = self._tensors[self.replacements[name]].to(weight.device)
        if not (factors := self.factors.get(name)):
            return weight
        module = name.removesuffix(".weight")
        if len(factors) < 2:
            raise SetupError(f"the adapter has only one of lora_A and lora_B for {module}")
        a, b = (self._tensors[factors[each]].to(weight.device, torch.float32) for each in "AB")
        rank = self._setting(module, "r", "rank")
        alpha = self._setting(module, "lora_alpha", "alpha")
        if len(a) != rank:
            raise SetupError(f"{module} has rank {len(a)} in {WEIGHTS}, and {rank} in {CONFIG}")
        if name in self._of_embeddings or transposed:
            a, b = b.T, a.T
        if (shape := (len(b), a.shape[1])) != weight.shape:
            sizes = f"{shape} in the adapter, and {tuple(weight.shape)} in its base"
            raise SetupError(f"{module} has shape {sizes}, {self.base!r}")
        scale = alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)
        # In float64, the matmul's order of sums, which depends on the threads, rounds away.
        return weight.double().addmm_(b.double(), a.double(), alpha=scale).float()

    def _setting(self, module: str, name: str, kind: str) -> float:
        """As in PEFT, the first pattern that matches the end of the module's name wins."""
        patterns = self._settings.get(f"{kind}_pattern") or {}
        matching = (patterns[p] for p in patterns if re.fullmatch(rf"(.*\.)?({p})", module))
        value = next(matching, self._settings.get(name, 8))
        if not isinstance(value, int | float):
            raise SetupError(f"{CONFIG} gives {module} the {kind} {value!r}, which is no number")
        return value


class Merged(Mapping[str, Tensor]):
    """The base's tensors, under the base's names, as the adapter changes them."""

    def __init__(
        self, base: Mapping[str, Tensor], lora: Lora, tied: bool, transposed: Container[str] = ()
    ) -> None:
        """`transposed` names the weights that are stored as [inputs, outputs], as GPT-2's are."""
        self._base, self._lora, self._transposed = base, lora, transposed
        self._source = {name: name for name in base}
        # An adapter may change one of two tied matrices and not the other.
        if tied and not stored_name(base, HEAD) and (embedding := stored_name(base, EMBEDDING)):
            self._source[HEAD] = embedding
        self.changed: dict[str, str] = {}  # The adapter's name for each of the base's.
        for name in {**lora.factors, **lora.replacements}:
            if stored := stored_name(self._source, name):
                self.changed[stored] = name
            elif not is_harmless(name):
                raise SetupError(f"the adapter changes {name}, which its base does not have")

    def __getitem__(self, name: str) -> Tensor:
        weight = self._base[self._source[name]]
        if name not in self.changed:
            return weight
        return self._lora.merge(self.changed[name], weight, name in self._transposed)

    def __contains__(self, name: object) -> bool:
        return name in self._source

    def __iter__(self) -> Iterator[str]:
        return iter(self._source)

    def __len__(self) -> int:
        return len(self._source)
