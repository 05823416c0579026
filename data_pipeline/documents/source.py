"""An open file, and the format that its name and its start show."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Literal

from data_pipeline.documents import parquet, tfds
from data_pipeline.documents.files import DAMAGE, decompressed, suffix_of
from data_pipeline.documents.lines import Lines, first_lines, numbered_lines
from data_pipeline.documents.records import damaged

_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_LIST_OR_INDENTED = re.compile(r"\s*(\[|\{\s*\n)")


class Source:
    def __init__(self, path: Path, raw: IO[bytes]):
        self.path, self.suffix, self.raw, self.stream = path, suffix_of(path), raw, decompressed(path, raw)

    def lines(self) -> Lines:
        """From the first again, with a new decompressor: one that has met damage cannot be rewound."""
        self.raw.seek(0)
        self.stream = decompressed(self.path, self.raw)
        return numbered_lines(self.path, self.stream)

    def head(self) -> list[str]:
        return list(first_lines(self.lines()))

    @cached_property
    def opening(self) -> str:
        """The first line with text or, if that is only brackets as in indented JSON, the first few."""
        filled = filter(str.strip, first_lines(self.lines()))
        first = next(filled, "")
        return first if first.strip("[{ \t\n") else first + "".join(islice(filled, 4))

    def format(
        self, past_brackets: bool = True
    ) -> Literal["tensorflow-datasets", "Parquet", "JSON", "JSON Lines", "text"]:
        if tfds.is_shard(self.path):
            return "tensorflow-datasets"
        with suppress(*DAMAGE):  # The reader of lines will report it.
            if self.suffix == ".parquet" or self.stream.read(len(parquet.START)) == parquet.START:
                return "Parquet"
        opening = self.opening if past_brackets else self.opening.partition("\n")[0]
        if self.suffix in _JSON_SUFFIXES or _JSON_START.match(opening):
            return "JSON" if _LIST_OR_INDENTED.match(opening) else "JSON Lines"
        return "text"


@contextmanager
def opened(path: Path) -> Iterator[Source]:
    with path.open("rb") as raw:
        try:
            yield Source(path, raw)
        except DAMAGE as error:  # Beneath Parquet or TFRecord, which have no lines to name.
            raise damaged(path, error) from None
