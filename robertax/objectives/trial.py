"""Tries the user's objective on a small model. That shows its mistakes, and tells it from any other."""

import math
import re
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.folders import Json, fingerprint
from data_pipeline.order import training_batch
from data_pipeline.rows import RandomRows
from data_pipeline.tokenizers import Tokenizer, Vocabulary
from robertax.models.architecture import Architecture
from robertax.models.model import Model
from robertax.models.parameters import Params, initial_params
from robertax.objectives.language_model import LanguageModelling
from robertax.objectives.objective import Batch, Sums
from robertax.objectives.own import ObjectiveClass, source_of
from robertax.settings import Settings
from robertax.user_code import user_code

# Runs record the trial's loss, so these must stay as they are.
_ROWS, _LENGTH, _GAIN = 8, 64, 30
_SHAPE: Json = {"layers": 1, "width": 8, "heads": 1, "mlp_width": 8, "max_length": _LENGTH}
# The step and the log have their own of these.
_RESERVED = re.compile(
    "squares|signal|noise(_scale)?|sound|step|tokens(_per_second)?|gradient_norm|learning_rate|batch_size"
    "|mfu|data_wait|seconds(_left)?|perplexity(/.*)?|validation_.*"
)


def try_objective(
    kind: ObjectiveClass, tokenizer: Tokenizer | Vocabulary, architecture: Architecture, settings: Settings
) -> Json | None:
    """Its loss, and digests of the programs that it and the usual objective come to. None for the usual."""
    if (name := settings.train.objective) is None:
        return None
    model, usual = Model(replace(architecture.after_ramp(), **_SHAPE)), LanguageModelling
    # Large weights, as all objectives give much the same loss for even guesses.
    params = {key: _GAIN * x if x.ndim > 1 else x for key, x in initial_params(model.records, 0).items()}
    plain, masking = usual.for_training(tokenizer, architecture, settings), settings.masking
    rows: Any = training_batch(
        [RandomRows(plain.vocabulary, _LENGTH)], 0, 0, _ROWS, copies=masking.static_copies
    )
    rows |= {"rates": np.full(_ROWS, masking.rate, np.float32)} if masking.final_rate else {}

    def program(objective: LanguageModelling) -> str:
        traced = jax.jit(jax.value_and_grad(partial(_mean_loss, model, objective))).trace(params, rows)
        return fingerprint(traced.lower(lowering_platforms=("cpu",)).as_text())

    with user_code(source_of(name)):
        own = kind.for_training(tokenizer, architecture, settings)
        digest, loss = program(own), float(jax.jit(partial(_mean_loss, model, own))(params, rows))
    if not abs(loss) < 1e12:
        raise UserError(
            f"train.objective={name} gives a loss of {loss:g} on random rows. Logits beyond the vocabulary "
            "are -1e30: if it reads them all, take logits[:, : self.vocabulary.size]"
        )
    return {"loss": loss, "program": digest, "usual_program": program(plain)}


def is_same_objective(before: Json | None, after: Json | None) -> bool:
    """Another JAX or robertax lowers even the usual one otherwise, and then only the losses compare."""
    if not before or not after:
        return before == after
    if before["usual_program"] == after["usual_program"]:
        return before["program"] == after["program"]
    return math.isclose(before["loss"], after["loss"], rel_tol=1e-4)


def _mean_loss(model: Model, objective: LanguageModelling, params: Params, rows: Batch) -> jax.Array:
    whole = objective.over_whole_batch(jax.tree.map(lambda x: x[None], rows))
    sums: Any = objective(model.bind(params), jax.tree.map(lambda x: x[0], whole))
    if not (
        isinstance(sums, Sums)
        and isinstance(sums.means, dict)
        and all(isinstance(pair, tuple) and len(pair) == 2 for pair in sums.means.values())
        and not any(map(np.ndim, jax.tree.leaves(sums)))
    ):
        raise TypeError("an objective returns Sums(loss, weight, {name: (sum, count)}), each a single number")
    if taken := next(filter(_RESERVED.fullmatch, sums.means), None):
        raise ValueError(f"robertax logs its own {taken}: give that mean another name")
    return sums.loss / jnp.where(sums.weight > 0, sums.weight, 1)
