"""Vectors and scores from the engine, against those of sentence-transformers."""

import json
import random

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from support import embedders
from support.driving import result_of, results_of
from support.embedders import MINILM, RERANKER, TEXTS, random_embedder, random_transformer
from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.settings import EngineSettings
from tokenspool.worker.loading import load_text_engine

PROMPTS = {"prompts": {"query": "Find this: ", "topic": "About: "}, "default_prompt_name": "topic"}


def engine_of(model, **settings):
    return load_text_engine(str(model), "m", EngineSettings(threads=1, **settings))


def embedded(engine, texts=TEXTS, **fields):
    result = result_of(engine, kind="embed", inputs=texts, truncate=True, **fields)
    assert (result.error, result.input_errors) == (None, None)
    return np.array(result.embeddings)


def scored(engine, query, documents=TEXTS):
    result = result_of(engine, kind="rerank", query=query, documents=documents, truncate=True)
    return np.array(result.scores)


@pytest.fixture(scope="module")
def minilm():
    return engine_of(MINILM)


@pytest.mark.parametrize("model", [MINILM, embedders.E5, embedders.MULTILINGUAL, embedders.MPNET])
def test_real_weights_give_the_vectors_of_sentence_transformers(model):
    engine = engine_of(model)
    assert engine.profile.backend == ("transformers" if model == embedders.MPNET else "c")
    expected = SentenceTransformer(model, device="cpu").encode(TEXTS, batch_size=1)
    np.testing.assert_allclose(embedded(engine), expected, rtol=0, atol=1e-4)


def test_a_real_reranker_gives_the_scores_of_sentence_transformers():
    engine, peer = engine_of(RERANKER), CrossEncoder(RERANKER, device="cpu")
    for query in "What boils water?", "", "a long query " * 300:
        expected = peer.predict([(query, text) for text in TEXTS], batch_size=1)
        np.testing.assert_allclose(scored(engine, query), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "modules"),
    [
        ("bert", {"pooling": "cls", "dense": [48, 24], "normalised": True}),
        ("bert", {"pooling": ("max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")}),
        ("roberta", {"include_prompt": False}),
        ("xlm-roberta", {"pooling": "cls", "normalised": True, "truncate_dim": 16}),
        ("qwen3", {"pooling": "lasttoken", "normalised": True}),
    ],
)
def test_each_family_and_module_does_as_in_sentence_transformers(tmp_path, model_type, modules):
    folder = random_embedder(tmp_path, model_type, **modules, **PROMPTS)
    engine, peer = engine_of(folder, step_tokens=64), SentenceTransformer(str(folder), device="cpu")
    assert engine.profile.backend == "c"
    for name in None, "query":
        expected = peer.encode(TEXTS, prompt_name=name, batch_size=1)
        np.testing.assert_allclose(embedded(engine, prompt_name=name), expected, rtol=0, atol=1e-4)
    alone = [embedded(engine, [text])[0] for text in TEXTS]
    assert np.array_equal(alone, embedded(engine))


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta"])
def test_a_reranker_that_names_no_activation_gives_probabilities(tmp_path, model_type):
    folder = random_transformer(tmp_path, model_type, scores=True, pad_token_id=0)
    expected = CrossEncoder(str(folder), device="cpu").predict([("tea?", text) for text in TEXTS])
    np.testing.assert_allclose(scored(engine_of(folder), "tea?"), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("settings", [{}, {"dtype": "bfloat16"}, {"quantize": "int8"}], ids=str)
def test_a_vector_has_the_same_bits_alone_and_in_any_crowd(minilm, settings):
    draw, words = random.Random(0), ["the", "kettle", "boils", "in", "Paris", "日本", "42"]
    texts = [" ".join(draw.choices(words, k=draw.choice([1, 3, 9, 20, 60]))) for _ in range(13)]
    engine = engine_of(MINILM, step_tokens=200, **settings)
    alone = {text: embedded(engine, [text])[0] for text in texts}
    crowds = [draw.sample(texts, size) for size in (13, 7, 2)]
    results = results_of(engine, *({"kind": "embed", "inputs": crowd} for crowd in crowds))
    for crowd, result in zip(crowds, results, strict=True):
        assert np.array_equal(result.embeddings, [alone[text] for text in crowd])
    cosines = (np.array([alone[text] for text in texts]) * embedded(minilm, texts)).sum(1)
    assert cosines.min() > 0.99


def test_a_text_that_is_too_long_fails_alone(minilm):
    result = result_of(minilm, kind="embed", inputs=["tea", "word " * 255, "word " * 254])
    assert [error and error.code for error in result.input_errors] == [
        None,
        "prompt_too_long",
        None,
    ]
    assert (result.input_tokens, result.embeddings[1]) == ([3, 0, 256], None)
    assert result.embeddings[0] == result_of(minilm, kind="embed", input="tea").embedding


def test_fewer_dimensions_are_normalised_again(minilm):
    start = embedded(minilm, ["tea"])[:, :64]
    expected = start / np.linalg.norm(start)
    np.testing.assert_allclose(embedded(minilm, ["tea"], dimensions=64), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("job", "code", "words"),
    [
        ({"prompt": "Hi"}, "unsupported", "embeds texts, and cannot generate"),
        ({"kind": "rerank", "query": "a", "documents": ["b"]}, "unsupported", "/v1/embeddings"),
        ({"kind": "embed", "input": "a", "max_tokens": 3}, "invalid_job", '"kind" generate'),
        ({"input": "a"}, "invalid_job", '"kind" embed'),
        ({"kind": "embed", "input": "a", "dimensions": 385}, "invalid_job", "384"),
        ({"kind": "embed", "input": "a", "prompt_name": "x"}, "invalid_job", "query, document"),
        ({"kind": "embed", "input": "a", "inputs": ["a"]}, "invalid_job", "exactly one"),
        ({"kind": "embed", "inputs": ["a"] * 2049}, "invalid_job", "2048"),
    ],
)
def test_a_job_that_cannot_run_says_why(minilm, job, code, words):
    error = result_of(minilm, **job).error
    assert (error.code, words in error.message) == (code, True), error


def test_a_reranker_with_a_chat_template_is_refused(tmp_path):
    with pytest.raises(SetupError, match="through a chat template"):
        engine_of(random_transformer(tmp_path, "qwen3", scores=True, head_dim=16))


def test_a_decoder_in_the_older_layout_of_qwen3_embedding_takes_no_chat_template(tmp_path):
    folder = random_embedder(tmp_path, "qwen3", "lasttoken")
    (folder / "sentence_bert_config.json").unlink()
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS[0])
    np.testing.assert_allclose(embedded(engine_of(folder), TEXTS[:1])[0], expected, atol=1e-4)


def test_an_unknown_module_is_refused_by_name(tmp_path):
    modules = json.loads((path := random_embedder(tmp_path) / "modules.json").read_text())
    modules.append({"idx": 2, "name": "2", "path": "2", "type": "their_code.Normalize"})
    path.write_text(json.dumps(modules))
    with pytest.raises(SetupError, match=r"their_code\.Normalize is not supported"):
        engine_of(path.parent)
