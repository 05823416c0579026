"""CSV and TSV, as spreadsheets and other tools save them."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from data_pipeline.documents.lines import whole
from data_pipeline.documents.records import EMPTY, Fields, Records, Skipped, find_field, folded
from data_pipeline.documents.source import Source
from data_pipeline.errors import UserError

SUFFIXES = {".csv", ".tsv"}
MAX_FIELD_CHARACTERS = 50_000_000

_SEPARATORS = "\t,;|"
_NO_SEPARATOR = "\0"  # No line holds one.
_MOST_LINES_ABOVE = 20
_COLUMN_NAME = re.compile(r"([^\W\d][\w.:/()#-]*( [\w.:/()#-]+){0,3})?")


class Header(NamedTuple):
    line: int
    last_line: int  # A name may hold a line break.
    dialect: dict[str, Any]
    names: list[str]


def find_header(head: list[str], field: str, suffix: str, is_plain: bool) -> Header | None:
    """The line that names `field`, or else the first, whose names an error will list.

    Without a table's suffix, the rows must agree with it. If the file `is_plain`, it must name the field.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_CHARACTERS))
    top = head[: 50 * _MOST_LINES_ABOVE]
    above: list[Header] = []
    title = None  # The field's name alone on a line, which is the header unless a wider one follows.
    for number, line in enumerate(top[:_MOST_LINES_ABOVE], 1):
        if not line.strip():
            continue
        separators = sorted(set(line) & set(_SEPARATORS), key=lambda mark: (-line.count(mark), mark))
        readings = [_as_header(top, number, separator) for separator in separators or _NO_SEPARATOR]
        for header in readings:
            # Below a line of its own width, it is a row with the field's name for a value.
            is_row = any(len(h.names) == len(header.names) and _filled(h) > 1 for h in above)
            is_named = folded(field) in map(folded, header.names) and not is_row
            if not is_named or (title and not _has_plain_names(header)):
                continue
            if (suffix in SUFFIXES and not title) or _looks_like_table(top, header, not suffix and not above):
                if _filled(header) > 1 or not header.names[0].strip():
                    return header
                title = header
        above.append(readings[0])
    if title or not above or suffix in SUFFIXES:
        return title or next(iter(above), None)
    is_table = not is_plain and _has_plain_names(above[0]) and _looks_like_table(top, above[0], False)
    return above[0] if is_table else None


def _as_header(lines: list[str], number: int, separator: str) -> Header:
    is_spaced = lines[number - 1].count(f"{separator} ") == lines[number - 1].count(separator) > 0
    dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": is_spaced}
    reader = csv.reader(lines[number - 1 :], **dialect)
    names = next(reader)
    return Header(number, number + reader.line_num - 1, dialect, names)


def _filled(header: Header) -> int:
    return sum(bool(name.strip()) for name in header.names)


def _has_plain_names(header: Header) -> bool:
    is_tight = not header.dialect["skipinitialspace"]
    return is_tight and _filled(header) > 1 and all(map(_COLUMN_NAME.fullmatch, header.names))


def _looks_like_table(lines: list[str], header: Header, may_be_one_column: bool) -> bool:
    if len(header.names) == 1:
        return may_be_one_column
    rows = list(islice(filter(any, csv.reader(lines[header.last_line :], **header.dialect)), 20))
    agreeing = sum(len(row) == len(header.names) for row in rows)
    # Prose has commas too, so a header that could be prose needs more rows to bear it out.
    return 2 * agreeing > len(rows) if _has_plain_names(header) else agreeing >= max(3, 0.9 * len(rows))


def read(source: Source, header: Header, field: str) -> Records:
    column = header.names.index(find_field(header.names, field, f"{source.path}:{header.line}"))
    for _, row in _checked_rows(source, header):
        yield row if isinstance(row, Skipped) else row[column]


def read_fields(source: Source, header: Header) -> Fields:
    if twice := [name for name in header.names if name.strip() and header.names.count(name) > 1]:
        raise UserError(f"{source.path}:{header.line}: two columns are named {twice[0]!r}; rename one")
    for number, row in _checked_rows(source, header):
        if not isinstance(row, Skipped):
            yield f"{source.path}:{number}", dict(zip(header.names, row, strict=False))


def _checked_rows(source: Source, header: Header) -> Iterator[tuple[int, list[str] | Skipped]]:
    """Each with the number of its first line."""
    path, width, separator = source.path, len(header.names), header.dialect["delimiter"]
    is_tsv = separator == "\t" or (width == 1 and ".tsv" in path.name.lower())
    quoted = not is_tsv or _has_quoting(islice(source.lines(), header.last_line, None), header)
    lines, names = source.lines(), set(map(folded, header.names))
    for number, line in islice(lines, header.last_line):
        if number < header.line and line.strip():
            yield number, Skipped("above the header")
    rows, number = _rows(lines, header, quoted), header.last_line + 1
    try:
        for row in rows:
            if not any(map(str.strip, row)):
                yield from [(number, EMPTY)] if row else []
            elif len(row) < width or any(row[width:]):
                raise UserError(
                    f"{path}:{number}: {len(row)} field(s), and the header has {width}; "
                    f"put a text that holds {separator!r} or a line break in double quotes"
                )
            elif row != header.names and not _holds_just(row, names):
                yield number, row
            elif list(map(folded, row[:width])) == list(map(folded, header.names)):
                yield number, Skipped("repeated header")
            else:
                raise UserError(
                    f"{path}:{number}: the header comes again with its columns in another order; "
                    "give the tables as separate files"
                )
            number = header.last_line + rows.line_num + 1
    except csv.Error as error:
        raise UserError(
            f'{path}:{number}: not valid CSV ({error}); close each quoted text, and write " inside it as ""'
        ) from None


def _holds_just(row: list[str], names: set[str]) -> bool:
    """In any order and case. One word alone may well be a text."""
    return folded(row[0]) in names and set(map(folded, row)) == names and len(names - {""}) > 1


def _rows(lines: Iterable[tuple[int, str | bytearray]], header: Header, quoted: bool) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader((whole(line) for _, line in lines), quoting=quoting, strict=True, **header.dialect)


def _has_quoting(lines: Iterable[tuple[int, str | bytearray]], header: Header) -> bool:
    """Spreadsheets and pandas quote a TSV's fields. Other tools do not, and a " is then just text."""
    tabs, evidence = len(header.names) - 1, 0
    with suppress(csv.Error):
        for row in _rows(lines, header, quoted=True):
            spanned = "\t".join(row).split("\n")
            # Two stray quotes can look like one field that swallows whole rows. So can indented paragraphs.
            is_indented = row[:1] != [""] and all(line.startswith("\t") for line in spanned[1:])
            if tabs and len(spanned) > 1 and not is_indented and all(x.count("\t") == tabs for x in spanned):
                return False
            if any(map(str.strip, row)) and (len(row) <= tabs or any(row[tabs + 1 :])):
                return False
            # No file without quoting gets this far, so the rest need not be read.
            if any(line.strip() and line.count("\t") < tabs for line in spanned):
                return True
            if (evidence := evidence + (len(spanned) > 1 or any(cell[:1] == '"' for cell in row))) == 10:
                break
        return True
    return False
