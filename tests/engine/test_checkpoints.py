"""All that is in a checkpoint is used as transformers uses it, is harmless, or is refused."""

import base64
import dataclasses
import io
import json
from pathlib import Path

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, LlamaConfig

from support import oracle
from support.checkpoints import random_model
from support.driving import engine_for, result_of
from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.settings import EngineSettings
from tokenspool.worker.engine.interface import Request
from tokenspool.worker.engine.native.core import EngineCore
from tokenspool.worker.engine.native.limits import choose_limits
from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.kernels.choose import KernelOptions
from tokenspool.worker.loading import load_text_engine
from tokenspool.worker.models.families import families, family_of
from tokenspool.worker.models.files.checkpoint import open_checkpoint
from tokenspool.worker.models.load import load_model

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def saved(folder, change=dict, model_type="llama", **settings):
    """`change` takes the tensors by name, and returns those to write."""
    random_model(model_type, **{"vocab_size": 211} | settings).save_pretrained(folder)
    file = folder / "model.safetensors"
    save_file(change(load_file(file)), file, {"format": "pt"})
    return str(folder)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def loaded_as_by_transformers(folder, length=20):
    model = load_model(open_checkpoint(folder), KernelOptions("cpu", "float32"))
    engine = EngineCore(model, choose_limits(model, kv_tokens=512))
    sequence = Sequence(Request([3 + index * 37 % 200 for index in range(length)], 1, score_from=1))
    engine.add(sequence)
    while not engine.idle:
        engine.step()
    expected = oracle.logprobs(folder, sequence.request.prompt)
    assert [each.logprob for each in sequence.prompt_scores] == pytest.approx(expected, abs=1e-4)
    return model


TIED = {
    "another head": (lambda t: t | {HEAD: t[EMBEDDING].flip(0)}, False),
    "an equal head": (lambda t: t | {HEAD: t[EMBEDDING].clone()}, True),
    "only the head": (lambda t: {HEAD if k == EMBEDDING else k: v for k, v in t.items()}, True),
    "no prefix": (lambda t: {k.removeprefix("model."): v for k, v in t.items()}, True),
    "harmless extras": (
        lambda t: (
            t
            | {
                "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8),
                "v_head.summary.weight": torch.ones(1, 64),
            }
        ),
        True,
    ),
}


@pytest.mark.parametrize("case", TIED)
def test_a_checkpoint_that_says_it_is_tied_matches_transformers(tmp_path, case):
    change, shared = TIED[case]
    model = loaded_as_by_transformers(saved(tmp_path, change, tie_word_embeddings=True))
    assert (model.head.matrix is model.embedding.matrix) == shared


@pytest.mark.parametrize(
    ("model_type", "name", "size"),
    [
        ("llama", "lm_head.bias", 211),
        ("llama", "model.layers.0.self_attn.q_norm.weight", 16),
        ("llama", "model.layers.0.self_attn.o_proj.bias", 64),
        ("qwen2", "model.layers.2.input_layernorm.weight", 64),
        ("phi", "model.layers.0.mlp.fc1.weight_scale", 1),
    ],
)
def test_a_tensor_that_the_model_has_no_place_for_is_refused(tmp_path, model_type, name, size):
    folder = saved(tmp_path, lambda tensors: tensors | {name: torch.ones(size)}, model_type)
    with pytest.raises(SetupError, match=f"no place for the tensor {name};"):
        load_model(open_checkpoint(folder), KernelOptions("cpu"))


def test_quantised_weights_that_the_configuration_does_not_own_to_are_refused(tmp_path):
    folder = saved(tmp_path, lambda t: t | {HEAD: t[HEAD].to(torch.float8_e4m3fn)})
    with pytest.raises(SetupError, match=f"{HEAD} is quantised"):
        load_model(open_checkpoint(folder), KernelOptions("cpu"))


