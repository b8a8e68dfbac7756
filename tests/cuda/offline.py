"""Run the engine for a GPU that is not there: `python -m tests.cuda.offline 90`.

Triton gets a driver that names the GPU and launches nothing, so every kernel is compiled to machine
code with just the arguments that the engine gives it. Tensors are on torch's meta device. They have
no values, so any read that would make the host wait for a GPU raises an error here.
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from transformers import AutoConfig, AutoModelForCausalLM
from triton.backends.compiler import GPUTarget

from tests.cuda.requests import mixed_requests, outcomes
from tokenspool.worker.engine.interface import Request
from tokenspool.worker.engine.native.core import EngineCore
from tokenspool.worker.engine.native.step import Limits
from tokenspool.worker.kernels.cuda import backend
from tokenspool.worker.kernels.cuda.matmul import TILES, matmul
from tokenspool.worker.kernels.interface import StateRows
from tokenspool.worker.kernels.layers import Attention, Routes, Routing
from tokenspool.worker.kernels.quantised import Format, Quantised, expert_of
from tokenspool.worker.kernels.synthetic import batch_of
from tokenspool.worker.models.families import build_decoder

META = torch.device("meta")
QWEN3 = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 2048,
}


def sizes(hidden, heads, kv_heads, head_size, **more):
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_size}
    return {"hidden_size": hidden, **shape, **more}


# As in Qwen3-30B-A3B, Mixtral 8x7B, Gemma 3 4B, Granite 3.3 8B, gpt-oss-20b and Qwen3.5-35B-A3B.
FAMILIES = {
    "qwen3_moe": sizes(2048, 32, 4, 128, num_experts=128, moe_intermediate_size=768),
    "mixtral": sizes(4096, 32, 8, 128, num_local_experts=8, intermediate_size=14336),
    "gemma3_text": sizes(2560, 8, 4, 256, intermediate_size=10240, sliding_window=1024),
    "granite": sizes(4096, 32, 8, 128, intermediate_size=12800, residual_multiplier=0.22),
    "gpt_oss": sizes(2880, 64, 8, 64, num_local_experts=32, intermediate_size=2880),
    "qwen3_5_moe_text": sizes(2048, 16, 2, 256, num_experts=256, moe_intermediate_size=512)
    | {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 32},
}
OTHER_HEADS = [
    Attention(9, 3, 64, 0.125),
    Attention(32, 32, 80, 0.11),
    Attention(8, 4, 256, 0.06, window=4096, soft_cap=50.0),
]


class AbsentGpu:
    def __init__(self, capability):
        self._new = []
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = self.get_current_stream = lambda *_: 0
        self.launcher_cls = lambda source, metadata: self._launch
        self.utils = SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": 2**20},
            load_binary=lambda *_: (0, 0, 0, 0, 1024),
            unload_module=lambda _: None,
        )

    @staticmethod
    def _launch(x, y, z, *_):
        assert 0 < x < 2**31
        assert 0 < min(y, z) <= max(y, z) < 2**16

    def compiled(self, *, fn, key, **_):
        kernel = fn.jit_function.device_caches[0][0][key]
        shared, matrix_units = kernel.metadata.shared, "mma." in kernel.asm["ptx"]
        self._new.append({"name": kernel.name, "shared": shared, "matrix_units": matrix_units})

    def take(self):
        """The kernels compiled since the last call."""
        taken, self._new = self._new, []
        return taken


def kernels_for(dtype, exact):
    with mock.patch.object(backend, "_processors", return_value=132):
        return backend.TritonKernels(META, dtype, exact)


class Zeros:
    """Stands for a download, so every sample is token 0."""

    def __init__(self, tensors):
        kinds = {torch.int32: np.int32, torch.float32: np.float32}
        self.wait = lambda: [np.zeros(each.shape, kinds[each.dtype]) for each in tensors]


def decoder_for(kernels, model_type, settings):
    config = AutoConfig.for_model(model_type, **QWEN3 | settings, tie_word_embeddings=False)
    with META:
        peer = AutoModelForCausalLM.from_config(config, dtype=kernels.dtype)
    return build_decoder(config, peer.state_dict(), kernels)


def run_layers(kernels, model_type, settings):
    """A long prompt, and then a token, which between them take each kernel's tiles."""
    model = decoder_for(kernels, model_type, settings)
    model.reserve(pages=256, tokens=2048, logit_rows=1, states=2)
    for span in range(2048), range(2048, 2049):
        batch = batch_of(kernels, model.attentions, [span], [[*range(256)]])
        batch = replace(batch, states=StateRows(batch.page_starts, batch.tokens))
        model.forward([batch] * len(model.layout.windows), batch.page_starts)
        model.logits(batch.page_starts)


