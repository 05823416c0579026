"""Whole records, for labelled data: each is its place in its file, and its fields by name."""

import re
from collections.abc import Iterator
from pathlib import Path

from data_pipeline.documents import json_values, parquet, tables, tfds
from data_pipeline.documents.lines import whole
from data_pipeline.documents.records import Fields
from data_pipeline.documents.source import Source, opened
from data_pipeline.errors import UserError

type BareRows = list[tuple[str, list[str]]]
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


def read_fields(path: Path, field: str, may_be_lines: bool = False) -> Fields:
    """A table's header is the line that names `field`. If it `may_be_lines`, a plain line is that field."""
    with opened(path) as source:
        match source.format():
            case "tensorflow-datasets":
                yield from tfds.read_fields(path, source.stream)
            case "Parquet":
                yield from parquet.read_fields(path, source.stream)
            case "JSON" | "JSON Lines":
                yield from json_values.read_fields(path, source.lines())
            case "text":
                yield from _table_or_lines(source, field, may_be_lines)


def read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Those that are not blank, each with its place."""
    with opened(path) as source:
        for number, line in source.lines():
            if (text := whole(line)).strip():
                yield f"{path}:{number}", text.removesuffix("\n")


def without_quoting(rows: BareRows) -> BareRows:
    """Lines that were cut at tabs. Their quotes stay, unless every one is plainly a CSV writer's."""
    marked = [cell for _, row in rows for cell in row if '"' in cell]
    has_evidence = any('""' in cell for cell in marked) or len(marked) == sum(len(row) for _, row in rows)
    if not (has_evidence and all(map(_QUOTED.fullmatch, marked))):
        return rows
    return [
        (place, [cell[1:-1].replace('""', '"') if '"' in cell else cell for cell in row])
        for place, row in rows
    ]


def _table_or_lines(source: Source, field: str, may_be_lines: bool) -> Fields:
    header = tables.find_header(source.head(), field, source.suffix, is_plain=False)
    # Among plain lines, one may well look like a header.
    if header and not (may_be_lines and header.line > 1 and source.suffix not in tables.SUFFIXES):
        yield from tables.read_fields(source, header)
    elif may_be_lines:
        yield from ((place, {field: line}) for place, line in read_lines(source.path))
    elif source.opening:
        raise UserError(f"{source.path} is neither JSON Lines nor a table whose header names {field!r}")
