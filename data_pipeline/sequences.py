"""A task's token sequences. Each is slices of one pool, so that a passage is held only once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import tokenizers

from data_pipeline.mapping import ranges
from data_pipeline.tokenizers import Tokenizer
from data_pipeline.tokenizers.encoders import LibraryEncoder

_TEXTS_AT_ONCE = 256


class Frame(NamedTuple):
    """The ids before, between and after a sequence's texts."""

    head: tuple[int, ...]
    middle: tuple[int, ...]
    tail: tuple[int, ...]
    pad: int

    def size(self, texts: int) -> int:
        return len(self.head) + (texts - 1) * len(self.middle) + len(self.tail)


class Pool:
    """Encodes each distinct text once. A literal <s> or [SEP] stays text."""

    def __init__(self, tokenizer: Tokenizer):
        self._backend = LibraryEncoder(tokenizer, tokenizer.prefix_space).backend
        self._parts: list[np.ndarray] = []
        self._size = 0

    def add(self, texts: Sequence[str]) -> np.ndarray:
        """int64 [texts, 2]: where each starts in the pool, and its size."""
        slices = {text: place for text, place, _ in self._encode(texts, self._backend.encode_batch_fast)}
        return np.array([slices[text] for text in texts], np.int64).reshape(-1, 2)

    def add_with_offsets(self, texts: Sequence[str]) -> Iterator[tuple[str, int, np.ndarray]]:
        """Each distinct text, its start, and the range of characters of each token, int32 [tokens, 2]."""
        for text, (start, _), encoding in self._encode(texts, self._backend.encode_batch):
            yield text, start, np.array(encoding.offsets, np.int32).reshape(-1, 2)

    def take(self) -> np.ndarray:
        """All the ids, of which the pool then lets go."""
        parts, self._parts = self._parts, []
        return np.concatenate(parts)

    def _encode(
        self, texts: Sequence[str], encode: Callable
    ) -> Iterator[tuple[str, tuple[int, int], tokenizers.Encoding]]:
        distinct = list(dict.fromkeys(texts))
        for first in range(0, len(distinct), _TEXTS_AT_ONCE):
            some = distinct[first : first + _TEXTS_AT_ONCE]
            ids: list[int] = []
            for text, encoding in zip(some, encode(some, add_special_tokens=False), strict=True):
                yield text, (self._size + len(ids), len(encoding)), encoding
                ids += encoding.ids
            self._parts.append(np.array(ids, np.int32))
            self._size += len(ids)


@dataclass(frozen=True)
class Sequences:
    """An item is a sequence, or one for each of a question's options."""

    pool: np.ndarray
    slices: np.ndarray  # int64 [items, options, texts, 2]: a start in the pool, and a size.
    frame: Frame

    @cached_property
    def sizes(self) -> np.ndarray:
        """Of each item's longest sequence."""
        return self.slices[..., 1].sum(2).max(1) + self.frame.size(self.slices.shape[2])

    def lay_out(
        self,
        items: np.ndarray,
        rows: np.ndarray,
        columns: np.ndarray,
        slots: np.ndarray,
        shape: tuple[int, int],
    ) -> dict[str, np.ndarray]:
        """Tokens [rows, options, length] with each item at its place, and what tells the items apart."""
        slices, (head, middle, tail, pad) = self.slices[items], self.frame
        options, is_pair = slices.shape[1], slices.shape[2] == 2
        sizes = slices[..., 1].reshape(-1, slices.shape[2])
        lengths = sizes.sum(1) + self.frame.size(sizes.shape[1])
        origins = ((rows[:, None] * options + np.arange(options)) * shape[1] + columns[:, None]).ravel()
        tokens, numbers, positions = np.zeros((3, shape[0], options, shape[1]), np.int32)
        tokens[:], is_second = pad, np.zeros(tokens.shape, bool)

        places = ranges(origins, lengths)
        numbers.flat[places] = np.repeat(np.repeat(slots + 1, options), lengths)
        positions.flat[places] = places - np.repeat(origins, lengths)
        at = origins
        for text, marks in enumerate([head, middle] if is_pair else [head]):
            tokens.flat[at[:, None] + np.arange(len(marks))] = marks
            at = at + len(marks)
            if text:
                is_second.flat[ranges(at, sizes[:, text] + len(tail))] = True
            starts = slices[:, :, text, 0].ravel()
            tokens.flat[ranges(at, sizes[:, text])] = self.pool[ranges(starts, sizes[:, text])]
            at = at + sizes[:, text]
        tokens.flat[at[:, None] + np.arange(len(tail))] = tail
        real = np.count_nonzero(numbers, axis=(1, 2)).astype(np.int32)
        return {
            "tokens": tokens,
            "numbers": numbers,
            "positions": positions,
            "is_second": is_second,
            "lengths": real,
        }
