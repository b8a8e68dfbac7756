"""What a step changes on the device before it runs: slots' rows, and copied pages."""

from collections.abc import Iterable
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from tokenspool.worker.engine.native.device.transfer import upload, upload_rows
from tokenspool.worker.engine.native.step import Admissions, Cells
from tokenspool.worker.kernels.interface import SlotTables
from tokenspool.worker.kernels.layers import Cache
from tokenspool.worker.kernels.ragged import Ints


def write_admissions(tables: SlotTables, admissions: Admissions) -> None:
    words = admissions.settings.view(np.int32).reshape(len(admissions.slots), -1)
    upload_rows(tables.settings, admissions.slots, words)
    for table, cells in (tables.biases, admissions.biases), (tables.counts, admissions.counts):
        if cells:
            table.index_fill_(0, upload(np.unique(cells.slots).astype(np.int64), table.device), 0)
            write_cells(table, cells)
    if admissions.masks:
        upload_rows(tables.masks, *admissions.masks)


def write_pages(page_tables: Tensor, cells: Cells) -> None:
    """`page_tables` is [tables, slots, pages], and the columns of `cells` go to them in turns."""
    tables, slots, _ = page_tables.shape
    columns, table = np.divmod(cells.columns, tables)
    write_cells(
        page_tables.flatten(0, 1), Cells(table * slots + cells.slots, columns, cells.values)
    )


def write_cells(table: Tensor, cells: Cells) -> None:
    places = cells.slots.astype(np.int64) * table.shape[1] + cells.columns
    upload_rows(table.view(-1), places, cells.values)


def copy_pages(caches: Iterable[Cache], pages: int, copies: Ints) -> None:
    """Copy the K and V of whole pages in every layer. Only a CPU engine asks for this."""
    sources, targets = copies
    for half in chain(*caches):
        rows = half.view(torch.uint8).numpy().reshape(pages, -1)
        # All are read before any is written: one job's source may be another's new page.
        rows[targets] = rows[sources]
