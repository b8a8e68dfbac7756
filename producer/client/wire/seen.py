"""What a reader has been given of a job, so that it can read it again and get only the rest.

When Redis loses its last writes, the lost chunks are made again, and may be cut in other places.
An entry's number then no longer says how much of the output lies before it, but lengths still do.
"""

from typing import Any

from tokenspool.schemas.errors import OutputChanged

# These must come out the same again. Scores may differ in their last bits, and timings will.
_COMPARED = {
    *("text", "reasoning", "tool_calls", "tool_call_deltas"),
    *("token_ids", "pieces", "seed", "model"),
}


class Seen:
    def __init__(self, id: str) -> None:
        self._id = id
        self._given: dict[str, Any] = {}  # The fold of all that the reader has had.
        self._lengths: dict[str, int] = {}  # Of each string and array, as read since the start.
        self._tokens_given = self._tokens_read = 0  # By `token_counts`.

    def rewind(self) -> None:
        """The next chunk is the job's first."""
        self._lengths, self._tokens_read = {}, 0

    def new_in(self, chunk: dict[str, Any]) -> dict[str, Any]:
        """The part of the next chunk that the reader has not had. Raises `OutputChanged`."""
        new = {}
        for key, value in chunk.items():
            if key in ("token_counts", "era"):
                continue
            if key not in self._given:
                new[key] = value
                self._given[key] = value.copy() if isinstance(value, list) else value
                self._lengths[key] = len(value) if isinstance(value, str | list) else 0
            elif isinstance(value, str | list):
                if rest := self._beyond_given(key, value):
                    new[key] = rest
                    self._given[key] += rest
            elif key in _COMPARED and value != self._given[key]:
                raise self._changed()
        self._tokens_read += sum(chunk.get("token_counts", ()))
        if new and "token_counts" in chunk:
            new["token_counts"] = [max(self._tokens_read - self._tokens_given, 0)]
            self._tokens_given = max(self._tokens_given, self._tokens_read)
        if chunk.get("finish_reason") not in (None, "error", "cancelled") and self._is_short():
            raise self._changed()
        return new

    def _beyond_given(self, key: str, value: str | list[Any]) -> str | list[Any]:
        start = self._lengths.get(key, 0)
        self._lengths[key] = start + len(value)
        given = self._given[key][start : start + len(value)]
        if key in _COMPARED and value[: len(given)] != given:
            raise self._changed()
        return value[len(given) :]

    def _is_short(self) -> bool:
        return any(
            isinstance(value, str | list) and self._lengths.get(key, 0) < len(value)
            for key, value in self._given.items()
        )

    def _changed(self) -> OutputChanged:
        return OutputChanged(
            f"Redis lost chunks of job {self._id!r} that had been read, and they came out otherwise"
            " when they were made again; read the job again from its start"
        )
