"""What `pretrain` and `lifelong` start from: a model, a tokenizer and a mesh."""

from collections.abc import Sequence
from dataclasses import replace

from jax.sharding import Mesh

from data_pipeline.errors import UserError
from data_pipeline.prepare import learn_tokenizer
from data_pipeline.storage.paths import as_path
from data_pipeline.tokenizers import Tokenizer, Vocabulary
from robertax import pacing
from robertax.hub.locate import open_tokenizer
from robertax.models.architecture import Architecture
from robertax.parallel.hosts import on_leader
from robertax.parallel.mesh import make_mesh, row_shards
from robertax.parallel.startup import start_devices
from robertax.parallel.watchdog import phase
from robertax.settings import Settings
from robertax.training.microbatch import rows_per_device
from robertax.training.run_folder import RunFolder
from robertax.workflows.data import Data
from robertax.workflows.models import SavedModel, open_model

# For the checks that come before the text is read, which may take hours.
UNKNOWN_VOCABULARY = Vocabulary(size=1)


def starting_model(settings: Settings, run: RunFolder) -> SavedModel | None:
    if settings.train.init is None:
        return None
    if run.has_begun and settings.train.init == run.settings.train.init:
        # Its weights are no longer needed, and by now it may be gone or have trained on.
        remembered = {"domain": run.settings.train.domain, "recorded_fingerprint": run.inputs["--init"]}
        return SavedModel(run.architecture, {}, run.tokenizer(), **remembered)
    return open_model(settings.train.init)


def starting_architecture(
    settings: Settings, start: SavedModel | None, vocabulary: Vocabulary
) -> Architecture:
    model = Architecture.from_settings(settings, vocabulary)
    if start:
        model = replace(
            start.architecture,
            dropout=model.dropout,
            attention_dropout=model.attention_dropout,
            next_sentence=model.next_sentence or start.architecture.next_sentence,
        )
    model.format(settings.data)
    model.require_room(vocabulary, settings.data.length)
    return model


def vocabulary_without_text(settings: Settings) -> Vocabulary:
    """For `bench` and `plan`: that of the given tokenizer, or else one of the recipe's size."""
    tokenizer = settings.data.tokenizer
    return open_tokenizer(tokenizer).vocabulary if tokenizer else Vocabulary(settings.new_vocabulary_size)


def checked_mesh(settings: Settings, models: Sequence[Architecture]) -> Mesh:
    mesh = make_mesh(settings.mesh, models, start_devices())
    for _, own in pacing.phases(settings):
        rows_per_device(own.train, row_shards(mesh))
    return mesh


def known_tokenizer(
    settings: Settings, run: RunFolder, start: SavedModel | None, training: Data | None
) -> Tokenizer | None:
    """The run's own, or the one given, or that of the model, or that of a store."""
    if run.has_begun and settings.data.tokenizer in (None, run.settings.data.tokenizer):
        return run.tokenizer()
    given = None if settings.data.tokenizer is None else open_tokenizer(settings.data.tokenizer)
    if start and given and given.fingerprint != start.tokenizer.fingerprint:
        raise UserError(
            f"--tokenizer {settings.data.tokenizer} is not the tokenizer of the --init model: leave it out"
        )
    if known := given or (start.tokenizer if start else None):
        return known
    return Tokenizer.load(next(iter(training.prepared))) if training and training.prepared else None


def choose_tokenizer(
    settings: Settings, run: RunFolder, start: SavedModel | None, training: Data | None
) -> Tokenizer:
    """The known one, or else a new one."""
    if known := known_tokenizer(settings, run, start, training):
        return known
    assert training is not None
    size, kind = settings.new_vocabulary_size, settings.new_tokenizer_kind
    cache = run.shared_cache
    with phase("training a tokenizer"):
        folder = on_leader(lambda: str(learn_tokenizer(training.text, size, kind=kind, cache=cache)[0]))
    return Tokenizer.load(as_path(folder))
