"""Embedding and reranking as users reach them: three workers on one Redis, and a gateway."""

import csv
import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pyarrow as pa
import pyarrow.parquet
import pytest
import tiktoken
from langchain_openai import OpenAIEmbeddings
from sentence_transformers import CrossEncoder, SentenceTransformer

import tokenspool
from support import batches, plain
from support.checkpoints import SMOL
from support.embedders import MINILM, RERANKER, tiktoken_cache
from support.gateway import Gateway
from support.stack import ROOT, SHORT_LEASE, Stack, Worker, free_port, wait_until
from tokenspool import Client, JobFailed, SetupError

TEXTS = ["A kettle boils water.", "Paris is in France.", "日本語のテキスト 🦜"]
TOO_LONG = "word " * 300


@pytest.fixture(scope="module")
def stack(tmp_path_factory, tiny_folder):
    with (
        Stack(tmp_path_factory.mktemp("stack"), MINILM, threads=1, lease=SHORT_LEASE) as stack,
        Worker(stack.server, tiny_folder, name=SMOL, threads=1, wait=False),
        Worker(stack.server, RERANKER, threads=1),
    ):
        yield stack


@pytest.fixture(scope="module")
def client(stack):
    with Client(stack.url, MINILM) as client:
        yield client


@pytest.fixture(scope="module")
def gateway(stack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", str(tiktoken_cache(folder)))
        patch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{free_port()}")  # No download can leave.
        tiktoken.get_encoding("cl100k_base")
        gateway = Gateway(folder, redis=stack.url)
    with gateway:
        yield gateway


@pytest.fixture(scope="module")
def vectors(client):
    """Those of TEXTS, each from a job of its own."""
    vectors = [client.embed(text) for text in TEXTS]
    expected = SentenceTransformer(MINILM, device="cpu").encode(TEXTS)
    np.testing.assert_allclose(vectors, expected, rtol=0, atol=1e-4)
    return vectors


def run(stack, rows, output=None, model=MINILM, kind="embed", **options):
    options |= {"redis": stack.url, "model": model, "kind": kind, "progress": False}
    return [*tokenspool.run(rows, output, **options)]


def test_on_the_stream_a_vector_is_float32_bytes_and_nothing_else_is_there(stack, vectors):
    [chunk] = plain.follow(
        stack.redis, plain.submit(stack.redis, MINILM, {"kind": "embed", "input": TEXTS[0]})
    )
    embedding = np.array(vectors[0], "<f4").tobytes()
    assert chunk == {"embedding": embedding, "prompt_tokens": 8, "finish_reason": "stop"}


def test_the_client_embeds_many_texts_in_order_and_names_one_that_fails(client, vectors):
    assert client.embed(iter(TEXTS * 50)) == vectors * 50
    assert client.embed([]) == []
    with pytest.raises(JobFailed, match=r"input\[70\].* over this model's 256 tokens"):
        client.embed(["tea"] * 70 + [TOO_LONG])
    for bad in None, "\ud800":
        with pytest.raises(tokenspool.InvalidJob, match=r'"input"\[70\]'):
            client.embed(["tea"] * 70 + [bad])


def test_queries_leave_nothing_in_redis_whether_they_are_quick_slow_or_many(stack, vectors):
    def leftovers():
        return {key for kind in ("job", "done") for key in stack.redis.keys(f"tokenspool:{kind}:*")}

    before = leftovers()
    with Client(stack.url, MINILM) as client, ThreadPoolExecutor(6) as pool:
        with stack.worker.paused():
            slow = pool.submit(client.embed, TEXTS[0])
            wait_until(lambda: leftovers() - before)
            time.sleep(0.3)
        assert slow.result() == vectors[0]
        assert [*pool.map(client.embed, TEXTS * 6)] == vectors * 6
        assert client.embed(TEXTS[1]) == vectors[1]
        wait_until(lambda: leftovers() <= before, timeout=10)


def test_the_gateway_tells_each_models_kind(gateway):
    kinds = {each["model"]: each["kind"] for each in gateway.http.get("/queues").json()["queues"]}
    assert (kinds[MINILM], kinds[RERANKER]) == ("embed", "rerank")


def test_a_model_that_generates_says_so(client):
    with pytest.raises(JobFailed, match="generates text, and cannot embed"):
        client.embed("tea", model=SMOL)


def test_after_a_takeover_a_vector_has_the_same_bits(stack, client):
    texts = [f"{n} " + "kettles boil " * (n % 30) for n in range(128)]
    with stack.worker.paused(), Worker(stack.server, MINILM, lease=SHORT_LEASE, step_tokens=64):
        wait_until(lambda: not stack.worker.presence())
        handle = client.submit({"kind": "embed", "inputs": texts})
        wait_until(lambda: handle.status() != "queued", interval=0.001)
    assert handle.status() == "running"
    assert handle.result().embeddings == [client.embed(text) for text in texts]


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}], ids=["base64", "floats"])
def test_the_openai_package_gets_the_same_bits(gateway, vectors, form):
    answer = gateway.openai.embeddings.create(model=MINILM, input=TEXTS * 90, **form)
    assert [(each.index, each.embedding) for each in answer.data] == [*enumerate(vectors * 90)]
    one = gateway.openai.embeddings.create(model=MINILM, input=TEXTS[0], dimensions=8, **form)
    assert (len(one.data[0].embedding), one.usage.prompt_tokens, one.model) == (8, 8, MINILM)


