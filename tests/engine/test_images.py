"""Images give transformers' tokens, whatever else is in the batch or in the cache."""

import io
from functools import cache

import pytest
from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText

from support.adapters import adapt
from support.driving import (
    assignment,
    drain,
    engine_for,
    loaded_engine,
    result_of,
    results_of,
    unpack,
)
from support.seeing import (
    KINDS,
    Peer,
    picture,
    pixel_bomb,
    saved,
    seeing_model,
    smolvlm_with_one_tile,
    user,
)
from tokenspool.schemas.chunk import fold
from tokenspool.worker.engine.native.images import encoder
from tokenspool.worker.models.vision.tower import Tower

ASKED = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": True}
ASKED |= {"include": ["token_ids", "prompt_token_ids"]}


def chats(first, second):
    one = [user(first, "What is this?")]
    answer = {"role": "assistant", "content": "Some colours."}
    two = [user("Compare", first, "with", second)]
    return [one, two, [*one, answer, user("And this?", second)]]


def job(messages):
    return ASKED | {"messages": messages}


def assert_says_what_transformers_does(result, peer, messages):
    assert result.error is None
    prompt, tokens, logprobs = peer.greedy(messages, ASKED["max_tokens"])
    assert (result.prompt_token_ids, result.token_ids) == (prompt, tokens)
    assert result.logprobs == pytest.approx(logprobs, abs=2e-4)


def taken_over(engine, fields, tokens):
    """The rest of a job that has published `tokens`."""
    engine.core.scheduler.pool.forget_prefixes()
    engine.start(assignment("job", fields, token_ids=tokens, first_token=0.6))
    return fold("job", unpack(drain(engine)["job"]))


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    @cache
    def write(name):
        folder = tmp_path_factory.mktemp("seeing")
        return folder, seeing_model(folder, name)

    return write


@pytest.fixture(scope="module")
def engine_of(seeing):
    return cache(lambda name: loaded_engine(seeing(name)[0]))


@pytest.fixture
def engine(engine_of):
    return engine_of("qwen3_vl")


@pytest.mark.parametrize("name", KINDS)
def test_a_family_matches_transformers_alone_in_a_crowd_and_after_a_takeover(
    seeing, engine_of, name
):
    folder, peer = seeing(name)
    jobs = [*map(job, chats(picture(1), picture(2, (50, 120))))]
    engine = engine_of(name)
    alone = [result_of(engine, **each) for each in jobs]
    for each, result in zip(jobs, alone, strict=True):
        assert_says_what_transformers_does(result, peer, each["messages"])

    cramped = loaded_engine(folder, step_tokens=13, kv_tokens=512, threads=2)
    crowd = [job([user("No image.")]), job([user(picture(3), "What is this?")]), *jobs[::-1]]
    assert results_of(cramped, *crowd)[:1:-1] == alone
    rest = taken_over(cramped, jobs[2], alone[2].token_ids[:2])
    assert (rest.token_ids, rest.logprobs) == (alone[2].token_ids[2:], alone[2].logprobs[2:])


def test_smolvlm_matches_transformers_alone_in_a_crowd_and_after_a_takeover(tmp_path):
    folder = smolvlm_with_one_tile(tmp_path)
    engine, peer = loaded_engine(folder), Peer.of(folder)
    jobs = [*map(job, chats(picture(1, (300, 100)), picture(2, (64, 200))))]
    alone = [result_of(engine, **each) for each in jobs]
    for each, result in zip(jobs, alone, strict=True):
        assert_says_what_transformers_does(result, peer, each["messages"])

    engine.core.scheduler.pool.forget_prefixes()
    assert results_of(engine, job([user("No image.")]), *jobs[::-1])[:0:-1] == alone
    rest = taken_over(loaded_engine(folder, threads=2), jobs[0], alone[0].token_ids[:2])
    assert (rest.token_ids, rest.logprobs) == (alone[0].token_ids[2:], alone[0].logprobs[2:])


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
@pytest.mark.parametrize("opening", [3, 30])
def test_the_same_image_shares_its_pages_and_another_behind_the_same_tokens_does_not(
    engine_of, name, opening
):
    (engine := engine_of(name)).core.scheduler.pool.forget_prefixes()

    def run(image):
        before = engine.core.prompt_tokens
        result = result_of(engine, **job([user("so " * opening, image, "and so on " * 12)]))
        return result, len(result.prompt_token_ids) - (engine.core.prompt_tokens - before)

    (first, _), (other, shared), (again, reused) = map(run, map(picture, (1, 2, 1)))
    ids = first.prompt_token_ids
    image_begins = ids.index(max(ids, key=lambda id: ids.count(id) * (id >= 49152)))
    assert other.prompt_token_ids == ids
    assert other.logprobs != first.logprobs
    assert shared <= image_begins
    assert again == first
    assert reused >= len(ids) - 16


