"""A PEFT LoRA folder: its thin matrices, and any whole tensors that replace its base's."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.models.files.hub import ADAPTER_FILES
from tokenspool.worker.models.linear import Projection
from tokenspool.worker.models.tensors import Tensors, is_harmless, stored_name, text_name

CONFIG, WEIGHTS = ADAPTER_FILES
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_USED = {"peft_type", "base_model_name_or_path", "revision", "use_rslora"}
_USED |= {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "init_lora_weights"}
_HARMLESS = {
    # These say which tensors the adapter has, and it is the tensors that are followed.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("target_parameters", "modules_to_save", "bias", "ensure_weight_tying"),
    *("lora_dropout", "eva_config", "inference_mode", "auto_mapping", "peft_version"),
    *("megatron_core", "qalora_group_size"),  # They count only beside a setting that is refused.
    "fan_in_fan_out",  # PEFT sets it anew by each module's type, and saves only the last value.
    "task_type",  # Another task's head is a tensor that the base lacks.
}
# Other ways to start, such as PiSSA, change the base's weights too.
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")
# Before transformers stacked them, each expert's projections were modules. Mixtral's were numbered.
_OF_ONE_EXPERT = {
    "gate_up_proj": (("gate_proj", "w1"), ("up_proj", "w3")),
    "down_proj": (("down_proj", "w2"),),
}


class Found(NamedTuple):
    """Float32 matrices whose product is the change of one projection."""

    a: Tensor  # [rank, inputs], or for experts [experts, rank, inputs]
    b: Tensor  # [outputs, rank], likewise. It has the adapter's scale in it.
    modules: set[str]  # What they were read from.


class LoraFiles:
    """Raises SetupError for whatever is wrong with the files, now or when a tensor is read."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._settings = folder, _read_settings(folder)
        self.base: str | None = self._settings.get("base_model_name_or_path")
        self.revision: str | None = self._settings.get("revision")
        if not (folder / WEIGHTS).exists():
            raise SetupError(f"the adapter has no {WEIGHTS}; only safetensors are loaded")
        try:
            self._tensors = Tensors([folder / WEIGHTS], torch.device("cpu"))
        except SafetensorError as error:
            raise SetupError(f"{WEIGHTS} is damaged or cut short: {error}") from None

        self.modules: dict[str, dict[str, str]] = {}  # The names of each one's A and B.
        self.replacements: dict[str, str] = {}  # By the name of the base's tensor.
        for own in self._tensors:
            name = own.removeprefix("base_model.model.")
            if factor := _FACTOR.fullmatch(name):
                self.modules.setdefault(factor[1], {})[factor[3]] = own
            elif ".original_module." not in name:  # A copy of the one that was replaced.
                self.replacements[re.sub(r"\.(base_layer|modules_to_save)\.", ".", name)] = own
        for module, factors in self.modules.items():
            if len(factors) < 2:
                raise SetupError(f"the adapter has only one of lora_A and lora_B for {module}")
        self._by_place = {place_of(each): each for each in self.modules}

    @property
    def vocabulary(self) -> int | None:
        """The size of the adapter's own embedding, if it has one. It may have added tokens."""
        name = stored_name(self.replacements, EMBEDDING)
        return len(self.replacement(name)) if name else None

    @property
    def most_rank(self) -> int:
        """Twice the highest, since an expert's gate and up may be joined."""
        ranks = [self._settings.get("r", 8), *(self._settings.get("rank_pattern") or {}).values()]
        return 2 * max((each for each in ranks if isinstance(each, int)), default=1)

    def replacement(self, name: str) -> Tensor:
        return self._tensors[self.replacements[name]]

    def of_decoder(self) -> set[str]:
        """The modules that are not in a vision tower or the like."""
        return {each for each in self.modules if not is_harmless(f"{each}.")}

    def is_trained(self, module: str) -> bool:
        return all(each.any() for each in self._read(module))

    def factors_for(self, projection: Projection) -> Found | None:
        place = place_of(projection.name)
        if projection.experts:
            return self._of_stack(place, projection) or self._of_each_expert(place, projection)
        module = self._by_place.get(place)
        return self.factors_of(module, projection.outputs, projection.inputs) if module else None

    def factors_of(self, module: str, outputs: int, inputs: int) -> Found:
        a, b = self._read(module)
        if (shape := (len(b), a.shape[1])) != (outputs, inputs):
            sizes = f"{shape} in the adapter, and {outputs, inputs} in its base"
            raise SetupError(f"{module} has shape {sizes}")
        return Found(a, b * self._scale(module, len(a)), {module})

    def _of_stack(self, place: str, projection: Projection) -> Found | None:
        """PEFT wraps the experts' module once for each of its `target_parameters`, and the names of
        the matrices do not say which is which. Their shapes do."""
        parent, _, parameter = place.rpartition(".")
        wrappers = (self._by_place.get(parent + inner) for inner in ("", ".base_layer"))
        for module in filter(None, wrappers):
            a, b = self._read(module)
            fits = (len(b), a.shape[1]) == (projection.outputs, projection.inputs)
            if fits and len(a) % projection.experts == 0:
                a, b = (
                    a.unflatten(0, (projection.experts, -1)),
                    b.unflatten(1, (-1, projection.experts)),
                )
                name = f"{module.removesuffix('.base_layer')}.{parameter}"
                return Found(a, b.movedim(2, 0) * self._scale(name, a.shape[1]), {module})
        return None

    def _of_each_expert(self, place: str, projection: Projection) -> Found | None:
        """Gate and up have an A each, so B is a block for each. What is left out is zeros."""
        parent, _, parameter = place.rpartition(".")
        halves = _OF_ONE_EXPERT[parameter]
        outputs, inputs = projection.outputs // len(halves), projection.inputs

        def half(expert: int, spellings: tuple[str, ...]) -> Found:
            places = (f"{parent}.{expert}.{each}" for each in spellings)
            if module := next(filter(None, map(self._by_place.get, places)), None):
                return self.factors_of(module, outputs, inputs)
            return Found(torch.zeros(0, inputs), torch.zeros(outputs, 0), set())

        every = [[half(at, each) for each in halves] for at in range(projection.experts)]
        if not (modules := {name for own in every for each in own for name in each.modules}):
            return None
        rank = max(sum(len(each.a) for each in own) for own in every)
        a = torch.zeros(projection.experts, rank, inputs)
        b = torch.zeros(projection.experts, projection.outputs, rank)
        for at, own in enumerate(every):
            used = sum(len(each.a) for each in own)
            a[at, :used] = torch.cat([each.a for each in own])
            b[at, :, :used] = torch.block_diag(*(each.b for each in own))
        return Found(a, b, modules)

    def _read(self, module: str) -> tuple[Tensor, Tensor]:
        a, b = (self._tensors[self.modules[module][each]].float() for each in "AB")
        if a.ndim != 2 or b.ndim != 2 or not len(a) == b.shape[1] > 0:
            shapes = f"{tuple(a.shape)} and {tuple(b.shape)}"
            raise SetupError(f"{module} has the shapes {shapes}, which are not a linear layer's")
        if not (a.sum() + b.sum()).isfinite():
            raise SetupError(f"{module} has weights that are not finite numbers")
        return a, b

    def _scale(self, module: str, rank: int) -> float:
        if rank != (stated := self._setting(module, "r", "rank")):
            raise SetupError(f"{module} has rank {rank} in {WEIGHTS}, and {stated} in {CONFIG}")
        alpha = self._setting(module, "lora_alpha", "alpha")
        return alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)

    def _setting(self, module: str, name: str, kind: str) -> float:
        """As in PEFT, the first pattern that matches the end of the module's name wins."""
        patterns = self._settings.get(f"{kind}_pattern") or {}
        matching = (patterns[p] for p in patterns if re.fullmatch(rf"(.*\.)?({p})", module))
        value = next(matching, self._settings.get(name, 8))
        if not isinstance(value, int | float):
            raise SetupError(f"{CONFIG} gives {module} the {kind} {value!r}, which is no number")
        return value


