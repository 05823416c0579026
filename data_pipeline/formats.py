"""RoBERTa's full-sentences rows: consecutive whole sentences, running on across documents.

A row is `<s> text </s>` and then padding, with one more </s> between two documents.
"""

import hashlib
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from data_pipeline.folders import Json, build_once
from data_pipeline.split import Selection
from data_pipeline.tokenizers import Vocabulary


class Rows(Protocol):
    """Rows that can be read in any order."""

    def __len__(self) -> int: ...

    def read(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Tokens, int32 [rows, length], and how many of each row are not padding, int32 [rows]."""


class FullSentences:
    def __init__(self, selections: Sequence[Selection], vocabulary: Vocabulary, length: int):
        self._vocabulary, self._length = vocabulary, length
        self._tokens = [selection.store.tokens for selection in selections]
        self._spans = [_cached_spans(selection, vocabulary.end, length) for selection in selections]
        self._first_rows = np.cumsum([0, *map(len, self._spans)])

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    def read(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tokens = np.empty((len(rows), self._length), np.int32)
        lengths = np.empty(len(rows), np.int32)
        columns = np.arange(self._length)
        stores = self._first_rows.searchsorted(rows, side="right") - 1
        for store in np.unique(stores):
            here, text = stores == store, self._tokens[store]
            starts, ends = self._spans[store][rows[here] - self._first_rows[store]].T
            tokens[here, 1:] = text.take(starts[:, None] + columns[:-1], mode="clip")
            lengths[here] = 1 + ends - starts + (text[ends - 1] != self._vocabulary.end)
        tokens[:, 0] = self._vocabulary.start
        tokens[np.arange(len(rows)), lengths - 1] = self._vocabulary.end
        tokens[columns >= lengths[:, None]] = self._vocabulary.pad
        return tokens, lengths


class RandomRows:
    """Full rows of random ordinary ids, for timing without a corpus."""

    def __init__(self, vocabulary: Vocabulary, length: int):
        ordinary = np.setdiff1d(np.arange(vocabulary.size), vocabulary.special)
        self._tokens = np.random.default_rng(0).choice(ordinary, (1024, length)).astype(np.int32)
        self._tokens[:, 0], self._tokens[:, -1] = vocabulary.start, vocabulary.end

    def __len__(self) -> int:
        return len(self._tokens)

    def read(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._tokens[rows], np.full(len(rows), self._tokens.shape[1], np.int32)


def _cached_spans(selection: Selection, end_id: int, length: int) -> np.ndarray:
    def write(folder: Path) -> Json:
        spans = _pack(selection, end_id, length)
        np.save(folder / "spans.npy", spans)
        return {"rows": len(spans)}

    documents = hashlib.sha256(selection.documents.data).hexdigest()
    request = {"store": selection.store.fingerprint, "documents": documents, "length": length}
    folder, _ = build_once(None, "index", request, write)
    return np.load(folder / "spans.npy", mmap_mode="r")


def _pack(selection: Selection, end_id: int, length: int) -> np.ndarray:
    """Each row's start and end in the store, int64 [rows, 2]. Every token is in exactly one row."""
    store, room = selection.store, length - 2
    edges = np.flatnonzero(np.diff(selection.documents, prepend=False, append=False))
    stretches = np.concatenate([[0], store.document_ends])[edges].reshape(-1, 2)
    sentence_ends = store.sentence_ends.data
    spans = array("q")
    for start, stop in stretches.tolist():
        following = bisect_right(sentence_ends, start)
        while start < stop:
            first, last = following, min(following + length, len(sentence_ends))
            following = bisect_right(sentence_ends, min(start + room + 1, stop), first, last)
            # One token over the room still fits if it is the </s> that the row needs anyway.
            overfull = following > first and sentence_ends[following - 1] > start + room
            if overfull and store.tokens[start + room] != end_id:
                following -= 1
            # A sentence that is longer than a row goes on in the next one.
            end = sentence_ends[following - 1] if following > first else start + room
            spans.extend((start, end))
            start = end
    return np.frombuffer(spans, np.int64).reshape(-1, 2)
