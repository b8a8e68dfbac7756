"""Whether a result is right for its job, by transformers, where no two runs need be the same.

It feeds the prompt and the output to transformers. Each token must then be one that the job's
settings allow at its position, and each score must be transformers' own. A token that was repeated
or skipped would shift all the scores after it.
"""

import json
import re

import jsonschema
import torch
from transformers import NoBadWordsLogitsProcessor

from support import oracle

EOS = 2


def judge(model, job, result, tolerance=1e-3):
    """`result` is a fold of plain chunks, and the job must include `token_ids`."""
    assert "error" not in result, result["error"]
    tokenizer, output = oracle.tokenizer(model), result["token_ids"]
    prompt = _prompt_ids(tokenizer, job)
    assert (result["prompt_tokens"], result["completion_tokens"]) == (len(prompt), len(output))
    logits = oracle.logits(model, prompt + output)
    table = logits.log_softmax(-1)

    _check_scores(job, result, "", output, table[len(prompt) - 1 :], tolerance)
    start = slice(job.get("prompt_from", 0), None).indices(len(prompt))[0]
    rows = [None, *table][start:]
    _check_scores(job, result, "prompt_", prompt[start:], rows, tolerance)
    if "candidates" in job:
        _check_candidates(model, job, result, tolerance)
    elif not _is_steered(job):
        for count, token in enumerate(output):
            adjusted = _adjusted(job, logits[len(prompt) + count - 1], prompt, output[:count])
            adjusted = _filtered(tokenizer, job, adjusted, output[:count])
            assert _may_be_drawn(job, adjusted, token, tolerance), f"token {count} of {output}"
    _check_text(tokenizer, job, result)


def _prompt_ids(tokenizer, job):
    return _whole_prompt(tokenizer, job)[-job.get("truncate_prompt_tokens", 0) :]


def _whole_prompt(tokenizer, job):
    if "messages" not in job:
        special = job.get("add_special_tokens", True)
        return job.get("prompt_token_ids") or tokenizer.encode(
            job["prompt"], add_special_tokens=special
        )
    variables = {"tools": job.get("tools"), **job.get("chat_template_kwargs", {})}
    text = tokenizer.apply_chat_template(
        job["messages"], add_generation_prompt=True, tokenize=False, **variables
    )
    return tokenizer.encode(text, add_special_tokens=False)


def _is_steered(job):
    return job.keys() & {"json_schema", "regex", "grammar", "tool_choice", "reasoning_budget"}


def _stop_ids(job):
    return [*job.get("stop_token_ids", ()), *([] if job.get("ignore_eos") else [EOS])]


def _adjusted(job, logits, prompt, output):
    logits = logits.clone()
    for token, bias in job.get("logit_bias", {}).items():
        logits[int(token)] += bias
    seen, penalty = [*{*prompt, *output}], job.get("repetition_penalty", 1)
    logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    counts = torch.tensor(output, dtype=torch.long).bincount(minlength=len(logits))
    logits -= job.get("frequency_penalty", 0) * counts
    logits -= job.get("presence_penalty", 0) * (counts > 0)
    if len(output) < job.get("min_tokens", 0):
        logits[_stop_ids(job)] = -torch.inf
    return logits


def _filtered(tokenizer, job, logits, output):
    if allowed := job.get("allowed_token_ids"):
        logits = logits.where(
            torch.isin(torch.arange(len(logits)), torch.tensor(allowed)), -torch.inf
        )
    if words := [space + word for word in job.get("bad_words", ()) for space in ("", " ")]:
        ban = NoBadWordsLogitsProcessor(tokenizer(words, add_special_tokens=False).input_ids)
        # It skips a word that is longer than what it is given, and EOS is part of none.
        [logits] = ban(torch.tensor([[EOS, *output]]), logits[None])
    return logits


def _may_be_drawn(job, logits, token, tolerance):
    likelier = logits > logits[token] + 2 * tolerance
    if not (temperature := job.get("temperature", 1)):
        return not likelier.any()
    if top_k := job.get("top_k"):
        logits = logits.masked_fill(logits < logits.topk(top_k).values[-1] - tolerance, -torch.inf)
    chances = (logits / temperature).softmax(-1)
    is_in_nucleus = chances[likelier].sum() <= job.get("top_p", 1) + tolerance
    return is_in_nucleus and chances[token] > job.get("min_p", 0) * chances.max() * 0.99


def _check_scores(job, result, prefix, tokens, rows, tolerance):
    """Row i has the logprobs from which token i was drawn, or is None for a prompt's first."""
    asked = {*job["include"], *filter(job.get, job)}

    def entries(name):
        assert (prefix + name in result) == (prefix + name in asked), prefix + name
        if prefix + name in asked:
            for entry, token, row in zip(
                result[prefix + name], tokens, rows[: len(tokens)], strict=True
            ):
                assert (entry is None) == (row is None)
                if row is not None:
                    yield entry, token, row

    if not prefix and job.get("logprobs_mode") == "sampled":
        return
    for logprob, token, row in entries("logprobs"):
        assert abs(logprob - row[token]) <= tolerance, (logprob, row[token])
    for rank, token, row in entries("ranks"):
        fewest, most = ((row > row[token] + margin).sum() for margin in (tolerance, -tolerance))
        assert fewest < rank <= most
    for top, _, row in entries("top_logprobs"):
        best = row.topk(job[prefix + "top_logprobs"]).values
        for (id, _, logprob), expected in zip(top, best, strict=True):
            assert max(abs(logprob - row[id]), abs(logprob - expected)) <= tolerance


def _check_candidates(model, job, result, tolerance):
    tokenizer = oracle.tokenizer(model)
    prompt, ending = _prompt_ids(tokenizer, job), [EOS] * job.get("candidate_eos", False)
    after_prompt = oracle.logits(model, prompt)[-1].log_softmax(-1)
    for candidate, score in zip(job["candidates"], result["candidate_logprobs"], strict=True):
        tokens = (tokenizer.encode(candidate) if isinstance(candidate, str) else candidate) + ending
        if len(tokens) == 1:
            expected = after_prompt[tokens[0]]
        else:
            expected = sum(oracle.logprobs(model, prompt + tokens)[len(prompt) - 1 :])
        assert abs(score - expected) <= tolerance * len(tokens)


def _check_text(tokenizer, job, result):
    output, text, reason = result["token_ids"], result["text"], result["finish_reason"]
    assert not {*output[:-1]} & {*_stop_ids(job)}
    if reason == "length" and "max_tokens" in job:
        assert len(output) == job["max_tokens"]
    if not job.keys() & {"tools", "reasoning", "reasoning_budget", "reasoning_effort"}:
        whole = tokenizer.decode(output, skip_special_tokens=job.get("skip_special_tokens", True))
        for stop in job.get("stop", ()):
            before, found, _ = whole.partition(stop)
            whole = before + found * job.get("include_stop_str_in_output", False)
        assert text == whole
    if "json_schema" in job:
        assert reason == "stop"
        jsonschema.validate(json.loads(text), job["json_schema"])
    if "regex" in job:
        assert (reason, bool(re.fullmatch(job["regex"], text))) == ("stop", True), text
    if job.get("tool_choice") == "required":
        schemas = {
            tool["function"]["name"]: tool["function"]["parameters"] for tool in job["tools"]
        }
        assert (reason, bool(result["tool_calls"])) == ("stop", True)
        for call in result["tool_calls"]:
            jsonschema.validate(json.loads(call["arguments"]), schemas[call["name"]])
