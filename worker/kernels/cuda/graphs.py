"""CUDA graphs: a step's hundreds of launches, replayed as one."""

import gc
from collections.abc import Callable

import torch


class Graphs:
    """The graphs share one memory pool: no two run at once, and none leaves a result there."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        # None is freed before the others: that may release the pool or workspace that they share.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def capture(self, step: Callable[[], object]) -> Callable[[], None]:
        # What happens only once cannot be captured: Triton compiles and loads its kernels, and
        # cuBLAS allocates a workspace for the stream.
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            step()
        main.wait_stream(self._stream)

        graph = torch.cuda.CUDAGraph()
        pool = self._graphs[0].pool() if self._graphs else None
        collecting = gc.isenabled()
        gc.disable()  # Freeing an older graph in the middle of a capture would abort it.
        try:
            with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                step()
        finally:
            torch.cuda.set_stream(main)  # After a failed capture, torch does not go back to it.
            if collecting:
                gc.enable()
        self._graphs.append(graph)
        return graph.replay
