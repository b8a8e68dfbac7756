"""Run the engine for a GPU that is not there: `python -m tests.cuda.offline 90 [--thorough]`.

Triton gets a driver that names the GPU and launches nothing, so every kernel is compiled to machine
code with just the arguments that the engine gives it. Tensors are on torch's meta device. They have
no values, so any read that would make the host wait for a GPU raises an error here.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from itertools import product
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from triton.backends.compiler import GPUTarget

from tests.cuda.device.launches import Chooses
from tests.cuda.requests import mixed_requests, outcomes
from tokenspool.worker.engine.interface import Request
from tokenspool.worker.engine.native.core import EngineCore
from tokenspool.worker.engine.native.step import Limits
from tokenspool.worker.kernels.cuda import backend
from tokenspool.worker.kernels.cuda.attention.kernel import query_tiles
from tokenspool.worker.kernels.cuda.jit import jit
from tokenspool.worker.kernels.cuda.linear.tiles import TALL_LEAN, TILES
from tokenspool.worker.kernels.interface import KernelError, StateRows
from tokenspool.worker.kernels.layers import Activation, Attention, Matmul, Routes, Routing
from tokenspool.worker.kernels.quantised import Format, Quantised, expert_of
from tokenspool.worker.kernels.synthetic import batch_of
from tokenspool.worker.models.adapters import Adapters
from tokenspool.worker.models.families import build_decoder
from tokenspool.worker.models.pooling.bert import Bert
from tokenspool.worker.models.pooling.embedder import Dense, Embedder
from tokenspool.worker.models.ranks import ALONE
from tokenspool.worker.models.reader import Reader
from tokenspool.worker.models.tensors import Stored
from tokenspool.worker.tokens import Text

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
    # Gemma 4 26B-A4B, with the embedding for each layer that E4B has.
    "gemma4_text": sizes(2816, 16, 8, 256, intermediate_size=2112, num_global_key_value_heads=2)
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
    | {"moe_intermediate_size": 704, "attention_k_eq_v": True},
}
# With the inputs of Qwen3-30B-A3B, and for FP4 those of gpt-oss.
QUANTISED = [(Format.FP8, 128, 2048), (Format.INT4, 128, 2048), (Format.FP4, 32, 2880)]
QUANTISED.append((Format.INT4, 32, 2048))
QWEN3_HEADS = Attention(16, 8, 128, 128**-0.5)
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
        if (constants := _constants(kernel)).get("LEAN"):
            threads = 32 * kernel.metadata.num_warps
            weights = constants["COLUMNS"] * constants["DEPTH"] / threads
            self._new[-1]["per_weight"] = len(inner_loop(kernel)) / weights

    def take(self):
        """The kernels compiled since the last call."""
        taken, self._new = self._new, []
        return taken


def _constants(kernel):
    return {kernel.src.fn.arg_names[at]: value for (at,), value in kernel.src.constants.items()}


def inner_loop(kernel):
    """The machine instructions of the shortest loop that uses the matrix units."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = {int(at, 16): text for at, text in re.findall(r"/\*(\w{4,})\*/\s+(.*?);", listing)}
    jumps = {at: re.search(r"BRA.*0x(\w+)", text) for at, text in code.items()}
    loops = [range(int(jump[1], 16), at + 1, 16) for at, jump in jumps.items() if jump]
    return min((loop for loop in loops if any("MMA" in code[at] for at in loop)), key=len)


def kernels_for(dtype, exact):
    with mock.patch.object(backend, "_processors", return_value=132):
        return backend.TritonKernels(META, dtype, exact)


class Zeros:
    """Stands for a download, so every sample is token 0."""

    def __init__(self, tensors):
        kinds = {torch.int32: np.int32, torch.float32: np.float32}
        self.wait = lambda: [np.zeros(each.shape, kinds[each.dtype]) for each in tensors]


def decoder_for(kernels, model_type, settings, adapters=None):
    config = AutoConfig.for_model(model_type, **QWEN3 | settings, tie_word_embeddings=False)
    with META:
        peer = AutoModelForCausalLM.from_config(config, dtype=kernels.dtype)
    return build_decoder(config, peer.state_dict(), kernels, adapters=adapters)


def run_layers(kernels, model_type, settings, adapters=None):
    """A long prompt, and then a token, which between them take each kernel's tiles."""
    model = decoder_for(kernels, model_type, settings, adapters)
    model.reserve(pages=256, tokens=2048, logit_rows=1, states=2)
    for span in range(2048), range(2048, 2049):
        batch = batch_of(kernels, model.attentions, [span], [[*range(256)]])
        batch = replace(batch, states=StateRows(batch.page_starts, batch.tokens))
        model.forward([batch] * len(model.layout.windows), batch.page_starts)
        model.logits(batch.page_starts)


