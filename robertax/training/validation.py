"""Scores a model on fixed rows with fixed masks."""

import math
import statistics
from collections.abc import Callable, Mapping

import jax
import numpy as np

from data_pipeline.console import progress_bar
from data_pipeline.errors import UserError
from data_pipeline.folders import Json
from data_pipeline.formats import Rows
from data_pipeline.order import validation_batch
from data_pipeline.tokenizers import Vocabulary
from robertax.errors import Diverged
from robertax.models.model import Model
from robertax.models.parameters import Params
from robertax.objectives.language_model import LanguageModelling
from robertax.parallel.mesh import AnyMesh, row_shards
from robertax.training.feed import to_devices
from robertax.training.metrics import DOMAIN_METRIC
from robertax.training.step import scoring_step


class Validator:
    """`rows` are by domain. A run that has no domains files its rows under the empty name."""

    def __init__(
        self,
        model: Model,
        vocabulary: Vocabulary,
        mesh: AnyMesh,
        microbatch: int,
        rows: Mapping[str, Rows],
        max_rows: int | None,
    ):
        self._rows, self._mesh = rows, mesh
        counts = {name: min(len(some), max_rows or len(some)) for name, some in rows.items()}
        self.chosen = {name: np.arange(count) * len(rows[name]) // count for name, count in counts.items()}
        shards = row_shards(mesh)
        self._batch_size = shards * min(microbatch, math.ceil(max(counts.values()) / shards))
        objective = LanguageModelling(vocabulary, model.architecture.is_causal)
        self._score = jax.jit(scoring_step(model, objective, mesh), compiler_options=model.compiler_options)

    def losses(
        self, params: Params, ramp: float = 1.0, should_stop: Callable[[], bool] = lambda: False
    ) -> dict[str, float] | None:
        """Nats for each predicted token, with every row counted once. None if told to stop."""
        losses, size = {}, self._batch_size
        for name, chosen in self.chosen.items():
            sums = []
            with progress_bar(f"validate {name}".strip(), iterable=range(0, len(chosen), size)) as firsts:
                for first in firsts:
                    if should_stop():
                        return None
                    batch = validation_batch(self._rows[name], chosen[first:][:size], size)
                    sums.append(self._score(params, to_devices(batch, 1, self._mesh), np.float32(ramp)))
                    # One batch late, which keeps the device busy and the queue short.
                    jax.block_until_ready(sums[-2:-1])
            loss, weight = map(math.fsum, zip(*jax.device_get(sums), strict=True))
            if not weight:
                text = f"the validation text of {name}" if name else "the validation text"
                raise UserError(f"{text} is too short to have a masked token: give more of it")
            losses[name] = loss / weight
        return losses


def validation_metrics(losses: Mapping[str, float]) -> dict[str, float]:
    """Each domain counts alike, so over several the perplexity is ELLE's average perplexity."""
    loss = statistics.fmean(losses.values())
    by_domain = {DOMAIN_METRIC + name: perplexity(value) for name, value in losses.items() if name}
    return {"validation_loss": loss, "validation_perplexity": perplexity(loss), **by_domain}


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def final_score(loss: float | None) -> Json:
    if loss is None or not math.isfinite(perplexity(loss)):
        raise Diverged("the model's perplexity is not finite: was optimizer.learning_rate too high?")
    return {"loss": loss, "perplexity": perplexity(loss)}
