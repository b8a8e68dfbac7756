"""Text for a terminal. Ids, prompts and a model's output must not be able to command it."""

import base64
import json
import re
import sys
from collections.abc import Collection

ERROR_PREFIX = "tokenspool: error: "

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
# JSON allows these bare, but terminals obey some and `splitlines` breaks at others.
_UNRULY = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def as_base64(value: bytes) -> str:
    return base64.urlsafe_b64encode(value).decode()


_JSON = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=as_base64)


def harmless(text: str) -> str:
    """Spell out control characters, but for tabs and newlines."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return harmless(text).replace("\n", "\\n")


def json_text(value: object) -> str:
    try:
        text = _JSON.encode(value)
    except ValueError:  # A NaN in `meta`, as pandas writes them.
        lax = json.dumps(value, default=as_base64)
        return json_text(json.loads(lax, parse_constant=lambda _: None))
    if not text.isascii() or "\x7f" in text:  # Much quicker than the search.
        text = _UNRULY.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
    return text


def json_line(value: object) -> bytes:
    return json_text(value).encode() + b"\n"


def no_worker(model: str, served: Collection[str]) -> str:
    others = f" (workers serve {', '.join(map(repr, sorted(served)))})" if served else ""
    return f"warning: no worker serves {model!r}{others}; waiting for one"


def tell(message: str) -> None:
    """One line on standard error."""
    print(one_line(message), file=sys.stderr, flush=True)
