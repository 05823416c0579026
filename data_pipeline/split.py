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


class Selection(NamedTuple):
    store: Store
    documents: np.ndarray  # bool [documents of the store]


def whole(stores: Sequence[Store]) -> list[Selection]:
    return [Selection(store, np.ones(len(store.document_ends), bool)) for store in stores]


def split(train: Sequence[Store], valid: Sequence[Store]) -> tuple[list[Selection], list[Selection]]:
    """The training and the validation documents. Without `valid`, some of `train` is held out."""
    hashes = np.unique(np.concatenate([s.document_hashes for s in valid]) if valid else _hold_out(train))
    shared = [
        Selection(
            store,
            hashes.take(hashes.searchsorted(store.document_hashes), mode="clip") == store.document_hashes,
        )
        for store in train
    ]
    if all(part.documents.all() for part in shared):
        raise UserError(
            "every training document is also in --valid: give it other text, or leave it out"
            if valid
            else "the corpus is a single document, so none can be held out for validation: "
            "put blank lines between the documents of a text file, or pass --valid"
        )
    if count := sum(int(part.documents.sum()) for part in shared):
        say(f"Documents kept out of training for validation: {count:,}")
    return [Selection(store, ~documents) for store, documents in shared], whole(valid) or shared


def _hold_out(stores: Sequence[Store]) -> np.ndarray:
    hashes = np.concatenate([store.document_hashes for store in stores])
    sizes = np.concatenate([np.diff(store.document_ends, prepend=0) for store in stores])
    share = min(HELD_OUT_SHARE, HELD_OUT_TOKENS / sizes.sum())
    # One long book must not become most of the validation set.
    chosen = (hashes < int(share * 2**64)) & (sizes <= share * sizes.sum() / 2)
    if chosen.any():
        return hashes[chosen]
    return hashes[[np.argsort(sizes, kind="stable")[(len(sizes) - 1) // 2]]]
