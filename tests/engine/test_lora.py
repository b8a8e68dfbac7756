"""A LoRA folder gives the numbers that PEFT gives with it, or is refused by name."""

import json
import shutil

import pytest
import torch
from peft import IA3Config
from transformers import AutoModelForImageTextToText, AutoTokenizer

from support.adapters import adapt
from support.checkpoints import SMOL, random_model, tiny_model
from support.driving import engine_for, result_of
from support.families import FAMILIES, random_wrapper
from tests.engine.test_families import assert_matches
from tokenspool.schemas.errors import SetupError
from tokenspool.worker.kernels.choose import KernelOptions
from tokenspool.worker.models.files.checkpoint import open_checkpoint
from tokenspool.worker.models.load import load_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
ALL = {"target_modules": "all-linear"}


def base_in(folder, model_type="llama", **changes):
    random_model(model_type, vocab_size=211, **changes).save_pretrained(folder / "base")
    return folder / "base"


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        ALL | {"use_rslora": True},
        ALL | {"rank_pattern": {"k_proj": 2, "layers.1.mlp.up_proj": 8}},
        ALL | {"alpha_pattern": {"^model.layers.0.self_attn.q_proj": 20, r"(up|down)_proj": 1}},
        {"layers_to_transform": [1]},
        {"modules_to_save": ["lm_head", "input_layernorm"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens", "lm_head"], "vocabulary": 230},
        {"target_modules": ["embed_tokens", "v_proj"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["lm_head"]},
        {"vocabulary": 230},
    ],
    ids=str,
)
def test_an_adapter_matches_peft(tmp_path, settings, tied):
    peer = adapt(base_in(tmp_path, tie_word_embeddings=tied), tmp_path / "lora", **settings)
    assert_matches(peer, tmp_path / "lora")


def test_trained_biases_replace_the_bases(tmp_path):
    peer = adapt(base_in(tmp_path, "qwen2"), tmp_path / "lora", bias="all")
    assert_matches(peer, tmp_path / "lora")


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma3_text", "qwen3_5_text"])
def test_other_families_match_peft(tmp_path, family):
    base = base_in(tmp_path, family, **FAMILIES[family])
    peer = adapt(base, tmp_path / "lora", target_modules=r".*attn\.\w*proj\w*")
    assert_matches(peer, tmp_path / "lora")


def test_an_adapter_of_a_multimodal_model_matches_peft(tmp_path):
    random_wrapper("gemma3", vocab_size=211).save_pretrained(tmp_path / "base")
    peer = adapt(tmp_path / "base", tmp_path / "lora", AutoModelForImageTextToText, **ALL)
    assert_matches(peer, tmp_path / "lora")


@pytest.mark.parametrize("modules", [["c_attn"], ["attn.c_proj", "lm_head"]])
def test_a_family_that_is_not_native_matches_peft_with_its_bases_tokenizer(tmp_path, modules):
    """GPT-2 stores its layers transposed, but not its head."""
    base = tiny_model(tmp_path / "base", "gpt2", tie_word_embeddings=False)
    peer = adapt(base, tmp_path / "lora", target_modules=modules, fan_in_fan_out=True)
    asked = {"max_tokens": 0, "include": ["prompt_token_ids"], "prompt_logprobs": True}
    result = result_of(engine_for(tmp_path / "lora"), prompt="One, two, three, four", **asked)
    ids = result.prompt_token_ids
    table = peer(torch.tensor([ids])).logits[0].log_softmax(1)
    expected = table[range(len(ids) - 1), ids[1:]].tolist()
    assert result.prompt_logprobs[1:] == pytest.approx(expected, abs=1e-4)


def test_an_adapters_own_tokenizer_is_used_and_its_weights_are_in_the_fingerprint(tmp_path):
    folders = [base := base_in(tmp_path), tmp_path / "one", tmp_path / "other"]
    for folder in folders[1:]:
        adapt(base, folder)
    assert len({open_checkpoint(str(each)).fingerprint() for each in folders}) == 3
    assert open_checkpoint(str(folder)).folder == base
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    assert open_checkpoint(str(folder)).folder == folder


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"lora_bias": True}, "lora_bias=True"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"config": IA3Config()}, "peft_type='IA3'"),
    ],
)
def test_what_is_not_plain_lora_is_refused_by_name(tmp_path, settings, named):
    adapt(base_in(tmp_path), tmp_path / "lora", **settings)
    with pytest.raises(SetupError, match=named):
        open_checkpoint(str(tmp_path / "lora"))


def test_an_alpha_that_was_typed_as_text_is_refused(tmp_path):
    adapt(base_in(tmp_path), tmp_path / "lora")
    config = tmp_path / "lora" / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": "16"}))
    with pytest.raises(SetupError, match="alpha '16', which is no number"):
        load_model(open_checkpoint(str(tmp_path / "lora")), KernelOptions("cpu"))


def test_a_wrong_or_missing_base_is_refused(tmp_path):
    adapt(base_in(tmp_path), tmp_path / "lora")
    config = json.loads((path := tmp_path / "lora" / "adapter_config.json").read_bytes())
    shutil.rmtree(tmp_path / "base")
    for base, message in [
        (tmp_path / "base", "the base that .* names cannot be used"),
        (base_in(tmp_path / "narrow", hidden_size=32), "in the adapter, and .* in its base"),
        (base_in(tmp_path / "shallow", num_hidden_layers=1), "which its base does not have"),
    ]:
        path.write_text(json.dumps(config | {"base_model_name_or_path": str(base)}))
        with pytest.raises(SetupError, match=message):
            load_model(open_checkpoint(str(tmp_path / "lora")), KernelOptions("cpu"))
