"""Index a folder of texts, search it, rerank what is found, and answer from the best passage.

Start three workers on one Redis, one for each model below, and then:

python examples/search.py redis://localhost:6379 docs "What happens when a worker dies?"

It needs numpy and pyarrow, and writes index.parquet here. A second run embeds only what is new.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet

import tokenspool

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CANDIDATES = 20

url, folder, question = sys.argv[1:]

passages = [
    {"file": str(path), "passage": paragraph.strip()}
    for path in sorted(Path(folder).rglob("*"))
    if path.suffix in (".md", ".txt")
    for paragraph in path.read_text("utf-8-sig").split("\n\n")
    if paragraph.strip()
]
embed = {"kind": "embed", "template": "{passage}", "truncate": True}
for row in tokenspool.run(passages, "index.parquet", redis=url, model=EMBEDDER, **embed):
    if "error" in row:
        sys.exit(row["error"]["message"])

index = pyarrow.parquet.read_table("index.parquet")
vectors = np.stack(index["embedding"].to_numpy())

with tokenspool.Client(url) as client:
    # This model's vectors have length 1, so a dot product is the cosine.
    likeness = vectors @ client.embed(question, model=EMBEDDER)
    found = index.take(np.argsort(-likeness)[:CANDIDATES]).to_pylist()

    texts = [each["passage"] for each in found]
    best = found[np.argmax(client.rerank(question, texts, model=RERANKER, truncate=True))]
    print(f"From {best['file']}:\n{best['passage']}\n")

    asked = f"{best['passage']}\n\nFrom the text above, answer briefly: {question}"
    job = {"messages": [{"role": "user", "content": asked}], "max_tokens": 60, "temperature": 0}
    print(client.submit(job, model=WRITER).result().text)
