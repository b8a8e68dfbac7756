"""The job files to time, and the least work that any engine must do on them."""

import json
import random
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.shapes import layer_weights
from support.checkpoints import SMOL

NAMES = ("single", "chat", "sampled", "classify", "score")
WORDS = ("the", "of", "and", "to", "in", "is", "that", "for", "it", "with", "was", "on", "by")


def add_flags(parser):
    add = parser.add_argument
    add("--jobs", type=Path, help="a folder of <workload>.jsonl files; otherwise jobs are made up")
    add("--model", default=SMOL)
    add("--every", type=int, default=1, help="take only every nth job, for a larger model")
    add("--rounds", type=int, default=3)


def load(options, names):
    """The jobs of each named workload, and those that warm a contender up."""
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    taken = {name: read_jobs(options.jobs, name)[:: options.every] for name in names}
    jobs = {name: with_ids(each, tokenizer) for name, each in taken.items()}
    return jobs, with_ids(warm_up_jobs(), tokenizer)


def read_jobs(folder, name):
    """From `folder` if it has the file; otherwise made up, at the sizes that the docs give."""
    if folder and (path := folder / f"{name}.jsonl").exists():
        return [json.loads(line) for line in path.read_text().splitlines()]
    rng = random.Random(0)

    def words(low, high):
        return " ".join(rng.choices(WORDS, k=rng.randint(low, high)))

    def chat(tokens, **fields):
        messages = [{"role": "user", "content": words(30, 90)}]
        return {"messages": messages, "max_tokens": tokens, **greedy, **fields}

    greedy, top_five = {"temperature": 0, "ignore_eos": True}, {"logprobs": True, "top_logprobs": 5}
    drawn, prefix = {"temperature": 0.8, "top_p": 0.95, **top_five}, words(418, 418)
    make = {
        "single": lambda: [chat(256)],
        "chat": lambda: [chat(rng.randint(30, 154)) for _ in range(64)],
        "sampled": lambda: [chat(rng.randint(30, 154), **drawn, seed=seed) for seed in range(64)],
        "classify": lambda: [
            {"prompt": f"{prefix} {words(40, 120)}", "max_tokens": 1, **greedy, **top_five}
            for _ in range(128)
        ],
        "score": lambda: [
            {"prompt": words(80, 232), "max_tokens": 0, "prompt_logprobs": True} for _ in range(64)
        ],
        "long": lambda: [{"prompt": words(4000, 4000), "max_tokens": 32, **greedy} for _ in "ab"],
    }
    return make[name]()


def warm_up_jobs():
    prompts = [f"{number} warm days came to the town and " * 5 for number in range(4)]
    return [{"prompt": p, "max_tokens": 8, "temperature": 0, "ignore_eos": True} for p in prompts]


def with_ids(jobs, tokenizer):
    """Peers get their prompts already tokenized, which only helps them."""

    def encode(job):
        if "prompt" in job:
            return tokenizer.encode(job["prompt"])
        return tokenizer.apply_chat_template(job["messages"], add_generation_prompt=True).input_ids

    return [job | {"ids": encode(job)} for job in jobs]


def least_work(jobs, config):
    """Floating-point operations with every shared prefix computed once, and bytes of weights read.

    The longest output sets how many times the weights must be read.
    """
    layers, mixed = config.num_hidden_layers, config.num_attention_heads * config.head_dim
    body, head = layer_weights(config), config.hidden_size * config.vocab_size
    prefixes, multiply_adds = {}, 0
    for job in jobs:
        node, ids, new = prefixes, job["ids"], job["max_tokens"]
        for position, token in enumerate(ids + [None] * (new - 1) if new else ids[:-1]):
            if token is None or token not in node:
                multiply_adds += body + 2 * layers * mixed * (position + 1) + (0 if new else head)
            node = node.setdefault(token, {})
        multiply_adds += new * head
    passes = max(1, *(job["max_tokens"] for job in jobs))
    return 2 * multiply_adds, 2 * (body + head) * passes
