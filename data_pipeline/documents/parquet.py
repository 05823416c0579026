"""Parquet."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from data_pipeline.documents.records import Fields, Records, checked, damaged, find_field

START = b"PAR1\x15"
_BATCH_BYTES = 2**22


def read(path: Path, stream: IO[bytes], field: str) -> Records:
    for number, value in enumerate(column(path, stream, field), 1):
        yield checked(value, field, f"{path}: row {number}")


def read_fields(path: Path, stream: IO[bytes]) -> Fields:
    for number, row in enumerate(_rows(path, stream), 1):
        yield f"{path}: row {number}", row


def column(path: Path, stream: IO[bytes], field: str) -> Iterator[object]:
    return (value for row in _rows(path, stream, field) for value in row.values())


def _rows(path: Path, stream: IO[bytes], field: str | None = None) -> Iterator[dict[str, Any]]:
    """With one field, or else with all but dates and times, not all of which Python can hold."""
    import pyarrow.parquet  # Slow to import.

    try:
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        schema = table.schema_arrow
        wanted = (
            [field]
            if field is not None
            else [c.name for c in schema if not pyarrow.types.is_temporal(c.type)]
        )
        names = [find_field(schema.names, name, str(path)) for name in wanted]
        for number in range(table.num_row_groups):
            group = table.metadata.row_group(number)
            size = max(1, min(1024, _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)))
            for batch in table.iter_batches(size, [number], names, use_threads=False):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise damaged(path, error, "Parquet file") from None
