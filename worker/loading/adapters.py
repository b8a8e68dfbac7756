"""From `--lora` and `--lora-dir` to the shelf of adapters."""

from pathlib import Path

import torch

from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.settings import EngineSettings
from tokenspool.worker.engine.native.adapters.shelf import Shelf
from tokenspool.worker.models.files.hub import ADAPTER_FILES, folder_of

GIB = 2**30
DISK_BYTES = 4 * GIB  # For copies that no job uses, or twice `--lora-memory` if that is more.


def adapter_memory(settings: EngineSettings, device: torch.device) -> int:
    """The bytes that loaded adapters may take on each device."""
    if not settings.has_adapters:
        return 0
    return int(GIB * (settings.lora_memory or (2 if device.type == "cuda" else 1)))


def open_shelf(settings: EngineSettings, copies: Path) -> Shelf:
    named = {}
    for name, source in settings.named_adapters.items():
        try:
            named[name] = folder_of(source, None, False, ADAPTER_FILES).absolute()
        except SetupError as error:
            raise SetupError(f"--lora {name}: {error}") from None
    folder = Path(settings.lora_dir).expanduser().absolute() if settings.lora_dir else None
    if folder and not folder.is_dir():
        raise SetupError(f"--lora-dir: {folder} is not a folder")
    if folder and (folder / ADAPTER_FILES[0]).exists():
        raise SetupError(f"--lora-dir: {folder} is itself an adapter; give --lora NAME={folder}")
    room = max(DISK_BYTES, int(2 * GIB * (settings.lora_memory or 0)))
    return Shelf(named, folder, copies, room)
