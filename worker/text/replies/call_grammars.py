"""The grammar of a whole reply: free thinking, and then an answer or calls that are valid."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import llguidance

from tokenspool.schemas.job import Job
from tokenspool.schemas.json_schema import Schema, subschemas
from tokenspool.schemas.tools import Offer
from tokenspool.worker.text.grammars import (
    compile_grammar,
    compile_schema,
    compiling,
    constraint_field,
    grammar_of,
)
from tokenspool.worker.text.replies.lark import ANY_TEXT, Lark, escape, lacking
from tokenspool.worker.text.replies.reader import Reading
from tokenspool.worker.text.replies.scanner import Scanner
from tokenspool.worker.text.replies.syntaxes import (
    HARMONY_FINAL,
    HARMONY_START,
    LLAMA_CALL,
    Syntax,
)
from tokenspool.worker.text.replies.xml_calls import parameter, resolved, unquoted
from tokenspool.worker.text.schemas import DEFINITIONS, enforceable

_COMBINING = {"allOf", "anyOf", "oneOf", "$ref"}
_LISTING = {"type", "properties", "required", "additionalProperties", "$schema", *DEFINITIONS}


class Calls(NamedTuple):
    marker: str  # What starts the first,
    rest: str  # and an expression for all that follows it.


def compile_reply(
    job: Job, reading: Reading, tokens: llguidance.LLTokenizer, by_id: Mapping[str, int]
) -> llguidance.LLMatcher:
    """`by_id` are the tokens that llguidance matches only by id, never by their text."""
    constraint, offer = constraint_field(job), reading.offer
    with compiling(constraint or "tools"):
        answer = grammar_of(job) if constraint else None
    with compiling("tools"):
        grammar = _reply(Lark(by_id), reading.syntax, reading.scanner, offer, answer)
        matcher = llguidance.LLMatcher(tokens, grammar, log_level=0)
        if matcher.is_error():  # Compiled apart, a faulty schema is refused with its place.
            for name, schema in argument_schemas(offer).items():
                compile_schema(schema, f'"tools": the parameters of {name}', tokens)
            if constraint and (alone := compile_grammar(job, constraint, tokens)).is_error():
                return alone
    return matcher


def argument_schemas(offer: Offer) -> dict[str, Schema]:
    """What the arguments of each function must fit, as llguidance can enforce it."""
    return {
        name: _closed(enforceable(function.parameters | {"type": "object"}))
        if function.strict or offer.mode == "required"
        else {"type": "object"}
        for name, function in offer.functions.items()
    }


def _reply(lark: Lark, syntax: Syntax, scanner: Scanner, offer: Offer, answer: str | None) -> str:
    """`scanner` has read the prompt. `answer` is the grammar of the job's own constraint."""
    if syntax.family == "harmony":
        reply = _harmony(lark, scanner, offer, answer)
    else:
        reply = _answer_or_calls(lark, syntax, offer, answer)
    may_think = not scanner.region and any(each.kind == "reasoning" for each in scanner.regions)
    may_think |= not scanner.region and any(each.verbatim for each in scanner.regions)
    is_thinking = scanner.region and (scanner.thinking or scanner.region.verbatim)
    if (thinking := syntax.thinking) and (may_think or is_thinking):
        gap = HARMONY_START if syntax.family == "harmony" else thinking.gap
        thought = f"{lark.until(thinking.close)} {lark.literal(gap)}"
        opened = thought if is_thinking else f"({lark.literal(thinking.open)} {thought})?"
        reply = f"{opened} ({reply})"
    return lark.grammar(reply, answer if offer.mode != "required" else None)


def _answer_or_calls(lark: Lark, syntax: Syntax, offer: Offer, answer: str | None) -> str:
    if not offer.functions:
        return "@answer"
    marker, rest = _calls(lark, syntax, offer)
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


