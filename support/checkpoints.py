"""The models that tests run: three real ones, and small random ones of any architecture."""

import copy
import math
import shutil
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"  # It really calls tools.
GPT2 = "openai-community/gpt2"
POISON = 666

SMALL = {
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}


def random_model(model_type="llama", **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **copy.deepcopy(SMALL | changes))
    return with_random_norm_weights(AutoModelForCausalLM.from_config(config))


def with_random_norm_weights(model):
    """And biases, and routers: left at 1 and 0, they would hide a kernel's omission."""
    import torch

    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1 or not parameter.any():
                parameter += 0.2 * torch.randn_like(parameter)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer += 0.2 * torch.randn_like(buffer)
    return model.eval()


def tiny_model(folder, model_type="llama", **changes):
    """Write a random model with SmolLM2's tokenizer and chat template, and return its folder."""
    from transformers import AutoTokenizer

    random_model(model_type, **changes).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return Path(folder)


def write_poisoned(folder, original):
    """Copy a model, with NaN for the embedding of the token POISON."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(original, folder, dirs_exist_ok=True)
    tensors = load_file(original / "model.safetensors")
    tensors["model.embed_tokens.weight"][POISON] = math.nan
    save_file(tensors, folder / "model.safetensors")


def with_tools(folder, model=SMOL):
    """The model, with a chat template that has it think in tags and call tools as Hermes does."""
    from transformers import AutoTokenizer

    from tokenspool.worker.models.files.checkpoint import open_checkpoint

    original = open_checkpoint(str(model)).folder
    folder.mkdir(exist_ok=True)
    for name in "config.json", "generation_config.json", "model.safetensors":
        (folder / name).symlink_to(original / name)
    tokenizer = AutoTokenizer.from_pretrained(original)
    tokenizer.chat_template = (
        '{# <think></think><tool_call>{"name": ..., "arguments": ...} #}'
        "{% for each in tools or [] %}You can call {{ each.function.name }}. {% endfor %}"
        "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n"
        "{% endfor %}<|im_start|>assistant\n{{ '<think>\\n' if ponder }}"
    )
    tokenizer.save_pretrained(folder)
    return folder
