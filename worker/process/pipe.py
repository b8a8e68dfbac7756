"""The pipe between a worker and its engine process. A message is a msgpack array: kind, values.

to the engine:    load, model, name, engine settings, log level, step timeout
                  start, Assignment  |  drop, lease id
from the engine:  ready, Profile, Load  |  failed, message  |  step, EncodedChunks, Returneds, Load
"""

import socket
from typing import Any

import msgpack


class Pipe:
    """One end. The worker's end never waits, or two long messages could block each other."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self.unsent = bytearray()
        self._buffer = memoryview(bytearray(1 << 20))  # More than a socket holds.
        self._packer = msgpack.Packer()
        self._unpacker = msgpack.Unpacker(max_buffer_size=0)

    def put(self, *message: object) -> None:
        self.unsent += self._packer.pack(message)

    def flush(self, *, wait: bool) -> None:
        try:
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent, 0 if wait else socket.MSG_DONTWAIT)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self.unsent.clear()  # `receive` will tell that the other end is gone.

    def receive(self, *, wait: bool) -> list[list[Any]]:
        """The messages that have arrived. Raises EOFError once the other end is gone."""
        try:
            size = self.socket.recv_into(self._buffer, 0, 0 if wait else socket.MSG_DONTWAIT)
        except BlockingIOError:
            return []
        except ConnectionError:
            size = 0
        if not size:
            raise EOFError
        self._unpacker.feed(self._buffer[:size])
        return list(self._unpacker)
