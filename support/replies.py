"""Random models that have each family's markers, and replies as that family writes them."""

import copy
import functools
import json
from collections.abc import Callable
from typing import NamedTuple

from support.checkpoints import SMOL, random_model

VOCABULARY = 49152 + 32


def tool(name, strict=None, /, **properties):
    parameters = {"type": "object", "properties": properties, "required": [*properties]}
    function = {"name": name, "description": f"Does {name}.", "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": strict} if strict else {})}


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def hermes(calls):
    objects = (dumps({"name": name, "arguments": arguments}) for name, arguments in calls)
    return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects)


def xml(calls):
    def parameter(key, value):
        value = dumps(value) if isinstance(value, dict | list) else value
        return f"<parameter={key}>\n{value}\n</parameter>\n"

    return "\n".join(
        f"<tool_call>\n<function={name}>\n{''.join(map(parameter, given, given.values()))}"
        "</function>\n</tool_call>"
        for name, given in calls
    )


def llama(calls):
    return "; ".join(dumps({"name": name, "parameters": given}) for name, given in calls)


def mistral(calls):
    return "".join(f"[TOOL_CALLS]{name}[ARGS]{dumps(given)}" for name, given in calls)


def mistral_array(calls):
    return "[TOOL_CALLS] " + dumps([{"name": name, "arguments": given} for name, given in calls])


def granite_array(calls):
    return mistral_array(calls).replace("[TOOL_CALLS] ", "<|tool_call|>", 1)


def harmony(calls):
    [(name, given)] = calls
    header = f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
    return f"{header}{dumps(given)}<|call|>"


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(value[key])}" for key in value) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma_value, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else dumps(value)


def gemma(calls):
    return "".join(f"<|tool_call>call:{name}{gemma_value(it)}<tool_call|>" for name, it in calls)


def acting(calls):
    return "".join(f"<act>{name}{dumps(given)}</act>" for name, given in calls)


class Family(NamedTuple):
    write_calls: Callable
    hint: str  # What a real template of the family holds, by which it is known.
    added: tuple[str, ...] = ()  # Markers that are tokens,
    special: tuple[str, ...] = ()  # and those that are special ones.
    thinking: str | None = None  # With {} for the thought.
    answer: str = "{}"
    before_calls: str | None = "{}\n"  # With {} for any text that comes first.
    opening: str = "<|im_start|>assistant\n"  # How the prompt ends.
    most_calls: int = 3
    response_template: dict | None = None

    def write(self, thought, text, calls):
        """A reply, up to its EOS."""
        reply = self.thinking.format(thought) if thought is not None else ""
        if not calls:
            return reply + self.answer.format(text)
        return reply + (self.before_calls.format(text) if text else "") + self.write_calls(calls)


TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
THINK = "<think>\n{}\n</think>\n\n"
HERMES = '<think></think><tool_call>{"name": ..., "arguments": ...}'
FAMILIES = {
    "hermes": Family(hermes, HERMES, TAGS, thinking=THINK),
    "hermes spelled out": Family(hermes, HERMES, thinking=THINK),
    "xml": Family(
        xml,
        "<think></think><tool_call><function=><parameter=>",
        TAGS,
        thinking="{}\n</think>\n\n",
        before_calls="{}\n\n",
        opening="<|im_start|>assistant\n<think>\n",
    ),
    "llama": Family(
        llama,
        '<|start_header_id|>{"name": ..., "parameters": ...}',
        special=("<|python_tag|>", "<|eom_id|>"),
        before_calls="{}<|python_tag|>",
    ),
    "mistral": Family(
        mistral,
        "[THINK][/THINK][TOOL_CALLS][ARGS]",
        special=("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
        thinking="[THINK]{}[/THINK]",
        before_calls="{}",
    ),
    "mistral array": Family(mistral_array, "[TOOL_CALLS]", special=("[TOOL_CALLS]",)),
    "granite array": Family(
        granite_array, "<|start_of_role|><|tool_call|>", special=("<|tool_call|>",)
    ),
    "harmony": Family(
        harmony,
        "<|channel|>analysis<|message|>",
        special=("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|constrain|>"),
        thinking="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>{}",
        before_calls="<|channel|>commentary<|message|>{}<|end|><|start|>assistant",
        opening="<|start|>assistant",
        most_calls=1,
    ),
    "gemma": Family(
        gemma,
        '<|tool_call><|"|>',
        special=(
            *("<|tool_call>", "<tool_call|>", '<|"|>'),
            *("<|tool_response>", "<|channel>", "<channel|>"),
        ),
        thinking="<|channel>thought\n{}<channel|>",
        before_calls="{}",
    ),
    "response template": Family(
        acting,
        "",
        special=("<muse>", "</muse>"),
        thinking="<muse>{}</muse>",
        before_calls="{}",
        response_template={
            "start_anchor": "<|im_start|>assistant\n",
            "fields": {
                "thinking": {"open": "<muse>", "close_pattern": r"</muse>\s*"},
                "tool_calls": {
                    "open_pattern": r"<act>(?P<name>\w+)",
                    "close": "</act>",
                    "repeats": True,
                    "content": "json",
                    "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
                },
                "content": {"close_pattern": r"<\|im_end\|>\s*|$"},
            },
        },
    ),
}
BUILT_IN = [name for name, family in FAMILIES.items() if not family.response_template]


@functools.cache
def _base_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOL)


@functools.cache
def tokenizer_of(name):
    family, tokenizer = FAMILIES[name], copy.deepcopy(_base_tokenizer())
    tokenizer.add_tokens([*family.added])
    tokenizer.add_tokens([*family.special], special_tokens=True)
    tokenizer.response_template = family.response_template
    tokenizer.chat_template = (
        f"{{# {family.hint} #}}{{{{ tools | tojson if tools }}}}"
        "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>"
        f"{{% endfor %}}{{{{ {json.dumps(family.opening)} }}}}"
    )
    return tokenizer


def family_model(folder, name):
    random_model(vocab_size=VOCABULARY).save_pretrained(folder)
    tokenizer_of(name).save_pretrained(folder)
    return folder
