"""A model's files: found or downloaded, described and fingerprinted."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.models.files.description import (
    eos_ids,
    fingerprint,
    read_config,
    read_generation_config,
)
from tokenspool.worker.models.files.hub import WEIGHT_FILES, folder_of
from tokenspool.worker.models.files.lora import CONFIG, WEIGHTS, LoraFiles
from tokenspool.worker.models.schemes import scheme_of

QUANTIZE_VERSION = 1  # Raise it whenever `--quantize` comes to make other weights.
LAYER_KINDS = {"full_attention", "sliding_attention"}  # Those that paged attention can run.


@dataclass(frozen=True, slots=True)
class Checkpoint:
    folder: Path  # With the tokenizer, which a LoRA adapter may bring in place of its base's.
    config: Any
    shards: list[Path]
    trust_remote_code: bool
    lora: LoraFiles | None = None

    @property
    def weights_folder(self) -> Path:
        return self.shards[0].parent

    @property
    def tied(self) -> bool:
        return is_tied(self.config)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.config.dtype or torch.float32
        return dtype

    @property
    def generation_config(self) -> dict[str, Any]:
        return read_generation_config(self.folder, self.weights_folder)

    @property
    def eos_ids(self) -> list[int]:
        return eos_ids(self.config, self.generation_config)

    def fingerprint(self, quantize: str | None = None) -> str:
        weights = {self.weights_folder: self.shards}
        if self.lora:
            weights[self.lora.folder] = [self.lora.folder / name for name in (CONFIG, WEIGHTS)]
        facts = f"{quantize} {QUANTIZE_VERSION}" if quantize else ""
        return fingerprint(weights, self.trust_remote_code, facts)


def open_checkpoint(
    model: str,
    revision: str | None = None,
    trust_remote_code: bool = False,
    base_model: str | None = None,
) -> Checkpoint:
    folder = folder_of(model, revision, trust_remote_code, WEIGHT_FILES)
    return checkpoint_in(folder, model, trust_remote_code, base_model)


def checkpoint_in(
    folder: Path, model: str, trust_remote_code: bool, base_model: str | None = None
) -> Checkpoint:
    """`model` is its name, for messages. `base_model` replaces the one that an adapter names."""
    if not (folder / CONFIG).exists() or any(folder.glob("model*.safetensors")):
        if base_model:
            raise SetupError(f"--base-model is for a LoRA adapter, and {model!r} is not one")
        return _open_weights(model, folder, trust_remote_code)
    lora = LoraFiles(folder)
    if not (name := base_model or lora.base):
        raise SetupError(f"{folder / CONFIG} names no base_model_name_or_path; give --base-model")
    try:
        revision = None if base_model else lora.revision
        base_folder = folder_of(name, revision, trust_remote_code, WEIGHT_FILES)
        base = _open_weights(name, base_folder, trust_remote_code)
    except SetupError as error:
        if base_model:
            raise
        cause = f"the base that {folder / CONFIG} names cannot be used: {error}"
        raise SetupError(f"{cause}; --base-model gives it another") from None
    if vocabulary := lora.vocabulary:
        base.config.get_text_config().vocab_size = vocabulary
    has_tokenizer = (folder / "tokenizer_config.json").exists()
    return replace(base, folder=folder if has_tokenizer else base.folder, lora=lora)


def _open_weights(model: str, folder: Path, trust_remote_code: bool) -> Checkpoint:
    config = read_config(model, folder, trust_remote_code)
    scheme_of(config)  # It refuses a quantisation that we cannot read.
    if (folder / CONFIG).exists():
        message = f"model {model!r} has an adapter beside its weights, which may have it already"
        raise SetupError(f"{message}; move the adapter to a folder of its own, or remove {CONFIG}")

    shards = _shards(folder, config)
    for shard in shards:
        if not shard.exists():
            raise SetupError(f"model {model!r} has no {shard.name}; only safetensors are loaded")
    return Checkpoint(folder, config, shards, trust_remote_code)


def context_of(config: Any, asked: int | None = None) -> int:
    """How many tokens a sequence may hold: all that the model allows, unless fewer are `asked`."""
    context: int | None = getattr(config, "max_position_embeddings", None)
    if context is None:
        if asked is None:
            name = config.model_type
            raise SetupError(f"the {name} configuration states no context length; pass --context")
        return asked
    rope = getattr(config, "rope_parameters", None) or {}
    # These stretch the context that the model was trained with. Some checkpoints state the
    # stretched length, and others, such as Qwen's with YaRN added by hand, do not.
    if rope.get("rope_type") in ("yarn", "linear") and rope.get("factor"):
        original = rope.get("original_max_position_embeddings") or context
        context = max(context, int(original * rope["factor"]))
    # Past its original context, `longrope` changes every position's angles for the whole batch.
    # So does `dynamic`, whose original context is max_position_embeddings itself.
    for each in (rope, *rope.values()):
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            context = min(context, each["original_max_position_embeddings"])
    if asked and asked > context:
        raise SetupError(f"--context {asked} is more than this model's {context} tokens")
    return asked or context


def is_tied(config: Any) -> bool:
    return any(getattr(c, "tie_word_embeddings", False) for c in (config, config.get_text_config()))


def window_of(config: Any, layer: int) -> int:
    """How many positions a token sees in this layer; 0 for all."""
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[layer] != "sliding_attention":
        return 0
    return getattr(config, "sliding_window", None) or 0


def _shards(folder: Path, config: Any) -> list[Path]:
    """As transformers chooses: the file that the configuration names, a whole file, an index."""
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    chosen = whole if whole.exists() or not index.exists() else index
    if named := getattr(config, "transformers_weights", None):
        chosen = folder / Path(named).name
    if chosen.suffix != ".json":
        return [chosen]
    names = set(json.loads(chosen.read_bytes())["weight_map"].values())
    return [folder / name for name in sorted(names)]