def run_encoder(kernels):
    """MiniLM's sizes, with a pooling of each kind and a Dense layer."""
    sizes = {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}
    config = AutoConfig.for_model("bert", **sizes, num_hidden_layers=1)
    with META:
        stored = Stored(AutoModel.from_config(config, dtype=kernels.dtype).state_dict())
    (encoder := Bert(Reader(config, stored, kernels, 512, ALONE, None))).reserve(1024)
    dense = Dense(768, kernels.pack(empty(64, 768, dtype=kernels.dtype), None), Activation.TANH)
    [*Embedder(encoder, ["mean", "max"], [dense]).run([Text([5] * 300), Text([5] * 3)])]


def engine_for(kernels):
    """The engine as a GPU has it: overlapped, and with every shape captured at the start."""
    model = decoder_for(kernels, "qwen3", {})
    engine = EngineCore(
        model, Limits(128, step_tokens=1024, logit_rows=128, pages=2048), overlap=True
    )
    for capture in engine.runner.captures():
        capture()
    return engine


def attend(kernels, attention, *spans):
    cache = kernels.new_cache(attention, 8)
    for span in spans:
        batch = batch_of(kernels, [attention], [span], [[0, 1, 2]])
        qkv = torch.empty(len(span), attention.qkv_size, dtype=kernels.dtype, device=META)
        kernels.rotate_and_store(qkv, attention, None, cache, batch)
        kernels.attend(qkv, attention, cache, batch, torch.empty_like(qkv))


def empty(*shape, dtype=torch.uint8):
    return torch.empty(shape, dtype=dtype, device=META)


def multiply_quantised(kernels, format, group, inputs, rows):
    """A dense matmul, and one of eight experts that have so many rows each."""
    codes, scales = empty(8, 768, inputs // format.per_byte), empty(8, 768, inputs // group)
    zeros = scales if format is Format.INT4 else None
    matrix = Quantised(format, group, codes, scales.to(kernels.dtype), zeros)
    x, out = (empty(8 * rows, width, dtype=kernels.dtype) for width in (inputs, 768))
    for own in expert_of(matrix, 0), matrix:
        kernels.tune(Matmul(inputs, weight := kernels.pack(own, None)))
        if own is matrix:
            kernels.grouped_linear(x, weight, Routes.empty(4 * rows, Routing(8, 2), META), out)
        else:
            kernels.linear(x[:rows], weight, out[:rows])


def always(option, exact=False):
    """Kernels whose tuner chooses this."""
    kernels = kernels_for(torch.bfloat16, exact)
    kernels.tuner = Chooses(lambda options: option)
    return kernels


@jit()
def _broken(x):
    _misspelt(x)


@jit()
def _misspelt(x):
    tl.store(x + tl.arange(0, 3), 0)


def message_of_a_broken_kernel():
    try:
        _broken[1,](empty(3))
    except KernelError as error:
        return str(error)


def crowd(size):
    """They leave a few at a time, so the batch takes many sizes."""
    return [Request([index] * (3 + index % 7), 1 + index % 17) for index in range(size)]


@torch.inference_mode()
def main(capability, thorough):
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
    run_layers(usual, "qwen3_moe", FAMILIES["qwen3_moe"], Adapters(None, usual, 2))
    report["adapters"] = gpu.take()
    run_encoder(usual)
    report["encoder"] = gpu.take()

    for rows, name in (1, "few_rows"), (4096, "many_rows"):
        for each in QUANTISED[: 3 if rows > 1 else None]:
            multiply_quantised(usual, *each, rows)
        report[name] = gpu.take()

    # What only tuning chooses. Each format in each tile is many builds, so CI takes a few.
    for tile in TILES:
        always_this = always(tile, exact=True)
        always_this.tune(Matmul(1024, weight := always_this.pack(matrix, None)))
        always_this.linear(x, weight, x.new_empty(64, 64))
    multiply_quantised(usual, Format.INT8, 2048, 2048, 1)
    for each, tile in product(QUANTISED[:3], [TALL_LEAN, *TILES]) if thorough else []:
        multiply_quantised(always(tile), *each, 1)
    for attention, decoding in product([QWEN3_HEADS, *OTHER_HEADS * thorough], (False, True)):
        for tile in query_tiles(attention, 2, decoding, exact=False):
            (kernels := always(tile)).tune(attention)
            attend(kernels, attention, range(39 * decoding, 40))
    report["tiles"] = gpu.take()
    report["message"] = message_of_a_broken_kernel()

    wide, x = kernels_for(torch.float32, True), torch.empty(64, 64, device=META)
    wide.linear(x, wide.pack(x, x[0]), torch.empty_like(x))
    attend(wide, OTHER_HEADS[-1], range(40))
    return report | {"float32": gpu.take()}


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], "--thorough" in sys.argv)))
