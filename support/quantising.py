"""Quantised checkpoints, each written by its format's own library, and what they stand for.

A writer takes one weight, and returns the tensors to store for it and the dequantised weight.
"""

import json
import re
import shutil
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import random_model
from support.families import FAMILIES

# See write.py there. Those libraries cannot be installed beside our own dependencies.
PACKED = Path(__file__).parent / "packed"
GROUP = 32
LINEAR = re.compile(r"(_proj(_\w+)?|\.w[123])(\.weight)?$")


def transformers_fp8(block):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block)
    quantizer = SimpleNamespace(quantization_config=config)

    def write(name, weight):
        stored = Fp8Quantize(quantizer).convert({name: weight})
        both = {"weight": stored[name], "weight_scale_inv": stored[f"{name}_scale_inv"]}
        return stored, Fp8Dequantize(quantizer).convert(both)["weight"]

    return config.to_dict(), write


def compressed_tensors(activations=None, **weights):
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization import initialize_module_for_quantization as initialise
    from compressed_tensors.quantization.utils import calculate_qparams

    kind = "float-quantized" if weights.get("type") == "float" else "pack-quantized"
    kind = "int-quantized" if activations else kind
    scheme = QuantizationScheme(
        targets=["Linear"], weights=weights, input_activations=activations, format=kind
    )

    def write(name, weight):
        module = torch.nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
        module.weight.copy_(weight)
        initialise(module, scheme)
        down, across = torch.atleast_2d(module.weight_scale).shape
        blocks = weight.float().view(down, len(weight) // down, across, -1)
        found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
        for own, value in zip((module.weight_scale, module.weight_zero_point), found, strict=True):
            own.copy_(value.reshape(own.shape))
        compress_module(module)
        stored = named(name, module.state_dict())
        decompress_module(module)
        return stored, module.weight.data

    config = QuantizationConfig(config_groups={"all": scheme}, format=kind, ignore=["lm_head"])
    return config.model_dump(mode="json"), write


def mxfp4():
    """Random bytes, which transformers reads. Its writer needs a GPU."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def write(name, weight):
        if weight.ndim < 3:
            return {name: weight}, weight
        experts, inputs, outputs = weight.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
        stored = {f"{name}_blocks": blocks, f"{name}_scales": scales}
        return stored, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    return {"quant_method": "mxfp4"}, write


def on_a_grid(name, shape, act_order):
    """A weight that 4 bits hold exactly, with its scales, its zeros and each input's group.

    NumPy promises the same numbers from a RandomState for ever, and the packed files rely on that.
    """
    outputs, inputs = shape
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    groups = np.arange(inputs) // GROUP
    if act_order:  # The order follows from the input, which q, k and v share, as gate and up do.
        source = re.sub(r"([qkv]|gate|up)_proj", "", name)
        np.random.RandomState(zlib.crc32(source.encode())).shuffle(groups)
    scales = rng.randint(64, 128, (outputs, inputs // GROUP)) / 4096
    zeros = rng.randint(1, 16, scales.shape)
    weight = (rng.randint(16, size=shape) - zeros[:, groups]) * scales[:, groups]
    floats = (torch.tensor(each, dtype=torch.float32) for each in (weight, scales, zeros))
    return *floats, torch.tensor(groups, dtype=torch.int32)


def already_packed(scheme, act_order):
    packed = load_file(PACKED / f"{scheme}.safetensors")

    def write(name, weight):
        module = name.removesuffix("weight")
        stored = {own: tensor for own, tensor in packed.items() if own.startswith(module)}
        return stored, on_a_grid(name, weight.shape, act_order)[0]

    return json.loads((PACKED / f"{scheme}.json").read_bytes()), write


def named(name, tensors):
    return {name.removesuffix("weight") + own: tensor.clone() for own, tensor in tensors.items()}


FP8, INT4 = {"num_bits": 8, "type": "float"}, {"num_bits": 4, "type": "int"}
INT8 = {"num_bits": 8, "type": "int"}
W8A8 = INT8 | {"strategy": "channel", "activations": INT8 | {"strategy": "token", "dynamic": True}}
SCHEMES = {
    "fp8-block": lambda: transformers_fp8((16, 32)),
    "fp8-tensor": lambda: transformers_fp8(None),
    "ct-fp8-block": lambda: compressed_tensors(**FP8, strategy="block", block_structure=[16, 32]),
    "ct-fp8-channel": lambda: compressed_tensors(**FP8, strategy="channel"),
    "ct-fp8-tensor": lambda: compressed_tensors(**FP8, strategy="tensor"),
    "ct-int4": lambda: compressed_tensors(**INT4, group_size=GROUP),
    "ct-int4-zeros": lambda: compressed_tensors(**INT4, group_size=GROUP, symmetric=False),
    "ct-int4-channel": lambda: compressed_tensors(**INT4, strategy="channel"),
    "ct-int4-act-order": lambda: already_packed("ct-int4-act-order", act_order=True),
    "gptq-act-order": lambda: already_packed("gptq-act-order", act_order=True),
    "gptq-v2": lambda: already_packed("gptq-v2", act_order=False),
    "awq": lambda: already_packed("awq", act_order=False),
    "mxfp4": mxfp4,
}


def model_for(scheme, vocab_size=211):
    """With a dense layer and one of experts. MXFP4 is gpt-oss's alone."""
    sizes = {"vocab_size": vocab_size, "intermediate_size": 64, "head_dim": 16}
    if scheme == "mxfp4":
        return random_model("gpt_oss", **FAMILIES["gpt_oss"] | sizes)
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    return random_model("qwen3_moe", **sizes, **experts, mlp_only_layers=[1])


def quantise(plain, folder, scheme, skip=()):
    """Copy the checkpoint in `plain` to `folder`, quantised. `plain` is left dequantised."""
    settings, write = scheme
    tensors, stored = load_file(plain / "model.safetensors"), {}
    for name, weight in tensors.items():
        if LINEAR.search(name) and weight.ndim > 1 and not any(each in name for each in skip):
            own, dequantised = write(name, weight)
            tensors[name], stored = dequantised.to(weight.dtype).contiguous(), stored | own
        else:
            stored[name] = weight
    shutil.copytree(plain, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(stored, folder / "model.safetensors")
    save_file(tensors, plain / "model.safetensors")
    config = json.loads((plain / "config.json").read_bytes()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_quantised(parent, scheme, peer=None, skip=()):
    """Returns the quantised checkpoint's folder. The dequantised one is beside it, as `plain`."""
    (peer or model_for(scheme)).save_pretrained(parent / "plain")
    return quantise(parent / "plain", parent / "quantised", SCHEMES[scheme](), skip)
