"""Embedding and reranking over a real vLLM server, which comes only under scripts/test-vllm."""

import numpy as np
import pytest

from support.embedders import MINILM, RERANKER, TEXTS
from support.servers.real import HAS_VLLM, VllmServer
from support.stack import Stack, wait_until
from tokenspool import Client

pytestmark = pytest.mark.skipif(not HAS_VLLM, reason="needs scripts/test-vllm")


def test_vllm_gives_the_vectors_of_sentence_transformers_and_its_death_loses_no_job(tmp_path):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(MINILM, device="cpu").encode(TEXTS)
    with (
        VllmServer(tmp_path, MINILM, context=256) as server,
        Stack(tmp_path, MINILM, **server.settings) as stack,
        Client(stack.url, MINILM) as client,
    ):
        np.testing.assert_allclose(client.embed(TEXTS, truncate=True), expected, rtol=0, atol=1e-4)
        with server.paused():
            handle = client.submit({"kind": "embed", "input": TEXTS[0]})
            wait_until(lambda: handle.status() == "running")
            server.stop()
            server.start()
        np.testing.assert_allclose(handle.result().embedding, expected[0], rtol=0, atol=1e-4)


def test_vllm_gives_the_scores_of_sentence_transformers(tmp_path):
    from sentence_transformers import CrossEncoder

    query, documents = "What boils water?", [text for text in TEXTS if text]
    expected = CrossEncoder(RERANKER, device="cpu").predict([(query, text) for text in documents])
    with (
        VllmServer(tmp_path, RERANKER) as server,
        Stack(tmp_path, RERANKER, **server.settings) as stack,
        Client(stack.url, RERANKER) as client,
    ):
        scores = client.rerank(query, documents, truncate=True)
    np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-4)
