"""Typed tables in Parquet files."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from objdisc.errors import InputError
from objdisc.storage.files import write_bytes
from objdisc.storage.paths import StoragePath, retry_transient_errors
from objdisc.structures.arrays import Array
from objdisc.structures.table import Table


class TableWriter:
    """Appends tables of one schema to a local Parquet file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer: pq.ParquetWriter | None = None

    def append(self, table: Table) -> None:
        """Write `table` as a row group."""
        arrow_table = _to_arrow_table(table)
        if self._writer is None:
            self._writer = pq.ParquetWriter(self._path, arrow_table.schema, use_dictionary=False)
        self._writer.write_table(arrow_table)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


def serialize_table(table: Table | None) -> bytes:
    """Return the Parquet file of `table`. None gives a file without columns."""
    buffer = pa.BufferOutputStream()
    pq.write_table(pa.table({}) if table is None else _to_arrow_table(table), buffer, use_dictionary=False)
    return bytes(buffer.getvalue())


def write_table(path: StoragePath, table: Table) -> None:
    """Write `table` to a Parquet file atomically."""
    write_bytes(path, serialize_table(table))


@retry_transient_errors
def read_table[TableType: Table](path: StoragePath, table_type: type[TableType]) -> TableType:
    """Read the columns that `table_type` declares from a Parquet file."""
    try:
        with path.open("rb") as file:
            parquet_file = pq.ParquetFile(file)
            names = [name for name in table_type.get_column_names() if name in parquet_file.schema_arrow.names]
            arrow_table = parquet_file.read(names)
    except pa.ArrowInvalid as error:
        raise InputError(f"{path} is damaged; run the same command again to rebuild it") from error
    return table_type.from_columns({name: _to_numpy(arrow_table[name].combine_chunks()) for name in names})


def _to_arrow_table(table: Table) -> pa.Table:
    # A 2-D array becomes a fixed-size list, which keeps float16 exact and which any Parquet reader opens.
    return pa.table(
        {
            name: pa.FixedSizeListArray.from_arrays(array.ravel(), array.shape[1]) if array.ndim == 2 else array
            for name, array in table.to_columns().items()
        }
    )


def _to_numpy(array: pa.Array) -> Array:
    if pa.types.is_fixed_size_list(array.type):
        return _to_numpy(array.flatten()).reshape(len(array), array.type.list_size)
    return np.asarray(array.to_numpy(zero_copy_only=False, writable=True))