@pytest.mark.parametrize(
    "options", [{}, {"check_embedding_ctx_length": False}], ids=["ids", "text"]
)
def test_langchain_gets_the_same_bits(gateway, vectors, options):
    theirs = OpenAIEmbeddings(model=MINILM, base_url=f"{gateway.url}/v1", api_key="x", **options)
    assert theirs.embed_documents(TEXTS) == vectors
    assert theirs.embed_query(TEXTS[1]) == vectors[1]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"input": ["tea", TOO_LONG]}, r"input\[1\].*256 tokens"),
        ({"input": []}, "1 to 2,048 texts"),
        ({"input": ["tea", 3]}, "must be text"),
        ({"input": [[101, 1037, 22421, 2**31, 102]]}, "not tokens of OpenAI's"),
        ({"input": "tea", "model": RERANKER}, "reranks documents"),
    ],
)
def test_a_bad_request_is_told_its_fault(gateway, body, words):
    with pytest.raises(openai.BadRequestError, match=words):
        gateway.openai.embeddings.create(**{"model": MINILM} | body)


def test_reranking_by_client_gateway_and_run_gives_the_cross_encoders_scores(
    stack, client, gateway
):
    asked = {"query": "Where is Paris?", "documents": TEXTS}
    scores = client.rerank(*asked.values(), model=RERANKER)
    expected = CrossEncoder(RERANKER, device="cpu").predict([(asked["query"], t) for t in TEXTS])
    np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-4)
    answer = gateway.http.post("/v1/rerank", json={"model": RERANKER, "top_n": 1, **asked}).json()
    best = {"index": 1, "relevance_score": scores[1], "document": {"text": TEXTS[1]}}
    assert answer["results"] == [best]
    assert run(stack, [asked], model=RERANKER, kind="rerank")[0]["scores"] == scores


def test_a_batch_of_embeddings_runs_by_the_api_and_as_a_file(stack, gateway, vectors, tmp_path):
    inputs = {"one": TEXTS[0], "all": TEXTS, "long": TOO_LONG}
    lines = [batches.line(id, "/v1/embeddings", MINILM, input=each) for id, each in inputs.items()]
    batch = batches.wait_for(
        gateway, batches.create(gateway, batches.jsonl(lines), "/v1/embeddings")
    )
    good, bad = batches.answers(gateway, batch)
    for answers in [*good, *bad], run(stack, lines, kind=None):
        bodies = {each["custom_id"]: each["response"]["body"] for each in answers}
        assert [each["embedding"] for each in bodies["all"]["data"]] == vectors
        assert bodies["one"]["data"][0]["embedding"] == vectors[0]
        assert bodies["long"]["error"]["code"] == "context_length_exceeded"


