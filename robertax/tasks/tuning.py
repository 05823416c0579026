"""Fine-tunes with pretraining's step and loop. Seeds and schedules share all that is compiled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from data_pipeline.console import say
from data_pipeline.folders import Json
from data_pipeline.hashing import hashed
from data_pipeline.order import ALL, Picked
from robertax.errors import Diverged
from robertax.models.model import Model
from robertax.models.parameters import Params, initial_params
from robertax.objectives.supervised import Supervised
from robertax.optim.optimizer import State
from robertax.pacing import require_warmup_fits
from robertax.parallel.hosts import on_leader
from robertax.recipes import override
from robertax.settings import Settings
from robertax.tasks.dataset import Example, Setup, spread_evenly
from robertax.tasks.kinds import encode
from robertax.tasks.predictor import Predictor, pack
from robertax.tasks.sets import Sets
from robertax.tasks.submission import write_predictions
from robertax.training.best import BestWeights
from robertax.training.execution import model_for_mesh
from robertax.training.loop import train
from robertax.training.metrics import VALIDATION
from robertax.training.run_folder import RunFolder
from robertax.training.state import StateLayout, place_params
from robertax.training.trainer import Trainer, without_schedule

_DROPOUT = 2  # The stream of the hash that follows those of the packing.


class Tuner:
    """`kept` are the weights that are not drawn anew for each seed."""

    def __init__(self, setup: Setup, sets: Sets, kept: Params, mesh: Mesh):
        self.setup, self._sets, self._kept, self._mesh = setup, sets, kept, mesh
        self._predictors: dict[str, Predictor] = {}

    def suits(self, settings: Settings) -> bool:
        return without_schedule(settings) == without_schedule(self.setup.settings)

    def run(self, run: RunFolder, settings: Settings, inputs: Json, may_diverge: bool) -> Json:
        """If it `may_diverge`, that is a result like any other."""
        settings = run.with_own_rules(settings, {})
        if settings.task.epochs:
            steps = (
                run.settings.train.steps
                if run.has_begun
                else settings.task.epochs * self._batches.packing.steps
            )
            settings = override(settings, {"train.steps": steps})
            require_warmup_fits(settings)
        with run.claim(settings, self.setup.model, inputs):
            try:
                if run.result:
                    say(f"{run.path} has already finished")
                else:
                    self._train(run, settings)
            except Diverged as error:
                if not may_diverge:
                    raise
                run.finish({"diverged": str(error)})
            on_leader(lambda: run.shelf.prune(keep=()))
            result = run.result or {}
            # After the run has finished, so that a stop in a long test set loses no training.
            for split in [] if "diverged" in result else self._sets.labelled:
                if split not in ("train", "dev") and f"{split}_examples" not in result:
                    predictor = self._predictor(split)
                    score = predictor.score(predictor.predictions(self._best(run)))
                    result |= {f"{split}_{name}": value for name, value in score.items()}
                    run.finish(result)
        return result

    def submit(self, run: RunFolder, split: str, path: Path) -> None:
        predictor = self._unramped(self._sets.submitted[split])
        predictions = predictor.predictions(self._best(run)) or []
        on_leader(lambda: write_predictions(path, predictor.dataset, predictions))

    def _train(self, run: RunFolder, settings: Settings) -> None:
        def first_state(layout: StateLayout) -> State:
            run.keep_tokenizer(self.setup.tokenizer)
            records = Model(self.setup.model).records
            new = {name: record for name, record in records.items() if name not in self._kept}
            return layout.new(self._kept | initial_params(new, settings.seed))

        batches = self._batches
        judge = _Judge(self._predictor("dev"), BestWeights(run.path), settings, batches.packing.steps)
        seeded = partial(batches.batch, settings.seed)
        train(run, batches.trainer_for(settings), first_state, seeded, lambda _: judge, is_last=False)

    def _predictor(self, split: str) -> Predictor:
        if split not in self._predictors:
            most = self.setup.settings.validation.max_rows
            self._predictors[split] = self._unramped(spread_evenly(self._sets.labelled[split], most))
        return self._predictors[split]

    def _unramped(self, examples: Sequence[Example]) -> Predictor:
        return Predictor(
            encode(replace(self.setup, model=self.setup.model.after_ramp()), examples), self._mesh
        )

    def _best(self, run: RunFolder) -> Params:
        return place_params(BestWeights(run.path).load()[0], self.setup.model, self._mesh)

    @cached_property
    def _batches(self) -> Batches:
        return Batches(self.setup, self._sets.labelled["train"], self._mesh)


class Batches:
    def __init__(self, setup: Setup, examples: Sequence[Example], mesh: Mesh):
        dataset, size = encode(setup, examples), setup.settings.train.batch_size
        self._sequences, self._targets = dataset.sequences, dataset.targets()
        self.packing, self._shaped = packing, shaped = pack(dataset, dataset.sequences.sizes, size, mesh)
        model = model_for_mesh(setup.model, shaped, mesh)
        windows = f" in {len(self._targets):,} windows" if setup.task.head == "span" else ""
        say(
            f"Model: {model.size:,} parameters. Examples: {len(examples):,}{windows}, "
            f"{packing.steps:,} steps an epoch, each of {packing.rows} rows of {packing.length} tokens "
            f"with {packing.padding:.0%} padding"
        )
        objective = Supervised(setup.model, packing.slots)
        self._trainer = Trainer(model, objective, shaped, mesh, sample=self.batch(0, 0))

    def trainer_for(self, settings: Settings) -> Trainer:
        train = replace(self._shaped.train, steps=settings.train.steps)
        # A grown model's ramp ends within the first epoch, so that whichever is best can be exported.
        growth = replace(settings.growth, ramp=min(settings.growth.ramp, self.packing.steps / train.steps))
        self._trainer.settings = replace(
            self._shaped, train=train, optimizer=settings.optimizer, growth=growth
        )
        return self._trainer

    def batch(self, seed: int, step: int, rows: Picked = ALL) -> dict[str, Any]:
        packing, places = self.packing, self.packing.batch(step, seed)
        batch = self._sequences.lay_out(*places, (packing.rows, packing.length))
        targets = np.zeros((packing.rows, packing.slots, *self._targets.shape[1:]), self._targets.dtype)
        used = np.zeros((packing.rows, packing.slots), bool)
        targets[places.rows, places.slots] = self._targets[places.items]
        used[places.rows, places.slots] = True
        count = batch["tokens"][..., 0].size
        keys = hashed(step * count + np.arange(count), seed, _DROPOUT).view(np.uint32)
        batch |= {"targets": targets, "used": used, "keys": keys.reshape(packing.rows, -1, 2)}
        return {name: value[rows] for name, value in batch.items()}


@dataclass
class _Judge:
    """Scores the dev set after each epoch. All that it remembers is in the file of the best weights."""

    dev: Predictor
    best: BestWeights
    settings: Settings
    epoch_steps: int
    keeps_weights = True

    def is_due(self, step: int) -> bool:
        return step > 0 and step % self.epoch_steps == 0

    def metrics(self, params: Params, step: int, should_stop: Callable[[], bool]) -> Json | None:
        if (predictions := self.dev.predictions(params, should_stop)) is None:
            return None
        score, chief = self.dev.score(predictions), self.dev.dataset.task.metrics[0]
        if not (best := self.best.record()) or score[chief] > best["score"][chief]:
            self.best.save(params, {"step": step, "score": score})
        return {VALIDATION + name: value for name, value in score.items() if isinstance(value, float)}

    def gives_up(self, step: int) -> bool:
        patience = self.settings.task.patience
        return bool(
            patience and (best := self.best.record()) and step - best["step"] >= patience * self.epoch_steps
        )

    def result(self, last: Json) -> Json:
        best = self.best.record()
        assert best
        return best["score"] | {"best_epoch": -(-best["step"] // self.epoch_steps)}
