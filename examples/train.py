"""Teach a model to avoid the letter e: sample with logprobs, update a LoRA adapter, sample again.

mkdir adapters
tokenspool worker --model HuggingFaceTB/SmolLM2-135M-Instruct --lora-dir adapters
python examples/train.py redis://localhost:6379 HuggingFaceTB/SmolLM2-135M-Instruct adapters 8

The last argument is the number of rounds. It needs peft. The worker is never told of a new version:
it sees the folder change.
"""

import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tokenspool import Client, Job

SAMPLES, TOKENS = 16, 16

url, model, folder, rounds = sys.argv[1:]

base = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
policy = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
optimizer = torch.optim.Adam(policy.parameters(), lr=1e-3)

# With no filter, these logprobs are those of the distribution that the tokens are drawn from.
job = Job(
    prompt="Once upon a time,",
    adapter="policy",
    max_tokens=TOKENS,
    ignore_eos=True,
    temperature=1,
    top_k=0,
    top_p=1,
    min_p=0,
    repetition_penalty=1,
    logprobs=True,
    include=["prompt_token_ids", "token_ids", "model"],
)

with Client(url, model) as client:
    for _ in range(int(rounds)):
        policy.save_pretrained(Path(folder, "policy"))
        rollouts = client.sample(job, SAMPLES)  # All from one version of the adapter.
        rewards = torch.tensor([-float(each.text.lower().count("e")) for each in rollouts])

        ids = torch.tensor([each.prompt_token_ids + each.token_ids for each in rollouts])
        logits = policy(ids[:, :-1], logits_to_keep=TOKENS).logits
        logprobs = logits.log_softmax(2).gather(2, ids[:, -TOKENS:, None])[..., 0]
        # The worker may compute in fewer bits than the trainer. This ratio corrects for that.
        gaps = logprobs - torch.tensor([each.logprobs for each in rollouts])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        (-gaps.exp() * advantages[:, None]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

        version, gap = rollouts[0].model.adapter.fingerprint[:8], gaps.abs().max().item()
        print(f"version {version}  reward {rewards.mean():.2f}  largest gap {gap:.4f}")
