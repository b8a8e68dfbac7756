"""A checkpoint's tokenizer, in the one form that gives each token's bytes: a `tokenizers` one."""

import copy
import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, TokenizersBackend
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from tokenspool.schemas.errors import SetupError

# With none of these, transformers makes up a tokenizer that has no words.
VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tekken.json",
    "vocab.json",
    "*.model",
    "vocab.txt",
)
# Mistral's own library knows these, and transformers' conversion of its file does not.
TEKKEN = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
# An early converter gave Mistral's tokenizer.json the split pattern of Llama 3, so its models would
# get words and numbers cut as they never were in training. The second is the one in tekken.json.
LLAMA_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MISTRAL_SPLIT = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MISTRAL_TYPES = ("mistral", "mistral3", "ministral", "ministral3", "mixtral", "pixtral", "voxtral")


def load_tokenizer(folder: Path, trust_remote_code: bool = False, model_type: str = "") -> Any:
    """If it had to be mended, it has the tokenizer of its files as `unmended`."""
    found = next((name for name in VOCABULARY_FILES if any(folder.glob(name))), None)
    if found is None and not trust_remote_code:
        raise SetupError(f"{folder} has no tokenizer; add the model's tokenizer.json")
    tokenizer = AutoTokenizer.from_pretrained(
        folder,
        trust_remote_code=trust_remote_code,
        mistral_format=False,  # Or it would depend on whether mistral-common is installed.
        # Unless its files ask for that mend, ours stands in, since it spares other tokenizers.
        fix_mistral_regex=get_tokenizer_config(folder).get("fix_mistral_regex", False),
        **TEKKEN if found == "tekken.json" else {},
    )
    if not isinstance(tokenizer, TokenizersBackend):
        name = type(tokenizer).__name__
        raise SetupError(f"{name} is not supported: the tokenizers library cannot run it")
    # Only transformers' processors read this file, which a multimodal model may have alone.
    if not tokenizer.chat_template and (legacy := folder / "chat_template.json").exists():
        tokenizer.chat_template = json.loads(legacy.read_bytes())["chat_template"]
    return _with_mistral_split(tokenizer) if _is_mistrals(tokenizer, model_type) else tokenizer


def _is_mistrals(tokenizer: Any, model_type: str) -> bool:
    """Some models have Mistral's architecture and Llama's tokenizer, and some the reverse."""
    added = tokenizer.get_added_vocab()
    return "<|begin_of_text|>" not in added and ("[INST]" in added or model_type in MISTRAL_TYPES)


def _with_mistral_split(tokenizer: Any) -> Any:
    described, wrong = tokenizer.backend_tokenizer.to_str(), json.dumps(LLAMA_SPLIT)
    if wrong not in described:
        return tokenizer
    right = Tokenizer.from_str(described.replace(wrong, json.dumps(MISTRAL_SPLIT)))
    mended = copy.deepcopy(tokenizer)
    mended.backend_tokenizer.pre_tokenizer, mended.unmended = right.pre_tokenizer, tokenizer
    return mended
