"""Text for a terminal. Ids, prompts and a model's output must not be able to command it."""

import json
import re
import sys
from collections.abc import Collection

ERROR_PREFIX = "tokenspool: error: "

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
# JSON allows these bare, but terminals obey some and `splitlines` breaks at others.
_UNRULY = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_JSON = json.JSONEncoder(ensure_ascii=False, allow_nan=False)


def harmless(text: str) -> str:
    """Spell out control characters, but for tabs and newlines."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return harmless(text).replace("\n", "\\n")


def json_line(value: object) -> bytes:
    try:
        text = _JSON.encode(value)
    except ValueError:  # A NaN in `meta`, as pandas writes them.
        return json_line(json.loads(json.dumps(value), parse_constant=lambda _: None))
    return _UNRULY.sub(lambda match: f"\\u{ord(match[0]):04x}", text).encode() + b"\n"


def no_worker(model: str, served: Collection[str]) -> str:
    others = f" (workers serve {', '.join(map(repr, sorted(served)))})" if served else ""
    return f"warning: no worker serves {model!r}{others}; waiting for one"


def tell(message: str) -> None:
    """One line on standard error."""
    print(one_line(message), file=sys.stderr, flush=True)
