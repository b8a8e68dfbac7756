"""A model's files: found or downloaded, described and fingerprinted."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.models.hub import download
from tokenspool.worker.models.lora import CONFIG, WEIGHTS, Lora
from tokenspool.worker.models.schemes import scheme_of

# With the weights, these decide what a job's output is.
DEFINING_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)
LAYER_KINDS = {"full_attention", "sliding_attention"}  # Those that paged attention can run.


@dataclass(frozen=True, slots=True)
class Checkpoint:
    folder: Path  # With the tokenizer, which a LoRA adapter may bring in place of its base's.
    config: Any
    shards: list[Path]
    trust_remote_code: bool
    lora: Lora | None = None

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
    def eos_ids(self) -> list[int]:
        """The only thing taken from generation_config.json."""
        paths = (each / "generation_config.json" for each in (self.folder, self.weights_folder))
        path = next(filter(Path.exists, paths), None)
        ids = json.loads(path.read_bytes()).get("eos_token_id") if path else None
        if ids is None:
            ids = getattr(self.config.get_text_config(), "eos_token_id", None)
        return [ids] if isinstance(ids, int) else list(ids or [])

    def fingerprint(self) -> str:
        files = [self.weights_folder / name for name in DEFINING_FILES] + self.shards
        if self.lora:
            files += [self.lora.folder / name for name in (*DEFINING_FILES, CONFIG, WEIGHTS)]
        with ThreadPoolExecutor() as pool:
            digests = pool.map(_digest, filter(Path.exists, files))
        return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def open_checkpoint(
    model: str, revision: str | None = None, trust_remote_code: bool = False
) -> Checkpoint:
    folder = _folder_of(model, revision, trust_remote_code)
    if not (folder / CONFIG).exists() or any(folder.glob("model*.safetensors")):
        return _open_weights(model, folder, trust_remote_code)
    lora = Lora(folder)
    try:
        base_folder = _folder_of(lora.base, lora.revision, trust_remote_code)
        base = _open_weights(lora.base, base_folder, trust_remote_code)
    except SetupError as error:
        raise SetupError(f"the base that {folder / CONFIG} names cannot be used: {error}") from None
    if scheme_of(base.config):
        raise SetupError(f"the adapter's base, {lora.base!r}, is quantised, which is not supported")
    if vocabulary := lora.vocabulary:
        base.config.get_text_config().vocab_size = vocabulary
    has_tokenizer = (folder / "tokenizer_config.json").exists()
    return replace(base, folder=folder if has_tokenizer else base.folder, lora=lora)


def _folder_of(model: str, revision: str | None, with_code: bool) -> Path:
    folder = Path(model).expanduser()
    if not folder.is_dir():
        return download(model, revision, with_code)
    if revision is not None:
        raise SetupError(f"--revision is for Hugging Face models, and {model!r} is a folder")
    return folder


def _open_weights(model: str, folder: Path, trust_remote_code: bool) -> Checkpoint:
    if not (folder / "config.json").exists():
        raise SetupError(f"model {model!r} has no config.json")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        message = f"model {model!r} comes with its own code; to run it, pass --trust-remote-code"
        raise SetupError(message) from None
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


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
