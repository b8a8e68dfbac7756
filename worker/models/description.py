"""What a model's small files say of it. A worker with no torch and no weights reads these too."""

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from tokenspool.schemas.errors import SetupError

# With the weights, these decide what a job's output is.
DEFINING_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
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


def eos_ids(config: Any, *folders: Path) -> list[int]:
    """The only thing taken from generation_config.json, of the first folder that has one."""
    path = next(filter(Path.exists, (each / "generation_config.json" for each in folders)), None)
    ids = json.loads(path.read_bytes()).get("eos_token_id") if path else None
    for each in config, config.get_text_config():  # A multimodal model may have them in either.
        ids = getattr(each, "eos_token_id", None) if ids is None else ids
    return [ids] if isinstance(ids, int) else list(ids or [])


def fingerprint(files: Iterable[Path], facts: str = "") -> str:
    """Of those of the files that exist, and of any facts that no file holds."""
    with ThreadPoolExecutor() as pool:
        digests = pool.map(_digest, filter(Path.exists, files))
    return hashlib.sha256(b"".join(digests) + facts.encode()).hexdigest()[:16]


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
