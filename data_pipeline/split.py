"""Keeps training and validation documents apart.

Documents are told apart by a hash of their text, so a duplicate never lands on both sides.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from data_pipeline.console import say
from data_pipeline.errors import UserError
from data_pipeline.store import Store

HELD_OUT_SHARE = 0.02
HELD_OUT_TOKENS = 1_000_000
_FEWEST_TOKENS = 7  # At 15%, fewer may have nothing to predict.
_NOISY_TOKENS = 2000


class Selection(NamedTuple):
    store: Store
    documents: np.ndarray  # bool [documents of the store]


def whole(stores: Sequence[Store]) -> list[Selection]:
    return [Selection(store, np.ones(len(store.document_ends), bool)) for store in stores]


def without_duplicates(selections: Sequence[Selection]) -> list[Selection]:
    """The first copy of each document."""
    hashes = _hashes(selections)
    is_first = np.zeros(len(hashes), bool)
    is_first[np.unique(hashes, return_index=True)[1]] = True
    kept = [Selection(store, chosen.copy()) for store, chosen in selections]
    for _, chosen in kept:
        count = chosen.sum()
        chosen[chosen], is_first = is_first[:count], is_first[count:]
    return kept


def hashes_of(selections: Sequence[Selection]) -> np.ndarray:
    """Sorted."""
    return np.sort(_hashes(selections))


def split(
    train: Sequence[Store],
    valid: Sequence[Store],
    scored_before: Sequence[np.ndarray] = (),
    trained_before: Sequence[np.ndarray] = (),
    *,
    deduplicate: bool = False,
) -> tuple[list[Selection], list[Selection]]:
    """The training and the validation documents. Without `valid`, some of `train` is held out.

    Documents that were scored before, given as sorted hashes, are not trained on, and the other way round.
    """
    candidates = whole(valid) or _hold_out(train)
    validation = _without(candidates, trained_before)
    if dropped := _count(candidates) - _count(validation):
        if not _count(validation):
            raise UserError(
                "earlier domains train on all of its validation text: give other text with --valid"
            )
        say(f"Not scored, because an earlier domain trains on them: {dropped:,} documents")
    training = _without(whole(train), [hashes_of(validation), *scored_before])
    if not (kept := _count(training)):
        raise UserError(
            "every training document is also in --valid: give it other text, or leave it out"
            if valid
            else "the corpus is a single document, so none can be held out for validation: "
            "pass --valid, or cut plain text up with data.documents"
        )
    tokens = sum(int(store.document_sizes()[chosen].sum()) for store, chosen in validation)
    if tokens < _FEWEST_TOKENS:
        raise UserError(f"the validation text has only {tokens} tokens: pass a longer one with --valid")
    noisy = ", so few that the loss will be noisy" if tokens < _NOISY_TOKENS else ""
    removed = _count(whole(train)) - kept
    say(f"Validation: {tokens:,} tokens{noisy}. Documents kept out of training: {removed:,}")
    if deduplicate:
        training = without_duplicates(training)
        say(f"Duplicates removed: {kept - _count(training):,}")
    return training, validation


def _hashes(selections: Sequence[Selection]) -> np.ndarray:
    return np.concatenate([store.document_hashes[chosen] for store, chosen in selections])


def _count(selections: Sequence[Selection]) -> int:
    return sum(int(chosen.sum()) for _, chosen in selections)


def _without(selections: list[Selection], hashes: Sequence[np.ndarray]) -> list[Selection]:
    for some in hashes:
        selections = [
            Selection(store, chosen & (some.take(some.searchsorted(own), mode="clip") != own))
            for store, chosen in selections
            for own in [store.document_hashes]
        ]
    return selections


def _hold_out(stores: Sequence[Store]) -> list[Selection]:
    """One copy each of the documents with the lowest hashes, up to a budget of tokens."""
    hashes = np.concatenate([store.document_hashes for store in stores])
    sizes = np.concatenate([store.document_sizes() for store in stores])
    budget = np.clip(HELD_OUT_SHARE * sizes.sum(), 2 * _FEWEST_TOKENS, HELD_OUT_TOKENS)
    # Of a large corpus, only the lowest few need sorting.
    last = min(len(hashes) - 1, HELD_OUT_TOKENS)
    near = np.flatnonzero(hashes <= np.partition(hashes, last)[last])
    candidates = near[np.unique(hashes[near], return_index=True)[1]]
    chosen, left = np.zeros(len(hashes), bool), budget
    # One always stays in training. A book that does not fit is passed over, unless little else does.
    for document in candidates[:-1]:
        if sizes[document] <= left:
            chosen[document] = True
            left -= sizes[document]
    rest = candidates[~chosen[candidates]]
    if left > budget / 2 and (len(rest) > 1 or not chosen.any()):
        chosen[rest[sizes[rest].argmin()]] = True
    parts = np.split(chosen, np.cumsum([len(store.document_ends) for store in stores])[:-1])
    return [Selection(store, part) for store, part in zip(stores, parts, strict=True)]
