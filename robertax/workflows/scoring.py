"""Scores a saved model outside of training, for `evaluate` and `grow`."""

from dataclasses import replace

from jax.sharding import Mesh

from data_pipeline.folders import Json
from data_pipeline.rows import Rows
from data_pipeline.tokenizers import Vocabulary
from robertax import pacing
from robertax.models.architecture import Architecture
from robertax.models.parameters import Params
from robertax.parallel.chips import chip_of
from robertax.recipes import Overrides, name_idle, override
from robertax.settings import Settings
from robertax.training.execution import model_for_mesh
from robertax.training.microbatch import useful_rows
from robertax.training.validation import Validator, final_score
from robertax.workflows.models import SavedModel

# What bears on any score, by how its name begins.
SCORING_SETTINGS = (
    *("data.length", "data.text_field", "validation.max_rows", "mesh.", "train.microbatch_size"),
    *("train.precision", "train.attention", "train.kernels", "train.products"),
)
_EFFECTIVE = (*SCORING_SETTINGS, "data.format", "data.documents", "data.text_rules")


def scoring_settings(saved: SavedModel, overrides: Overrides, also_used: tuple[str, ...] = ()) -> Settings:
    """A run is scored as it scored itself, but on this machine's mesh."""
    trained = (
        pacing.at_step(saved.run.settings, saved.step)
        if saved.run
        else override(Settings(), {"data.length": saved.architecture.max_length})
    )
    settings = saved.shaping(
        override(Settings(data=trained.data), {**overrides, "data.short_pairs": 0}), overrides
    )
    saved.architecture.require_room(saved.tokenizer.vocabulary, settings.data.length)
    name_idle(overrides, _EFFECTIVE + also_used)
    return settings


def kept_rows(saved: SavedModel, domain: str | None, settings: Settings) -> Rows | None:
    """The validation rows of a domain, if the model is a lifelong run that has them in that shape."""
    run = saved.lifelong
    if not run or domain is None or domain not in run.begun_domains:
        return None
    if saved.architecture.format(settings.data) != saved.architecture.format(run.settings.data):
        return None
    return run.rows(domain, "validation", saved.architecture, saved.tokenizer.vocabulary)


def score(
    architecture: Architecture,
    params: Params,
    vocabulary: Vocabulary,
    rows: Rows,
    settings: Settings,
    mesh: Mesh,
) -> Json:
    model = model_for_mesh(replace(architecture, dropout=0.0, attention_dropout=0.0), settings, mesh)
    microbatch = settings.train.microbatch_size or useful_rows(model, chip_of(mesh), settings.data.length)
    validator = Validator(model, vocabulary, mesh, microbatch, {"": rows}, settings)
    return {**final_score(validator.metrics(params) or {}), "rows": len(validator.chosen[""])}
