"""Batches as pure functions of the seed and the global row number. Nothing here has state."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NotRequired, TypedDict

import numpy as np

from data_pipeline.hashing import hashed, mix
from data_pipeline.rows import Rows

_FEISTEL_ROUNDS = 6
# Streams of the hash, beside the seed: training rows, validation rows, the shuffle's rounds, static masks.
_TRAINING, _VALIDATION, _SHUFFLE = 0, 1, 2
_STATIC = _SHUFFLE + _FEISTEL_ROUNDS
_SHARE_BITS = 30


type Picked = np.ndarray | slice  # Some places in a batch.
ALL = slice(None)


class HostBatch(TypedDict):
    tokens: np.ndarray  # int32 [rows, length]
    lengths: np.ndarray  # int32 [rows]
    keys: np.ndarray  # uint32 [rows, 2], from which the device draws each row's masks and dropout
    mask_keys: NotRequired[np.ndarray]  # Likewise, for masks that are static.
    replayed: NotRequired[np.ndarray]  # bool [rows]


# The batch that follows a number of steps, or some places in it.
type Batches = Callable[[int, Picked], HostBatch]
# A source of rows, the places in a batch that it fills, and their numbers in its own endless run of epochs.
type _Part = tuple[Rows, np.ndarray, np.ndarray]


def training_batch(
    sources: Sequence[Rows],
    seed: int,
    first: int,
    count: int,
    *,
    weights: Sequence[float] = (1.0,),
    copies: int | None = None,
    places: Picked = ALL,
) -> HostBatch:
    """Global rows `first` to `first + count`. Each source goes through freshly shuffled epochs of its own.

    With `copies`, a row's masks and pairs come round again after that many epochs.
    """
    numbers = np.arange(first, first + count)[places]
    return _assemble(numbers, _interleave(numbers, sources, weights), seed, copies)


@dataclass(frozen=True)
class Shuffled:
    sources: Sequence[Rows]
    size: int
    seed: int
    weights: Sequence[float] = (1.0,)
    copies: int | None = None
    shift: int = 0  # Of the rows' numbers, once a run has changed its batch's size or passed over some.
    ramp: Callable[[int], int] | None = None  # The rows before each step, where batches grow to `size`.

    def first_row(self, step: int) -> int:
        return (self.ramp(step) if self.ramp else step * self.size) + self.shift

    def __call__(self, step: int, places: Picked = ALL) -> HostBatch:
        first, stop = self.first_row(step), self.first_row(step + 1)
        return training_batch(
            self.sources,
            self.seed,
            first,
            stop - first,
            weights=self.weights,
            copies=self.copies,
            places=places,
        )


@dataclass(frozen=True)
class Mixture:
    """Batches of new rows and remembered ones, whose share moves evenly between the two `shares`."""

    new: Rows
    memory: Rows
    shares: tuple[float, float]
    steps: int
    size: int
    seed: int
    copies: int | None = None

    def __call__(self, step: int, places: Picked = ALL) -> HostBatch:
        before, after = self._replayed_before(step), self._replayed_before(step + 1)
        places = np.arange(self.size)[places]
        numbers, replayed = step * self.size + places, places >= self.size - (after - before)
        parts = [
            (self.new, np.flatnonzero(~replayed), numbers[~replayed] - before),
            (self.memory, np.flatnonzero(replayed), places[replayed] - self.size + after),
        ]
        batch = _assemble(numbers, parts, self.seed, self.copies)
        batch["replayed"] = replayed
        return batch

    def _replayed_before(self, step: int) -> int:
        """Rounded once, so that the share holds even where it is less than a row of a batch."""
        step, (first, last) = min(step, self.steps), map(Fraction, self.shares)
        return int(self.size * step * (first + (last - first) * step / (2 * self.steps)))


def evenly(size: int, most: int | None) -> np.ndarray:
    """At most so many numbers of `range(size)`, evenly spread."""
    count = min(size, most or size)
    return np.arange(count) * size // count


def validation_batch(rows: Rows, chosen: np.ndarray, count: int, places: Picked = ALL) -> HostBatch:
    """The chosen rows, filled up to `count` with empty ones. No seed: all runs share these masks."""
    numbers = np.resize(chosen, count)[places]
    tokens, lengths = rows.read(numbers)
    lengths[np.arange(count)[places] >= len(chosen)] = 0
    return {"tokens": tokens, "lengths": lengths, "keys": _words(hashed(numbers, 0, _VALIDATION))}


def shuffle(numbers: np.ndarray, size: int, seed: int) -> np.ndarray:
    """The row behind each global row number: a Feistel permutation of `range(size)` for each epoch."""
    epochs, places = np.divmod(numbers.astype(np.uint64), np.uint64(size))
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    low_bits = (1 << half) - 1
    keys = [hashed(epochs, seed, _SHUFFLE + round) for round in range(_FEISTEL_ROUNDS)]
    # The network permutes a power of four; going round again until inside `size` keeps it one-to-one.
    walking = np.arange(len(places))
    while len(walking):
        left, right = places[walking] >> half, places[walking] & low_bits
        for key in keys:
            left, right = right, left ^ (mix(right ^ key[walking]) & low_bits)
        places[walking] = left << half | right
        walking = walking[places[walking] >= size]
    return places.astype(np.int64)


def _interleave(numbers: np.ndarray, sources: Sequence[Rows], weights: Sequence[float]) -> Iterator[_Part]:
    """Each source takes its share of the rows that those before it left, evenly spaced."""
    places = np.arange(len(numbers))
    for index, (rows, weight) in enumerate(zip(sources, weights, strict=True)):
        share = round(2**_SHARE_BITS * weight / sum(weights[index:]))
        high, low = np.divmod([numbers, numbers + 1], 2**_SHARE_BITS)  # In two parts, against overflow.
        before, after = high * share + (low * share + 2 ** (_SHARE_BITS - 1) >> _SHARE_BITS)
        taken = after > before
        yield rows, places[taken], before[taken]
        places, numbers = places[~taken], (numbers - before)[~taken]


def _assemble(numbers: np.ndarray, parts: Iterable[_Part], seed: int, copies: int | None) -> HostBatch:
    keys, pieces = hashed(numbers, seed, _TRAINING), []
    mask_keys = keys.copy()
    for source, (rows, places, own) in enumerate(parts):
        if len(own):
            chosen = shuffle(own, len(rows), seed)
            if copies:
                mask_keys[places] = hashed(
                    chosen * copies + own // len(rows) % copies, seed, _STATIC + source
                )
            pieces.append((places, *rows.read(chosen, mask_keys[places])))
    places, tokens, lengths = pieces[0]
    if len(pieces) > 1:
        places, tokens, lengths = map(np.concatenate, zip(*pieces, strict=True))
        order = places.argsort()
        tokens, lengths = tokens[order], lengths[order]
    batch: HostBatch = {"tokens": tokens, "lengths": lengths, "keys": _words(keys)}
    if copies:
        batch["mask_keys"] = _words(mask_keys)
    return batch


def _words(keys: np.ndarray) -> np.ndarray:
    return keys.view(np.uint32).reshape(-1, 2)
