"""How each family of models writes thinking and calls, and which family a chat template is of."""

from typing import Literal, NamedTuple

import regex

from tokenspool.schemas.tools import FUNCTION_NAME
from tokenspool.worker.text.replies.calls import InJsonString, read_arguments, read_named
from tokenspool.worker.text.replies.gemma_calls import QUOTE, InGemmaString, read_gemma
from tokenspool.worker.text.replies.scanner import Region
from tokenspool.worker.text.replies.xml_calls import InValue, read_xml

Family = Literal[
    "hermes", "xml", "llama", "mistral", "mistral_array", "granite_array", "harmony", "gemma"
]

# Whitespace before a marker goes with it. It is held back until that is known, so it has a bound.
SPACE = r"\s{0,8}"
LLAMA_CALL = r'\{\s{0,32}"(?:name|type)"'


class Thinking(NamedTuple):
    open: str
    close: str
    gap: str = ""  # What the model writes between `close` and its answer.

    @property
    def region(self) -> Region:
        open, close = (regex.compile(SPACE + regex.escape(each)) for each in self[:2])
        return Region("reasoning", open, close, leading=True)


class Syntax(NamedTuple):
    regions: tuple[Region, ...] = ()
    family: Family | None = None  # Which grammar enforces its calls, if any does.
    thinking: Thinking | None = None  # The markers as text, which grammars and budgets need.
    anchor: regex.Pattern[str] | None = None  # In a prompt, the last one starts the reply.
    endings: tuple[str, ...] = ()  # Tokens that end a turn with a call, though they are not EOS.

    def has(self, kind: str) -> bool:
        return any(each.kind == kind for each in self.regions)


TAGS = (Thinking("<think>", "</think>", "\n\n"), Thinking("[THINK]", "[/THINK]"))

_HERMES = Region(
    "call",
    regex.compile(SPACE + "<tool_call>"),
    regex.compile("</tool_call>"),
    ends_with_turn=True,
    in_thinking=True,
    quoted=InJsonString(),
)
_TAGGED_XML = _HERMES._replace(read=read_xml, quoted=InValue())
# Qwen3-Coder often leaves out the outer tags, or only the first of them.
_BARE_XML = _TAGGED_XML._replace(
    open=regex.compile(SPACE + "(?=<function=)"),
    close=regex.compile(r"</tool_call>|(?<=</function>)(?=\s{0,8}+(?:[^<]|<[^/]))"),
    in_thinking=False,
)
# Its template names the special token, and the smaller models spell out the other.
_GRANITE = _HERMES._replace(open=regex.compile(SPACE + r"(?:<\|tool_call\|>|<tool_call>)"))
_MISTRAL = Region(
    "call",
    regex.compile(SPACE + r"\[TOOL_CALLS\]"),
    regex.compile(r"(?=\[TOOL_CALLS\])"),
    ends_with_turn=True,
    quoted=InJsonString(),
)
_LLAMA = (
    Region("call", regex.compile(SPACE + r"<\|python_tag\|>"), ends_with_turn=True),
    Region("call", regex.compile(f"{SPACE}(?={LLAMA_CALL})"), ends_with_turn=True, leading=True),
)

_GEMMA_THINKING = Thinking("<|channel>thought\n", "<channel|>")
_GEMMA = Syntax(
    (
        _GEMMA_THINKING.region,
        Region(
            "call",
            regex.compile(SPACE + r"<\|tool_call>"),
            regex.compile(r"<tool_call\|>"),
            in_thinking=True,
            read=read_gemma,
            quoted=InGemmaString(),
        ),
    ),
    "gemma",
    _GEMMA_THINKING,
    endings=("<|tool_response>",),
)

# Harmony's reply is a series of messages, each with a header. The prompt starts the first header.
# The model sometimes names two channels in one header, and then the last one counts.
_START, _CHANNEL = r"(?:<\|start\|>assistant)?", r"<\|channel\|>"
_ANY_CHANNEL = f"(?: ?{_CHANNEL}[a-z]{{1,10}})"
_TO = rf" ?to=functions\.(?P<name>{FUNCTION_NAME}) ?"
_MESSAGE = r" ?(?:(?:<\|constrain\|>)? ?(?:json|JSON|code))?<\|message\|>"
_END = regex.compile(r"<\|end\|>")
HARMONY_START, HARMONY_FINAL = "<|start|>assistant", "<|channel|>final<|message|>"


def _header(channel: str) -> regex.Pattern[str]:
    return regex.compile(f"{_START}(?:{_CHANNEL}[a-z]{{1,10}} ?)?{_CHANNEL}{channel}{_MESSAGE}")


_HARMONY = Syntax(
    (
        Region("reasoning", _header("analysis"), _END),
        Region("text", _header("(?:final|commentary)"), _END),
        Region(
            "call",
            regex.compile(
                f"{_START}(?:{_TO}{_ANY_CHANNEL}{{1,2}}"
                f"|(?={_CHANNEL}){_ANY_CHANNEL}{{1,2}}{_TO}{_ANY_CHANNEL}?){_MESSAGE}"
            ),
            regex.compile(r"<\|call\|>|<\|end\|>"),
            ends_with_turn=True,
            read=read_arguments,
        ),
    ),
    "harmony",
    Thinking("<|channel|>analysis<|message|>", "<|end|>"),
    regex.compile(regex.escape(HARMONY_START)),
    ("<|call|>",),
)


def tags_in(chat_template: str) -> Thinking | None:
    return next((t for t in TAGS if t.open in chat_template or t.close in chat_template), None)


def built_in_syntax(chat_template: str) -> Syntax:
    """A template shows how its model writes, since it has to write earlier turns that way."""
    if "<|channel|>analysis<|message|>" in chat_template:
        return _HARMONY
    if "<|tool_call>" in chat_template and QUOTE in chat_template:
        return _GEMMA
    syntax = _call_syntax(chat_template)
    if thinking := tags_in(chat_template):
        return syntax._replace(regions=(thinking.region, *syntax.regions), thinking=thinking)
    return syntax


def _call_syntax(template: str) -> Syntax:
    if "[TOOL_CALLS]" in template:
        if "[ARGS]" in template:
            return Syntax((_MISTRAL._replace(read=read_named),), "mistral")
        return Syntax((_MISTRAL,), "mistral_array")
    if "<tool_call>" in template:
        if "<function=" in template and "<parameter=" in template:
            return Syntax((_TAGGED_XML, _BARE_XML), "xml")
        if regex.search(r'"arguments\\?":', template) and "<arg_key>" not in template:
            return Syntax((_HERMES,), "hermes")
    if "<|tool_call|>" in template and "<|start_of_role|>" in template:
        return Syntax((_GRANITE,), "granite_array")
    if "<|start_header_id|>" in template and '"parameters":' in template:
        return Syntax(_LLAMA, "llama", endings=("<|eom_id|>",))
    return Syntax()
