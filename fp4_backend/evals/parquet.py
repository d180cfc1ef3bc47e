"""The rows of a Parquet file. A few bytes of one can stand for gigabytes, so sizes are checked before unpacking."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import compute, parquet, types

_DELTAS = {"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"}
_DELTA_BATCH_ROWS = 64


class TooLargeError(Exception):
    pass


class DamagedError(Exception):
    pass


def read_rows(path: Path, fields: Collection[str] | None, max_values: int, max_bytes: int) -> list[dict[str, Any]]:
    """Only the `fields`, which match in any letter case. `max_values` limits each column, nested or not."""
    try:
        return list(_rows(path, fields, max_values, max_bytes))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError):
        raise DamagedError from None


def _rows(path: Path, fields: Collection[str] | None, max_values: int, max_bytes: int) -> Iterator[dict[str, Any]]:
    layout = parquet.read_metadata(path)
    names = [name for name in layout.schema.to_arrow_schema().names if not fields or name.strip().lower() in fields]
    columns = {
        index: [layout.row_group(group).column(index) for group in range(layout.num_row_groups)]
        for index, column in enumerate(layout.schema)
        if column.path in names or column.path.partition(".")[0] in names
    }
    values = max([layout.num_rows, *(sum(chunk.num_values for chunk in chunks) for chunks in columns.values())])
    stored_bytes = sum(chunk.total_uncompressed_size for chunks in columns.values() for chunk in chunks)
    if values > max_values or stored_bytes > max_bytes:
        raise TooLargeError
    # Repeats of a text stay indices until they are counted. Arrow cannot read deltas so; they come in small batches.
    has_deltas = any(_DELTAS & set(chunk.encodings) for chunks in columns.values() for chunk in chunks)
    indexed, batch_rows = ([], _DELTA_BATCH_ROWS) if has_deltas else (list(columns), max_values)
    unpacked_bytes = 0
    with parquet.ParquetFile(path, read_dictionary=indexed) as file:
        for group in range(layout.num_row_groups):  # a nested dictionary cannot span groups
            for batch in file.iter_batches(batch_rows, [group], names):
                unpacked_bytes += sum(map(_unpacked_bytes, batch.columns))
                if unpacked_bytes > max_bytes:
                    raise TooLargeError
                yield from batch.to_pylist()


def _unpacked_bytes(array: Any) -> int:
    if types.is_dictionary(array.type):
        return compute.sum(compute.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if types.is_struct(array.type):
        return sum(map(_unpacked_bytes, array.flatten()))
    return _unpacked_bytes(array.values) if types.is_nested(array.type) else array.nbytes
