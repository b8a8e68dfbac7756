"""A reply's tokens as its parts: thinking, text and calls.

It reads one token at a time and nothing else, so whoever feeds it the same tokens gets the same
parts. All its state is immutable, so `copy.copy` gives one that can go its own way.
"""

import codecs
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal, NamedTuple, Protocol, Self

from regex import Match, Pattern

from tokenspool.worker.text.pieces import Pieces
from tokenspool.worker.text.replies.calls import Call, Functions, Groups, read_objects


class Quoting(Protocol):
    """Follows a call's text, a part at a time, so that no part is read twice."""

    @property
    def inside(self) -> bool:
        """Whether a closing marker here would be inside one of the call's values."""

    def after(self, text: str) -> Self: ...


class Region(NamedTuple):
    """A stretch of a reply between two markers. What is in no region is text."""

    kind: Literal["reasoning", "text", "call", "markup"]  # Markup is a lone marker, to leave out.
    open: Pattern[str]
    close: Pattern[str] | None = None
    ends_with_turn: bool = False  # The end of the turn closes it too.
    leading: bool = False  # It can open only once, and before any text.
    open_may_grow: bool = False  # More text could lengthen a match, as of a name.
    in_thinking: bool = False  # The model may write this call before it closes its thinking.
    verbatim: bool = False  # Its markers are part of the text.
    read: Callable[[Groups, str, Functions], list[Call]] = read_objects
    quoted: Quoting | None = None  # At the start of a call.


class Part(NamedTuple):
    kind: Literal["reasoning", "text", "call", "marker"]
    text: str = ""
    special: bool = False  # The text is the name of one special token.
    calls: Sequence[Call] = ()
    opens: Region | None = None  # In thinking: the text is this region's opening marker.
    failed_call: bool = False  # The text is all of a call that was cut off or is malformed.


class OpenCall(NamedTuple):
    """A call that is still being written."""

    region: Region
    groups: Groups
    text: str  # From its opening marker on.
    body: int  # Where that marker ends.


