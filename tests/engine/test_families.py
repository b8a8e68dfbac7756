"""Each native family gives transformers' numbers."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import random_model
from support.families import FAMILIES, WRAPPERS, random_wrapper
from tokenspool.worker.engine.interface import Request
from tokenspool.worker.engine.native.core import EngineCore
from tokenspool.worker.engine.native.limits import choose_limits
from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.kernels.choose import KernelOptions
from tokenspool.worker.models.decoder import Decoder
from tokenspool.worker.models.families import families
from tokenspool.worker.models.files.checkpoint import open_checkpoint
from tokenspool.worker.models.load import load_model


def assert_matches(peer, folder, backend="c"):
    model = load_model(open_checkpoint(str(folder)), KernelOptions("cpu", "float32", backend))
    assert isinstance(model, Decoder)
    engine = EngineCore(model, choose_limits(model, max_jobs=4, step_tokens=23, kv_tokens=256))
    prompts = [torch.randint(3, 211, [length]).tolist() for length in (75, 3)]
    sequences = [Sequence(Request(prompt, 8, top=0, score_from=1)) for prompt in prompts]
    for sequence in sequences:
        engine.add(sequence)
    while not engine.idle:
        engine.step()
    for sequence in sequences:
        tokens = torch.tensor(sequence.tokens)
        with torch.inference_mode():
            logprobs = peer(input_ids=tokens[None]).logits[0, :-1].log_softmax(1)
        assert sequence.tokens[-8:] == logprobs[-8:].argmax(1).tolist()
        ours = [score.logprob for score in sequence.prompt_scores + sequence.scores]
        assert ours == pytest.approx(logprobs.gather(1, tokens[1:, None])[:, 0].tolist(), abs=1e-4)


@pytest.mark.parametrize("backend", ["c", "reference"])
@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_family_matches_transformers(tmp_path, model_type, backend):
    peer = random_model(model_type, vocab_size=211, **FAMILIES[model_type])
    peer.save_pretrained(tmp_path, max_shard_size="100KB")
    assert_matches(peer, tmp_path, backend)


@pytest.mark.parametrize("model_type", WRAPPERS)
def test_the_text_of_a_multimodal_checkpoint_matches_transformers(tmp_path, model_type):
    peer = random_wrapper(model_type, vocab_size=211)
    peer.save_pretrained(tmp_path)
    assert_matches(peer, tmp_path)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral", "qwen3_5_moe_text"])
def test_experts_may_be_stored_stacked(tmp_path, model_type):
    peer = random_model(model_type, vocab_size=211, **FAMILIES[model_type])
    peer.save_pretrained(tmp_path)
    assert any(".experts.1." in name for name in load_file(tmp_path / "model.safetensors"))
    save_file(peer.state_dict(), tmp_path / "model.safetensors")
    assert_matches(peer, tmp_path)


def test_every_family_and_wrapper_in_the_registry_is_tested():
    elsewhere = {"llama", "mistral", "qwen2", "qwen3"}  # In test_architectures.py.
    assert set(families()) == {*FAMILIES, *elsewhere, "qwen3_vl_text", "qwen3_vl_moe_text"}
    assert {each for family in families().values() for each in family.wrappers} == set(WRAPPERS)
