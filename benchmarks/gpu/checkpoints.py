"""The models of the race: a shape from shapes.py, perhaps quantised as llm-compressor would."""

import copy
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.shapes import config_of, made_up_tokenizer, random_weights

GROUP = 128
# By the end of a model's name: compressed-tensors' format, and its settings for the weights.
FORMATS = {
    "fp8": ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "channel"}),
    "int4": (
        "pack-quantized",
        {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP},
    ),
}
# FP8 checkpoints ask for these, and vLLM is faster for it. Our own engine leaves them in 16 bits.
FP8_ACTIVATIONS = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}


def parts_of(name):
    """Its shape, and its format or None."""
    shape, _, format = name.rpartition("-")
    return (shape, format) if format in FORMATS else (name, None)


@torch.no_grad()
def random_checkpoint(name, device):
    """transformers' model, and the config and the tensors of a checkpoint that stands for it."""
    shape, format = parts_of(name)
    peer = random_weights(config_of(shape), device)
    config, tensors = copy.deepcopy(peer.config), peer.state_dict()
    if format:
        kind, weights = FORMATS[format]
        group = {"targets": ["Linear"], "weights": weights | {"symmetric": True}}
        group["input_activations"] = FP8_ACTIVATIONS if format == "fp8" else None
        config.quantization_config = {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": kind,
            "config_groups": {"all": group},
            "ignore": ["lm_head"],
        }
        for own in [each for each in tensors if each.endswith("_proj.weight")]:
            stored = (_in_fp8 if format == "fp8" else _in_int4)(tensors.pop(own))
            tensors |= {own + suffix: each for suffix, each in stored.items()}
    return peer, config, tensors


def write_checkpoint(name, device, folder):
    peer, config, tensors = random_checkpoint(name, device)
    if parts_of(name)[1]:
        config.architectures = [type(peer).__name__]
        config.save_pretrained(folder)
        if config.tie_word_embeddings:
            del tensors["lm_head.weight"]
        save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    else:
        peer.save_pretrained(folder, max_shard_size="2GB")
    made_up_tokenizer(config.vocab_size).save_pretrained(folder)


def _in_fp8(weight):
    """The tensors to store, by the ends of their names. `weight` becomes what they stand for."""
    scales = (weight.abs().amax(1, keepdim=True) / 440).float()
    codes = (weight / scales).to(torch.float8_e4m3fn)
    weight.copy_(codes.float() * scales)
    return {"": codes, "_scale": scales}


def _in_int4(weight):
    groups = weight.view(len(weight), -1, GROUP)
    scales = groups.abs().amax(2, keepdim=True) / 7
    values = (groups / scales).round()
    groups.copy_(values * scales)
    codes = (values + 8).flatten(1).to(torch.uint8)
    words = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
    return {"_packed": words, "_scale": scales[..., 0], "_shape": torch.tensor(weight.shape)}
