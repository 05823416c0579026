"""A text file's lines, numbered and checked."""

import codecs
import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

from data_pipeline.documents.files import DAMAGE
from data_pipeline.documents.records import damaged, is_unicode
from data_pipeline.errors import UserError

LONG_LINE = 2**20
MAX_LINE_CHARACTERS = 250_000_000
# Enough to reach the end of the first book in a file of books.
_HEAD_CHARACTERS = 4_000_000

# A long line stays UTF-8, without the white space at its end.
type Lines = Iterator[tuple[int, str | bytearray]]


def numbered_lines(path: Path, stream: IO[bytes]) -> Lines:
    # Bad bytes become surrogates here, so that the error can name their line.
    file = io.TextIOWrapper(stream, encoding="utf-8", errors="surrogateescape")
    number, size, end, long = 1, 0, 0, bytearray()
    try:
        for part in iter(partial(file.readline, LONG_LINE), ""):
            if not is_unicode(part):
                raise UserError(f"{path}:{number}: not UTF-8 text; save the file as UTF-8")
            if "\0" in part:
                raise UserError(
                    f"{path}:{number}: a NUL byte, as in UTF-16 or a binary file; save plain UTF-8"
                )
            is_last = len(part) < LONG_LINE or part.endswith("\n")
            # Files joined by `cat` have a byte-order mark in the middle too, and one saved twice has two.
            part = part if size else part.lstrip("\ufeff")
            if is_last and not size:
                yield number, part
                number += 1
                continue
            if (size := size + len(part)) > MAX_LINE_CHARACTERS:
                raise UserError(f"{path}:{number}: the line has over {MAX_LINE_CHARACTERS:,} characters")
            end = len(long) + len(text.encode()) if (text := part.rstrip()) else end
            long += part.encode()
            if is_last:
                del long[end:]
                yield number, long or ""
                number, size, end, long = number + 1, 0, 0, bytearray()
        del long[end:]
        if long:
            yield number, long
    except DAMAGE as error:
        raise damaged(f"{path}:{number}", error) from None
    finally:
        if not stream.closed:
            file.detach()  # Or it would close the stream when it is collected.


def first_lines(lines: Lines) -> Iterator[str]:
    """Those by which a file's layout is judged."""
    size = 0
    for _, line in lines:
        yield line if isinstance(line, str) else line[:1000].decode(errors="ignore") + "\n"
        if (size := size + len(line)) > _HEAD_CHARACTERS:
            return


def whole(line: str | bytearray) -> str:
    return line if isinstance(line, str) else line.decode() + "\n"


def in_parts(line: bytearray) -> Iterator[str]:
    return codecs.iterdecode(
        (bytes(line[at : at + LONG_LINE]) for at in range(0, len(line), LONG_LINE)), "utf-8"
    )
