"""lm-evaluation-harness through the gateway, against its own `hf` model, on gpt2.

    python -m benchmarks.harness [--lm-eval PATH]

The harness is large, so give it an environment of its own: pip install "lm_eval[api,hf]". The tasks
are made from the LICENSE file, and need no data set. Exits with 1 if a metric differs by over 0.1%.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from support.checkpoints import GPT2
from support.gateway import Gateway

TOLERANCE = 1e-3
QUESTIONS = 40
CONTEXT_WORDS = 24

TASKS = {
    "next_word": {
        "output_type": "loglikelihood",
        "doc_to_text": "context",
        "doc_to_target": " {{word}}",
        "metrics": ["acc", "perplexity"],
    },
    "next_phrase": {
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metrics": ["acc", "acc_norm"],
    },
    "whole_text": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metrics": ["word_perplexity", "byte_perplexity", "bits_per_byte"],
    },
    "continuation": {
        "output_type": "generate_until",
        "doc_to_text": "context",
        "doc_to_target": "word",
        "generation_kwargs": {"until": [",", ".", "\n"], "max_gen_toks": 16, "do_sample": False},
        "filter_list": [
            {
                "name": "first_word",
                "filter": [{"function": "regex", "regex_pattern": "(\\S+)"}],
            }
        ],
        "metrics": ["exact_match"],
    },
}


def write_tasks(folder):
    words = (Path(__file__).parents[1] / "LICENSE").read_text().split()
    draw = random.Random(0)
    questions = []
    for place in draw.sample(range(CONTEXT_WORDS, len(words) - 3), QUESTIONS):
        starts = [place, *draw.sample(range(len(words) - 3), 3)]
        draw.shuffle(starts)
        questions.append(
            {
                "context": " ".join(words[place - CONTEXT_WORDS : place]),
                "word": words[place],
                "choices": [" ".join(words[start : start + 3]) for start in starts],
                "answer": starts.index(place),
            }
        )
    # The first takes two windows, and the second has characters of several tokens.
    texts = [{"text": each} for each in (" ".join(words), "Naïve parrots 🦜 speak 한글.")]
    for name, task in TASKS.items():
        data = folder / f"{name}.jsonl"
        rows = texts if name == "whole_text" else questions
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        config = {key: value for key, value in task.items() if key != "metrics"} | {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(data)}},
            "test_split": "test",
            "metric_list": [{"metric": metric} for metric in task["metrics"]],
        }
        (folder / f"{name}.yaml").write_text(json.dumps(config))  # JSON is YAML.


def evaluate(lm_eval, folder, model, arguments, *flags):
    """The metrics by task and name, and each task's raw answers."""
    output = folder / model
    command = [lm_eval, "--model", model, "--model_args", arguments, *flags, "--log_samples"]
    command += ["--tasks", ",".join(TASKS), "--include_path", folder, "--output_path", output]
    offline = os.environ | {"HF_DATASETS_OFFLINE": "1"}
    ended = subprocess.run(command, capture_output=True, text=True, env=offline)
    if ended.returncode:
        sys.exit(ended.stderr[-4000:])
    [report] = output.rglob("results_*.json")
    metrics = {
        (task, name.split(",")[0]): value
        for task, results in json.loads(report.read_text())["results"].items()
        for name, value in results.items()
        if name.split(",")[0] in TASKS[task]["metrics"]
    }
    answers = {}
    for task in TASKS:
        [samples] = output.rglob(f"samples_{task}_*.jsonl")
        answers[task] = [json.loads(line)["resps"] for line in samples.read_bytes().splitlines()]
    return metrics, answers


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lm-eval", default="lm_eval", help="The harness's command.")
    lm_eval = parser.parse_args().lm_eval
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tasks(folder)
        with Gateway(folder, model=GPT2, dtype="float32", threads=1) as gateway:
            arguments = f"model={GPT2},base_url={gateway.url}/v1/completions,max_length=1024"
            arguments += ",tokenizer_backend=huggingface,num_concurrent=4"
            ours, our_answers = evaluate(
                lm_eval, folder, "local-completions", arguments, "--batch_size", "8"
            )
        # The harness takes two tokens off an API model's window, and none off its own model's.
        arguments = f"pretrained={GPT2},dtype=float32,max_length=1022"
        theirs, their_answers = evaluate(lm_eval, folder, "hf", arguments, "--device", "cpu")

    print("| Task | Metric | hf | gateway | Relative difference |\n|---|---|---|---|---|")
    differences = []
    for key, expected in theirs.items():
        differences.append(abs(ours[key] - expected) / expected)
        print(f"| {' | '.join(key)} | {expected:.6g} | {ours[key]:.6g} | {differences[-1]:.1e} |")
    pairs = zip(our_answers["continuation"], their_answers["continuation"], strict=True)
    print(f"\n{sum(a == b for a, b in pairs)} of {QUESTIONS} generated texts are identical")
    sys.exit(max(differences) > TOLERANCE)


if __name__ == "__main__":
    main()
