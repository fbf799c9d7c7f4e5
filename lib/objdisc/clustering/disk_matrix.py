"""A matrix that may be too large for memory."""

import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator

import numpy as np

from objdisc.structures.arrays import Array

ROWS_PER_BLOCK = 20_000


class DiskBackedMatrix:
    """Float32 rows in a temporary file. Unlike a memory map, reading them does not add to the resident set size."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="objdisc-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._column_count = 0

    def append_rows(self, rows: Array) -> None:
        """Append [N, D] rows. D must be the same in every call."""
        self._column_count = rows.shape[1]
        self._file.write(rows.astype(np.float32).tobytes())
        self._file.flush()

    def read_rows(self, row_indices: Array) -> Array:
        """Read the rows with these indices into memory."""
        rows = np.empty((len(row_indices), self._column_count), np.float32)
        file_descriptor = self._file.fileno()
        bytes_per_row = rows.strides[0]
        for row, row_index in zip(rows, row_indices.tolist(), strict=True):
            os.preadv(file_descriptor, [row.data], row_index * bytes_per_row)
        return rows

    def read_blocks(self, row_indices: Array) -> Iterator[Array]:
        """Yield the rows with these indices, at most `ROWS_PER_BLOCK` at a time."""
        for start in range(0, len(row_indices), ROWS_PER_BLOCK):
            yield self.read_rows(row_indices[start : start + ROWS_PER_BLOCK])

    def sum_groups(self, groups: Iterable[Array]) -> Array:
        """Return the [K, D] sums of K groups of rows, each given by its indices."""
        return np.stack([self.sum_rows(row_indices) for row_indices in groups])

    def sum_rows(self, row_indices: Array) -> Array:
        """Return the [D] sum of the rows with these indices."""
        return np.asarray(sum(block.sum(axis=0) for block in self.read_blocks(row_indices)))
