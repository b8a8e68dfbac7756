"""A quantised checkpoint gives the numbers of its dequantised model, or is refused by name."""

import json
import math
from functools import cache

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from support.checkpoints import random_model
from support.families import FAMILIES, random_wrapper
from support.quantising import (
    FP8,
    SCHEMES,
    compressed_tensors,
    model_for,
    quantise,
    write_quantised,
)
from tests.cuda.requests import mixed_requests, outcomes
from tests.engine.test_families import assert_matches
from tests.engine.test_family_bits import AS_ON_A_GPU, CRAMPED, ROOMY, SEVENS
from tokenspool.schemas.errors import SetupError
from tokenspool.worker.engine.interface import Request, Sampling
from tokenspool.worker.engine.native.core import EngineCore
from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.kernels.choose import KernelOptions
from tokenspool.worker.kernels.quantised import Quantised
from tokenspool.worker.models.files.checkpoint import open_checkpoint
from tokenspool.worker.models.load import load_model

DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda scheme: write_quantised(tmp_path_factory.mktemp(scheme), scheme))


def load(folder, dtype="float32"):
    return load_model(
        open_checkpoint(str(folder)), KernelOptions("cpu", dtype, "c", threads=2, exact=True)
    )


def assert_matches_dequantised(folder, backend="c"):
    peer = AutoModelForCausalLM.from_pretrained(folder.with_name("plain"), dtype="float32")
    assert_matches(peer, folder, backend)


