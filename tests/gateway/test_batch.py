"""OpenAI Batch files through `tokenspool run`."""

import json
import re
import subprocess
import sys

import pytest
from openai.types.chat import ChatCompletion
from openai.types.shared import ErrorObject

from support.gateway import strict_json
from support.stack import clean_environment
from tests.gateway.shapes import chat, check, check_completion, complete, counts
from tokenspool.producer.openai.batch_lines import is_batch_line, read_batch_line
from tokenspool.schemas.formats import FORMAT

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "seed": 1, "n": 2, "logprobs": True}
COMPLETION = {"prompt": [[5, 6], "🦜"], "seed": 1, "echo": True, "logprobs": 2, "max_tokens": 3}


def line(custom_id, url, model="gpt-4o-mini", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": model, **body}}


def run(folder, stack, lines, *flags):
    jobs, results = folder / "batch.jsonl", folder / "results.jsonl"
    jobs.write_text("".join(json.dumps(each) + "\n" for each in lines))
    command = [sys.executable, "-m", "tokenspool", "run", jobs, "-o", results, "--redis", stack.url]
    ended = subprocess.run([*command, *flags], env=clean_environment(), timeout=120)
    return ended.returncode, [strict_json(each) for each in results.read_bytes().splitlines()]


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_a_file_written_for_openai_gets_the_gateways_answers(tiny, tiny_stack, tmp_path):
    lines = [line("a", "/v1/chat/completions", **CHAT), line("b", "/v1/completions", **COMPLETION)]
    flags = "--model", "tiny", "--max-tokens", "5"
    status, answers = run(tmp_path, tiny_stack, lines, *flags)
    assert status == 0
    for answer, custom_id in zip(answers, "ab", strict=True):
        assert answer.keys() == {"id", "custom_id", "response", "error"}
        assert answer["response"].keys() == {"status_code", "request_id", "body"}
        assert (answer["custom_id"], answer["error"]) == (custom_id, None)
        assert answer["response"]["status_code"] == 200
    first, second = (answer["response"]["body"] for answer in answers)
    for body, served in [
        (check(ChatCompletion, first), chat(tiny, "tiny", **CHAT, max_tokens=5)),
        (check_completion(second), complete(tiny, "tiny", **COMPLETION)),
    ]:
        tier = {"service_tier": "flex"} if "service_tier" in served else {}
        assert body | {name: served[name] for name in ("id", "created", "usage")} == served | tier
        assert counts(body) == counts(served)
    assert run(tmp_path, tiny_stack, lines, *flags) == (0, answers)


def test_each_bad_line_gets_its_own_error_and_the_rest_run(tiny_stack, tmp_path):
    good = line("good", "/v1/completions", "tiny", prompt="Hi", max_tokens=1)
    bad = {
        "/v1/moderations": good | {"url": "/v1/moderations"},
        '"method"': good | {"method": "GET"},
        '"body"': good | {"body": None},
        '"custom_id"': good | {"custom_id": None},
        '"suffix"': good | {"body": good["body"] | {"suffix": "."}},
        "surrogate": good | {"body": good["body"] | {"prompt": "\ud83d"}},
        "2,?049": good | {"body": good["body"] | {"prompt": [[5], [5] * 2049]}},
    }
    status, [*failed, last] = run(tmp_path, tiny_stack, [*bad.values(), good])
    assert (status, last["response"]["status_code"]) == (1, 200)
    for number, (answer, cause) in enumerate(zip(failed, bad, strict=True), 1):
        assert answer["response"]["status_code"] == 400
        error = check(ErrorObject, answer["response"]["body"]["error"])
        assert error["message"] == answer["error"]["message"]
        assert re.match(f"line {number}: .*{cause}", error["message"])


def test_native_rows_are_not_taken_for_batch_lines():
    assert not is_batch_line({"prompt": "Hi", "custom_id": "a"})
    assert is_batch_line({"custom_id": "a", "body": {}})


def test_a_lines_own_constraint_replaces_the_one_given_as_a_flag():
    row = line("a", "/v1/completions", prompt="Hi", response_format={"type": "json_object"})
    [job] = read_batch_line(row, None, {"regex": "a+", "top_k": 3}, {}, FORMAT).jobs
    assert (job.regex, job.json_schema, job.top_k) == (None, {"type": "object"}, 3)
