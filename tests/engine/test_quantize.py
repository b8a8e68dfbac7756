"""`--quantize`, and W8A8 checkpoints: close to transformers, with the same bits as ever."""

import copy
import signal

import pytest
import torch

from support import oracle, plain
from support.checkpoints import SMOL, random_model
from support.drafts import informed, key_of
from support.families import FAMILIES
from support.quantising import W8A8, compressed_tensors, model_for, quantise, write_quantised
from support.stack import SHORT_LEASE, Worker
from tests.cuda.requests import mixed_requests, outcomes
from tests.engine.test_family_bits import AS_ON_A_GPU, CRAMPED, ROOMY, SEVENS
from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.settings import EngineSettings
from tokenspool.worker.engine.interface import Request
from tokenspool.worker.engine.native.core import EngineCore
from tokenspool.worker.kernels.choose import KernelOptions
from tokenspool.worker.kernels.quantised import Format
from tokenspool.worker.models.files.checkpoint import open_checkpoint
from tokenspool.worker.models.load import load_model

TEXT = (
    "The lighthouse stood at the end of a long spit of sand. Every evening the keeper climbed its "
    "stairs, cleaned the glass and lit the lamp, and every morning he wrote the weather in a book."
)


def load(folder, quantize=None, **options):
    options = KernelOptions("cpu", "bfloat16", exact=True, quantize=quantize)._replace(**options)
    return load_model(open_checkpoint(str(folder)), options)


def mean_error(model, folder, ids):
    """Of a prompt's logprobs, against transformers in float32."""
    [(_, scores, _, _)] = outcomes(EngineCore(model, ROOMY), [Request(ids, 0, score_from=1)])
    ours = torch.tensor([each.logprob for each in scores])
    return (ours - torch.tensor(oracle.logprobs(folder, ids))).abs().mean()


@torch.no_grad()
def error_from_noise(folder, ids, bits):
    """The same for transformers itself, with as much noise on its matrices as so many bits leave.

    At 8 bits that counts the noise on the activations too. Models differ in how they magnify it.
    """
    torch.manual_seed(0)
    peer = copy.deepcopy(oracle.network(folder))
    for name, each in peer.named_parameters():
        if each.ndim > 1:
            share = 0.085 if bits == 4 and "layers" in name else 0.013
            each += share * each.std(-1, keepdim=True) * torch.randn_like(each)
    noisy = peer(torch.tensor([ids])).logits[0, :-1].log_softmax(1)[range(len(ids) - 1), ids[1:]]
    return (noisy - torch.tensor(oracle.logprobs(folder, ids))).abs().mean()


def assert_is_close(model, folder, ids, bits=8):
    assert 0 < mean_error(model, folder, ids) < 2 * error_from_noise(folder, ids, bits)


def assert_keeps_its_bits(model):
    def requests():
        return mixed_requests(211, seed=2, tokens=30)

    alone = [outcomes(EngineCore(model, ROOMY), [each])[0] for each in requests()]
    outputs = {key_of(each): said[0] for each, said in zip(requests(), alone, strict=True)}
    for limits, loop in (ROOMY, ()), (SEVENS, ()), (CRAMPED, AS_ON_A_GPU):
        engine = EngineCore(model, limits, *loop)
        engine.speculator = informed(outputs, 0.7, 211)
        assert outcomes(engine, requests()) == alone
    assert engine.accepted_tokens > 0
    assert not any(fault for *_, fault in alone)


@pytest.mark.parametrize("bits", [8, 4])
def test_real_weights_stay_close_to_transformers(bits):
    model = load(SMOL, f"int{bits}")
    assert_is_close(model, SMOL, oracle.tokenizer(SMOL).encode(TEXT), bits)
    assert model.head.matrix is model.embedding.matrix
    assert model.head.matrix.format is Format.INT8


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_stays_close_in_8_bits_and_keeps_its_bits_in_4(tmp_path, family):
    random_model(family, vocab_size=211, **FAMILIES[family]).save_pretrained(tmp_path)
    assert_is_close(load(tmp_path, "int8"), tmp_path, [*range(3, 160)])
    model = load(tmp_path, "int4")
    assert {each.feed_forward.down.matrix.format for each in model.layers} == {Format.LEVELS4}
    assert_keeps_its_bits(model)


def test_a_w8a8_checkpoint_runs_in_integers(tmp_path):
    model_for("w8a8").save_pretrained(tmp_path / "plain")
    folder = quantise(tmp_path / "plain", tmp_path / "w8a8", compressed_tensors(**W8A8))
    model, ids = load(folder), [*range(3, 60)]
    assert {each.feed_forward.down.matrix.format for each in model.layers} == {Format.INT8}
    assert_is_close(model, tmp_path / "plain", ids)
    assert_keeps_its_bits(model)
    unrounded = load(folder, dtype="float32", backend="reference", exact=False)
    assert mean_error(unrounded, tmp_path / "plain", ids) < 1e-5


def test_a_job_is_taken_over_with_the_same_bits_and_only_by_the_same_weights(server, tiny_folder):
    job = {"prompt": "Once", "seed": 5, "temperature": 1, "max_tokens": 600, "ignore_eos": True}
    job |= {"include": ["token_ids", "model"], "logprobs": True}
    redis, settings = server.redis, {"name": "m", "quantize": "int8", "lease": SHORT_LEASE}
    with Worker(server, tiny_folder, threads=2, **settings) as first:
        plain.wait_for_chunk(redis, id := plain.submit(redis, "m", job))
        first.process.send_signal(signal.SIGKILL)
    with Worker(server, tiny_folder, threads=1, **settings):
        said, calm = (plain.result(redis, each) for each in (id, plain.submit(redis, "m", job)))
    assert (said["token_ids"], said["logprobs"]) == (calm["token_ids"], calm["logprobs"])
    checkpoint = open_checkpoint(str(tiny_folder))
    prints = [checkpoint.fingerprint(each)[:16] for each in ("int8", "int4", None)]
    assert len({*prints}) == 3
    assert calm["model"]["fingerprint"].startswith(prints[0])


def test_what_cannot_be_quantised_is_refused_by_name(tmp_path, tiny_folder):
    random_model("phi", vocab_size=64).save_pretrained(tmp_path / "phi")
    for folder, options, message in [
        (write_quantised(tmp_path, "awq"), {}, "this one is quantised already"),
        (tmp_path / "phi", {}, "--quantize needs a model of a native family"),
        (tiny_folder, {"backend": "triton"}, "not the triton one; on a GPU, load a checkpoint"),
    ]:
        with pytest.raises(SetupError, match=message):
            load(folder, "int8", exact=False, **options)
    with pytest.raises(SetupError, match="--quantize is for our own engine"):
        EngineSettings.read({"engine": "vllm", "quantize": "int8"})
