"""The contenders that are Python libraries. Each runs as this script, in its own environment.

It reads a line `[jobs, interval]`, offers one job every `interval` seconds (0 for all at once), and
answers with the seconds taken and, per job, the times at which its tokens came.
"""

import json
import os
import sys
import time


def transformers(model, dtype):
    """`generate` on padded batches of 32, sorted by length: what a careful script does."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_grad_enabled(False)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")

    def run_batch(batch):
        inputs = tokenizer.pad({"input_ids": [job["ids"] for job in batch]}, return_tensors="pt")
        longest = batch[-1]
        if not longest["max_tokens"]:
            table = network(**inputs).logits[:, :-1].float().log_softmax(-1)
            table.gather(-1, inputs.input_ids[:, 1:, None])
            return
        settings = dict.fromkeys(["min_new_tokens", "max_new_tokens"], longest["max_tokens"])
        settings |= {"do_sample": False, "output_logits": "top_logprobs" in longest}
        if temperature := longest["temperature"]:
            settings |= {"do_sample": True, "temperature": temperature}
            settings |= {"top_p": longest["top_p"], "top_k": 0}
        output = network.generate(**inputs, **settings, return_dict_in_generate=True)
        for logits in output.logits or ():
            logits.log_softmax(-1).topk(longest["top_logprobs"])

    def run(jobs, interval):
        jobs = sorted(jobs, key=lambda job: (job["max_tokens"], len(job["ids"])))
        size = 32 if jobs[0]["max_tokens"] else 8
        for start in range(0, len(jobs), size):
            run_batch(jobs[start : start + size])

    return run


def vllm(model, dtype):
    from vllm import LLM, SamplingParams

    llm = LLM(model, dtype=dtype, max_model_len=4096)

    def parameters(job):  # With seeds, its CPU build crashes.
        return SamplingParams(
            max_tokens=job["max_tokens"] or 1,
            ignore_eos=True,
            temperature=job.get("temperature", 0),
            top_p=job.get("top_p", 1),
            logprobs=job.get("top_logprobs"),
            prompt_logprobs=0 if job.get("prompt_logprobs") else None,
        )

    def run(jobs, interval):
        llm.reset_prefix_cache()
        prompts = [{"prompt_token_ids": job["ids"]} for job in jobs]
        if not interval:
            llm.generate(prompts, [parameters(job) for job in jobs], use_tqdm=False)
            return None
        engine, arrivals, sent, start = llm.llm_engine, [[] for _ in jobs], 0, time.perf_counter()
        while sent < len(jobs) or engine.has_unfinished_requests():
            if sent < len(jobs) and time.perf_counter() - start >= sent * interval:
                engine.add_request(str(sent), prompts[sent], parameters(jobs[sent]))
                sent += 1
            elif not engine.has_unfinished_requests():
                time.sleep(0.001)
            else:
                for output in engine.step():
                    index = int(output.request_id)
                    new = len(output.outputs[0].token_ids) - sum(n for _, n in arrivals[index])
                    arrivals[index].append((time.perf_counter() - start - index * interval, new))
        return arrivals

    return run


def vllm_ngram(model, dtype):
    """With its n-gram drafting, for jobs that end by themselves. It keeps its prefix cache."""
    from vllm import LLM, SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    drafts = {"num_speculative_tokens": 5, "prompt_lookup_min": 2, "prompt_lookup_max": 5}
    llm = LLM(
        model,
        dtype=dtype,
        max_model_len=4096,
        speculative_config={"method": "ngram", **drafts},
        structured_outputs_config={"backend": "xgrammar", "disable_any_whitespace": True},
    )

    def generate(job):
        schema = job.get("json_schema")
        parameters = SamplingParams(
            max_tokens=job["max_tokens"],
            temperature=job["temperature"],
            structured_outputs=schema and StructuredOutputsParams(json=schema),
        )
        start = time.perf_counter()
        [answer] = llm.generate({"prompt_token_ids": job["ids"]}, parameters, use_tqdm=False)
        return [(time.perf_counter() - start, len(answer.outputs[0].token_ids))]

    return lambda jobs, interval: [*map(generate, jobs)]


def engine(model, dtype):
    """Our own engine, with no Redis, Celery or producer around it."""
    import msgpack

    from tokenspool.producer.client.wire.bulk import CHUNK_SECONDS
    from tokenspool.schemas.settings import EngineSettings
    from tokenspool.worker.handoff import Assignment
    from tokenspool.worker.loading import load_text_engine

    engine = load_text_engine(model, model, EngineSettings(device="cpu", speculate=0))

    def run(jobs, interval):
        engine.engine.core.scheduler.pool.forget_prefixes()
        for key, job in enumerate(jobs):
            payload = msgpack.packb({name: job[name] for name in job.keys() - {"id", "ids"}})
            engine.start(Assignment(str(key), payload, 0, 0, 0, None, [], CHUNK_SECONDS))
        while not engine.idle:
            assert all(chunk.finish_reason != "error" for chunk in engine.step())

    return run


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The libraries print too.
    name, *arguments = sys.argv[1:]
    known = {"transformers": transformers, "vllm": vllm, "vllm-ngram": vllm_ngram, "engine": engine}
    run = known[name](*arguments)
    for line in sys.stdin:
        start = time.perf_counter()
        arrivals = run(*json.loads(line))
        print(json.dumps([time.perf_counter() - start, arrivals]), file=answers, flush=True)
