"""The start-up check lets sound kernels serve, and stops each kind of faulty one."""

import math
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support.checkpoints import random_model
from support.families import FAMILIES
from tests.matrices import quantised
from tokenspool.schemas.errors import SetupError
from tokenspool.worker.kernels.check.comparison import TOLERANCE, worst_error
from tokenspool.worker.kernels.check.matmuls import MatmulCheck
from tokenspool.worker.kernels.choose import KernelOptions
from tokenspool.worker.kernels.cpu.backend import CKernels
from tokenspool.worker.kernels.layers import SILU, Matmul
from tokenspool.worker.kernels.library.backend import LibraryKernels
from tokenspool.worker.kernels.quantised import Format
from tokenspool.worker.models.files.checkpoint import open_checkpoint
from tokenspool.worker.models.load import load_model


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    random_model("qwen3", vocab_size=300, head_dim=16, attention_bias=True).save_pretrained(folder)
    return open_checkpoint(str(folder))


def skips_the_last_column(sound, self, x, weight, out):
    before = out[:, -1].clone()
    sound(self, x, weight, out)
    out[:, -1] = before


def gates_wrongly(sound, self, x, weight, out):
    sound(self, x, replace(weight, gate=weight.gate and weight.gate._replace(shift=1.0)), out)


def forgets_the_bias(sound, self, x, weight, out):
    sound(self, x, replace(weight, bias=None), out)


def forgets_the_norm_weight(sound, self, residual, delta, norm_weight, eps, out):
    sound(self, residual, delta, torch.ones_like(norm_weight), eps, out)


def forgets_the_key_norm(sound, self, qkv, attention, rotation, *rest):
    sound(self, qkv, attention, replace(rotation, k_norm=torch.ones_like(rotation.k_norm)), *rest)


def sees_one_page(sound, self, qkv, attention, *rest):
    sound(self, qkv, replace(attention, window=16), *rest)


def ignores_top_p(sound, self, logits, parameters, out):
    sound(self, logits, parameters.index_fill(1, torch.tensor([2]), 1), out)


def counts_in_bits(sound, self, *arguments):
    sound(self, *arguments)
    arguments[-1].logprobs.div_(math.log(2))


def hashes_another_position(sound, self, logits, rows, *rest):
    sound(self, logits, rows._replace(positions=rows.positions ^ 1), *rest)


def forgets_the_logit_bias(sound, self, logits, rows, tables, parameters):
    sound(self, logits, rows, replace(tables, biases=tables.biases * 0), parameters)


def counts_nothing(sound, self, logits, rows, tables, samples):
    sound(self, logits, rows, replace(tables, counts=tables.counts.clone()), samples)


def reads_the_next_page(sound, self, slots, tables, batch):
    sound(self, slots, replace(tables, pages=tables.pages.roll(-1, 1)), batch)


DTYPES = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


@DTYPES
def test_sound_kernels_pass(checkpoint, dtype):
    assert load_model(checkpoint, KernelOptions("cpu", dtype, exact=True)).kernels.name == "c"


@DTYPES
@pytest.mark.parametrize(
    ("kernel", "fault", "finding"),
    [
        ("linear", skips_the_last_column, "a matmul of 64 inputs"),
        ("linear", forgets_the_bias, "a matmul of 64 inputs"),
        ("linear", gates_wrongly, "a matmul of 64 inputs"),
        ("add_rms_norm", forgets_the_norm_weight, "RMSNorm"),
        ("rotate_and_store", forgets_the_key_norm, "attention"),
        ("attend", sees_one_page, "attention"),
        ("sample", ignores_top_p, "sampling"),
        ("score", counts_in_bits, "log-softmax"),
        ("process_logits", hashes_another_position, "a slot's"),
        ("process_logits", forgets_the_logit_bias, "the processing of logits"),
        ("record_samples", counts_nothing, "a slot's"),
        ("look_up", reads_the_next_page, "a slot's"),
    ],
)
def test_a_faulty_kernel_is_refused_at_load(checkpoint, monkeypatch, dtype, kernel, fault, finding):
    sound = getattr(CKernels, kernel)
    monkeypatch.setattr(CKernels, kernel, lambda *arguments: fault(sound, *arguments))
    with pytest.raises(SetupError, match=f"the c kernels failed their check on cpu: {finding}"):
        load_model(checkpoint, KernelOptions("cpu", dtype))


