"""What a model's small files say of it. A worker with no torch and no weights reads these too."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from tokenspool.schemas.errors import SetupError

# With the weights, these decide what a job's output is.
_MAIN_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)
_OTHER_FILES = (
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*.model"),
    *("special_tokens_map.json", "added_tokens.json"),
    *("chat_template.json", "additional_chat_templates/*.jinja"),
    *("preprocessor_config.json", "processor_config.json"),
)


def read_config(model: str, folder: Path, trust_remote_code: bool) -> Any:
    if not (folder / "config.json").exists():
        raise SetupError(f"model {model!r} has no config.json")
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        message = f"model {model!r} comes with its own code; to run it, pass --trust-remote-code"
        raise SetupError(message) from None


def read_generation_config(*folders: Path) -> dict[str, Any]:
    """That of the first folder which has one."""
    path = next(filter(Path.exists, (each / "generation_config.json" for each in folders)), None)
    return dict(json.loads(path.read_bytes())) if path else {}


def eos_ids(config: Any, generation_config: Mapping[str, Any]) -> list[int]:
    ids = generation_config.get("eos_token_id")
    for each in config, config.get_text_config():  # A multimodal model may have them in either.
        ids = getattr(each, "eos_token_id", None) if ids is None else ids
    return [ids] if isinstance(ids, int) else list(ids or [])


def fingerprint(weights: Mapping[Path, Sequence[Path]], with_code: bool, facts: str = "") -> str:
    """Hash each folder's `weights`, the files that are loaded with them, and any `facts`.

    The first 16 digits cover only the main files. Work that was stored in format 1 has just those.
    """
    main = [file for at, own in weights.items() for file in (*map(at.joinpath, _MAIN_FILES), *own)]
    patterns = *_OTHER_FILES, *["*.py"] * with_code
    others = [file for at in weights for each in patterns for file in sorted(at.glob(each))]
    with ThreadPoolExecutor() as pool:
        first = b"".join(pool.map(_digest, filter(Path.exists, main))) + facts.encode()
    second = b"".join(file.name.encode() + _digest(file) for file in others)
    return hashlib.sha256(first).hexdigest()[:16] + hashlib.sha256(second).hexdigest()[:16]


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
