"""A checkpoint's tokenizer, in the one form that gives each token's bytes: a `tokenizers` one."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, TokenizersBackend

from tokenspool.schemas.errors import SetupError

# With none of these, transformers makes up a tokenizer that has no words.
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "*.model")
# Mistral's own library knows these, and transformers' conversion of its file does not.
TEKKEN = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    found = next((name for name in VOCABULARY_FILES if any(folder.glob(name))), None)
    if found is None and not trust_remote_code:
        raise SetupError(f"{folder} has no tokenizer; add the model's tokenizer.json")
    tokenizer = AutoTokenizer.from_pretrained(
        folder,
        trust_remote_code=trust_remote_code,
        mistral_format=False,  # Or it would depend on whether mistral-common is installed.
        **TEKKEN if found == "tekken.json" else {},
    )
    if not isinstance(tokenizer, TokenizersBackend):
        name = type(tokenizer).__name__
        raise SetupError(f"{name} is not supported: the tokenizers library cannot run it")
    return tokenizer
