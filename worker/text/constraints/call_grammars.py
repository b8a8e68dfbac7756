"""The grammar of a whole reply: free thinking, and then an answer or calls that are valid."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import llguidance

from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.job import Job
from tokenspool.schemas.json_schema import Schema
from tokenspool.schemas.tools import Function, Offer
from tokenspool.worker.text.constraints.gemma_notation import in_gemma_notation
from tokenspool.worker.text.constraints.grammars import (
    compilable,
    compile_grammar,
    compiling,
    grammar_of,
)
from tokenspool.worker.text.constraints.key_order import in_any_order
from tokenspool.worker.text.constraints.lark import ANY_TEXT, MAX_MEMBERS, Lark, escape, lacking
from tokenspool.worker.text.json_schemas import (
    DEFINITIONS,
    LAYOUT,
    enforceable,
    grammar_error,
    has_only_plain_references,
    resolved,
    shared_parts,
)
from tokenspool.worker.text.replies.reader import Reading
from tokenspool.worker.text.replies.syntaxes import HARMONY_FINAL, HARMONY_START, LLAMA_CALL
from tokenspool.worker.text.replies.xml_calls import parameter, unquoted

_LISTING = {"type", "properties", "required", "additionalProperties"}
_LISTING |= {"$schema", "x-guidance", *DEFINITIONS}


class Calls(NamedTuple):
    marker: str  # What starts the first,
    rest: str  # and an expression for all that follows it.


def compile_reply(
    job: Job, reading: Reading, tokens: llguidance.LLTokenizer, by_id: Mapping[str, int]
) -> llguidance.LLMatcher:
    """`by_id` are the tokens that llguidance matches only by id, never by their text."""
    constraint, offer, format = job.constraint, reading.offer, reading.format
    with compiling(constraint or "tools"):
        answer = grammar_of(job, format) if constraint else None
    with compiling("tools"):
        schemas = {name: _arguments(each, offer, format) for name, each in offer.functions.items()}
        for each, apart in _ways_to_compile(schemas):
            grammar = ReplyGrammar(Lark(by_id), reading, each, apart).text(answer)
            if not (matcher := llguidance.LLMatcher(tokens, grammar, log_level=0)).is_error():
                return matcher
    if constraint and (alone := compile_grammar(job, constraint, format, tokens)).is_error():
        return alone
    return matcher


def _ways_to_compile(schemas: dict[str, Schema]) -> Iterator[tuple[dict[str, Schema], bool]]:
    """To try in turn. Taken apart, a schema fails for an optional parameter that is impossible."""
    yield schemas, True
    yield {name: _without_impossible(root) for name, root in schemas.items()}, True
    yield schemas, False


def _without_impossible(root: Schema) -> Schema:
    def is_impossible(schema: object) -> bool:
        alone = isinstance(schema, dict) and grammar_error(schema | shared_parts(root))
        return bool(alone and alone.startswith("Unsatisfiable"))

    members = root.get("properties", {})
    return root | {"properties": {k: not is_impossible(v) and v for k, v in members.items()}}


def _arguments(function: Function, offer: Offer, format: int) -> Schema:
    """What a function's arguments must fit, as far as llguidance can enforce it."""
    if function.strict or offer.mode == "required":
        schema = function.parameters | {"type": "object"}
        if schema.get("properties") == {} and schema.keys() <= _LISTING | {"title", "description"}:
            schema = {"additionalProperties": bool(schema.get("required"))} | schema
        try:
            return compilable(schema, f'"tools": the parameters of {function.name}', format, True)
        except InvalidJob:
            if function.strict:
                raise
    return enforceable({"type": "object"}, format)


