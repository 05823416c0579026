"""Cuts documents into examples, and packs the examples into rows."""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from data_pipeline.hashing import below

# Text that lies side by side in a store: `first` tokens from `start` on, and then the `second` of a pair.
EXAMPLE = np.dtype([("start", "<i8"), ("first", "<u2"), ("second", "<u2"), ("document", "<u4")])
# The loop in `_runs` takes a turn for each run of its longest document, so a book is cut up beforehand.
_ROWS_IN_A_SECTION = 64
# Streams of the hash. NumPy's generators may change between versions, and a run's rows must not.
_IS_SHORT, _SHORT_ROOM, _CUTS, _NEIGHBOURS = range(4)


def rooms_of(starts: np.ndarray, room: int, short_share: float) -> np.ndarray:
    """For the documents that start there: all of the `room` or, for a share of them, a random part of it."""
    is_short = below(2**32, starts, _IS_SHORT) < short_share * 2**32
    return np.where(is_short, 2 + below(room - 1, starts, _SHORT_ROOM), room)


def cut_examples(
    starts: np.ndarray, stops: np.ndarray, rooms: np.ndarray, sentence_ends: np.ndarray, most_sentences: int
) -> np.ndarray:
    """Each document, from its start to its stop, as runs of at most its room in tokens.

    A run is up to `most_sentences` whole ones or, if that is 0, fills its room wherever that ends.
    """
    documents, starts, stops = _runs(starts, stops, _ROWS_IN_A_SECTION * rooms, sentence_ends, 2**62)
    sections, starts, stops = _runs(starts, stops, rooms[documents], sentence_ends, most_sentences)
    examples = np.zeros(len(starts), EXAMPLE)
    examples["start"], examples["first"], examples["document"] = starts, stops - starts, documents[sections]
    return examples


def into_pairs(
    examples: np.ndarray, document_starts: np.ndarray, sentence_ends: np.ndarray, room: int
) -> np.ndarray:
    """Cuts each example in two between sentences.

    A lone sentence takes the one before it as its first part if that fits, or else is cut in the middle.
    The result is sorted by the second part's shape: whether it begins or ends in mid-sentence, and its size.
    """
    starts = examples["start"]
    stops = starts + examples["first"]
    inner, past = sentence_ends.searchsorted(starts, "right"), sentence_ends.searchsorted(stops)
    chosen = inner + below(np.maximum(past - inner, 1), starts, _CUTS)
    cuts = sentence_ends[chosen]
    before = np.where(inner > 1, sentence_ends.take(inner - 2, mode="clip"), 0)
    is_lone = inner == past
    borrows = is_lone & (sentence_ends[inner - 1] == starts) & (stops - before <= room)
    borrows &= starts > document_starts[examples["document"]]
    middles = (starts + stops) // 2
    cuts = np.where(is_lone, middles, cuts)
    cuts = np.where(borrows, starts, cuts)
    pairs, starts = examples.copy(), np.where(borrows, before, starts)
    pairs["start"], pairs["first"], pairs["second"] = starts, cuts - starts, stops - cuts
    # A pair borrows its random B from those before it. One that was cut short needs a longer B, to cut as
    # short; any other needs one that fits whole.
    is_cut = (stops - starts == room) | (sentence_ends[past] - stops > 1)
    second = stops - cuts
    shape = np.where(is_cut, 2**18 - second, second)
    shape += 2**16 * (is_lone & ~borrows)
    pairs = pairs[(shape << 32 | below(2**32, stops, _NEIGHBOURS)).argsort(kind="stable")]
    return pairs[pairs["first"] > 0]


def pack(sizes: np.ndarray, length: int, framing: int, most: int) -> Iterator[np.ndarray]:
    """Places in `sizes`, as [rows, at most `most`], that fit `length` with their `framing`.

    It is first-fit decreasing, worked out on the counts of each size: a row that can be repeated is.
    """
    order, counts = sizes.argsort(kind="stable"), np.bincount(sizes)
    firsts, left, present = (
        (counts.cumsum() - counts).tolist(),
        counts.tolist(),
        np.flatnonzero(counts).tolist(),
    )
    while present:
        row: dict[int, int] = {}
        room, slots, place = length, most, len(present)
        while slots and (place := bisect_right(present, room - framing, 0, place) - 1) >= 0:
            size = present[place]
            row[size] = count = min(left[size], room // (size + framing), slots)
            room, slots = room - count * (size + framing), slots - count
        repeats, columns = min(left[size] // count for size, count in row.items()), []
        for size, count in row.items():
            left[size] -= count * repeats
            columns.append(order[firsts[size] + left[size] :][: count * repeats].reshape(repeats, count))
            if not left[size]:
                del present[bisect_right(present, size) - 1]
        yield np.hstack(columns)


def _runs(
    starts: np.ndarray, stops: np.ndarray, rooms: np.ndarray, sentence_ends: np.ndarray, most_sentences: int
) -> tuple[np.ndarray, ...]:
    """Each run's document, start and stop. A sentence that outgrows the room goes on in the next run."""
    documents, turns = np.arange(len(starts)), []
    while len(documents):
        room, stop = rooms[documents], stops[documents]
        limits = np.minimum(starts + room, stop)
        first = sentence_ends.searchsorted(starts, "right")
        # A document's last sentence ends one token past its stop, after the </s>.
        fitting = sentence_ends.searchsorted(limits + (limits == stop), "right") - first
        last = first + np.minimum(fitting, most_sentences) - 1
        whole = sentence_ends[last]
        ends = np.where((fitting > 0) & (most_sentences > 0), np.minimum(whole, limits), limits)
        turns.append((documents, starts, ends))
        going = ends < stop
        documents, starts = documents[going], ends[going]
    documents, starts, ends = map(np.concatenate, zip(*turns, strict=True))
    order = starts.argsort(kind="stable")
    return documents[order], starts[order], ends[order]
