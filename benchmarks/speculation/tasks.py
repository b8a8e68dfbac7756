"""Jobs with natural endings. Random weights or `ignore_eos` make a model repeat itself."""

from benchmarks.speed.workloads import read_jobs

TASKS = ("extract", "edit", "chat")
EDIT = "Fix the spelling in this text, and change nothing else.\n\n"


def tasks(folder):
    """`extract` is the folder's own. The others are made from the questions of its `chat`."""
    questions = [job["messages"][-1]["content"] for job in read_jobs(folder, "chat")[:16]]
    misspelt = [EDIT + question.replace(" the ", " teh ") for question in questions]
    return {
        "extract": read_jobs(folder, "extract"),
        "edit": [asking(text, temperature=0) for text in misspelt],
        "chat": [asking(text, temperature=0.7, seed=seed) for seed, text in enumerate(questions)],
    }


def asking(text, **fields):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 200, **fields}
