"""Two stages: extract an order from each message in a CSV, then choose the team that fills it.

python examples/pipeline.py redis://localhost:6379 HuggingFaceTB/SmolLM2-135M-Instruct

It writes orders.parquet and routed.parquet here. If it is interrupted, run it again.
"""

import sys
from pathlib import Path

from pydantic import BaseModel, Field

import tokenspool

EXTRACT = """\
Message: We are out of socks, so send 8 of them.
Order: {{"product": "socks", "quantity": 8}}

Message: Can I have 4 kettles, please?
Order: {{"product": "kettles", "quantity": 4}}

Message: {message}
Order: """

CLASSIFY = """\
socks: clothing
kettles: kitchen
plates: kitchen
hats: clothing
{parsed.product}: """


class Order(BaseModel):
    product: str = Field(max_length=40)
    quantity: int = Field(ge=1, le=1000)


url, model = sys.argv[1:]
fleet = {"redis": url, "model": model}

messages = Path(__file__).with_name("orders.csv")
extract = {"template": EXTRACT, "json_schema": Order, "temperature": 0, "max_tokens": 64}
for row in tokenspool.run(messages, "orders.parquet", **extract, **fleet):
    print(row["meta"]["customer"], row.get("parsed") or row["error"]["message"])

classify = {"template": CLASSIFY, "candidates": ["kitchen", "clothing"], "prefix": "team_"}
for row in tokenspool.run("orders.parquet", "routed.parquet", **classify, **fleet):
    print(row["meta"]["customer"], row.get("candidate_probs") or row["error"]["message"])