def _read_settings(folder: Path) -> dict[str, Any]:
    try:
        settings = json.loads((folder / CONFIG).read_bytes())
    except ValueError as error:
        raise SetupError(f"{CONFIG} is not JSON: {error}") from None
    if not isinstance(settings, dict):
        raise SetupError(f"{CONFIG} is not a JSON object")
    unknown = [name for name in settings.keys() - _USED - _HARMLESS if settings[name]]
    if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
        unknown = ["init_lora_weights"]
    if settings.get("peft_type") != "LORA":
        unknown = ["peft_type"]
    if unknown:
        found = f"the adapter has {min(unknown)}={settings.get(min(unknown))!r}"
        raise SetupError(f"{found}, which is not supported; merge it with PEFT first")
    return settings


def place_of(module: str) -> str:
    """The same for a module's name in a checkpoint, and in any version of transformers."""
    place = text_name(module).removeprefix("model.").replace(".block_sparse_moe.", ".mlp.")
    return place.replace("vision_tower.vision_model.", "vision_tower.")


class Replaced(Mapping[str, Tensor]):
    """The base's tensors, under the base's names, but the adapter's where it has whole ones."""

    def __init__(self, base: Mapping[str, Tensor], lora: LoraFiles, tied: bool) -> None:
        self._base, self._lora = base, lora
        self._source = {name: name for name in base}
        # An adapter may change one of two tied matrices and not the other.
        if tied and not stored_name(base, HEAD) and (embedding := stored_name(base, EMBEDDING)):
            self._source[HEAD] = embedding
        self.changed: dict[str, str] = {}  # The adapter's name for each of the base's.
        for name in lora.replacements:
            if stored := stored_name(self._source, name):
                self.changed[stored] = name
            elif not is_harmless(name):
                raise SetupError(f"the adapter changes {name}, which its base does not have")

    def first_difference(self) -> str | None:
        """PEFT also saves an embedding that it has not changed, if that is among the targets."""
        same = {
            own
            for name, own in self.changed.items()
            if (original := self._original(name)).equal(self[name].to(original.dtype))
        }
        return min(self._lora.replacements.keys() - same, default=None)

    def _original(self, name: str) -> Tensor:
        return self._base[self._source[name]]

    def __getitem__(self, name: str) -> Tensor:
        weight = self._original(name)
        if name not in self.changed:
            return weight
        return self._lora.replacement(self.changed[name]).to(weight.device)

    def __contains__(self, name: object) -> bool:
        return name in self._source

    def __iter__(self) -> Iterator[str]:
        return iter(self._source)

    def __len__(self) -> int:
        return len(self._source)
