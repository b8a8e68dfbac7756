"""Write the files beside this one: `python -m support.packed.write`.

It needs gptqmodel 7.7.0, and compressed-tensors 0.12.2, since later ones cannot write act-order.
"""

import json
import tempfile
from pathlib import Path

import torch
from compressed_tensors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear
from gptqmodel.quantization import QuantizeConfig
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module
from safetensors.torch import load_file, save_file

from support.quantising import GROUP, INT4, LINEAR, PACKED, model_for, named, on_a_grid


def gptqmodel(method, format, act_order):
    kind = {"bits": 4, "group_size": GROUP, "sym": False, "desc_act": act_order}
    config = QuantizeConfig(**kind, quant_method=method, format=format)

    def pack(weight, *grid):
        outputs, inputs = weight.shape
        linear = torch.nn.Linear(inputs, outputs, bias=False)
        linear.weight.data = weight
        sizes = {"in_features": inputs, "out_features": outputs, "register_buffers": True}
        module = (AwqTorchLinear if method == "awq" else TorchLinear)(**kind, **sizes)
        (module.pack if method == "awq" else module.pack_original)(linear, *grid)
        if format == "gptq":
            convert_gptq_v2_to_v1_format_module(module, config)
        return module.state_dict()

    return {name: value for name, value in config.to_dict().items() if name != "meta"}, pack


def compressed_tensors():
    weights = INT4 | {"group_size": GROUP, "symmetric": False, "actorder": "group"}
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)

    def pack(weight, scales, zeros, groups):
        how = weight, scales, scheme.weights, (zeros - 8).to(torch.int8), groups
        stored = PackedQuantizationCompressor().compress_weight(*how)
        return stored | {"weight_scale": scales, "weight_g_idx": groups}

    config = QuantizationConfig(config_groups={"all": scheme}, format="pack-quantized")
    return config.model_dump(mode="json"), pack


def main():
    with tempfile.TemporaryDirectory() as folder:
        model_for("gptq").save_pretrained(folder)
        weights = load_file(Path(folder, "model.safetensors"))
    for scheme, (settings, pack) in {
        "gptq-act-order": gptqmodel("gptq", "gptq", act_order=True),
        "gptq-v2": gptqmodel("gptq", "gptq_v2", act_order=False),
        "awq": gptqmodel("awq", "gemm", act_order=False),
        "ct-int4-act-order": compressed_tensors(),
    }.items():
        packed = {}
        for name in filter(LINEAR.search, weights):
            packed |= named(name, pack(*on_a_grid(name, weights[name].shape, "order" in scheme)))
        packed = {name: tensor.contiguous() for name, tensor in packed.items()}
        save_file(packed, PACKED / f"{scheme}.safetensors")
        (PACKED / f"{scheme}.json").write_text(json.dumps(settings, indent=2) + "\n")


if __name__ == "__main__":
    main()
