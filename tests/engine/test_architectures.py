"""Small random models of many architectures: run rightly, or refused by name."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import oracle
from support.checkpoints import SMOL, random_model
from tests.cuda.requests import outcomes
from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.settings import EngineSettings
from tokenspool.worker.engine.interface import Request
from tokenspool.worker.engine.native.core import EngineCore
from tokenspool.worker.engine.native.limits import choose_limits
from tokenspool.worker.kernels.choose import KernelOptions
from tokenspool.worker.loading import load_text_engine
from tokenspool.worker.models.decoder import Decoder
from tokenspool.worker.models.files.checkpoint import open_checkpoint
from tokenspool.worker.models.load import load_model


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10_000.0, **more}}


ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = rope("llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)
LONGROPE = rope("longrope", factor=32.0, short_factor=[1.5] * 8, long_factor=[9.0] * 8, **ORIGINAL)
NATIVE = {
    "llama3": ("llama", LLAMA3 | {"attention_bias": True, "mlp_bias": True}),
    "smollm": ("llama", {"tie_word_embeddings": True, "sliding_window": 4}),
    "dynamic": ("llama", rope("dynamic", factor=4.0) | {"max_position_embeddings": 64}),
    "longrope": ("llama", LONGROPE),
    "mistral": ("mistral", {"sliding_window": 19, "head_dim": 24}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", rope("yarn", factor=32.0, **ORIGINAL) | {"head_dim": 32}),
}
GEMMA = {"head_dim": 32, "sliding_window": 11, "query_pre_attn_scalar": 20}
BY_TRANSFORMERS = {
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "phi": ("phi", {}),
    "phi3": ("phi3", LONGROPE | ORIGINAL | {"sliding_window": 20}),
    "qwen2-moe": ("qwen2_moe", {"num_experts": 4, "moe_intermediate_size": 24}),
    "gelu-llama": ("llama", {"hidden_act": "gelu"}),
}


def saved(folder, model_type="llama", **changes):
    model = random_model(model_type, vocab_size=211, **changes)
    model.save_pretrained(folder, max_shard_size="100KB")
    return str(folder)


@pytest.mark.parametrize("backend", ["c", "reference"])
@pytest.mark.parametrize("name", NATIVE | BY_TRANSFORMERS)
def test_a_long_and_a_short_job_each_match_transformers(tmp_path, name, backend):
    model_type, changes = (NATIVE | BY_TRANSFORMERS)[name]
    folder = saved(tmp_path, model_type, **changes)
    checkpoint = open_checkpoint(folder)
    model = load_model(checkpoint, KernelOptions("cpu", "float32", backend))
    assert len(checkpoint.shards) > 1
    assert isinstance(model, Decoder) == (name in NATIVE)
    assert model.context == (64 if name in ("dynamic", "longrope", "phi3") else 2048)

    engine = EngineCore(model, choose_limits(model, step_tokens=23, kv_tokens=256))
    prompts = [torch.randint(3, 211, [length]).tolist() for length in (56, 3)]
    requests = [Request(prompt, 8, top=0, score_from=1) for prompt in prompts]
    for tokens, prompt_scores, scores, _ in outcomes(engine, requests):
        assert tokens[-8:] == oracle.logits(folder, tokens)[-9:-1].argmax(1).tolist()
        ours = [score.logprob for score in prompt_scores + scores]
        assert ours == pytest.approx(oracle.logprobs(folder, tokens), abs=1e-4)


@pytest.mark.parametrize(
    ("model_type", "changes", "name"),
    [
        ("mamba", {}, "MambaForCausalLM"),
        ("bloom", {}, "BloomForCausalLM"),
        ("granitemoehybrid", {"mamba_n_heads": 4}, "GraniteMoeHybridForCausalLM"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "Lfm2ForCausalLM"),
        ("bert", {}, "BertLMHeadModel"),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(tmp_path, model_type, changes, name):
    with pytest.raises(SetupError, match=f"^{name} is not supported: "):
        load_model(open_checkpoint(saved(tmp_path, model_type, **changes)), KernelOptions("cpu"))


def test_a_model_that_mixes_tokens_outside_attention_is_caught_by_the_probe(tmp_path, monkeypatch):
    from transformers.models.phi.modeling_phi import PhiMLP

    forward = PhiMLP.forward
    monkeypatch.setattr(PhiMLP, "forward", lambda self, x: forward(self, x.cumsum(1)))
    with pytest.raises(SetupError, match=r"PhiForCausalLM is not supported: .* logits are off by"):
        load_model(open_checkpoint(saved(tmp_path, "phi")), KernelOptions("cpu"))


@pytest.mark.parametrize("model_type", ["llama", "phi"])
def test_a_missing_tensor_is_named(tmp_path, model_type):
    random_model(model_type, vocab_size=211).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.self_attn.v_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(SetupError, match=r"no tensor named model\.layers\.1\.self_attn\.v_proj"):
        load_model(open_checkpoint(str(tmp_path)), KernelOptions("cpu"))


def test_pickled_weights_are_never_loaded(tmp_path):
    model = random_model(vocab_size=211)
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(SetupError, match="only safetensors are loaded"):
        open_checkpoint(str(tmp_path))


REMOTE_CODE = """
from pathlib import Path
from transformers import PhiConfig, PhiForCausalLM
Path({marker!r}).touch()
class OwnConfig(PhiConfig):
    model_type = "own"
class OwnModel(PhiForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_with_the_flag(tmp_path):
    saved(tmp_path, "phi")
    marker, config = tmp_path / "ran", tmp_path / "config.json"
    (tmp_path / "own.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    changes = {"model_type": "own", "auto_map": classes}
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(SetupError, match="--trust-remote-code"):
        load_text_engine(str(tmp_path), "own", EngineSettings())
    assert not marker.exists()
    assert (
        load_model(open_checkpoint(str(tmp_path), None, True), KernelOptions("cpu")).vocabulary
        == 211
    )
    assert marker.exists()


def test_a_revision_picks_the_commit():
    folder = open_checkpoint(SMOL).folder
    assert open_checkpoint(SMOL, revision=folder.name).folder == folder
    with pytest.raises(SetupError, match="no-such-branch"):
        open_checkpoint(SMOL, revision="no-such-branch")


def test_the_fingerprint_follows_the_weights_and_not_the_folder(tmp_path):
    first, copy = (open_checkpoint(saved(tmp_path / name)) for name in "ab")
    assert first.fingerprint() == copy.fingerprint()
    weights = bytearray(copy.shards[-1].read_bytes())
    weights[-9] ^= 1
    copy.shards[-1].write_bytes(weights)
    assert first.fingerprint() != copy.fingerprint()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"device": "cuda:99"}, "CUDA devices"), ({"backend": "c", "dtype": "float16"}, "float16")],
)
def test_what_was_asked_for_by_name_never_falls_back(tiny_folder, settings, cause):
    with pytest.raises(SetupError, match=cause):
        load_text_engine(str(tiny_folder), "tiny", EngineSettings(**{"device": "cpu"} | settings))
