"""JSON in any layout: a list of objects, or objects one after another. The file is read whole."""

import re
from pathlib import Path

from data_pipeline.documents.json_lines import DECODER
from data_pipeline.documents.lines import Lines, whole
from data_pipeline.documents.records import Fields, Records, checked, find_field
from data_pipeline.errors import UserError

MAX_CORPUS_CHARACTERS = 500_000_000
_VALUE = re.compile(r"\S")


def read(path: Path, lines: Lines, field: str) -> Records:
    def limited(size: int = 0) -> Lines:
        for number, line in lines:
            if (size := size + len(line)) > MAX_CORPUS_CHARACTERS:
                raise UserError(
                    f"{path} is too large to read as one JSON value; write one object on each line"
                )
            yield number, line

    for place, record in read_fields(path, limited()):
        yield checked(record[find_field(record, field, place)], field, place)


def read_fields(path: Path, lines: Lines) -> Fields:
    text, number, start, end = "".join(whole(line) for _, line in lines), 1, 0, 0
    while found := _VALUE.search(text, end):
        number, start = number + text.count("\n", start, found.start()), found.start()
        try:
            value, end = DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}:{number}: not valid JSON ({error})") from None
        for index, record in enumerate(value, 1) if isinstance(value, list) else [(0, value)]:
            place = f"{path}: record {index}" if index else f"{path}:{number}"
            if not isinstance(record, dict):
                raise UserError(f"{place} is not a JSON object")
            yield place, record