def test_only_images_past_the_cached_prefix_are_embedded_again_after_a_preemption(
    seeing, engine, monkeypatch
):
    monkeypatch.setattr(encoder, "CACHE_BYTES", 0)
    embed, embedded = Tower.embed, []
    monkeypatch.setattr(Tower, "embed", lambda *given: embedded.append(1) or embed(*given))
    forgetful = loaded_engine(seeing("qwen3_vl")[0], kv_tokens=128)
    opening = [user(picture(1), "and so on " * 8)]
    for messages in opening, [*opening, {"role": "assistant", "content": "a"}, user(picture(2))]:
        assert result_of(forgetful, **job(messages)).error is None
    assert len(embedded) == 2

    jobs = [job([user(picture(seed))]) | {"max_tokens": 80} for seed in range(4)]
    assert results_of(forgetful, *jobs) == results_of(engine, *jobs)
    assert forgetful.core.scheduler.preemptions > 0


def test_truncation_drops_whole_images_even_if_they_alone_are_too_many(seeing):
    engine = loaded_engine(seeing("qwen3_vl")[0], context=64)
    asked = job([user(*map(picture, range(4)), "So?")])
    assert result_of(engine, **asked).error.code == "prompt_too_long"
    assert "through an image" in result_of(engine, **asked, truncate_prompt_tokens=20).error.message
    last = result_of(engine, **job([user(picture(3), "So?")]))
    kept = result_of(engine, **asked, truncate_prompt_tokens=last.prompt_tokens - 3)
    assert kept.prompt_token_ids == last.prompt_token_ids[3:]


def test_an_adapter_reaches_the_tower_and_its_images_are_not_the_bases(seeing, tmp_path):
    folder, peer = seeing("qwen3_vl")
    modules = {"target_modules": ["qkv", "linear_fc1", "v_proj"]}
    adapted = adapt(folder, tmp_path / "lora", AutoModelForImageTextToText, **modules)
    engine = loaded_engine(folder, tmp_path / "copies", lora=[f"a={tmp_path / 'lora'}"])
    asked = job(messages := [user(picture(1), "What is this?")])
    base, own = results_of(engine, asked, asked | {"adapter": "a"})
    assert_says_what_transformers_does(base, peer, messages)
    assert_says_what_transformers_does(own, peer._replace(model=adapted), messages)


def on_white(image):
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def rotated():
    (exif := Image.Exif())[0x0112] = 6
    return saved(picture(1), "JPEG", exif=exif)


def half_clear():
    (image := picture(1)).putalpha(picture(2).convert("L"))
    return saved(image)


@pytest.mark.parametrize(
    ("file", "as_shown"),
    [
        (rotated, lambda image: image.rotate(-90, expand=True)),
        (lambda: saved(picture(1).convert("L")), ImageOps.grayscale),
        (lambda: saved(picture(1).convert("P"), "GIF"), lambda image: image),
        (lambda: saved(picture(1).convert("CMYK"), "JPEG"), lambda image: image),
        (lambda: saved(picture(1), "WEBP"), lambda image: image),
        (lambda: saved(picture(1).convert("P"), transparency=0), on_white),
        (half_clear, on_white),
        (
            lambda: saved(
                picture(1).convert("L").convert("I").point(lambda v: v * 257).convert("I;16")
            ),
            lambda _: picture(1).convert("L"),
        ),
    ],
    ids=["exif", "grey", "palette", "cmyk", "webp", "clear palette", "half clear", "16 bits"],
)
def test_an_image_is_taken_as_a_viewer_shows_it(engine, file, as_shown):
    shown = as_shown(Image.open(io.BytesIO(data := file()))).convert("RGB")
    shown.info = {}
    ours, plain = results_of(engine, job([user(data)]), job([user(shown)]))
    assert ours.error is None
    assert ours == plain


@pytest.mark.parametrize(
    ("image", "named"),
    [
        (lambda: saved(picture(1))[:-400], "is truncated"),
        (lambda: saved(picture(1), "JPEG")[:-200], "is truncated"),
        (lambda: b"<svg/>", "none of the formats"),
        (pixel_bomb, "9,000 by 9,000 pixels"),
        (lambda: saved(picture(1), "TIFF", save_all=True, append_images=[picture(2)]), "pages"),
        (lambda: saved(picture(1, (900, 2))), "shape"),
    ],
)
def test_a_bad_image_fails_its_own_job_by_name(engine, image, named):
    bad, good = results_of(engine, job([user("Look:", image())]), job([user(picture(1))]))
    assert bad.error.code == "invalid_job"
    assert named in bad.error.message
    assert good.error is None


def test_the_name_of_the_image_token_in_a_users_text_is_text(engine):
    plain, spelled = results_of(
        engine, job([user(picture(1), "so")]), job([user(picture(1), "<|image_pad|>")])
    )
    [image_id] = {id for id in plain.prompt_token_ids if plain.prompt_token_ids.count(id) > 9}
    assert spelled.prompt_token_ids.count(image_id) == plain.prompt_token_ids.count(image_id)


def test_a_model_that_takes_no_images_says_so(seeing, tiny_folder):
    asked = job([user(picture(1))])
    blind = result_of(loaded_engine(seeing("qwen3_vl")[0], no_images=True), **asked)
    assert (blind.error.code, "--no-images" in blind.error.message) == ("unsupported", True)
    assert "image" in result_of(engine_for(tiny_folder), **asked).error.message
