"""The objective that `train.objective` names: the user's subclass of the usual one."""

import pkgutil
import runpy
import sys
from dataclasses import replace

import jax
import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.order import training_batch
from data_pipeline.rows import RandomRows
from data_pipeline.storage.paths import local_path
from data_pipeline.tokenizers import Tokenizer, Vocabulary
from robertax.models.architecture import Architecture
from robertax.models.model import Model
from robertax.models.parameters import Params, initial_params
from robertax.objectives.language_model import LanguageModelling
from robertax.objectives.objective import Batch, Sums
from robertax.settings import Settings
from robertax.user_code import user_code

# Runs record the trial's result, so these must stay as they are.
_ROWS, _LENGTH, _WIDTH, _GAIN = 8, 64, 8, 30


def training_objective(
    tokenizer: Tokenizer | Vocabulary, model: Architecture, settings: Settings
) -> LanguageModelling:
    return objective_class(settings).for_training(tokenizer, model, settings)


def objective_class(settings: Settings) -> type[LanguageModelling]:
    """It runs the user's code, so `settings` must be a command's own, and never those of a folder."""
    if (name := settings.train.objective) is None:
        return LanguageModelling
    place, _, attribute = name.rpartition(":")
    if not place or not attribute:
        raise UserError(f"train.objective={name} must be FILE.py:CLASS or MODULE:CLASS")
    if place.endswith(".py") and not local_path(place).is_file():
        raise UserError(f"train.objective={name}: there is no file {place}")
    with user_code(source := _source(name)):
        found = runpy.run_path(source).get(attribute) if place.endswith(".py") else pkgutil.resolve_name(name)
    if not (isinstance(found, type) and issubclass(found, LanguageModelling)):
        raise UserError(
            f"{place} must define {attribute}, a subclass of robertax.objectives.LanguageModelling"
        )
    return found


def trial_loss(tokenizer: Tokenizer, architecture: Architecture, settings: Settings) -> float | None:
    """Of a fixed small model on fixed rows. None for the usual objective.

    A run knows its objective by this, so the code may be moved or tidied, but not changed in effect.
    """
    if (name := settings.train.objective) is None:
        return None
    shape = {"layers": 1, "width": _WIDTH, "heads": 1, "mlp_width": _WIDTH, "max_length": _LENGTH}
    model = Model(replace(architecture.after_ramp(), **shape))  # type: ignore[arg-type]
    # Large weights, as all objectives give much the same loss for even guesses.
    params = {key: _GAIN * x if x.ndim > 1 else x for key, x in initial_params(model.records, 0).items()}
    rows = training_batch([RandomRows(tokenizer.vocabulary, _LENGTH)], 0, 0, _ROWS)
    objective = training_objective(tokenizer, architecture, settings)

    def mean_loss(params: Params, rows: Batch) -> jax.Array:
        whole = objective.over_whole_batch(jax.tree.map(lambda x: x[None], rows))
        sums = objective(model.bind(params), jax.tree.map(lambda x: x[0], whole))
        if not isinstance(sums, Sums) or any(map(np.ndim, jax.tree.leaves(sums))):
            raise TypeError(
                "an objective returns Sums(loss, weight, means), with a single number for each sum"
            )
        return sums.loss / sums.weight

    with user_code(_source(name)):
        loss = float(jax.jit(mean_loss)(params, rows))
    if not abs(loss) < 1e12:
        raise UserError(
            f"train.objective={name} gives a loss of {loss:g} on random rows. Logits beyond the vocabulary "
            "are -1e30: if it reads them all, take logits[:, : self.vocabulary.size]"
        )
    return loss


def _source(name: str) -> str:
    place = name.rpartition(":")[0]
    if place.endswith(".py"):
        return str(local_path(place))
    return getattr(sys.modules.get(place), "__file__", None) or f"train.objective={name}"
