"""Streams the documents of some files, each by the reader that its content calls for."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from data_pipeline.console import progress_bar
from data_pipeline.documents import json_lines, json_values, parquet, plain, tables, tfds, wikipedia
from data_pipeline.documents.files import find_files, suffix_of
from data_pipeline.documents.records import EMPTY, Records, Skipped, Text
from data_pipeline.documents.source import Source, opened
from data_pipeline.errors import UserError
from data_pipeline.folders import Json, digest_of
from data_pipeline.storage.paths import PathLike

# 3 reads as 2 does. Its own number keeps new runs from what 2 cached of a few untidy files that it misread.
NEWEST_RULES = 3
DOCUMENT_UNITS = ("blocks", "lines", "files")


class Document(NamedTuple):
    text: Text
    style: str  # How its sentences are told apart.


@dataclass(frozen=True)
class Place:
    """How far a pass has come. Another pass can start there."""

    file: int = 0
    records: int = 0  # Of that file.
    skipped: Counter[str] = field(default_factory=Counter)  # By reason.
    formats: Counter[str] = field(default_factory=Counter)  # Of the files that are done.


class Corpus:
    """The documents of some files, folders and globs."""

    def __init__(
        self,
        names: Sequence[PathLike],
        text_field: str = "text",
        documents: str | None = None,
        rules: int = NEWEST_RULES,
    ):
        if not names:
            raise UserError("no text was given: name a file, a folder or a glob")
        if documents not in (None, *DOCUMENT_UNITS):
            raise UserError(
                f"--documents {documents} is not allowed: it must be {' or '.join(DOCUMENT_UNITS)}"
            )
        # A file that two names lead to is read once.
        found = [(name, file) for name in names for file in find_files(name)]
        self.files = list({file.resolve(): file for _, file in found}.values())
        self.text_field, self.documents, self.rules = text_field, documents, rules
        self._stamps = [_stamp(file) for file in self.files]
        self.bytes, self.share_read = sum(size for size, _ in self._stamps), 1.0
        # An empty corpus or a wrong field shows now, not after hours spent on another one.
        for file in {(name, suffix_of(file)): file for name, file in found[1:]}.values():
            with opened(file) as source:
                next(self._records_of(source)[1], None)
        if next(self.read("check"), None) is None:
            others = f" and {len(self.files) - 1} more files" if len(self.files) > 1 else ""
            raise UserError(f"{self.files[0]}{others}: the corpus is empty, no document has any text")

    @cached_property
    def digests(self) -> dict[Path, bytes]:
        return {file: digest_of(file) for file in self.files}

    def identity(self) -> Json:
        """What the documents depend on: the content of the files, wherever they lie."""
        digest = hashlib.sha256(
            b"".join(own + suffix_of(file).encode() for file, own in self.digests.items())
        )
        options = (
            {"documents": self.documents, "rules": self.rules} if self.rules > 1 or self.documents else {}
        )
        return {"files": digest.hexdigest(), "text_field": self.text_field, **options}

    @property
    def place(self) -> Place:
        """Just past the last document that was read."""
        return replace(self._at, records=self._records, skipped=self._at.skipped.copy())

    def read(self, label: str, start: Place | None = None) -> Iterator[Document]:
        self._at = start = start or Place()
        done = sum(size for size, _ in self._stamps[: start.file])
        with progress_bar(label, total=self.bytes, initial=done, unit="B", unit_scale=True) as bar:
            for number, file in list(enumerate(self.files))[start.file :]:
                with opened(file) as source:
                    kind, records = self._records_of(source)
                    style = (
                        "lines" if kind == "sentence lines" else "prose" if self.rules > 1 else "first rules"
                    )
                    for self._records, text in enumerate(records, 1):
                        if self._records % 64 == 0:
                            self.share_read = (done + source.raw.tell()) / self.bytes
                            bar.update(done + source.raw.tell() - bar.n)
                        if self._records <= self._at.records:
                            continue
                        if isinstance(text, str) and (not text or text.isspace()):
                            text = EMPTY
                        if isinstance(text, Skipped):
                            self._at.skipped[text.reason] += 1
                        else:
                            yield Document(text, style)
                if _stamp(file) != self._stamps[number]:
                    raise UserError(f"{file} changed while it was being read: repeat the command")
                done, self._records = done + self._stamps[number][0], 0
                self._at = Place(number + 1, 0, self._at.skipped, self._at.formats + Counter([kind]))

    def _records_of(self, source: Source) -> tuple[str, Records]:
        """With the name of the file's format."""
        path, field, is_old = source.path, self.text_field, self.rules == 1
        match kind := source.format(past_brackets=not is_old):
            case "tensorflow-datasets":
                return kind, tfds.read(path, source.stream, field)
            case "Parquet":
                return kind, parquet.read(path, source.stream, field)
            case "JSON" | "JSON Lines":
                is_wiki = not is_old and wikipedia.JSON_START.match(source.opening)
                records = (json_values if kind == "JSON" else json_lines).read(path, source.lines(), field)
                return ("WikiExtractor", map(wikipedia.unescaped, records)) if is_wiki else (kind, records)
        if is_old and source.suffix not in tables.SUFFIXES:
            return "prose", plain.read(source.lines(), plain.Layout(), self.documents)
        if wikipedia.START.match(source.opening):
            return "WikiExtractor", wikipedia.read(path, source.lines())
        head = source.head()
        if header := tables.find_header(head, field, source.suffix, self.documents is not None):
            return "table", tables.read(source, header, field)
        layout = plain.judge(head)
        return layout.name, plain.read(source.lines(), layout, self.documents)


def _stamp(file: Path) -> tuple[int, float]:
    return (stat := file.stat()).st_size, stat.st_mtime