def _calls(lark: Lark, syntax: Syntax, offer: Offer) -> Calls:
    schemas = argument_schemas(offer)

    def any_function(before: str, after: str = "") -> str:
        """In `before`, NAME stands for the function's name."""
        return lark.rule(
            " | ".join(
                f"{lark.literal(before.replace('NAME', name))} {lark.json(schema)}"
                for name, schema in schemas.items()
            ).join("()")
            + f" {lark.literal(after)}"
        )

    def repeated(call: str, separator: str) -> str:
        return f"{call} ({lark.literal(separator)} {call})*" if offer.parallel else call

    match syntax.family:
        case "hermes":
            call = any_function('\n{"name": "NAME", "arguments": ', "}\n</tool_call>")
            return Calls("<tool_call>", repeated(call, "\n<tool_call>"))
        case "xml":
            call = lark.rule(" | ".join(_xml_call(lark, *each) for each in schemas.items()))
            return Calls("<tool_call>", repeated(call, "\n<tool_call>"))
        case "mistral":
            return Calls("[TOOL_CALLS]", repeated(any_function("NAME[ARGS]"), "[TOOL_CALLS]"))
        case "mistral_array":
            call = any_function('{"name": "NAME", "arguments": ', "}")
            return Calls("[TOOL_CALLS]", f'" "? "[" {repeated(call, ", ")} "]"')
    assert syntax.family == "llama"
    return Calls("<|python_tag|>", any_function('{"name": "NAME", "parameters": ', "}"))


def _harmony(lark: Lark, scanner: Scanner, offer: Offer, answer: str | None) -> str:
    """One message, which ends the turn."""
    text = "@answer" if answer else lark.terminal(ANY_TEXT)
    begun = scanner.region and scanner.region.kind == "text" and not scanner.region.verbatim
    start = lark.literal(f"<|end|>{HARMONY_START}") if begun else ""
    choices = []
    if offer.mode != "required":
        choices.append(text if begun else f"{lark.literal(HARMONY_FINAL)} {text}")
    for name, schema in argument_schemas(offer).items():
        header = f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
        choices.append(f"{start} {lark.literal(header)} {lark.json(schema)}")
    return " | ".join(choices)


def _xml_call(lark: Lark, name: str, root: Schema) -> str:
    """A rule for each parameter. If they cannot be listed, the function holds a JSON object."""
    if _lists_parameters(root):
        body = " ".join(
            lark.rule(_xml_parameter(lark, key, root)) + "?" * (key not in root.get("required", ()))
            for key, schema in root["properties"].items()
            if schema is not False
        )
    else:
        body = f'{lark.json(root)} "\\n"'
    opening, closing = f"\n<function={name}>\n", "</function>\n</tool_call>"
    return f"{lark.literal(opening)} {body} {lark.literal(closing)}"


def _lists_parameters(root: Schema) -> bool:
    names: Any = root.get("properties")
    if not isinstance(names, dict) or resolved(root, root).keys() - _LISTING:
        return False
    references = (str(each["$ref"]) for _, each in subschemas(root) if "$ref" in each)
    return (
        all(name and ">" not in name and "\n" not in name for name in names)
        and all(name in names for name in root.get("required", ()))
        and all(each.startswith(("#/$defs/", "#/definitions/")) for each in references)
        and (bool(names) or not root.get("additionalProperties"))
    )


def _xml_parameter(lark: Lark, name: str, root: Schema) -> str:
    schema, closing = parameter(root, name), json.dumps("\n</parameter>\n")
    opening = lark.literal(f"<parameter={name}>\n")
    if not (bare := unquoted(schema, root)):
        definitions = {group: root[group] for group in DEFINITIONS if group in root}
        return f"{opening} {lark.json(schema | definitions)} {closing}"
    schema, nullable = bare
    if "enum" in schema:
        value = " | ".join(f"/{escape(each)}/" if each else '""' for each in schema["enum"])
    else:
        length = f"{int(schema.get('minLength', 0))},"
        length += str(int(schema["maxLength"])) if "maxLength" in schema else ""
        value = f"/(?su:.{{{length}}})/ & {lacking('</parameter>', '</tool_call>')}"
    value += ' | "null"' if nullable else ""
    return f"{opening} {lark.terminal(f'({value}) {closing}')}"


def _closed(root: Schema) -> Schema:
    """A function has no use for keys that it does not name, and a model might never stop adding
    them. Where schemas are combined, each may name only some of the keys, so they stay open."""
    schemas = [each for _, each in subschemas(root)]
    if any("allOf" in each or ("properties" in each and _COMBINING & {*each}) for each in schemas):
        return root
    for each in schemas:
        match {"required": [], **each}:
            case {"properties": dict(names), "required": list(required)} if names or each is root:
                is_open = {"patternProperties", "minProperties"} & {*each}
                if not is_open and all(isinstance(key, str) and key in names for key in required):
                    each.setdefault("additionalProperties", False)
    return root
