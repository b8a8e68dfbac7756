"""What a run tells the person watching: a bar on a terminal or in a notebook, else plain lines."""

import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Literal

from tokenspool.producer.run.rows import Answer, tokens_in
from tokenspool.producer.terminal import tell

FAILURES_SHOWN = 10
LINE_EVERY = 10.0
RATE_TICKS = 120  # The rate is that of the last two minutes, so a laptop's sleep is soon forgotten.
BAR_WIDTH = 20

Style = Literal["terminal", "notebook", "lines", "none"]


class Progress:
    def __init__(self, source: str, total: int, style: Style) -> None:
        self.total = total
        self.failed = 0
        self._style = style
        self._incomplete = self._line_width = 0
        self._source = source
        self._done = self._ran = self._resumed = self._tokens = 0
        self._prompt_tokens = self._completion_tokens = 0  # Of all rows, the journal's too.
        self._began = self._told = time.monotonic()
        self._history: deque[tuple[float, int]] = deque([(self._began, 0)], RATE_TICKS)
        self._draw = self._print_line

    def count(self, place: str, answer: Answer, resumed: bool = False) -> None:
        self._done += 1
        self._resumed += resumed
        prompt_tokens, completion_tokens = tokens_in(answer)
        self._prompt_tokens += prompt_tokens
        self._completion_tokens += completion_tokens
        if resumed:  # A long journal takes a while, and nothing ticks before a row has to run.
            self._print_line()
        if error := answer.get("error"):
            self.failed += 1
            self._incomplete += error["code"] == "incomplete_output"
            if self.failed <= FAILURES_SHOWN and self._style != "none":
                self._rewrite_line("")
                tell(f"{self._source} {place}: {error['message']}")

    def ran(self, rows: int, tokens: int) -> None:
        self._ran += rows
        self._tokens += tokens

    @contextmanager
    def live(self) -> Iterator[None]:
        """While rows are running. Call `tick` about once a second."""
        self._began = self._told = time.monotonic()
        self._history[0] = self._began, 0
        bars = {"terminal": self._terminal_bar, "notebook": self._notebook_bar}
        with bars.get(self._style, nullcontext)():
            yield

    @contextmanager
    def _notebook_bar(self) -> Iterator[None]:
        """Plain text, since rich would need a widget extension that few notebooks have."""

        def draw() -> None:
            bar = "#" * (BAR_WIDTH * self._done // self.total)
            self._rewrite_line(f"[{bar:{BAR_WIDTH}}] {self._state()}")

        self._draw = draw
        draw()
        try:
            yield
        finally:
            self._rewrite_line("")

    def _rewrite_line(self, text: str) -> None:
        if text or self._line_width:
            line = text.ljust(self._line_width)
            print(f"\r{line}", end="" if text else "\r", file=sys.stderr, flush=True)
            self._line_width = len(text)

    @contextmanager
    def _terminal_bar(self) -> Iterator[None]:
        from rich import console, progress

        columns = progress.BarColumn(), progress.TextColumn("{task.description}", markup=False)
        terminal = console.Console(stderr=True)
        with progress.Progress(
            *columns,
            console=terminal,
            auto_refresh=False,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),  # What a caller prints then goes above the bar.
        ) as display:
            task = display.add_task("", total=self.total)

            def draw() -> None:
                display.update(task, completed=self._done, description=self._state(), refresh=True)

            self._draw = draw
            draw()
            yield

    def tick(self) -> None:
        self._history.append((time.monotonic(), self._ran))
        self._draw()

    def summary(self) -> str:
        parts = [f"{self._done - self.failed:,} of {self.total:,} rows succeeded"]
        if self.failed:
            parts.append(f"{self.failed:,} failed")
        if self._resumed:
            parts.append(f"{self._resumed:,} were in the journal")
        if self._ran:
            seconds = time.monotonic() - self._began
            rate = f", {self._tokens / seconds:,.0f} tokens/s" if self._tokens else ""
            parts.append(f"{self._ran:,} ran in {seconds:,.1f} s{rate}")
        if self._prompt_tokens or self._completion_tokens:
            totals = self._prompt_tokens, self._completion_tokens
            parts.append("{:,} prompt tokens and {:,} completion tokens in all".format(*totals))
        remedy = "--retry-failed with a larger --max-tokens redoes only those"
        if self._incomplete:
            parts.append(f"{self._incomplete:,} have incomplete_output, and {remedy}")
        return "; ".join(parts)

    def _print_line(self) -> None:
        if time.monotonic() - self._told >= LINE_EVERY and self._style != "none":
            self._told = time.monotonic()
            tell(self._state())

    def _state(self) -> str:
        since, ran = self._history[0]
        rate = (self._ran - ran) / (time.monotonic() - since) if self._ran > ran else 0
        left = timedelta(seconds=round((self.total - self._done) / rate)) if rate else "?"
        counts = f"{self._done:,}/{self.total:,} rows, {self.failed:,} failed"
        return f"{counts}, {rate:,.1f} rows/s, {left} left"
