"""The rows of a Parquet file, a few at a time. A few bytes can stand for gigabytes, so sizes are checked first."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import compute, parquet, types

_DELTAS = {"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"}
_BATCH_ROWS = 16
_BUFFER_BYTES = 1 << 20  # with none, Arrow loads a row group's whole column


class TooLargeError(Exception):
    pass


class DamagedError(Exception):
    pass


def read_rows(path: Path, fields: Collection[str], max_row_size: int) -> Iterator[dict[str, Any]]:
    """The `fields` match in any letter case. Other columns that can hold text show as `...`."""
    try:
        layout = parquet.read_metadata(path)
        columns = layout.schema.to_arrow_schema()
        names = [name for name in columns.names if name.strip().lower() in fields]
        unread = {column.name: ... for column in columns if not types.is_primitive(column.type)}
        for group in range(layout.num_row_groups):  # a nested dictionary cannot span groups
            yield from (unread | row for row in _group_rows(path, layout, group, names, max_row_size))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError):
        raise DamagedError from None


def _group_rows(path: Path, layout: Any, group: int, names: list[str], max_row_size: int) -> Iterator[dict[str, Any]]:
    rows = layout.row_group(group)
    chunks = {
        index: rows.column(index)
        for index, column in enumerate(layout.schema)
        if column.path in names or column.path.partition(".")[0] in names
    }
    sizes = (max(chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks.values())
    if sum(sizes) > max_row_size * max(rows.num_rows, 1):
        raise TooLargeError
    # Repeats of a text stay indices until they are counted. Arrow cannot read deltas so.
    indexed = [index for index, chunk in chunks.items() if not _DELTAS & set(chunk.encodings)]
    settings = {"read_dictionary": indexed, "buffer_size": _BUFFER_BYTES, "pre_buffer": False}
    with parquet.ParquetFile(path, metadata=layout, **settings) as file:
        for batch in file.iter_batches(_BATCH_ROWS, [group], names, use_threads=False):
            if sum(map(_unpacked_bytes, batch.columns)) > max_row_size * len(batch):
                raise TooLargeError
            yield from batch.to_pylist()


def _unpacked_bytes(array: Any) -> int:
    if types.is_dictionary(array.type):
        return compute.sum(compute.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if types.is_struct(array.type):
        return sum(map(_unpacked_bytes, array.flatten()))
    return _unpacked_bytes(array.values) if types.is_nested(array.type) else array.nbytes
