"""Presence and frequency penalties, when a job's output is spread over several completions.

They should count the output and not the prompt. But the output so far is part of a later
completion's prompt, which vLLM does not count, and llama.cpp counts the job's own prompt too. A
`logit_bias` makes up the difference.
"""

from collections import Counter

from tokenspool.worker.engine.interface import Sampling


def corrected(
    sampling: Sampling, prompt: list[int], output: list[int], penalises_prompt: bool
) -> tuple[Sampling, set[int]]:
    """The sampling settings for a completion that goes on after `prompt` and `output`.

    Also returns the tokens after which that completion has to end. Once one of them is sampled, the
    server and we agree that it is present, so the bias that made up for presence is wrong.
    """
    if not (sampling.presence_penalty or sampling.frequency_penalty):
        return sampling, set()
    right = Counter(output)
    counted = Counter(prompt + output) if penalises_prompt else Counter[int]()
    biases = dict(sampling.logit_bias)
    for token in right | counted:
        excess = sampling.frequency_penalty * (counted[token] - right[token])
        excess += sampling.presence_penalty * ((token in counted) - (token in right))
        # Servers add biases before the repetition penalty, which divides a positive logit.
        if excess:
            biases[token] = biases.get(token, 0) + excess * sampling.repetition_penalty
    stale_after = right.keys() ^ counted.keys() if sampling.presence_penalty else set()
    return sampling._replace(logit_bias=biases), stale_after