class Scanner:
    def __init__(
        self,
        regions: Sequence[Region],
        functions: Functions,
        pieces: Pieces,
        endings: Collection[int],
    ) -> None:
        """`endings` are the tokens that end a turn."""
        self.regions = tuple(regions)  # Those that can still open.
        self.region: Region | None = None
        self.reasoning_tokens = 0  # Between the markers.
        self._functions, self._pieces, self._endings = functions, pieces, endings
        self._unfinished = b""  # The first bytes of a character.
        self._text = ""  # What is in no part yet: a call so far, or what may become a marker.
        self._specials: tuple[tuple[int, int], ...] = ()  # Where special tokens are in `_text`,
        self._counted: tuple[int, ...] = ()  # and where those counted as reasoning start.
        self._groups: Groups = {}
        self._body = self._searched = 0  # Where a call's body starts, and where it may yet close.
        self._quoting: Quoting | None = None  # After the call's text up to `_followed`.
        self._followed = 0

    @property
    def thinking(self) -> bool:
        return self.region is not None and self.region.kind == "reasoning"

    @property
    def settled(self) -> bool:
        """Whether no character, marker or call is under way."""
        return not (self._text or self._unfinished)

    @property
    def open_call(self) -> OpenCall | None:
        if self.region and self.region.kind == "call":
            return OpenCall(self.region, self._groups, self._text, self._body)
        return None

    def prime(self, opening: str) -> None:
        """Take what the prompt has already written of the reply."""
        self._text = opening
        self._specials = tuple(each.span() for each in self._pieces.special_names.finditer(opening))
        for _ in self._scan():
            pass
        if self._text.isspace():
            self._take(len(self._text))

    def feed(self, token: int) -> list[Part]:
        piece, special = self._pieces[token], token in self._pieces.special
        if self.thinking and token not in self._endings:
            self.reasoning_tokens += 1
            # A character that this token leaves unfinished for good comes before it, as U+FFFD.
            broken = bool(self._unfinished) and not b"\x80" <= piece[:1] <= b"\xbf"
            self._counted += (len(self._text) + broken,)
        data = self._unfinished + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._text, self._unfinished = self._text + text, data[used:]
        name = piece.decode(errors="replace") if special or token in self._endings else ""
        if special:
            self._specials += ((len(self._text) - len(name), len(self._text)),)
        parts = [*self._scan()]
        if token in self._endings and self.region and self.region.kind == "call":
            parts.append(self._end_call(len(self._text) - len(name), self.region.ends_with_turn))
            parts += self._scan()
        return parts

    def finish(self, complete: bool) -> list[Part]:
        """There are no more tokens. `complete` if only the end of the turn could have followed."""
        self._text, self._unfinished = self._text + self._unfinished.decode(errors="replace"), b""
        if self.region and self.region.kind == "call":
            return [self._end_call(len(self._text), complete and self.region.ends_with_turn)]
        if self._specials and self._specials[0][0] == 0 and not self.region:
            others = (each.open for each in self.regions if each.kind != "call")
            if any(each.fullmatch(self._text, partial=True) for each in others):
                return []  # A header that was cut off. The words in it are markup.
        return [*self._emit(len(self._text))]

    def _scan(self) -> Iterator[Part]:
        while self._text:
            if self.region and self.region.kind == "call":
                if not (part := self._find_end_of_call(self.region)):
                    return
                yield part
                continue
            region, marker = self._next_marker()
            yield from self._emit(marker.start() if marker else len(self._text))
            if not (region and marker) or marker.partial:
                return
            length = marker.end() - marker.start()
            if self.thinking and region.kind == "call":
                yield Part("reasoning", self._take(length), opens=region)
                continue
            if region.open_may_grow and not self.region and length == len(self._text):
                return
            if region.leading:
                self.regions = tuple(each for each in self.regions if each is not region)
            if region.kind == "call":
                self.region, self._groups, self._body = region, marker.groupdict(), length
                self._searched = max(length, 1)
                self._quoting, self._followed = region.quoted, length
                continue
            self.reasoning_tokens -= len(self._counted)  # They have turned out to be the marker.
            self._counted = ()
            self.region = None if self.region or region.kind == "markup" else region
            if region.verbatim:
                yield from self._emit(length)
            else:
                self._take(length)
                yield Part("marker")

    def _next_marker(self) -> tuple[Region, Match[str]] | tuple[None, None]:
        """The first in the text. It may be only the start of one."""
        found, current = [], self.region
        if current and current.close and (marker := self._search(current.close, 0)):
            found.append((current, marker))
        for region in self.regions:
            if current and not (self.thinking and region.in_thinking):
                continue
            marker = self._search(region.open, 0, empty=region.kind == "call")
            if marker and not (region.leading and marker.start()):
                found.append((region, marker))
        # A marker must wait for any that could yet turn out to start no later.
        return min(
            found, key=lambda each: (each[1].start(), not each[1].partial), default=(None, None)
        )

    def _search(self, pattern: Pattern[str], start: int, empty: bool = False) -> Match[str] | None:
        """A special token counts only as that token. Spelled out, it is text that was quoted."""
        while start < len(self._text) and (
            marker := pattern.search(self._text, start, partial=True)
        ):
            if marker.start() == len(self._text):
                break
            names = self._pieces.special_names.finditer(self._text, *marker.span())
            if all(self._is_special(each.span()) for each in names) and (
                marker[0] or marker.partial or (empty and not pattern.fullmatch(""))
            ):
                return marker
            start = marker.start() + 1
        return None

    def _is_special(self, span: tuple[int, int]) -> bool:
        at = bisect_left(self._specials, span)
        return self._specials[at : at + 1] == (span,)

    def _find_end_of_call(self, region: Region) -> Part | None:
        while region.close and (marker := self._search(region.close, self._searched, empty=True)):
            self._searched = marker.start()
            if marker.partial:
                return None
            self._groups = {**self._groups, **{k: v for k, v in marker.groupdict().items() if v}}
            if self._quoting is not None:
                self._quoting = self._quoting.after(self._text[self._followed : marker.start()])
                self._followed = marker.start()
            if self._quoting is None or not self._quoting.inside:
                return self._end_call(marker.start(), True, marker.end())
            self._searched += 1
        self._searched = len(self._text)
        return None

    def _end_call(self, body_end: int, closed: bool, end: int | None = None) -> Part:
        """One that is cut off or malformed is text, markers and all."""
        assert self.region
        body = self._text[self._body : body_end]
        calls = self.calls_in(self.region, body) if closed else []
        self.region = None
        text = self._take(body_end if end is None else end)
        self._begin()
        return Part("call", calls=calls) if calls else Part("text", text, failed_call=True)

    def calls_in(self, region: Region, body: str) -> list[Call]:
        """None if any of them is malformed, or names a function that was not offered."""
        try:
            calls = region.read(self._groups, body, self._functions)
            for call in calls:
                call.arguments.encode()  # An escape may have stood for half a character.
        except (ValueError, RecursionError):
            return []
        return calls if all(call.name in self._functions for call in calls) else []

    def _emit(self, length: int) -> Iterator[Part]:
        kind: Literal["reasoning", "text"] = "reasoning" if self.thinking else "text"
        specials, at = self._specials, 0
        text = self._take(length)
        if not self.region and text.strip():
            self._begin()
        for start, end in specials:
            if end <= length:
                yield Part(kind, text[at:start])
                yield Part(kind, text[start:end], special=True)
                at = end
        if at < length:
            yield Part(kind, text[at:])

    def _begin(self) -> None:
        self.regions = tuple(each for each in self.regions if not each.leading)

    def _take(self, length: int) -> str:
        text, self._text = self._text[:length], self._text[length:]
        if self._specials:
            self._specials = tuple(
                (start - length, end - length) for start, end in self._specials if start >= length
            )
        if self._counted:
            self._counted = tuple(at - length for at in self._counted if at >= length)
        return text