@pytest.mark.parametrize("backend", ["c", "reference"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_matches_its_dequantised_model_in_transformers(folder_of, scheme, backend):
    assert_matches_dequantised(folder_of(scheme), backend)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_weights_stay_packed(folder_of, scheme):
    layers = load(folder_of(scheme)).layers
    weights = [w for each in layers for w in (each.feed_forward.gate_up, each.feed_forward.down)]
    weights += [each.mixer.qkv for each in layers if scheme != "mxfp4"]
    assert all(isinstance(each.matrix, Quantised) for each in weights)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_bits_are_the_same_in_any_batch_and_after_a_takeover(folder_of, scheme):
    def requests():
        return mixed_requests(211, seed=2, tokens=30)

    model = load(folder := folder_of(scheme), "bfloat16")
    # They are the dequantised model's bits too, with two exceptions. Act-order sums the inputs in
    # another order, and a matmul by codes rounds no weight to bf16.
    by_codes = model.layers[0].feed_forward.down.matrix.format in model.kernels.by_codes
    own_bits = by_codes or "act-order" in scheme
    plain = model if own_bits else load(folder.with_name("plain"), "bfloat16")
    alone = [outcomes(EngineCore(plain, ROOMY), [each])[0] for each in requests()]
    for limits, loop in (ROOMY, ()), (SEVENS, ()), (CRAMPED, AS_ON_A_GPU):
        assert outcomes(EngineCore(model, limits, *loop), requests()) == alone

    request = Request([*range(5, 25)], 20, top=2, sampling=Sampling(1.0, seed=3))
    [(tokens, _, scores, _)] = outcomes(EngineCore(model, ROOMY), [request])
    engine, sequence = EngineCore(model, ROOMY), Sequence(request._replace(resumed=tokens[20:29]))
    engine.add(sequence)
    while not engine.idle:
        engine.step()
    assert (sequence.tokens, sequence.scores) == (tokens, scores[9:])


@pytest.mark.parametrize("skip", ["k_proj", "layers.1.", "experts.1.", "up_proj"])
@pytest.mark.parametrize("scheme", ["fp8-block", "gptq-act-order"])
def test_modules_that_were_left_unquantised_are_read_as_they_are(tmp_path, scheme, skip):
    assert_matches_dequantised(write_quantised(tmp_path, scheme, skip=[skip]))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_takes_quantised_weights(tmp_path, family):
    peer = random_model(family, vocab_size=211, **FAMILIES[family])
    # Their experts are stored stacked, and gpt-oss's come only as MXFP4.
    skip = [".experts."] if family in ("gpt_oss", "gemma4_text") else []
    assert_matches_dequantised(write_quantised(tmp_path, "ct-fp8-channel", peer, skip))


INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}


def group_of(**weights):
    return {"config_groups": {"all": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("scheme", "change", "named"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "the method 'bitsandbytes'"),
        ("awq", {"version": "gemv"}, "awq and version='gemv'"),
        ("gptq-v2", {"bits": 8}, "gptq and bits=8"),
        ("gptq-v2", {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ("gptq-v2", {"rotation": "hadamard"}, "rotation='hadamard'"),
        ("fp8-block", {"fmt": "e5m2"}, "fmt='e5m2'"),
        ("fp8-block", {"weight_block_size": [32, 16]}, "does not fit a weight of"),
        ("ct-int4", {"format": "nvfp4-pack-quantized"}, "format='nvfp4-pack-quantized'"),
        ("ct-int4", group_of(num_bits=8, type="int"), "8-bit int weights"),
        ("ct-int4", group_of(**INT4, symmetric=False), "no tensor named .*weight_zero_point"),
        ("ct-int4", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config="),
        ("ct-int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_another_scheme_is_refused_by_name(tmp_path, scheme, change, named):
    config = json.loads((path := write_quantised(tmp_path, scheme) / "config.json").read_bytes())
    config["quantization_config"] |= change
    path.write_text(json.dumps(config))
    with pytest.raises(SetupError, match=named):
        load(path.parent)


@pytest.mark.parametrize(
    ("scheme", "name", "change", "message"),
    [
        ("fp8-block", "weight_scale_inv", None, "is quantised, as torch.float8_e4m3fn"),
        ("fp8-block", "weight", lambda w: (w.float() * math.nan).to(w.dtype), "holds NaN"),
        ("fp8-block", "weight", lambda w: w.to(torch.float8_e5m2), "is of torch.float8_e5m2"),
        ("gptq-act-order", "g_idx", None, f"no tensor named {DOWN}.g_idx"),
        ("gptq-act-order", "g_idx", torch.zeros_like, "groups of unequal sizes"),
        ("awq", "qweight", lambda words: words.T.contiguous(), "has shape"),
    ],
)
def test_tensors_that_do_not_fit_the_scheme_are_refused(tmp_path, scheme, name, change, message):
    tensors = load_file(path := write_quantised(tmp_path, scheme) / "model.safetensors")
    tensor = tensors.pop(name := f"{DOWN}.{name}")
    save_file(tensors | ({name: change(tensor)} if change else {}), path)
    with pytest.raises(SetupError, match=message):
        load(path.parent)


def test_fp8_groups_may_each_have_their_own_block_size(tmp_path):
    blocks = {"re:.*self_attn.*": [16, 32], "Linear": [32, 64]}
    (settings, attention), (other, rest) = (
        compressed_tensors(**FP8, strategy="block", block_structure=each)
        for each in blocks.values()
    )
    groups = [each["config_groups"]["all"] for each in (settings, other)]
    settings["config_groups"] = {
        at: group | {"targets": [at]} for at, group in zip(blocks, groups, strict=True)
    }

    def write(name, weight):
        return (attention if "self_attn" in name else rest)(name, weight)

    model_for("fp8").save_pretrained(tmp_path / "plain")
    assert_matches_dequantised(quantise(tmp_path / "plain", tmp_path / "both", (settings, write)))


def test_qwen3_vls_transposed_experts_load_in_fp8(tmp_path):
    """As Qwen publishes them: [experts, inputs, outputs], with a scale for each block."""
    peer, side = random_wrapper("qwen3_vl_moe", vocab_size=211, moe_intermediate_size=96), 32
    peer.config.save_pretrained(tmp_path)
    tensors = peer.state_dict()
    for name in [name for name in tensors if ".experts." in name]:
        weight = tensors[name]
        experts, outputs, inputs = weight.shape
        scales = torch.rand(experts, outputs // side, inputs // side) / 100 + 0.01
        each = scales.repeat_interleave(side, 1).repeat_interleave(side, 2)
        codes = (weight / each).to(torch.float8_e4m3fn)
        weight.copy_(codes.float() * each)
        tensors |= {name: codes.mT.contiguous(), f"{name}_scale_inv": scales.mT.contiguous()}
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_bytes())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [side, side]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_matches(peer, tmp_path)


def test_a_shards_header_is_not_parsed_again_for_each_tensor(folder_of, monkeypatch):
    opened = []
    monkeypatch.setattr(
        "tokenspool.worker.models.tensors.safe_open",
        lambda *arguments, **options: opened.append(arguments) or safe_open(*arguments, **options),
    )
    load(folder_of("awq"))
    assert len(opened) == 2