class ReplyGrammar:
    def __init__(
        self, lark: Lark, reading: Reading, schemas: dict[str, Schema], apart: bool
    ) -> None:
        """With `apart`, each parameter has a rule of its own, so that their order can be free."""
        self._lark, self._schemas, self._apart = lark, schemas, apart
        self._syntax, self._offer, self._scanner = reading.syntax, reading.offer, reading.scanner

    def text(self, answer: str | None) -> str:
        """`answer` is the grammar of the job's own constraint."""
        lark, syntax, scanner = self._lark, self._syntax, self._scanner
        is_harmony = syntax.family == "harmony"
        reply = self._harmony(answer) if is_harmony else self._answer_or_calls(answer)
        may_think = not scanner.region and any(
            each.kind == "reasoning" or each.verbatim for each in scanner.regions
        )
        is_thinking = scanner.region and (scanner.thinking or scanner.region.verbatim)
        if (thinking := syntax.thinking) and (may_think or is_thinking):
            gap = HARMONY_START if is_harmony else thinking.gap
            thought = f"{lark.until(thinking.close)} {lark.literal(gap)}"
            opened = thought if is_thinking else f"({lark.literal(thinking.open)} {thought})?"
            reply = f"{opened} ({reply})"
        return lark.grammar(reply, answer if self._offer.mode != "required" else None)

    def _answer_or_calls(self, answer: str | None) -> str:
        lark, syntax, offer = self._lark, self._syntax, self._offer
        if not offer.functions:
            return "@answer"
        marker, rest = self._calls()
        if syntax.family == "llama":
            # Its call is bare JSON. Only the tag can tell one from the start of a JSON answer.
            calls = f"{lark.literal(marker)} {rest}"
            if offer.mode == "required":
                return rest
            if answer:
                return f"@answer | {calls}"
            text = f"{ANY_TEXT} & {lacking(marker)} & ~/\\s*{LLAMA_CALL}(?s:.*)/"
            return f"{lark.terminal(text)} | {rest} | {calls}"
        if offer.mode == "required":
            return f"{lark.literal(marker)} {rest}"
        if answer:
            return f"@answer | {lark.literal(marker)} {rest}"
        markers = [marker]
        if syntax.thinking and syntax.thinking.open in lark.tokens:
            markers.append(syntax.thinking.open)
        text = lark.terminal(f"{ANY_TEXT} & {lacking(*markers)}")
        return f"{text} | {lark.until(marker, text)} {rest}"

    def _calls(self) -> Calls:
        any_function, repeated = self._any_function, self._repeated
        match self._syntax.family:
            case "hermes":
                call = any_function('\n{"name": "NAME", "arguments": ', "}\n</tool_call>")
                return Calls("<tool_call>", repeated(call, "\n<tool_call>"))
            case "xml":
                call = self._lark.rule(" | ".join(map(self._xml_call, self._schemas)))
                return Calls("<tool_call>", repeated(call, "\n<tool_call>"))
            case "gemma":
                call = any_function("call:NAME", "<tool_call|>")
                return Calls("<|tool_call>", repeated(call, "<|tool_call>"))
            case "mistral":
                return Calls("[TOOL_CALLS]", repeated(any_function("NAME[ARGS]"), "[TOOL_CALLS]"))
            case "mistral_array" | "granite_array" as family:
                call = any_function('{"name": "NAME", "arguments": ', "}")
                marker = "[TOOL_CALLS]" if family == "mistral_array" else "<|tool_call|>"
                return Calls(marker, f'" "? "[" {repeated(call, ", ")} "]"')
        assert self._syntax.family == "llama"
        return Calls("<|python_tag|>", any_function('{"name": "NAME", "parameters": ', "}"))

    def _any_function(self, before: str, after: str = "") -> str:
        """In `before`, NAME stands for the function's name."""
        lark = self._lark
        choices = " | ".join(
            f"{lark.literal(before.replace('NAME', name))} {self._json(schema)}"
            for name, schema in self._schemas.items()
        )
        return lark.rule(f"({choices}) {lark.literal(after)}")

    def _repeated(self, call: str, separator: str) -> str:
        return f"{call} ({self._lark.literal(separator)} {call})*" if self._offer.parallel else call

    def _json(self, schema: Schema) -> str:
        take_apart = in_gemma_notation if self._syntax.family == "gemma" else in_any_order
        return (self._apart and take_apart(self._lark, schema)) or self._lark.json(schema)

    def _harmony(self, answer: str | None) -> str:
        """One message, which ends the turn."""
        lark, region = self._lark, self._scanner.region
        text = "@answer" if answer else lark.terminal(ANY_TEXT)
        begun = region and region.kind == "text" and not region.verbatim
        start = lark.literal(f"<|end|>{HARMONY_START}") if begun else ""
        choices = []
        if self._offer.mode != "required":
            choices.append(text if begun else f"{lark.literal(HARMONY_FINAL)} {text}")
        for name, schema in self._schemas.items():
            header = f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
            choices.append(f"{start} {lark.literal(header)} {self._json(schema)}")
        return " | ".join(choices)

    def _xml_call(self, name: str) -> str:
        """If its parameters cannot be listed, the function holds a JSON object."""
        lark, root = self._lark, self._schemas[name]
        if self._apart and _lists_parameters(root):
            body = self._xml_parameters(root)
        else:
            body = f'{lark.json(root)} "\\n"'
        opening, closing = f"\n<function={name}>\n", "</function>\n</tool_call>"
        return f"{lark.literal(opening)} {body} {lark.literal(closing)}"

    def _xml_parameters(self, root: Schema) -> str:
        required = root.get("required", ())
        rules = {
            key: self._lark.rule(self._xml_parameter(key, root))
            for key, schema in root["properties"].items()
            if schema not in (False, {"enum": []})
        }
        if 1 < len(rules) <= MAX_MEMBERS and root["x-guidance"] == LAYOUT:
            return self._lark.unordered(rules, required, "")
        return " ".join(rule + "?" * (key not in required) for key, rule in rules.items())

    def _xml_parameter(self, name: str, root: Schema) -> str:
        lark, schema, closing = self._lark, parameter(root, name), json.dumps("\n</parameter>\n")
        opening = lark.literal(f"<parameter={name}>\n")
        if not (bare := unquoted(schema, root)):
            return f"{opening} {self._json(schema | shared_parts(root))} {closing}"
        schema, nullable = bare
        if "enum" in schema:
            value = " | ".join(f"/{escape(each)}/" if each else '""' for each in schema["enum"])
        else:
            length = f"{int(schema.get('minLength', 0))},"
            length += str(int(schema["maxLength"])) if "maxLength" in schema else ""
            value = f"/(?su:.{{{length}}})/ & {lacking('</parameter>', '</tool_call>')}"
        value += ' | "null"' if nullable else ""
        return f"{opening} {lark.terminal(f'({value}) {closing}')}"


def _lists_parameters(root: Schema) -> bool:
    names: Any = root.get("properties")
    if not isinstance(names, dict) or resolved(root, root).keys() - _LISTING:
        return False
    return (
        all(name and ">" not in name and "\n" not in name for name in names)
        and all(name in names for name in root.get("required", ()))
        and has_only_plain_references(root)
        and (bool(names) or not root.get("additionalProperties"))
    )
