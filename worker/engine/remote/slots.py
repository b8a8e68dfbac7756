"""How many requests to have on a server at once. There is no I/O here.

One that waits inside the server is out of reach of priorities, groups and other workers. llama.cpp
tells how many it can run. vLLM does not, and its number changes with the lengths of the requests.
So, like TCP, we send more until some have to wait, then fall back to what was running.
"""

from tokenspool.worker.engine.remote.server import ServerLoad

FIRST_GUESS = 8
MOST = 1024  # vLLM's default --max-num-seqs on the largest GPUs.
UNINFORMED = 256  # Its default on the others. This is for a server that tells nothing.
# Seconds without growth. A refusal costs running requests their work, and waiting costs nothing.
PAUSE_AFTER_WAITING, PAUSE_AFTER_REFUSAL = 2, 30


class Slots:
    """Times are those of the monotonic clock."""

    def __init__(self, known: int | None, tells_load: bool) -> None:
        """`known` is the most that the server or the user allows, if either has said."""
        self._most = known or (MOST if tells_load else UNINFORMED)
        self.count = FIRST_GUESS if tells_load and not known else self._most
        self._doubling, self._grow_from = True, 0.0
        self._steps: float | None = None
        self.crowded = False  # Whether requests were waiting in the server, at its last report.
        # Since the last report of its load: the most that we had there, and how many ended.
        self._peak = self._ended = 0

    @property
    def pressed(self) -> bool:
        """Whether the count is what holds requests back, or is about to."""
        return self._peak >= 0.75 * self.count

    @property
    def searching(self) -> bool:
        """Whether a report is worth having soon."""
        return self._doubling and self.pressed and self.count < self._most

    def sent(self, running: int) -> None:
        self._peak = max(self._peak, running)

    def ended(self) -> None:
        self._ended += 1

    def refused(self, running: int, now: float) -> None:
        """The server had no room for this many."""
        self._shrink(running // 2, now + PAUSE_AFTER_REFUSAL)

    def observe(self, load: ServerLoad | None, sent: int, heard: int, now: float) -> bool:
        """`sent` requests are on the server, and `heard` have had a token since the last report.

        Returns False for a report that is as old as the last: a server updates them at each step.
        """
        if load and load.steps is not None and load.steps == self._steps:
            return False
        waiting = load.waiting if load else 0
        if waiting and self.crowded:
            # As many may wait as have just ended, or short jobs would leave its steps half empty.
            self._shrink(max(sent - waiting, heard) + self._ended, now + PAUSE_AFTER_WAITING)
        elif not waiting and now >= self._grow_from and self.pressed:
            more = self.count if self._doubling else max(self.count // 8, 1)
            self.count = min(self.count + more, self._most)
        self._steps, self.crowded = load.steps if load else None, bool(waiting)
        self._peak, self._ended = sent, 0
        return True

    def _shrink(self, count: int, until: float) -> None:
        self.count = max(min(self.count, count), 1)
        self._doubling, self._grow_from = False, max(self._grow_from, until)
