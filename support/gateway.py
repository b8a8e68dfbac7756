"""A real `tokenspool serve` process, and strict readers of what it sends."""

import functools
import json
import re
import sys

import httpx
import openai

from support.stack import Program

SERVE = (sys.executable, "-m", "tokenspool", "serve")


class Gateway(Program):
    def __init__(self, folder, port=0, command=SERVE, **settings):
        super().__init__(folder, command, {"port": port, **settings})
        address = self.wait_until(lambda: re.search(r"serving on http://.*:(\d+)\n", self.log()))
        self.port = int(address[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    @functools.cached_property
    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key="unused", max_retries=0)

    def __exit__(self, *_):
        self.stop()
        self.http.close()
        self.openai.close()
        assert "Traceback" not in self.log(), self.log()


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def events(response):
    """Each server-sent event that has data, as its id and its data."""
    fields = {}
    for line in response.iter_lines():
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        else:
            if "data" in fields:
                yield fields.get("id"), strict_json(fields["data"])
            fields = {}