@pytest.mark.parametrize("kernel", ["linear", "attend"])
def test_rounding_that_follows_the_batch_is_refused_only_with_exact(
    checkpoint, monkeypatch, kernel
):
    sound = getattr(CKernels, kernel)

    def rounds_apart_when_alone(*arguments):
        sound(*arguments)
        if len(out := arguments[-1]) == 1:
            out *= 1 + 2**-22

    monkeypatch.setattr(CKernels, kernel, rounds_apart_when_alone)
    load_model(checkpoint, KernelOptions("cpu"))
    with pytest.raises(SetupError, match="other bits in another batch"):
        load_model(checkpoint, KernelOptions("cpu", exact=True))


def test_a_sum_that_comes_out_near_zero_is_no_fault():
    """Qwen3.5's gate has one output, which cuBLAS may sum in two halves of 16 bits each."""
    torch.manual_seed(0)
    x, weights = torch.randn(1100, 2, 1024), torch.randn(2, 1024) / 45
    halves = (x * weights).sum(2)
    rounded, exact = halves.bfloat16().sum(1, keepdim=True), halves.sum(1, keepdim=True)
    assert ((rounded - exact) / exact).abs().max() > 0.2
    assert worst_error(rounded, exact) < TOLERANCE[torch.bfloat16] < worst_error(1.1 * exact, exact)


def test_the_check_of_a_large_quantised_matmul_holds_only_slices_of_it():
    class Largest(TorchDispatchMode):
        bytes = 0

        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            result = operator(*arguments, **keywords or {})
            if torch.is_tensor(result) and result.is_floating_point():
                self.bytes = max(self.bytes, result.untyped_storage().nbytes())
            return result

    kernels = LibraryKernels(torch.device("cpu"), torch.float32)
    weight = kernels.pack(quantised(Format.INT4, 128, False, 6144, 4096), None, SILU)
    with Largest() as largest:
        MatmulCheck(kernels).linear(Matmul(4096, weight))
    assert 0 < largest.bytes <= 32 * 2**20  # Of 96 MiB.


def forgets_the_sinks(sound, self, qkv, attention, *rest):
    sound(self, qkv, replace(attention, sinks=None), *rest)


def forgets_the_experts_bias(sound, self, x, weight, *rest):
    sound(self, x, replace(weight, bias=None), *rest)


def leaves_the_weights_unnormalised(sound, self, scores, routing, routes):
    sound(self, scores, routing._replace(normalised=False), routes)


def forgets_the_shared_expert(sound, self, parts, routes, shared, out):
    sound(self, parts, routes, None, out)


def saves_no_state(sound, self, x, layer, states, batch, out):
    moves = batch.states._replace(targets=batch.states.targets * 0)
    sound(self, x, layer, states, replace(batch, states=moves), out)


def gates_the_wrong_way(sound, self, x, gates):
    sound(self, x, -gates)


@pytest.mark.parametrize(
    ("family", "kernel", "fault", "finding"),
    [
        ("gpt_oss", "attend", forgets_the_sinks, "attention"),
        ("gpt_oss", "grouped_linear", forgets_the_experts_bias, "a mixture of 5 experts"),
        ("mixtral", "route", leaves_the_weights_unnormalised, "a mixture of 5 experts"),
        ("qwen3_5_moe_text", "mix_experts", forgets_the_shared_expert, "a mixture of 7 experts"),
        ("qwen3_5_text", "recur", saves_no_state, "a recurrence"),
        ("qwen3_5_text", "sigmoid_gate", gates_the_wrong_way, "a sigmoid gate"),
    ],
)
def test_so_is_one_that_only_some_families_use(
    tmp_path, monkeypatch, family, kernel, fault, finding
):
    random_model(family, vocab_size=300, **FAMILIES[family]).save_pretrained(tmp_path)
    sound = getattr(CKernels, kernel)
    monkeypatch.setattr(CKernels, kernel, lambda *arguments: fault(sound, *arguments))
    with pytest.raises(SetupError, match=f"the c kernels failed their check on cpu: {finding}"):
        load_model(open_checkpoint(str(tmp_path)), KernelOptions("cpu", "bfloat16"))
