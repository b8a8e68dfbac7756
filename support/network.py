"""Between a program and its Redis: an address that can move, on a link that can be slow."""

import contextlib
import socket
import threading
import time

PACKET = 16 * 1024
TEN_MEGABITS = 10_000_000 / 8


class Proxy:
    """Leads new connections to `port` on loopback. Old ones stay where they were, as when a DNS
    name moves. All of them share `bytes_per_second` in each direction; None is no limit."""

    def __init__(self, port, bytes_per_second=None):
        self.port, self.bytes_per_second = port, bytes_per_second
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"
        self._wires = threading.Lock(), threading.Lock()  # Towards Redis, and back.
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._connect, args=(near,), daemon=True).start()

    def _connect(self, near):
        with near, contextlib.suppress(OSError), socket.socket() as far:
            far.connect(("127.0.0.1", self.port))
            back = threading.Thread(target=self._carry, args=(far, near, 1), daemon=True)
            back.start()
            self._carry(near, far, 0)
            back.join()

    def _carry(self, source, sink, direction):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while packet := source.recv(PACKET):
                if rate := self.bytes_per_second:
                    with self._wires[direction]:
                        time.sleep(len(packet) / rate)
                    time.sleep(0.0001)  # Lets another connection have the wire.
                sink.sendall(packet)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
