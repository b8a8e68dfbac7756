"""Many adapters in one batch: PEFT's numbers, the same bits, and a bounded memory."""

import json
import random
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from support.adapters import adapt
from support.checkpoints import tiny_model
from support.driving import assignment, drain, loaded_engine, result_of, results_of, unpack
from support.families import FAMILIES
from support.quantising import write_quantised
from tokenspool.schemas.chunk import fold
from tokenspool.worker.engine.native.adapters import pool, shelf

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
RANKS = 1, 3, 8, 16, 17, 32, 64, 130
TARGETS = "all-linear", ["q_proj", "v_proj"], ["up_proj", "o_proj", "lm_head"], ["embed_tokens"]
WEIGHTS = "adapter_model.safetensors"


def job(adapter, seed=0, length=40, **more):
    prompt = random.Random(seed).choices(range(3, 211), k=length)
    asked = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": True}
    asked |= {"include": ["token_ids", "model"], "prompt_token_ids": prompt}
    return asked | {"adapter": adapter} | more


def logprobs_by(peer, fields, result):
    assert result.error is None
    tokens = torch.tensor(fields["prompt_token_ids"] + result.token_ids)
    with torch.inference_mode():
        table = peer(input_ids=tokens[None]).logits[0, :-1].log_softmax(1)
    return table.gather(1, tokens[1:, None])[-len(result.token_ids) :, 0].tolist()


def assert_matches(peer, fields, result, within=1e-4):
    assert result.logprobs == pytest.approx(logprobs_by(peer, fields, result), abs=within)


def serving(base, folder, **settings):
    (folder / "adapters").mkdir(exist_ok=True)
    return loaded_engine(base, folder / "copies", lora_dir=str(folder / "adapters"), **settings)


@pytest.fixture(scope="module")
def eight(tmp_path_factory, tiny_folder):
    """A folder with an adapter of each rank, and PEFT's model for each and for the base."""
    folder, peers = tmp_path_factory.mktemp("eight"), {}
    for rank, modules in zip(RANKS, TARGETS * 2, strict=True):
        place = folder / "adapters" / f"r{rank}"
        peers[f"r{rank}"] = adapt(tiny_folder, place, r=rank, target_modules=modules)
    return folder, peers | {None: AutoModelForCausalLM.from_pretrained(tiny_folder)}


@pytest.fixture
def own(tmp_path, tiny_folder, eight):
    """An engine whose folder starts empty. `put` copies one of the eight there."""

    def put(name, source):
        shutil.copytree(eight[0] / "adapters" / source, place / name, dirs_exist_ok=True)
        return place / name

    place = tmp_path / "adapters"
    return SimpleNamespace(engine=serving(tiny_folder, tmp_path), put=put, peers=eight[1])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"backend": "reference"},
        {"dtype": "bfloat16"},
        {"quantize": "int8", "dtype": "bfloat16"},
    ],
    ids=str,
)
def test_a_batch_of_the_base_and_eight_adapters_matches_peft_and_has_the_bits_of_each_alone(
    tiny_folder, eight, settings
):
    folder, peers = eight
    jobs = [job(name, seed, 5 + 7 * seed, max_tokens=30) for seed, name in enumerate(peers)]
    engine = serving(tiny_folder, folder, **settings)
    alone = [result_of(engine, **each) for each in jobs]
    engine.core.scheduler.pool.forget_prefixes()
    core, batches = engine.core, []
    step = core.step
    core.step = lambda: batches.append(len(core.scheduler.running)) or step()
    together = results_of(engine, *jobs)
    assert max(batches) == 9
    for fields, result in zip(jobs, together, strict=True):
        assert_matches(
            peers[fields["adapter"]], fields, result, 0.4 if "dtype" in settings else 1e-4
        )
    if "backend" not in settings:
        cramped = serving(tiny_folder, folder, step_tokens=7, kv_tokens=128, threads=2, **settings)
        assert together == alone == results_of(cramped, *jobs[::-1])[::-1]


