"""What every reader yields, and how a record's field is found."""

import math
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from data_pipeline.errors import UserError


class Skipped(NamedTuple):
    reason: str


EMPTY = Skipped("empty")
# A very long text comes in parts, because one emoji makes a Python string four times the size of its text.
type Text = str | Iterator[str]
type Records = Iterator[Text | Skipped]
# Each record's place in its file, and its fields by name.
type Fields = Iterator[tuple[str, dict[str, Any]]]


def folded(name: str) -> str:
    """Alike whatever the case, and whether or not an accent is stored apart from its letter."""
    return unicodedata.normalize("NFC", name.strip().casefold())


def find_field(
    names: Iterable[str], wanted: str, place: str, option: str | None = "--text-field or data.text_field"
) -> str:
    """The name as the file spells it."""
    names = list(names)
    found = [name for name in names if name == wanted] or [n for n in names if folded(n) == folded(wanted)]
    if len(found) > 1:
        raise UserError(
            f"{place}: the fields {found} could each be {wanted!r}; rename one, or name it exactly"
        )
    if not found:
        hint = f"; name the right one with {option}" if option else ""
        raise UserError(f"{place}: no field {wanted!r} among {[name[:40] for name in names[:20]]}{hint}")
    return found[0]


def checked(value: object, field: str, place: str) -> str | Skipped:
    if value is None or (isinstance(value, float) and math.isnan(value)):  # NaN is pandas' null.
        return Skipped("null")
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if not isinstance(value, str):
        raise UserError(f"{place}: {field!r} must be a string, not {type(value).__name__}")
    if not is_unicode(value):
        raise UserError(f"{place}: {field!r} holds bad UTF-8 or half of a surrogate pair; mend or drop it")
    return value


def damaged(place: object, error: Exception, what: str = "archive") -> Exception:
    """What to raise for it. An error that has a number is the system's, and no fault of the file."""
    if getattr(error, "errno", None):
        return error
    return UserError(f"{place}: the {what} is cut off or damaged ({' '.join(str(error).split())})")


def is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