def test_an_adapter_beside_the_weights_is_not_ignored(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(SetupError, match="has an adapter"):
        open_checkpoint(saved(tmp_path))


@pytest.mark.parametrize("named", [None, "other.safetensors"])
def test_the_weights_come_from_the_file_that_transformers_takes(tmp_path, named):
    folder = saved(tmp_path)
    stale = {"weight_map": {HEAD: "model-00001-of-00002.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(stale))
    if named:
        tensors = load_file(tmp_path / "model.safetensors")
        save_file(tensors | {HEAD: -tensors[HEAD]}, tmp_path / named, {"format": "pt"})
        edit_json(tmp_path / "config.json", transformers_weights=named)
    loaded_as_by_transformers(folder)


def test_yarn_as_qwens_model_cards_add_it_gives_four_times_the_context(tmp_path):
    folder = saved(tmp_path, model_type="qwen2", max_position_embeddings=64)
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_scaling=yarn)
    assert loaded_as_by_transformers(folder, length=255).context == 256


def test_a_setting_that_transformers_gains_is_left_to_transformers():
    @dataclasses.dataclass(kw_only=True)
    class LaterConfig(LlamaConfig):
        logit_scale: float = 1.0

    config = LlamaConfig()
    config.__class__, config.logit_scale = LaterConfig, 1.0
    assert family_of(config)
    config.logit_scale = 0.5
    assert not family_of(config)
    usual = set(families()) - {"granitemoehybrid"}  # By default, its layers are Mamba's.
    assert [each for each in usual if not family_of(AutoConfig.for_model(each))] == []


def test_a_model_with_only_a_sentencepiece_file_is_tokenized_as_sentencepiece_does(tmp_path):
    lines, file = (Path(__file__).parents[2] / "LICENSE").read_text().splitlines(), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=file,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(file.getvalue())
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    job = {"prompt": "the License 🦜", "regex": " ok 🦜", "include": ["prompt_token_ids"]}
    result = result_of(engine_for(saved(tmp_path, vocab_size=400)), **job)
    expected = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    assert (result.prompt_token_ids, result.text) == (expected.encode(job["prompt"]), " ok 🦜")


def test_a_tekken_file_loads_with_its_bos_even_beside_mistral_common(tmp_path, monkeypatch):
    pieces = [*(bytes([byte]) for byte in range(256)), b"Hi"]
    tekken = {
        "config": {"pattern": r"\w+|.", "default_vocab_size": 260, "default_num_special_tokens": 3},
        "vocab": [{"token_bytes": base64.b64encode(each).decode()} for each in pieces],
        "special_tokens": [
            {"rank": rank, "token_str": name} for rank, name in enumerate(["<unk>", "<s>", "</s>"])
        ],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    installed = "transformers.integrations.mistral.tokenizer.is_mistral_common_available"
    monkeypatch.setattr(installed, lambda: True)
    engine = engine_for(saved(tmp_path, model_type="mistral", vocab_size=260))
    result = result_of(engine, prompt="Hi!", regex="Hi", include=["prompt_token_ids"])
    assert (result.prompt_token_ids, result.text) == ([1, 259, 3 + ord("!")], "Hi")


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
def test_a_model_with_no_tokenizer_is_refused(tmp_path, model_type):
    with pytest.raises(SetupError, match="has no tokenizer"):
        load_text_engine(saved(tmp_path, model_type=model_type), "model", EngineSettings())


@pytest.mark.parametrize("model_type", ["olmo2", "phi", "gpt2"])
def test_a_sliding_window_that_the_model_does_not_have_is_ignored(tmp_path, model_type):
    folder = saved(tmp_path, model_type=model_type)
    edit_json(tmp_path / "config.json", sliding_window=4)
    loaded_as_by_transformers(folder)


def test_the_eos_ids_at_the_top_of_a_multimodal_configuration_count(tmp_path):
    config = {"model_type": "gemma3", "eos_token_id": [1, 106], "text_config": {"eos_token_id": 1}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    assert open_checkpoint(str(tmp_path)).eos_ids == [1, 106]
