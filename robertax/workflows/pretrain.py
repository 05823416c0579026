"""robertax pretrain"""

from dataclasses import replace

from jax.sharding import Mesh

from data_pipeline.console import say
from data_pipeline.errors import UserError
from data_pipeline.folders import Json, PathLike, local_path
from data_pipeline.formats import FullSentences
from data_pipeline.prepare import learn_tokenizer
from data_pipeline.split import split
from data_pipeline.tokenizers import Tokenizer, Vocabulary
from robertax.hub.locate import open_tokenizer
from robertax.models.architecture import Architecture
from robertax.models.parameters import initial_params
from robertax.objectives.masked_lm import MaskedLM
from robertax.parallel.mesh import make_mesh, row_shards
from robertax.parallel.startup import start_devices
from robertax.recipes import Overrides, Recipe, load_settings, with_flags
from robertax.settings import Settings
from robertax.training.checkpoints import Progress, restore_state
from robertax.training.loop import train
from robertax.training.microbatch import rows_per_device
from robertax.training.run_folder import RunFolder
from robertax.training.trainer import Trainer, model_for_mesh
from robertax.training.validation import Validator
from robertax.workflows.data import Data, Paths
from robertax.workflows.models import SavedModel, open_model


def pretrain(
    config: Recipe,
    *,
    out: PathLike,
    data: Paths | None = None,
    valid: Paths | None = None,
    tokenizer: PathLike | None = None,
    init: PathLike | None = None,
    text_field: str | None = None,
    overrides: Overrides | None = None,
) -> Json:
    """Pretrain into the run folder `out`, or resume it. Returns the final validation loss and perplexity.

    `config` is a recipe's name, a recipe file or a ConfigDict; `overrides` is like {"train.steps": 100}.
    """
    flags = {"data.train": data, "data.valid": valid, "data.text_field": text_field}
    overrides = with_flags(overrides, flags | {"data.tokenizer": tokenizer, "train.init": init})
    settings = load_settings(config, overrides)
    if not settings.data.train:
        raise UserError("there is nothing to train on: pass --data")
    run = RunFolder(local_path(out))
    training, validation = (
        Data(names, settings.data.text_field) for names in (settings.data.train, settings.data.valid)
    )
    start = _starting_model(settings, run)
    settings = start.shaping(settings, overrides) if start else settings
    run.require_same(settings)
    mesh = _checked_mesh(settings)

    encoder = _choose_tokenizer(settings, run, start, training)
    vocabulary = encoder.vocabulary
    architecture = Architecture.from_settings(settings, vocabulary)
    if start:
        architecture = replace(
            start.architecture, dropout=architecture.dropout, attention_dropout=architecture.attention_dropout
        )
    architecture.require_room(vocabulary, settings.data.length)
    training_stores, validation_stores = training.stores(encoder), validation.stores(encoder)
    inputs = {
        "--data": [store.fingerprint for store in training_stores],
        "--valid": [store.fingerprint for store in validation_stores],
        "--tokenizer": encoder.fingerprint,
        "--init": start.fingerprint if start else None,
    }
    run.require_same(settings, inputs)
    if run.result:
        say(f"{run.path} has already finished")
        return run.result
    rows, validation_rows = (
        FullSentences(part, vocabulary, settings.data.length)
        for part in split(training_stores, validation_stores)
    )

    with run.claim(settings, architecture, inputs):
        model = model_for_mesh(architecture, settings, mesh)
        epochs = settings.train.steps * settings.train.batch_size / len(rows)
        say(
            f"Model: {model.size:,} parameters. "
            f"Rows: {len(rows):,} ({epochs:,.2f} epochs), {len(validation_rows):,} for validation"
        )
        trainer = Trainer(model, MaskedLM(vocabulary, settings.masking.rate, dropout=True), settings, mesh)
        step = trainer.compile()
        if run.last_step():
            state, progress = restore_state(run, trainer.abstract_state)
            say(f"Resuming from step {progress.step:,}")
        else:
            encoder.save(run.path)
            state = trainer.new_state(start.params if start else initial_params(model.records, settings.seed))
            progress = Progress()
        validator = Validator(
            model,
            MaskedLM(vocabulary),
            mesh,
            trainer.microbatch,
            validation_rows,
            settings.validation.max_rows,
        )
        with trainer.explaining_out_of_memory():
            result = train(trainer, step, state, progress, rows, validator, run)
        run.finish(result)
    return result


def _checked_mesh(settings: Settings) -> Mesh:
    """All that can be checked before the text is read, which may take hours."""
    unknown = Vocabulary(size=1)
    shape = Architecture.from_settings(settings, unknown)
    shape.require_room(unknown, settings.data.length)
    mesh = make_mesh(settings.mesh, shape, start_devices())
    rows_per_device(settings.train, row_shards(mesh))
    return mesh


def _starting_model(settings: Settings, run: RunFolder) -> SavedModel | None:
    if settings.train.init is None:
        return None
    if run.has_begun and settings.train.init == run.settings.train.init:
        # Its weights are no longer needed, and by now it may be gone or have trained on.
        return SavedModel(
            run.architecture, {}, Tokenizer.load(run.path), recorded_fingerprint=run.inputs["--init"]
        )
    return open_model(settings.train.init)


def _choose_tokenizer(
    settings: Settings, run: RunFolder, start: SavedModel | None, training: Data
) -> Tokenizer:
    """The run's own, or the one given, or that of the model, or that of a store, or a new one."""
    if run.has_begun and settings.data.tokenizer in (None, run.settings.data.tokenizer):
        return Tokenizer.load(run.path)
    given = None if settings.data.tokenizer is None else open_tokenizer(settings.data.tokenizer)
    if start and given and given.fingerprint != start.tokenizer.fingerprint:
        raise UserError(
            f"--tokenizer {settings.data.tokenizer} is not the tokenizer of the --init model: leave it out"
        )
    if known := given or (start.tokenizer if start else None):
        return known
    if training.prepared or not training.text:
        return Tokenizer.load(training.prepared[0].folder)
    return Tokenizer.load(learn_tokenizer(training.text, settings.new_vocabulary_size)[0])
