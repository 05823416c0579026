"""JSON Lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data_pipeline.documents.lines import LONG_LINE, Lines
from data_pipeline.documents.records import Records, checked, find_field
from data_pipeline.errors import UserError

DECODER = json.JSONDecoder(strict=False)
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
# Some of a string, up to a place that is inside no character, escape or surrogate pair.
_PART = re.compile(rb"(?:[^\\]{1,999}+[\x80-\xbf]*+|\\u[dD][89abAB]..\\u....|\\u....|\\.){1,999}+")
_SET_ASIDE = "\0"


def read(path: Path, lines: Lines, field: str) -> Records:
    for number, line in lines:
        if not line or line.isspace():
            continue
        place = f"{path}:{number}"
        record = _parse(line if isinstance(line, str) else _STRING.sub(_set_aside, line).decode(), place)
        if not isinstance(record, dict):
            raise UserError(f"{place}: not a JSON object; write one object on each line")
        value = record[field if field in record else find_field(record, field, place)]
        if isinstance(line, bytearray) and isinstance(value, dict) and _SET_ASIDE in value:
            yield _parts(line, value[_SET_ASIDE], field, place)
        else:
            yield checked(value, field, place)


def _parse(text: str, place: str) -> Any:
    try:
        return DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise UserError(f"{place}: not JSON ({reason}); write one object on each line") from None


def _set_aside(string: re.Match[bytes]) -> bytes:
    """Stands in for a long string with where its content lies."""
    start, end = string.span()
    return string[0] if end - start < LONG_LINE else json.dumps({_SET_ASIDE: [start + 1, end - 1]}).encode()


def _parts(line: bytearray, span: list[int], field: str, place: str) -> Iterator[str]:
    for part in _PART.finditer(line, *span):
        yield str(checked(_parse(f'"{part[0].decode()}"', place), field, place))
