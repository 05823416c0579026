"""Opens what a command is given as MODEL: a run folder, a Hugging Face folder or a hub name."""

import zlib
from dataclasses import asdict, dataclass, field, replace

from data_pipeline.console import say
from data_pipeline.errors import UserError
from data_pipeline.folders import Json, PathLike, fingerprint, read_manifest
from data_pipeline.tokenizers import Tokenizer
from robertax.hub.locate import MODEL_FILES, locate
from robertax.hub.roberta import import_model
from robertax.models.architecture import Architecture
from robertax.models.model import Model
from robertax.models.parameters import Params
from robertax.recipes import Overrides
from robertax.settings import Settings
from robertax.training.checkpoints import restore_params
from robertax.training.run_folder import RunFolder

_SHAPE = ("layers", "width", "heads", "mlp_width", "vocab_size", "max_length")


@dataclass
class SavedModel:
    architecture: Architecture
    params: Params  # NumPy arrays.
    tokenizer: Tokenizer
    trained_with: Settings | None = None
    outcome: Json = field(default_factory=dict)
    recorded_fingerprint: str | None = None  # Stands in for `params` when a run resumes.

    @property
    def fingerprint(self) -> str:
        if self.recorded_fingerprint:
            return self.recorded_fingerprint
        weights = {name: zlib.crc32(value.data) for name, value in self.params.items()}
        return fingerprint([weights, asdict(self.architecture), self.tokenizer.fingerprint])

    def shaping(self, settings: Settings, overrides: Overrides) -> Settings:
        """The settings with this model's shape, which replaces a recipe's and must agree with an override."""
        shape = {name: getattr(self.architecture, name) for name in _SHAPE}
        for name, value in shape.items():
            asked = getattr(settings.model, name)
            if f"model.{name}" in overrides and asked not in (value, None):
                raise UserError(f"model.{name}={asked} cannot apply: the loaded model has {value}")
        return replace(settings, model=replace(settings.model, **shape))


def open_model(name: PathLike) -> SavedModel:
    folder = locate(name, MODEL_FILES)
    trained_with, outcome = None, {}
    if read_manifest(folder).get("kind") == "run":
        run = RunFolder(folder)
        architecture, trained_with = run.architecture, run.settings
        params, progress = restore_params(run, Model(architecture).records)
        outcome = asdict(progress) | {"started from": "a model" if run.inputs["--init"] else "random weights"}
        if run.result and run.result["step"] == progress.step:
            outcome["validation loss (nats, 15% masking)"] = round(run.result["loss"], 4)
        else:
            say(f"{folder} has not finished: using step {progress.step:,} of {trained_with.train.steps:,}")
    else:
        architecture, params = import_model(folder)
    tokenizer = Tokenizer.load(folder)
    architecture.require_room(tokenizer.vocabulary, 0)
    if architecture.pad_id != tokenizer.vocabulary.pad:
        raise UserError(
            f"{folder}: pad_token_id is {architecture.pad_id}, but <pad> is {tokenizer.vocabulary.pad}"
        )
    return SavedModel(architecture, params, tokenizer, trained_with, outcome)
