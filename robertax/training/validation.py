"""Scores a model on fixed rows with fixed masks."""

import math
import statistics
from collections.abc import Callable, Container, Mapping
from functools import lru_cache

import jax
import numpy as np

from data_pipeline.console import progress_bar, say
from data_pipeline.errors import UserError
from data_pipeline.folders import Json
from data_pipeline.order import evenly, validation_batch
from data_pipeline.rows import Rows
from data_pipeline.tokenizers import Vocabulary
from robertax import pacing
from robertax.errors import Diverged
from robertax.models.model import Model
from robertax.models.parameters import Params
from robertax.objectives.language_model import LanguageModelling
from robertax.parallel.mesh import AnyMesh, row_shards
from robertax.parallel.watchdog import phase, tick
from robertax.settings import Settings
from robertax.training.feed import own_places, to_devices
from robertax.training.metrics import DOMAIN_METRIC, VALIDATION, by_domain
from robertax.training.step import scoring_step
from robertax.training.trainer import Trainer


class Validator:
    """`rows` are by domain. A run that has no domains files its rows under the empty name."""

    def __init__(
        self,
        model: Model,
        vocabulary: Vocabulary,
        mesh: AnyMesh,
        microbatch: int,
        rows: Mapping[str, Rows],
        settings: Settings,
    ):
        self._rows, self._mesh, max_rows = rows, mesh, settings.validation.max_rows
        if empty := [name for name, some in rows.items() if not len(some)]:
            raise _too_short(empty[0])
        self.chosen = {name: evenly(len(some), max_rows) for name, some in rows.items()}
        shards = row_shards(mesh)
        self._batch_size = shards * min(microbatch, math.ceil(max(map(len, self.chosen.values())) / shards))
        objective = LanguageModelling.for_scoring(vocabulary, model.architecture, settings)
        self._score = _scorer(model, objective, mesh)

    def metrics(
        self, params: Params, ramp: float = 1.0, should_stop: Callable[[], bool] = lambda: False
    ) -> dict[str, float] | None:
        """With every row counted once. None if told to stop."""
        averages, size = {}, self._batch_size
        places = own_places(size, 1, self._mesh)
        for name, chosen in self.chosen.items():
            sums = []
            bar = progress_bar(f"validate {name}".strip(), iterable=range(0, len(chosen), size))
            with phase("validating", 1), bar as firsts:
                for first in firsts:
                    tick()
                    if should_stop():
                        return None
                    batch = validation_batch(self._rows[name], chosen[first:][:size], size, places)
                    sums.append(self._score(params, to_devices(batch, 1, self._mesh, size), np.float32(ramp)))
                    # One batch late, which keeps the device busy and the queue short.
                    jax.block_until_ready(sums[-2:-1])
            total = jax.tree.map(lambda *parts: math.fsum(parts), *jax.device_get(sums))
            if not total.weight:
                raise _too_short(name)
            averages[name] = total.averages()
        # Each domain counts alike, so over several the perplexity is ELLE's average perplexity.
        means = jax.tree.map(lambda *values: statistics.fmean(values), *averages.values())
        means = {"loss": means["loss"], "perplexity": perplexity(means["loss"]), **means}
        domains = {DOMAIN_METRIC + name: perplexity(own["loss"]) for name, own in averages.items() if name}
        return {VALIDATION + name: value for name, value in means.items()} | domains


class PerplexityJudge:
    """Pretraining's `Judge`."""

    keeps_weights = False

    def __init__(self, vocabulary: Vocabulary, rows: Mapping[str, Rows], trainer: Trainer):
        self._model, self._settings, self._is_lost = trainer.model, trainer.settings, False
        times, steps = self._settings.validation.times, self._settings.train.steps
        self._due: Container[int] = (
            {round(steps * (number / times) ** 2) for number in range(times)}
            if times
            else range(0, steps + 1, self._settings.validation.every_steps)
        )
        self._validator = Validator(
            self._model, vocabulary, trainer.mesh, trainer.microbatch, rows, self._settings
        )

    def is_due(self, step: int) -> bool:
        return step in self._due

    def metrics(self, params: Params, step: int, should_stop: Callable[[], bool]) -> Json | None:
        if metrics := self._validator.metrics(params, pacing.ramp_left(self._settings, step), should_stop):
            best = min(by_domain(metrics).values(), default=metrics["validation_perplexity"])
            was_lost, self._is_lost = self._is_lost, best > math.e * self._model.architecture.vocab_size
            if self._is_lost and not was_lost:
                say("Warning: the model is worse than guessing. Is optimizer.learning_rate too high?")
        return metrics

    def gives_up(self, step: int) -> bool:
        return False

    def result(self, last: Json) -> Json:
        return final_score(last) | ({"perplexities": domains} if (domains := by_domain(last)) else {})


@lru_cache(maxsize=3)  # The runs of a sweep share a model for each of their phases.
def _scorer(model: Model, objective: LanguageModelling, mesh: AnyMesh) -> Callable:
    return jax.jit(scoring_step(model, objective, mesh), compiler_options=model.compiler_options)


def _too_short(domain: str) -> UserError:
    text = f"the validation text of {domain}" if domain else "the validation text"
    return UserError(f"{text} is too short to have a masked token: give more of it")


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def final_score(metrics: Json) -> Json:
    score = {
        name.removeprefix(VALIDATION): value for name, value in metrics.items() if name.startswith(VALIDATION)
    }
    if not math.isfinite(score["perplexity"] or math.nan):
        raise Diverged("the model's perplexity is not finite: was optimizer.learning_rate too high?")
    return score
