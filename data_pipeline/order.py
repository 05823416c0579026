"""Batches as pure functions of the seed and the global row number. Nothing here has state."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import NotRequired, TypedDict

import numpy as np

from data_pipeline.formats import Rows

_FEISTEL_ROUNDS = 6
# Streams of the hash, beside the seed: training rows, validation rows, then the shuffle's rounds.
_TRAINING, _VALIDATION, _SHUFFLE = 0, 1, 2


class HostBatch(TypedDict):
    tokens: np.ndarray  # int32 [rows, length]
    lengths: np.ndarray  # int32 [rows]
    keys: np.ndarray  # uint32 [rows, 2], from which the device draws each row's masks and dropout
    replayed: NotRequired[np.ndarray]  # bool [rows]


# The batch that follows a number of steps.
Batches = Callable[[int], HostBatch]


def training_batch(rows: Rows, seed: int, first: int, count: int) -> HostBatch:
    """Global rows `first` to `first + count` of an endless run of freshly shuffled epochs."""
    numbers = np.arange(first, first + count, dtype=np.uint64)
    tokens, lengths = rows.read(shuffle(numbers, len(rows), seed))
    return {"tokens": tokens, "lengths": lengths, "keys": _row_keys(numbers, seed, _TRAINING)}


def shuffled(rows: Rows, size: int, seed: int) -> Batches:
    return lambda step: training_batch(rows, seed, step * size, size)


@dataclass(frozen=True)
class Mixture:
    """Batches of new rows and remembered ones, whose share moves evenly between the two `shares`."""

    new: Rows
    memory: Rows
    shares: tuple[float, float]
    steps: int
    size: int
    seed: int

    def __call__(self, step: int) -> HostBatch:
        first, stop = self._replayed_before(step), self._replayed_before(step + 1)
        numbers = np.arange(step * self.size, (step + 1) * self.size)
        new = np.arange(numbers[0] - first, numbers[-1] + 1 - stop)
        parts = [
            rows.read(shuffle(chosen, len(rows), self.seed))
            for rows, chosen in [(self.new, new), (self.memory, np.arange(first, stop))]
            if len(chosen)
        ]
        tokens, lengths = map(np.concatenate, zip(*parts, strict=True))
        keys, replayed = _row_keys(numbers, self.seed, _TRAINING), np.arange(self.size) >= len(new)
        return {"tokens": tokens, "lengths": lengths, "keys": keys, "replayed": replayed}

    def _replayed_before(self, step: int) -> int:
        """Rounded once, so that the share holds even where it is less than a row of a batch."""
        step, (first, last) = min(step, self.steps), map(Fraction, self.shares)
        return int(self.size * step * (first + (last - first) * step / (2 * self.steps)))


def validation_batch(rows: Rows, chosen: np.ndarray, count: int) -> HostBatch:
    """The chosen rows, filled up to `count` with empty ones. No seed: all runs share these masks."""
    numbers = np.resize(chosen, count)
    tokens, lengths = rows.read(numbers)
    lengths[len(chosen) :] = 0
    return {"tokens": tokens, "lengths": lengths, "keys": _row_keys(numbers, 0, _VALIDATION)}


def shuffle(numbers: np.ndarray, size: int, seed: int) -> np.ndarray:
    """The row behind each global row number: a Feistel permutation of `range(size)` for each epoch."""
    epochs, places = np.divmod(numbers.astype(np.uint64), np.uint64(size))
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    low_bits = (1 << half) - 1
    keys = [_hash(epochs, seed, _SHUFFLE + round) for round in range(_FEISTEL_ROUNDS)]
    # The network permutes a power of four; going round again until inside `size` keeps it one-to-one.
    walking = np.arange(len(places))
    while len(walking):
        left, right = places[walking] >> half, places[walking] & low_bits
        for key in keys:
            left, right = right, left ^ (_mix(right ^ key[walking]) & low_bits)
        places[walking] = left << half | right
        walking = walking[places[walking] >= size]
    return places.astype(np.int64)


def _row_keys(numbers: np.ndarray, seed: int, stream: int) -> np.ndarray:
    return _hash(numbers.astype(np.uint64), seed, stream).view(np.uint32).reshape(-1, 2)


def _hash(numbers: np.ndarray, seed: int, stream: int) -> np.ndarray:
    return _mix(_mix(numbers) ^ _mix(np.array([stream << 32 | seed], np.uint64)))


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31
