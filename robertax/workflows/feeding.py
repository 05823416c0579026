"""From stores to the batches of each phase, for `pretrain` and `inspect`."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from data_pipeline.errors import UserError
from data_pipeline.order import Batches, Shuffled
from data_pipeline.rows import Rows
from data_pipeline.split import Selection
from data_pipeline.tokenizers import Vocabulary
from robertax import pacing
from robertax.continual.prompts import rows_for
from robertax.models.architecture import Architecture
from robertax.settings import Settings
from robertax.workflows.data import Data


class Feeding(NamedTuple):
    sources: list[Rows]  # One for each of data.weights, or else one in all.
    weights: Sequence[float]
    batches: Batches

    def describe(self, rows: int) -> str:
        """How often a number of rows goes through each source."""
        shares = (rows * weight / sum(self.weights) for weight in self.weights)
        return " + ".join(
            f"{len(source):,} ({share / len(source):,.2f} epochs)"
            for source, share in zip(self.sources, shares, strict=True)
        )


def feeding(
    data: Data, text: Sequence[Selection], model: Architecture, vocabulary: Vocabulary, settings: Settings
) -> Feeding:
    """`text` has a selection for each store of `data`."""
    sources, remaining = [], iter(text)
    for name, stores in data.sizes:
        sources.append(
            rows_for(list(islice(remaining, stores)), settings.train.domain, model, vocabulary, settings)
        )
        if not len(sources[-1]):
            raise UserError(
                f"{name} has nothing to train on but validation text, duplicates or single tokens"
            )
    weights, train, copies = settings.data.weights or (1.0,), settings.train, settings.masking.static_copies
    batches = Shuffled(
        sources, train.batch_size, settings.seed, weights, copies, ramp=partial(pacing.rows_before, train)
    )
    return Feeding(sources, weights, batches)
