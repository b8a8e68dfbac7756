"""A reply's chunks as a series of blocks: thinking, text and calls, in the order of their writing.

OpenAI's Responses and Anthropic's Messages both stream one block at a time. The blocks are the same
however the chunks were cut. A job with tools must include `tool_call_deltas`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tokenspool.schemas.chunk import Chunk, Result

Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """So far. That of a call is its arguments."""
        return "".join(self.pieces)


class Change(NamedTuple):
    kind: Literal["start", "delta", "stop"]
    block: Block
    text: str = ""  # What a delta adds.


class Blocks:
    def __init__(self, show_reasoning: bool = True) -> None:
        self.all: list[Block] = []
        self._show_reasoning = show_reasoning
        self._open: Block | None = None
        self._text_length = 0

    def read(self, output: Chunk | Result) -> Iterator[Change]:
        """What the next chunk changes. A whole result may stand for all of them."""
        reasoning, text = (output.reasoning or "") * self._show_reasoning, output.text
        for delta in output.tool_call_deltas or ():
            if delta.id and delta.name:
                before = (delta.text_offset or 0) - self._text_length
                yield from self._write(reasoning, text[:before])
                reasoning, text = "", text[before:]
                yield from self._start(Block("call", len(self.all), delta.id, delta.name))
            yield from self._add(delta.arguments)
            if delta.status:
                yield from self._stop(whole=delta.status == "completed")
        yield from self._write(reasoning, text)
        if output.finish_reason and self._open:
            yield from self._stop(whole=output.finish_reason == "stop")

    def _write(self, reasoning: str, text: str) -> Iterator[Change]:
        self._text_length += len(text)
        parts: dict[Kind, str] = {"reasoning": reasoning, "text": text}
        for kind, part in parts.items():
            if part and not (self._open and self._open.kind == kind):
                yield from self._start(Block(kind, len(self.all)))
            yield from self._add(part)

    def _start(self, block: Block) -> Iterator[Change]:
        yield from self._stop(whole=True)
        self.all.append(block)
        self._open = block
        yield Change("start", block)

    def _add(self, text: str) -> Iterator[Change]:
        if text and self._open:
            self._open.pieces.append(text)
            yield Change("delta", self._open, text)

    def _stop(self, whole: bool) -> Iterator[Change]:
        if block := self._open:
            block.status, self._open = "completed" if whole else "incomplete", None
            yield Change("stop", block)
