"""A model's files from Hugging Face, or from its cache when that cannot be reached."""

import re
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download

from tokenspool.schemas.errors import SetupError, first_line

SMALL_FILES = "*.json", "*.jinja", "*.model", "*.txt"
ADAPTER_FILES = "adapter_config.json", "adapter_model.safetensors"
WEIGHT_FILES = "model*.safetensors", ADAPTER_FILES[1]
# The only folders whose files are loaded: chat templates, and sentence-transformers' modules.
_FOLDER = re.compile(r"^(additional_chat_templates|[0-9]+_\w+)/")


def folder_of(
    model: str, revision: str | None, with_code: bool, weights: tuple[str, ...] = ()
) -> Path:
    """`model` is a folder, or a name to download. `weights` are patterns of more files to get."""
    if (folder := Path(model).expanduser()).is_dir():
        if revision is not None:
            raise SetupError(f"--revision is for Hugging Face models, and {model!r} is a folder")
        return folder
    try:
        return _fetch(model, revision, [*SMALL_FILES, *weights, *["*.py"] * with_code])
    except Exception as error:  # Its own errors, and those of whichever HTTP client it uses.
        named = f"{model!r} at revision {revision!r}" if revision else repr(model)
        message = f"model {named} is not a folder, and Hugging Face did not give it"
        raise SetupError(f"{message}: {first_line(error)}") from None


def _fetch(model: str, revision: str | None, wanted: list[str]) -> Path:
    """File by file. `snapshot_download` asks for the newest commit, which a mirror of the Hub may
    name before it has the files, and then returns whatever part of the model is cached."""
    try:
        listed = list_repo_files(model, revision=revision)
    except Exception:
        listed = []
    at_hand = {name: own for name in listed if "/" not in (own := _FOLDER.sub("", name))}
    names = [name for name, own in at_hand.items() if any(fnmatch(own, each) for each in wanted)]
    if not names:  # This finds the cached copy, or says what is wrong.
        unnumbered = "[!0-9]*/*"
        return Path(
            snapshot_download(
                model, revision=revision, allow_patterns=wanted, ignore_patterns=unnumbered
            )
        )
    with ThreadPoolExecutor(8) as pool:
        paths = [*pool.map(partial(hf_hub_download, model, revision=revision), names)]
    return Path(paths[0]).parents[names[0].count("/")]
