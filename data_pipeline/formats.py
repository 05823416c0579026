"""The ways in which stores are cut into rows."""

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


class Joined:
    """Some sets of rows of one length, end to end."""

    def __init__(self, parts: Sequence[Rows], length: int):
        self._parts, self._length = parts, length
        self._first_rows = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    def read(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tokens, lengths = np.empty((len(rows), self._length), np.int32), np.empty(len(rows), np.int32)
        parts = self._first_rows.searchsorted(rows, side="right") - 1
        for part in np.unique(parts):
            here = parts == part
            tokens[here], lengths[here] = self._parts[part].read(rows[here] - self._first_rows[part])
        return tokens, lengths


def cut_rows(selections: Sequence[Selection], vocabulary: Vocabulary, length: int, causal: bool) -> Rows:
    kind = Blocks if causal else FullSentences
    return Joined([kind(selection, vocabulary, length) for selection in selections], length)


class FullSentences:
    """RoBERTa's rows: consecutive whole sentences, running on across documents.

    A row is `<s> text </s>` and then padding, with one more </s> between two documents.
    """

    def __init__(self, selection: Selection, vocabulary: Vocabulary, length: int):
        self._text, self._vocabulary, self._columns = selection.store.tokens, vocabulary, np.arange(length)
        self._spans = _cached_spans(selection, vocabulary.end, length)

    def __len__(self) -> int:
        return len(self._spans)

    def read(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts, ends = self._spans[rows].T
        tokens = self._text.take(starts[:, None] + self._columns - 1, mode="clip").astype(np.int32)
        lengths = (1 + ends - starts + (self._text[ends - 1] != self._vocabulary.end)).astype(np.int32)
        tokens[:, 0] = self._vocabulary.start
        tokens[np.arange(len(rows)), lengths - 1] = self._vocabulary.end
        tokens[self._columns >= lengths[:, None]] = self._vocabulary.pad
        return tokens, lengths


class Blocks:
    """GPT's rows: the documents, each with its end token, cut every `length` tokens. The last is padded."""

    def __init__(self, selection: Selection, vocabulary: Vocabulary, length: int):
        self._text, self._pad, self._length = selection.store.tokens, vocabulary.pad, length
        starts, stops = _stretches(selection).T
        # Where each stretch ends, and how far it has moved, once the gaps between them are closed.
        self._ends = np.cumsum(stops - starts)
        self._shifts, self._size = stops - self._ends, int((stops - starts).sum())

    def __len__(self) -> int:
        return -(-self._size // self._length)

    def read(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        places = rows[:, None] * self._length + np.arange(self._length)
        shifts = self._shifts.take(self._ends.searchsorted(places, side="right"), mode="clip")
        tokens, real = self._text.take(places + shifts, mode="clip"), places < self._size
        return np.where(real, tokens, self._pad).astype(np.int32), real.sum(1, dtype=np.int32)


class Prompted:
    """Rows that are one token longer: a domain's prompt at `column` or, if there is none, more padding."""

    def __init__(self, rows: Rows, prompt: int | None, column: int, pad: int):
        self._rows, self._prompt, self._column, self._pad = rows, prompt, column, pad

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tokens, lengths = self._rows.read(rows)
        if self._prompt is None:
            return np.insert(tokens, tokens.shape[1], self._pad, axis=1), lengths
        return np.insert(tokens, self._column, self._prompt, axis=1), lengths + 1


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


def _stretches(selection: Selection) -> np.ndarray:
    """The start and end of each unbroken run of chosen documents, int64 [stretches, 2]."""
    edges = np.flatnonzero(np.diff(selection.documents, prepend=False, append=False))
    return np.concatenate([[0], selection.store.document_ends])[edges].reshape(-1, 2)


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
    sentence_ends = store.sentence_ends.data
    spans = array("q")
    for start, stop in _stretches(selection).tolist():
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
