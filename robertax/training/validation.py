"""Scores a model on fixed rows with fixed masks."""

import math
from collections.abc import Callable

import jax
import numpy as np

from data_pipeline.console import progress_bar
from data_pipeline.errors import UserError
from data_pipeline.folders import Json
from data_pipeline.formats import Rows
from data_pipeline.order import validation_batch
from robertax.errors import Diverged
from robertax.models.model import Model
from robertax.models.parameters import Params
from robertax.objectives.masked_lm import Objective
from robertax.parallel.mesh import AnyMesh, row_shards
from robertax.training.feed import to_devices
from robertax.training.step import scoring_step


class Validator:
    def __init__(
        self,
        model: Model,
        objective: Objective,
        mesh: AnyMesh,
        microbatch: int,
        rows: Rows,
        max_rows: int | None,
    ):
        self._rows, self._mesh = rows, mesh
        count = min(len(rows), max_rows or len(rows))
        self.chosen = np.arange(count) * len(rows) // count
        self._batch_size = row_shards(mesh) * min(microbatch, math.ceil(count / row_shards(mesh)))
        self._score = jax.jit(scoring_step(model, objective, mesh))

    def loss(self, params: Params, should_stop: Callable[[], bool] = lambda: False) -> float | None:
        """Nats for each predicted token, with every row counted once. None if told to stop."""
        sums = []
        with progress_bar("validate", iterable=range(0, len(self.chosen), self._batch_size)) as firsts:
            for first in firsts:
                if should_stop():
                    return None
                batch = validation_batch(
                    self._rows, self.chosen[first:][: self._batch_size], self._batch_size
                )
                sums.append(self._score(params, to_devices(batch, 1, self._mesh)))
                # One batch late, which keeps the device busy and the queue short.
                jax.block_until_ready(sums[-2:-1])
        loss, weight = map(math.fsum, zip(*jax.device_get(sums), strict=True))
        if not weight:
            raise UserError("the validation text is too short to have a masked token: give more of it")
        return loss / weight


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def final_score(loss: float | None) -> Json:
    if loss is None or not math.isfinite(perplexity(loss)):
        raise Diverged("the model's perplexity is not finite: was optimizer.learning_rate too high?")
    return {"loss": loss, "perplexity": perplexity(loss)}
