"""The token store: a corpus tokenized once, with its boundaries. docs/formats.md has the layout."""

import hashlib
import os
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.folders import Json, build_once, digest_of, on_disk, read_manifest
from data_pipeline.mapping import MappedArray
from data_pipeline.tokenizers import Vocabulary

_ARRAYS = ("tokens", "sentence_ends", "document_ends", "document_hashes")
_OFFSET, _HASH = "<i8", "<u8"


class Store:
    """Memory-mapped arrays. Every document ends in </s>, and the ends are offsets into `tokens`."""

    def __init__(self, folder: Path):
        self.summary = summary = read_manifest(folder)["result"]
        self.folder, self._copy = folder, on_disk(folder, [f"{name}.bin" for name in _ARRAYS])
        self.fingerprint: str = summary["fingerprint"]
        documents = summary["documents"]
        self.text = MappedArray(*self._checked("tokens", summary["dtype"], summary["tokens"] + documents))
        self.tokens = self.text.values
        self.sentence_ends = self._map("sentence_ends", _OFFSET, summary["sentences"])
        self.document_ends = self._map("document_ends", _OFFSET, documents)
        self.document_hashes = self._map("document_hashes", _HASH, documents)

    def document_sizes(self) -> np.ndarray:
        return np.diff(self.document_ends, prepend=0) - 1

    def verify(self) -> None:
        """That no byte has changed since it was prepared. The cache remembers files that have passed."""
        files = [self._copy / f"{name}.bin" for name in _ARRAYS]

        def check(_: Path) -> Json:
            digests = [digest_of(file).hex() for file in files]
            if _fingerprint(digests) != self.fingerprint:
                pairs = zip(files, digests, self.summary.get("digests", digests), strict=True)
                name = next((file.name for file, now, then in pairs if now != then), "*.bin")
                copy = f", or {self._copy} if that copy is at fault" if self._copy != self.folder else ""
                raise UserError(f"{self.folder / name} has changed since it was prepared: replace it{copy}")
            return {}

        stamps = [[str(file.resolve()), file.stat().st_ctime_ns] for file in files]
        build_once(None, "check", {"store": self.fingerprint, "files": stamps}, check)

    def _map(self, name: str, dtype: str, count: int) -> np.ndarray:
        return np.asarray(np.memmap(*self._checked(name, dtype, count), mode="r"))

    def _checked(self, name: str, dtype: str, count: int) -> tuple[Path, str]:
        path = self._copy / f"{name}.bin"
        found, expected = path.stat().st_size if path.exists() else 0, count * np.dtype(dtype).itemsize
        if found != expected:
            raise UserError(
                f"{self.folder / path.name} has {found:,} bytes, not {expected:,}: the store is damaged"
            )
        return path, dtype


class Encoded(NamedTuple):
    """Some text, which may begin and stop inside a document. The ends are offsets into `ids`."""

    ids: np.ndarray
    sentence_ends: np.ndarray
    document_ends: np.ndarray
    document_hashes: np.ndarray
    words: int = 0


class StoreWriter(ExitStack):
    """Appends to a store's files, keeping nothing in memory. It goes on from the `counts` of a `sync`."""

    def __init__(self, folder: Path, vocabulary: Vocabulary, counts: dict[str, int] | None = None):
        super().__init__()
        self._vocabulary, self._types = vocabulary, (vocabulary.dtype, _OFFSET, _OFFSET, _HASH)
        self._counts = Counter(counts)
        self._files = [self.enter_context((folder / f"{name}.bin").open("a+b")) for name in _ARRAYS]
        sizes = (self._written, self._counts["sentences"], *[self._counts["documents"]] * 2)
        for file, size, dtype in zip(self._files, sizes, self._types, strict=True):
            file.truncate(size * np.dtype(dtype).itemsize)
            file.seek(0)
        self._digests = [hashlib.file_digest(file, "sha256") for file in self._files]
        self._unfinished = 0  # Tokens that are written of a document that has not ended.

    @property
    def _written(self) -> int:
        return self._counts["tokens"] + self._counts["documents"]

    def append(self, text: Encoded) -> None:
        """A sentence or a document may have no tokens, as of control characters. It is dropped."""
        kept = np.diff(text.document_ends, prepend=-self._unfinished) > 0
        ends, sentences = text.document_ends[kept], text.sentence_ends
        sentences = np.unique(np.append(sentences, 0) if self._unfinished else sentences[sentences > 0])
        self._unfinished = int(len(text.ids) - (ends[-1] if len(ends) else -self._unfinished))
        if self._unfinished:  # Its last sentence waits, as the document's </s> may be all that follows.
            sentences = sentences[:-1]
        # Each offset moves along by the </s> that go in up to it.
        offsets = (self._written + some + ends.searchsorted(some, side="right") for some in (sentences, ends))
        arrays = np.insert(text.ids, ends, self._vocabulary.end), *offsets, text.document_hashes[kept]
        for array, dtype, file, digest in zip(arrays, self._types, self._files, self._digests, strict=True):
            file.write(data := array.astype(dtype).data)
            digest.update(data)
        unknown = self._vocabulary.unknown
        self._counts.update(
            documents=len(ends),
            sentences=len(sentences),
            tokens=len(text.ids),
            words=text.words,
            unknown=0 if unknown is None else int(np.count_nonzero(text.ids == unknown)),
            empty=len(kept) - len(ends),
        )

    def sync(self) -> dict[str, int]:
        """Between two documents: puts everything on the disk."""
        for file in self._files:
            file.flush()
            os.fsync(file.fileno())
        return dict(self._counts)

    def summary(self) -> Json:
        digests = [digest.hexdigest() for digest in self._digests]
        identity = {"fingerprint": _fingerprint(digests), "digests": digests}
        return {**self._counts, "dtype": self._vocabulary.dtype, **identity}


def _fingerprint(digests: list[str]) -> str:
    return hashlib.sha256(bytes.fromhex("".join(digests))).hexdigest()[:24]
