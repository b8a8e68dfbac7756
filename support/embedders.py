"""Embedding models and rerankers for tests: five real ones, and small random ones."""

import base64
import hashlib
import json
from pathlib import Path

from support.checkpoints import GRANITE, SMALL, SMOL, with_random_norm_weights

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

TEXTS = [
    "A kettle boils water.",
    "",
    "  spaces\n",
    "far too long " * 400,
    "日本語のテキストです。",
    "Привет, мир! 🦜",
    "a <pad> b [PAD] [SEP] </s> <|im_end|>",
    "x" * 20_000,
]


def random_transformer(folder, model_type, scores=False, **changes):
    """With MiniLM's tokenizer for BERT, and SmolLM2's for the others."""
    import torch
    from transformers import AutoConfig, AutoModel, AutoTokenizer
    from transformers import AutoModelForSequenceClassification as Classifier

    torch.manual_seed(0)
    settings = SMALL | {"max_position_embeddings": 128, "num_labels": 1} | changes
    model = (Classifier if scores else AutoModel).from_config(
        AutoConfig.for_model(model_type, **settings)
    )
    with_random_norm_weights(model).save_pretrained(folder)
    origin = SMOL if model_type == "qwen3" else MINILM
    tokenizer = AutoTokenizer.from_pretrained(origin, model_max_length=100)
    if model_type != "bert":
        tokenizer.model_input_names = ["input_ids", "attention_mask"]
    tokenizer.save_pretrained(folder)
    return Path(folder)


def random_embedder(folder, model_type="bert", pooling="mean", dense=(), **options):
    """As sentence-transformers itself saves one. `dense` has the sizes of any Dense layers."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    extras = {"head_dim": 16} if model_type == "qwen3" else {"pad_token_id": 0}
    first = modules.Transformer(str(random_transformer(folder / "bare", model_type, **extras)))
    steps = [modules.Pooling(64, pooling, include_prompt=options.pop("include_prompt", True))]
    for size in dense:
        steps.append(modules.Dense(steps[-1].get_embedding_dimension(), size))
    steps += [modules.Normalize()] * options.pop("normalised", False)
    SentenceTransformer(modules=[first, *steps], device="cpu", **options).save(
        str(folder / "whole")
    )
    return folder / "whole"


def tiktoken_cache(folder):
    """So that tiktoken downloads nothing. Granite's vocabulary starts with the whole of cl100k."""
    from huggingface_hub import hf_hub_download
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    tokenizer = json.loads(Path(hf_hub_download(GRANITE, "tokenizer.json")).read_bytes())
    ranked = sorted((id, token) for token, id in tokenizer["model"]["vocab"].items())[:100_256]
    lines = (
        b"%b %d\n" % (base64.b64encode(bytes(map(byte_of.get, token))), id) for id, token in ranked
    )
    source = b"https://openaipublic.blob.core.windows.net/encodings/cl100k_base.tiktoken"
    (folder / hashlib.sha1(source).hexdigest()).write_bytes(b"".join(lines))
    return folder