def test_rows_travel_together_and_a_bad_one_fails_alone(stack, client, vectors):
    rows = [{"input": text} for text in TEXTS * 50]
    rows[4:8] = {"input": TOO_LONG}, {"input": 5}, {"prompt": "Hi"}, rows[7] | {"dimensions": 2}
    before = sum(each.jobs for each in client.usage())
    results = run(stack, rows)
    assert sum(each.jobs for each in client.usage()) - before == 5
    codes = [each["error"]["code"] for each in results[4:7]]
    assert (codes, len(results[7]["embedding"])) == (["prompt_too_long", *["invalid_job"] * 2], 2)
    assert [each["embedding"] for each in results[:3] + results[9:]] == vectors * 48
    assert results[0] == {
        "id": 1,
        "finish_reason": "stop",
        "prompt_tokens": 8,
        "embedding": vectors[0],
    }


def test_tables_hold_vectors_of_float32(stack, vectors, tmp_path):
    rows = [{"text": text} for text in [*TEXTS, TOO_LONG]]
    for name in "out.parquet", "out.csv":
        run(stack, rows, tmp_path / name, template="{text}")
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert table.column_names == ["text", "embedding", "finish_reason", "prompt_tokens", "error"]
    assert table.schema.field("embedding").type == pa.list_(pa.float32(), 384)
    assert table["embedding"].to_pylist() == [*vectors, None]
    with (tmp_path / "out.csv").open() as file:
        assert [json.loads(row["embedding"] or "null") for row in csv.DictReader(file)] == [
            *vectors,
            None,
        ]


def test_a_table_takes_vectors_of_unequal_sizes_and_none_at_all(stack, tmp_path):
    tables = {
        "mixed": [{"input": TEXTS[0]}, {"input": "a", "dimensions": 1}],
        "none": [{"input": 1}],
    }
    for name, rows in tables.items():
        results = run(stack, rows, tmp_path / f"{name}.parquet")
        column = pyarrow.parquet.read_table(tmp_path / f"{name}.parquet")["embedding"]
        assert column.type == pa.list_(pa.float32())
        assert column.to_pylist() == [each.get("embedding") for each in results]


def test_a_second_run_with_truncate_embeds_only_the_rows_that_were_too_long(
    stack, client, tmp_path
):
    rows = [{"input": text} for text in [*TEXTS, TOO_LONG]]
    first = run(stack, rows, tmp_path / "out.jsonl")
    before = sum(each.prompt_tokens for each in client.usage())
    second = run(stack, rows, tmp_path / "out.jsonl", truncate=True)
    assert sum(each.prompt_tokens for each in client.usage()) - before == 256
    assert (second[:3], second[3]["prompt_tokens"]) == (first[:3], 256)


def test_a_killed_run_resumes_and_ends_as_a_whole_one_does(stack, tmp_path):
    rows = [{"id": f"r{n}", "input": f"Kettle number {n} boils."} for n in range(500)]
    (source := tmp_path / "in.jsonl").write_bytes(batches.jsonl(rows))
    output = tmp_path / "out.jsonl"
    command = [sys.executable, "-m", "tokenspool", "run", source, "-o", output, "--kind", "embed"]
    command += ["--redis", stack.url, "--model", MINILM, "--window", "128"]
    with subprocess.Popen(command) as first:
        wait_until(lambda: output.exists() and output.stat().st_size, interval=0.005)
        first.kill()
    assert first.returncode == -signal.SIGKILL
    summary = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "were in the journal" in summary
    assert [*map(json.loads, output.read_text().splitlines())] == run(stack, rows)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"chat": True}, "do not apply to --kind embed"),
        ({"max_tokens": 3}, '"max_tokens" is for a job of the "kind" generate'),
        ({"kind": None, "dimensions": 3}, "--dimensions is for --kind embed"),
        ({"kind": "embedding"}, "must be generate, embed or rerank"),
    ],
)
def test_flags_of_another_kind_are_refused_before_any_row_runs(stack, options, words):
    with pytest.raises(SetupError, match=words):
        run(stack, [{"input": "tea"}], **options)


def test_the_search_example_finds_the_passage_that_answers(stack, tmp_path):
    (tmp_path / "facts.txt").write_text("\n\n".join(TEXTS))
    command = [sys.executable, ROOT / "examples/search.py", stack.url, ".", "Where is Paris?"]
    shown = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert shown.startswith(f"From facts.txt:\n{TEXTS[1]}\n\n")
    assert shown.split("\n\n", 1)[1].strip()