def test_a_bf16_base_keeps_an_update_that_merging_would_round_away(tmp_path, tiny_folder):
    base = AutoModelForCausalLM.from_pretrained(tiny_folder, dtype="bfloat16")
    base.save_pretrained(shutil.copytree(tiny_folder, tmp_path / "base"))
    settings = {"target_modules": "all-linear", "r": 16, "lora_alpha": 16 * 6.5e-4}
    peer = adapt(tmp_path / "base", tmp_path / "adapters" / "small", **settings)
    layer = peer.base_model.model.model.layers[0].mlp.up_proj
    assert 2e-4 < layer.get_delta_weight("default").std() / layer.weight.std() < 3e-4

    engine = serving(tmp_path / "base", tmp_path, dtype="bfloat16")
    ids = torch.randint(3, 49152, [1, 2000])
    scored = job(None, prompt_token_ids=ids[0].tolist(), max_tokens=0, prompt_logprobs=True)
    plain, adapted = results_of(engine, scored, scored | {"adapter": "small"})
    ours = torch.tensor(adapted.prompt_logprobs[1:]) - torch.tensor(plain.prompt_logprobs[1:])

    def logprobs():
        return peer(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[:, 0].detach()

    with peer.disable_adapter():
        without = logprobs()
    effect = logprobs() - without
    # The cache's own rounding is noise of about the same size, so this is the slope of a fit.
    assert ours @ effect / (effect @ effect) == pytest.approx(1, abs=0.2)


STACKED = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "target_modules": []}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", STACKED),
        ("qwen3_moe", {"target_parameters": ["experts.down_proj"], "target_modules": ["q_proj"]}),
        ("gpt_oss", STACKED | {"r": 3}),
        ("gemma4_text", STACKED | {"target_modules": r".*\.(\w+_proj|per_layer_\w*(gate|tion))"}),
        ("gemma4_unified_text", {"target_modules": "all-linear"}),
        ("qwen3_5_text", {"target_modules": "all-linear"}),
    ],
    ids=lambda each: str(each)[:60],
)
def test_experts_and_other_families_match_peft(tmp_path, family, settings):
    base = tiny_model(tmp_path / "base", family, **FAMILIES[family])
    peer = adapt(base, tmp_path / "adapters" / "a", spread=0.05, **settings)
    engine = serving(base, tmp_path)
    alone = result_of(engine, **job("a"))
    assert_matches(peer, job("a"), alone)
    engine.core.scheduler.pool.forget_prefixes()
    plain, again, _ = results_of(engine, job(None), job("a"), job("a", seed=1))
    assert again == alone
    assert plain.logprobs != alone.logprobs


def test_an_adapter_with_a_module_for_each_expert_gives_the_merged_models_numbers(tmp_path):
    """So PEFT saved them before transformers stacked its experts."""
    base = tiny_model(tmp_path / "base", "qwen3_moe", **FAMILIES["qwen3_moe"])
    tensors, factors = load_file(base / "model.safetensors"), {}
    for name in [each for each in tensors if ".experts." in each and ".3.up_" not in each]:
        outputs, inputs = tensors[name].shape
        a, b = 0.2 * torch.randn(2, inputs), 0.2 * torch.randn(outputs, 2)
        tensors[name] += 3 * b @ a
        module = f"base_model.model.{name.removesuffix('.weight')}"
        factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    save_file(tensors, shutil.copytree(base, tmp_path / "merged") / "model.safetensors")
    (folder := tmp_path / "adapters" / "a").mkdir(parents=True)
    save_file(factors, folder / WEIGHTS)
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 6}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_matches(merged, job("a"), result_of(serving(base, tmp_path), **job("a")))


def test_two_adapters_or_versions_never_share_a_page_and_the_same_one_does(own):
    def run(name):
        before = own.engine.core.prompt_tokens
        result = result_of(own.engine, **job(name))
        return result, own.engine.core.prompt_tokens - before

    own.put("a", "r1"), own.put("b", "r3")
    runs = [*map(run, (None, "a", "b", "a"))]
    own.put("a", "r17")
    newer, computed = run("a")
    assert [count for _, count in runs[:3]] == [40, 40, 40]
    assert (runs[3][0], runs[3][1] <= 8) == (runs[1][0], True)
    assert computed == 40
    assert_matches(own.peers["r17"], job("a"), newer)
    assert newer.model.adapter.fingerprint != runs[1][0].model.adapter.fingerprint


def test_a_running_job_keeps_its_version_when_the_folder_is_overwritten(own):
    own.put("a", "r1")
    long = job("a", max_tokens=400)
    own.engine.start(assignment("old", long))
    chunks = []
    while not chunks:
        chunks += own.engine.step()
    own.put("a", "r17")
    own.engine.start(assignment("new", long))
    rest = drain(own.engine)
    assert_matches(own.peers["r1"], long, fold("old", unpack(chunks + rest["old"])))
    assert_matches(own.peers["r17"], long, fold("new", unpack(rest["new"])))


