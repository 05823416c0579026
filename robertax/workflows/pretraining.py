"""One run of `pretrain` or of `sweep`, from its settings to its result."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

from data_pipeline.console import say
from data_pipeline.errors import UserError
from data_pipeline.folders import Json
from data_pipeline.rows import Rows
from data_pipeline.split import split
from data_pipeline.storage.paths import PathLike
from data_pipeline.store import Store
from data_pipeline.tokenizers import Tokenizer, Vocabulary
from robertax import pacing
from robertax.continual.prompts import rows_for
from robertax.models.architecture import Architecture
from robertax.models.model import Model
from robertax.models.parameters import initial_params
from robertax.objectives.own import objective_class
from robertax.objectives.trial import try_objective
from robertax.optim.optimizer import State
from robertax.recipes import Overrides, as_names, override, with_flags
from robertax.settings import Settings
from robertax.training.execution import model_for_mesh
from robertax.training.first_weights import first_weights
from robertax.training.loop import train
from robertax.training.run_folder import RunFolder
from robertax.training.state import StateLayout
from robertax.training.trainer import Trainer, without_schedule
from robertax.training.validation import PerplexityJudge
from robertax.training.wandb_log import require_wandb
from robertax.workflows.data import Data, Paths
from robertax.workflows.feeding import feeding
from robertax.workflows.start import (
    UNKNOWN_VOCABULARY,
    checked_mesh,
    choose_tokenizer,
    known_tokenizer,
    starting_architecture,
    starting_model,
)

# Runs that are handed the same one of these share what is compiled.
type Trainers = dict[Settings, Trainer]


def with_inputs(
    overrides: Overrides | None,
    data: Paths | None,
    valid: Paths | None,
    tokenizer: PathLike | None,
    init: PathLike | None,
    domain: str | None,
    text_field: str | None,
) -> Json:
    # An iterator, such as a glob's, can be read only once.
    data, valid = (None if paths is None else as_names(paths) for paths in (data, valid))
    flags = {"data.train": data, "data.valid": valid, "data.text_field": text_field, "train.domain": domain}
    return with_flags(overrides, flags | {"data.tokenizer": tokenizer, "train.init": init})


class Pretraining:
    """Making one checks all that is quick to check. The text is read only when it is needed."""

    def __init__(self, run: RunFolder, settings: Settings, overrides: Overrides):
        if not settings.data.train:
            raise UserError("there is nothing to train on: pass --data")
        if settings.resume.skip_steps and not settings.resume.from_step:
            raise UserError("resume.skip_steps needs resume.from_step, the checkpoint after which to skip")
        if settings.resume.from_step and not run.has_begun:
            raise UserError(f"resume.from_step rolls a run back, and {run.path} holds none")
        if run.is_grown:
            raise UserError(f"{run.path} holds a grown model: pass it as --init, and choose a new --out")
        if not run.result:
            run.require_writable()
        require_wandb(settings)
        settings = run.with_own_rules(settings, overrides)
        self._training = Data(settings.data.train, settings.data, weighted=True)
        self._validation = Data(settings.data.valid, settings.data)
        if start := starting_model(settings, run):
            domain = start.choose_domain(settings.train.domain)
            settings = start.shaping(
                replace(settings, train=replace(settings.train, domain=domain)), overrides
            )
        elif settings.train.domain:
            raise UserError("--domain names a prompt of the --init model, so it needs --init")
        run.require_same(settings)
        self._objective = objective_class(settings)
        self.mesh = checked_mesh(settings, [starting_architecture(settings, start, UNKNOWN_VOCABULARY)])
        self._run, self._settings, self._start = run, settings, start

    def rehearse(self) -> float:
        """Tries the objective without the text, and returns the FLOPs of a token at the full length."""
        settings, start = self._settings, self._start
        known = known_tokenizer(settings, self._run, start, self._training)
        vocabulary = known.vocabulary if known else Vocabulary(settings.new_vocabulary_size)
        model = starting_architecture(settings, start, vocabulary)
        try_objective(self._objective, vocabulary, model, settings)
        return model.training_flops(settings.data.length, settings.masking.highest_rate)

    @cached_property
    def inputs(self) -> Json:
        """Fingerprints."""
        # First, as it may fail at once.
        objective = try_objective(self._objective, self._tokenizer, self._architecture, self._settings)
        training, validation = ([store.fingerprint for store in stores] for stores in self._stores)
        return {
            "--data": training,
            "--valid": validation,
            "--tokenizer": self._tokenizer.fingerprint,
            "--init": self._start.fingerprint if self._start else None,
            "train.objective": objective,
        }

    def train(self, trainers: Trainers | None = None) -> Json:
        """With `trainers`, other runs follow it."""
        run, settings, architecture = self._run, self._settings, self._architecture
        inputs, vocabulary = self.inputs, self._tokenizer.vocabulary
        sources = self._training.digests | self._validation.digests
        run.require_same(settings, inputs, sources)
        if run.result:
            say(f"{run.path} has already finished")
            return run.result
        if not settings.data.valid:
            self._training.note_held_out_names()
        text, held_out = split(*self._stores, deduplicate=settings.data.deduplicate)
        # Every phase is indexed now, so that none can fail days later.
        phases = [
            (
                end,
                own,
                feeding(self._training, text, architecture, vocabulary, own),
                rows_for(
                    held_out,
                    own.train.domain,
                    architecture,
                    vocabulary,
                    override(own, {"data.short_pairs": 0}),
                ),
            )
            for end, own in pacing.phases(settings)
        ]
        with run.claim(settings, architecture, inputs, sources):
            if not run.has_begun:
                run.keep_tokenizer(self._tokenizer)
            begin, rows_before = 0, partial(pacing.rows_before, settings.train)
            for end, own, fed, validation_rows in phases:
                is_last, rows, begin = end == settings.train.steps, rows_before(end) - rows_before(begin), end
                if not is_last and min(run.steps(), default=0) > end:
                    continue
                trainer = self._trainer(own, {} if trainers is None else trainers)
                phase = f" of {own.data.length} tokens, up to step {end:,}" if len(phases) > 1 else ""
                say(
                    f"Model: {trainer.model.size:,} parameters. "
                    f"Rows{phase}: {fed.describe(rows)}, {len(validation_rows):,} for validation"
                )
                judge = partial(PerplexityJudge, vocabulary, {"": validation_rows})
                is_last &= trainers is None
                result = train(
                    run,
                    trainer,
                    partial(self._first_state, fed.sources),
                    fed.batches,
                    judge,
                    is_last=is_last,
                    until=end,
                )
        return result

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return choose_tokenizer(self._settings, self._run, self._start, self._training)

    @cached_property
    def _architecture(self) -> Architecture:
        return starting_architecture(self._settings, self._start, self._tokenizer.vocabulary)

    @cached_property
    def _stores(self) -> tuple[list[Store], list[Store]]:
        tokenizer, run = self._tokenizer, self._run
        return self._training.stores(tokenizer, run), self._validation.stores(tokenizer, run)

    def _trainer(self, settings: Settings, trainers: Trainers) -> Trainer:
        if (key := without_schedule(settings)) not in trainers:
            model = model_for_mesh(self._architecture, settings, self.mesh)
            objective = self._objective.for_training(self._tokenizer, self._architecture, settings)
            trainers[key] = Trainer(model, objective, settings, self.mesh)
        trainers[key].settings = settings
        return trainers[key]

    def _first_state(self, sources: Sequence[Rows], layout: StateLayout) -> State:
        if not (start := self._start):
            return layout.new(
                first_weights(self._architecture, self._settings, sources, self._tokenizer.vocabulary)
            )
        records = Model(self._architecture).records
        if new := {name: record for name, record in records.items() if name not in start.params}:
            say("The --init model has no next-sentence head, so that starts from random weights")
        elif start.run and start.run.is_grown:  # Its moments were carried for this.
            return start.state(layout)
        return layout.new(start.params | initial_params(new, self._settings.seed))
