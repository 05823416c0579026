"""Finds a corpus's files and streams the documents in them."""

import glob
import gzip
import hashlib
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from pathlib import Path

from data_pipeline.console import progress_bar, say
from data_pipeline.errors import UserError
from data_pipeline.folders import MANIFEST, Json, PathLike, local_path, read_manifest

MAX_LINE_CHARACTERS = 250_000_000
LONGEST_BLOCK_CHARACTERS = 100_000

_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_UNREAD_SUFFIXES = {".csv", ".tsv", ".parquet", ".arrow", ".html", ".xml", ".pdf", ".docx", ".xlsx"}
_UNREAD_SUFFIXES |= {".bz2", ".xz", ".zst", ".zip", ".tar", ".tgz"}

NumberedLines = Iterable[tuple[int, str]]


class Corpus:
    """The documents of some files, folders and globs. After a pass, it holds that pass's counts."""

    documents: int
    skipped: int

    def __init__(self, names: Sequence[PathLike], text_field: str = "text"):
        if not names:
            raise UserError("no text was given: name a file, a folder or a glob")
        # A file that two names lead to is read once.
        self.files = list({file.resolve(): file for name in names for file in _find_files(name)}.values())
        self.text_field = text_field
        self.bytes = sum(file.stat().st_size for file in self.files)
        # An empty corpus or a wrong field shows now, not after hours spent on another one.
        next(self.read("check"))

    def identity(self) -> Json:
        """What the documents depend on: the content of the files, wherever they lie."""
        digest = hashlib.sha256()
        for file in self.files:
            with file.open("rb") as raw:
                digest.update(hashlib.file_digest(raw, "sha256").digest() + _suffix(file).encode())
        return {"files": digest.hexdigest(), "text_field": self.text_field}

    def read(self, label: str) -> Iterator[str]:
        self.documents = self.skipped = bytes_done = 0
        with progress_bar(label, total=self.bytes, unit="B", unit_scale=True) as bar:
            for file in self.files:
                with file.open("rb") as raw, _as_text(file, raw) as decoded:
                    for text in _documents(file, _lines(file, decoded), self.text_field):
                        if not text or text.isspace():
                            self.skipped += 1
                            continue
                        self.documents += 1
                        if self.documents % 64 == 0:
                            bar.update(bytes_done + raw.tell() - bar.n)
                        yield text
                bytes_done += file.stat().st_size
        if not self.documents:
            others = f" and {len(self.files) - 1} more files" if len(self.files) > 1 else ""
            raise UserError(f"{self.files[0]}{others}: the corpus is empty, no document has any text")


def _find_files(name: PathLike) -> list[Path]:
    path = local_path(name)
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        raise UserError(f"{name}: no such file or folder")
    files = [file for match in matches for file in _files_under(match)]
    if not files:
        raise UserError(f"{name}: the corpus is empty, there are no files in it")
    return files


def _files_under(path: Path) -> Iterator[Path]:
    if path.is_dir():
        if manifest := read_manifest(path):
            raise UserError(f"{path} is a robertax {manifest['kind']}, not text")
        for child in sorted(path.iterdir()):
            # A run may well lie inside its corpus, as with --data . --out run.
            if (child / MANIFEST).is_file():
                say(f"Passing over {child}, which robertax wrote")
            elif not child.name.startswith("."):
                yield from _files_under(child)
    elif not path.is_file():
        raise UserError(f"{path} is not a regular file: a corpus is read more than once")
    elif _suffix(path) in _UNREAD_SUFFIXES:
        raise UserError(f"{path}: cannot read {_suffix(path)} files; convert it to plain text or JSON Lines")
    else:
        yield path


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _as_text(path: Path, raw: io.BufferedReader) -> io.TextIOWrapper:
    stream = gzip.GzipFile(fileobj=raw) if path.suffix.lower() == ".gz" else raw
    # Bad bytes become surrogates here, so that the error can name their line.
    return io.TextIOWrapper(stream, encoding="utf-8", errors="surrogateescape")


def _lines(path: Path, file: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    number = 0
    try:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
            if len(line) == MAX_LINE_CHARACTERS:
                raise UserError(f"{path}:{number}: the line has over {MAX_LINE_CHARACTERS:,} characters")
            if not is_unicode(line):
                raise UserError(f"{path}:{number}: not UTF-8 text; save the file as UTF-8")
            if "\0" in line:
                raise UserError(
                    f"{path}:{number}: a NUL byte, as in UTF-16 or a binary file; save plain UTF-8"
                )
            # Files joined by `cat` have a byte-order mark in the middle too.
            yield number, line.removeprefix("\ufeff")
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path}:{number + 1}: the gzip file is cut off or damaged ({error})") from None


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _documents(path: Path, lines: Iterator[tuple[int, str]], text_field: str) -> Iterator[str | None]:
    first = next((numbered for numbered in lines if numbered[1].strip()), (0, ""))
    if _suffix(path) in _JSON_SUFFIXES or _JSON_START.match(first[1]):
        return _json_documents(path, chain([first], lines), text_field)
    return _plain_documents(chain([first], lines))


def _plain_documents(lines: NumberedLines) -> Iterator[str]:
    """Blocks between blank lines. In a block that is huge, or the whole file, each line is a document."""
    held: list[str] = []
    blocks = 0
    for has_text, block in groupby((line.rstrip() for _, line in lines), bool):
        if not has_text:
            continue
        if held:
            yield "\n".join(held)
        held, size, blocks = [], 0, blocks + 1
        for line in block:
            held.append(line)
            size += len(line)
            if size > LONGEST_BLOCK_CHARACTERS:
                yield from held
                held = []
    yield from ["\n".join(held)] if held and blocks > 1 else held


def _json_documents(path: Path, lines: NumberedLines, text_field: str) -> Iterator[str | None]:
    for number, line in lines:
        if not line.strip():
            continue
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise UserError(f"{path}:{number}: not JSON ({reason}); write one object on each line") from None
        if not isinstance(record, dict):
            raise UserError(f"{path}:{number}: not a JSON object; write one object on each line")
        if text_field not in record:
            raise UserError(
                f"{path}:{number}: no field {text_field!r} among {list(record)[:20]}; "
                "name the right one with --text-field or data.text_field"
            )
        text = record[text_field]
        if text is not None and not isinstance(text, str):
            raise UserError(f"{path}:{number}: {text_field!r} must be a string, not {type(text).__name__}")
        if text and not is_unicode(text):
            raise UserError(
                f"{path}:{number}: {text_field!r} holds half of a surrogate pair; mend or drop it"
            )
        yield text
