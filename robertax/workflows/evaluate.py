"""robertax evaluate"""

from dataclasses import replace

import jax

from data_pipeline.console import say
from data_pipeline.errors import UserError
from data_pipeline.folders import Json, PathLike
from data_pipeline.formats import FullSentences
from data_pipeline.split import whole
from robertax.objectives.masked_lm import MaskedLM
from robertax.parallel.chips import chip_of
from robertax.parallel.mesh import make_mesh
from robertax.parallel.sharding import state_shardings
from robertax.parallel.startup import start_devices
from robertax.recipes import Overrides, as_names, override, with_flags
from robertax.settings import Settings
from robertax.training.microbatch import useful_rows
from robertax.training.trainer import model_for_mesh
from robertax.training.validation import Validator, final_score
from robertax.workflows.data import Data, Paths
from robertax.workflows.models import open_model

_EFFECTIVE = (
    "data.length",
    "data.text_field",
    "validation.max_rows",
    "mesh.",
    "train.microbatch_size",
    "train.precision",
    "train.attention",
)


def evaluate(
    model: PathLike, *, data: Paths, text_field: str | None = None, overrides: Overrides | None = None
) -> Json:
    """The masked-token loss, in nats, and the perplexity on all of `data`, with validation's fixed masks."""
    overrides = with_flags(overrides, {"data.text_field": text_field})
    override(Settings(), overrides)  # A mistake is reported before a download.
    if not as_names(data):
        raise UserError("there is nothing to score: pass --data")
    saved = open_model(model)
    # A run is scored as it scored itself, but on this machine's mesh.
    trained = saved.trained_with or override(Settings(), {"data.length": saved.architecture.max_length})
    settings = saved.shaping(override(Settings(data=trained.data), overrides), overrides)
    if idle := [name for name in overrides if not name.startswith(_EFFECTIVE)]:
        say(f"No effect on evaluation: {', '.join(idle)}")
    architecture = replace(saved.architecture, dropout=0.0, attention_dropout=0.0)
    vocabulary, length = saved.tokenizer.vocabulary, settings.data.length
    architecture.require_room(vocabulary, length)
    mesh = make_mesh(settings.mesh, architecture, start_devices())
    stores = Data(as_names(data), settings.data.text_field).stores(saved.tokenizer)

    placed = model_for_mesh(architecture, settings, mesh)
    microbatch = settings.train.microbatch_size or useful_rows(placed, chip_of(mesh), length)
    rows = FullSentences(whole(stores), vocabulary, length)
    validator = Validator(placed, MaskedLM(vocabulary), mesh, microbatch, rows, settings.validation.max_rows)
    loss = validator.loss(jax.device_put(saved.params, state_shardings(saved.params, placed.records, mesh)))
    return {**final_score(loss), "rows": len(validator.chosen)}
