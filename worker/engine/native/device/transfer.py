"""Copies between the host and the device. On a GPU none of them waits for the running step."""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor


def upload(host: npt.NDArray[Any], device: torch.device) -> Tensor:
    return _staged(host, device).to(device, non_blocking=True)


def upload_into(buffer: Tensor, host: npt.NDArray[Any]) -> None:
    """Copy `host` to the start of `buffer`."""
    if buffer.is_cpu:  # For a few numbers, numpy takes a fraction of torch's time.
        buffer.numpy()[: len(host)] = host
    else:
        buffer[: len(host)].copy_(_staged(host, buffer.device), non_blocking=True)


def upload_rows(table: Tensor, rows: npt.NDArray[Any], host: npt.NDArray[Any]) -> None:
    """`table[rows] = host`, where no row comes twice."""
    if table.is_cpu:
        table.numpy()[rows] = host
    else:
        table.index_copy_(
            0, upload(rows.astype(np.int64), table.device), upload(host, table.device)
        )


def _staged(host: npt.NDArray[Any], device: torch.device) -> Tensor:
    # torch holds a pinned block back from reuse until the copies that read it are done.
    tensor = torch.from_numpy(host)
    return tensor.pin_memory() if device.type == "cuda" else tensor


class Download:
    """Several int32 and float32 tensors, on their way to the host as one copy."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._layout = [(each.shape, each.is_floating_point()) for each in tensors]
        words = torch.cat([_as_words(each) for each in tensors])
        self._host = words.to("cpu", non_blocking=True)  # From a GPU, this lands in pinned memory.
        self._done = torch.cuda.current_stream().record_event() if words.is_cuda else None

    def wait(self) -> list[npt.NDArray[Any]]:
        if self._done is not None:
            self._done.synchronize()
        words = self._host.numpy()
        arrays: list[npt.NDArray[Any]] = []
        for shape, floating in self._layout:
            part, words = words[: shape.numel()].reshape(shape), words[shape.numel() :]
            arrays.append(part.view(np.float32) if floating else part)
        return arrays


def _as_words(tensor: Tensor) -> Tensor:
    words = tensor.view(torch.int32) if tensor.is_floating_point() else tensor
    return words if words.ndim == 1 else words.flatten()