def cut_short(folder):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-100])


def with_tensors(change):
    return lambda folder: save_file(
        dict(map(change, load_file(folder / WEIGHTS).items())), folder / WEIGHTS
    )


def with_settings(**changes):
    def write(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))

    return write


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (cut_short, "damaged or cut short"),
        (lambda folder: (folder / "adapter_config.json").write_text("{"), "is not JSON"),
        (with_tensors(lambda item: (item[0], item[1] * torch.nan)), "not finite"),
        (with_tensors(lambda item: (item[0], item[1][:60, :60].clone())), "in its base"),
        (with_tensors(lambda item: (item[0].replace("s.1.", "s.7."), item[1])), "does not have"),
        (with_settings(r=5), "rank 3"),
        (with_settings(use_dora=True), "use_dora"),
        (with_settings(rank_pattern={"(": 2}), "cannot be loaded"),
    ],
)
def test_a_broken_adapter_fails_only_its_own_jobs_until_it_is_written_again(own, spoil, named):
    own.put("good", "r1")
    spoil(own.put("bad", "r3"))
    good, bad, plain = results_of(own.engine, job("good"), job("bad"), job(None))
    assert (bad.error.code, "'bad'" in bad.error.message) == ("invalid_job", True)
    assert named in bad.error.message
    assert_matches(own.peers["r1"], job("good"), good)
    assert_matches(own.peers[None], job(None), plain)
    own.put("bad", "r3")
    assert_matches(own.peers["r3"], job("bad"), result_of(own.engine, **job("bad")))


def test_an_adapter_that_replaces_a_whole_tensor_is_told_to_be_the_model(own, tiny_folder):
    adapt(tiny_folder, own.put("head", "r1"), modules_to_save=["lm_head"])
    assert "--model" in result_of(own.engine, **job("head")).error.message


def test_the_longest_unused_make_room_on_the_device_and_on_the_disk(
    tmp_path, tiny_folder, eight, monkeypatch
):
    monkeypatch.setattr(pool, "MOST_UNUSED", 2)
    monkeypatch.setattr(shelf, "MOST_COPIES", 3)
    monkeypatch.setattr(shelf, "NEWEST_COPIED", 1)
    for index in range(12):
        folder = shutil.copytree(eight[0] / "adapters" / "r17", tmp_path / "adapters" / f"a{index}")
        with_settings(lora_alpha=index + 1)(folder)
    jobs = [job(f"a{index % 12}", index) for index in range(24)]
    roomy = results_of(
        loaded_engine(tiny_folder, tmp_path / "more", lora_dir=str(folder.parent)), *jobs
    )

    room = 5 * (folder / WEIGHTS).stat().st_size
    engine, held = serving(tiny_folder, tmp_path, lora_memory=room / 2**30), []
    table, encoded = engine.core.runner.model.adapters.table, {}
    for key, fields in enumerate(jobs):
        engine.start(assignment(key, fields))
    while not engine.idle:
        for each in engine.step():
            encoded.setdefault(int(each.lease_id), []).append(each)
        held.append(sum(map(bool, table.factors.values())))
    assert [fold("job", unpack(encoded[key])) for key in range(24)] == roomy
    assert not any(each.error for each in roomy)
    assert 1 < max(held) <= 5
    assert held[-1] <= 2
    assert len([*(tmp_path / "copies").iterdir()]) <= 3 + 2


def test_an_adapter_that_is_too_large_fails_at_once(tiny_folder, eight):
    engine = serving(tiny_folder, eight[0], lora_memory=1e-3)
    large, small = results_of(engine, job("r130"), job("r3"))
    assert (large.error.code, "--lora-memory" in large.error.message) == ("out_of_memory", True)
    assert_matches(eight[1]["r3"], job("r3"), small)


@pytest.mark.parametrize("scheme", ["awq", "fp8-block"])
def test_a_quantised_checkpoint_takes_adapters(tmp_path, tiny_folder, scheme):
    base = write_quantised(tmp_path, scheme)
    for file in tiny_folder.glob("tokenizer*"):
        shutil.copy(file, base)
    peer = adapt(tmp_path / "plain", tmp_path / "adapters" / "a", target_modules="all-linear")
    assert_matches(peer, job("a"), result_of(serving(base, tmp_path), **job("a")))
