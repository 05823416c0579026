"""The token store: a corpus tokenized once, with its boundaries. docs/formats.md has the layout."""

import hashlib
import mmap
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.folders import Json, read_manifest
from data_pipeline.tokenizers import Vocabulary

_ARRAYS = ("tokens", "sentence_ends", "document_ends", "document_hashes")
_OFFSET, _HASH = "<i8", "<u8"


class Store:
    """Memory-mapped arrays. Every document ends in </s>, and the ends are offsets into `tokens`."""

    def __init__(self, folder: Path):
        manifest = read_manifest(folder)
        summary = manifest["result"]
        self.folder = folder
        self.fingerprint: str = summary["fingerprint"]
        self.tokenizer_fingerprint: str = manifest["request"]["tokenizer"]
        documents = summary["documents"]
        # Rows are read at random, where the kernel's read-ahead would fetch a hundred times too much.
        self.tokens = self._map("tokens", summary["dtype"], summary["tokens"] + documents, mmap.MADV_RANDOM)
        self.sentence_ends = self._map("sentence_ends", _OFFSET, summary["sentences"])
        self.document_ends = self._map("document_ends", _OFFSET, documents)
        self.document_hashes = self._map("document_hashes", _HASH, documents)

    def document_sizes(self) -> np.ndarray:
        return np.diff(self.document_ends, prepend=0) - 1

    def _map(self, name: str, dtype: str, count: int, advice: int = mmap.MADV_NORMAL) -> np.ndarray:
        path = self.folder / f"{name}.bin"
        found, expected = path.stat().st_size, count * np.dtype(dtype).itemsize
        if found != expected:
            raise UserError(f"{path} has {found:,} bytes, not {expected:,}: the store is damaged")
        with path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapping.madvise(advice)
        return np.frombuffer(mapping, dtype)


class StoreWriter(ExitStack):
    """Appends encoded sentences to a store's files, keeping none in memory."""

    def __init__(self, folder: Path, vocabulary: Vocabulary):
        super().__init__()
        self._files = [self.enter_context((folder / f"{name}.bin").open("wb")) for name in _ARRAYS]
        self._digests = [hashlib.sha256() for _ in _ARRAYS]
        self._end = vocabulary.end
        self._dtype = vocabulary.dtype
        self._tokens = self._sentences = self._documents = 0

    def append(self, sentences: list[list[int]], last_sentences: dict[int, int]) -> None:
        """`last_sentences` maps the place of each sentence that ends a document to that document's hash."""
        for place in last_sentences:
            sentences[place].append(self._end)
        ends = (self._tokens + np.cumsum([len(ids) for ids in sentences])).astype(_OFFSET)
        tokens = np.fromiter(chain.from_iterable(sentences), self._dtype, ends[-1] - self._tokens)
        arrays = tokens, ends, ends[list(last_sentences)], np.array(list(last_sentences.values()), _HASH)
        for array, file, digest in zip(arrays, self._files, self._digests, strict=True):
            file.write(array.data)
            digest.update(array.data)
        self._tokens += len(tokens)
        self._sentences += len(sentences)
        self._documents += len(last_sentences)

    def summary(self) -> Json:
        return {
            "documents": self._documents,
            "sentences": self._sentences,
            "tokens": self._tokens - self._documents,
            "dtype": self._dtype,
            "fingerprint": hashlib.sha256(b"".join(d.digest() for d in self._digests)).hexdigest()[:24],
        }