def engine_for(kernels):
    """The engine as a GPU has it: overlapped, and with every shape captured at the start."""
    model = decoder_for(kernels, "qwen3", {})
    engine = EngineCore(
        model, Limits(128, step_tokens=1024, logit_rows=128, pages=2048), overlap=True
    )
    engine.runner.capture_all()
    return engine


def attend(kernels, attention, *spans):
    cache = kernels.new_cache(attention, 8)
    for span in spans:
        batch = batch_of(kernels, [attention], [span], [[0, 1, 2]])
        qkv = torch.empty(len(span), attention.qkv_size, dtype=kernels.dtype, device=META)
        kernels.rotate_and_store(qkv, attention, None, cache, batch)
        kernels.attend(qkv, attention, cache, batch, torch.empty_like(qkv))


def multiply_quantised(kernels, format, group):
    """A dense matmul and one of experts, at the sizes of Qwen3-30B-A3B."""

    def empty(*shape, dtype=torch.uint8):
        return torch.empty(shape, dtype=dtype, device=META)

    codes, scales = empty(8, 768, 2048 // format.per_byte), empty(8, 768, 2048 // group)
    zeros = scales if format is Format.INT4 else None
    matrix = Quantised(format, group, codes, scales.to(kernels.dtype), zeros)
    for rows in 1, 4096:
        x, out = (empty(2 * rows, width, dtype=kernels.dtype) for width in (2048, 768))
        kernels.linear(x, kernels.pack(expert_of(matrix, 0), None), out)
        routes = Routes.empty(rows, Routing(8, 2), META)
        kernels.grouped_linear(x, kernels.pack(matrix, None), routes, out)


def crowd(size):
    """They leave a few at a time, so the batch takes many sizes."""
    return [Request([index] * (3 + index % 7), 1 + index % 17) for index in range(size)]


@torch.inference_mode()
def main(capability):
    gpu, vocabulary = AbsentGpu(int(capability)), QWEN3["vocab_size"]
    triton.runtime.driver.set_active(gpu)
    triton.knobs.runtime.jit_post_compile_hook = gpu.compiled
    usual, exact = kernels_for(torch.bfloat16, False), kernels_for(torch.bfloat16, True)
    engines = [engine_for(usual), engine_for(exact)]
    for attention in OTHER_HEADS:
        attend(usual, attention, range(40), range(40, 41))
    x, matrix = (torch.empty(64, 1024, dtype=torch.bfloat16, device=META) for _ in range(2))
    report = {"kernels": gpu.take()}

    with mock.patch("tokenspool.worker.engine.native.device.sampler.Download", Zeros):
        for engine in engines:
            outcomes(engine, crowd(120) + mixed_requests(vocabulary) + crowd(97))
    report["compiled_late"] = gpu.take()
    report["steps"] = [(each.runner.steps, each.runner.replayed_steps) for each in engines]

    for model_type, settings in FAMILIES.items():
        run_layers(usual, model_type, settings)
    report["families"] = gpu.take()

    for format, group in (Format.FP8, 128), (Format.INT4, 128), (Format.FP4, 32):
        multiply_quantised(usual, format, group)
    report["quantised"] = gpu.take()

    for tile in TILES:
        matmul(x, exact.pack(matrix, None), x.new_empty(64, 64), tile)
    report["tiles"] = gpu.take()

    wide, x = kernels_for(torch.float32, True), torch.empty(64, 64, device=META)
    wide.linear(x, wide.pack(x, x[0]), torch.empty_like(x))
    attend(wide, OTHER_HEADS[-1], range(40))
    return report | {"float32": gpu.take()}


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1])))
