"""Runs one stage: grow, recover on the memory, then learn the new domain with replay."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh

from data_pipeline.console import say
from data_pipeline.order import Batches, Mixture
from data_pipeline.rows import Joined, Rows
from data_pipeline.tokenizers import Tokenizer
from robertax.continual.baselines import STRENGTHS, Distilling, importance
from robertax.continual.folder import LifelongFolder
from robertax.continual.prompts import with_prompt
from robertax.continual.stages import Stage
from robertax.models.architecture import Architecture
from robertax.models.model import Model
from robertax.objectives.language_model import LanguageModelling
from robertax.objectives.objective import Objective
from robertax.objectives.own import ObjectiveClass
from robertax.optim.optimizer import State
from robertax.settings import Settings
from robertax.training.execution import model_for_mesh
from robertax.training.first_weights import first_weights
from robertax.training.loop import train
from robertax.training.restoring import restore_on_devices
from robertax.training.run_folder import RunFolder
from robertax.training.state import StateLayout
from robertax.training.step import Past
from robertax.training.trainer import Trainer
from robertax.training.validation import PerplexityJudge


@dataclass
class StageRunner:
    """Growth is never saved by itself: until a stage has a checkpoint, it is made again from the last."""

    folder: LifelongFolder
    stage: Stage
    previous: RunFolder | None  # None where the weights start at random.
    tokenizer: Tokenizer
    objective: ObjectiveClass
    mesh: Mesh

    def run(self, rows: Rows, is_last: bool) -> None:
        stage, architecture = self.stage, self.stage.growth.after
        start = self._grown if self.previous else partial(self._new, rows)
        shape = f"{architecture.layers} layers of width {architecture.width}"
        model = model_for_mesh(architecture, stage.settings, self.mesh)
        say(f"Stage {stage.number}, {stage.domain}: {model.size:,} parameters, {shape}")
        if stage.recovery_steps:
            self._recover(model)
            model, start = Model(architecture.after_ramp(), model.execution), self._recovered
            say(f"Stage {stage.number}, {stage.domain}: the new text")
        run, settings = self.folder.stage(stage.number, stage.domain), stage.settings
        new = with_prompt(rows, stage.domain, architecture, self.tokenizer.vocabulary)
        batches = self._batches(new, stage.earlier, stage.replay_shares, settings, "rows")
        objective, past = self._objective(model)
        trainer = Trainer(model, objective, settings, self.mesh, past)
        self._train(run, trainer, start, batches, [*stage.earlier, stage.domain], is_last=is_last)

    def _recover(self, model: Model) -> None:
        """As published: mostly on the latest domain's memory, on the beginning of the stage's schedule."""
        stage, run = self.stage, self.folder.recovery(self.stage.number, self.stage.domain)
        if run.result:
            return
        say(f"Stage {stage.number}, {stage.domain}: recovering on the memory")
        settings = replace(stage.settings, train=replace(stage.settings.train, steps=stage.recovery_steps))
        share = settings.lifelong.replay if stage.earlier[:-1] else 0.0
        latest = self._stored(stage.earlier[-1], "memory")
        batches = self._batches(latest, stage.earlier[:-1], (share, share), settings, "recovery")
        trainer = Trainer(model, self._plain_objective(), settings, self.mesh)
        self._train(run, trainer, self._grown, batches, stage.earlier, schedule=stage.settings, is_last=False)

    def _train(
        self,
        run: RunFolder,
        trainer: Trainer,
        start: Callable[[StateLayout], State],
        batches: Batches,
        scored: Sequence[str],
        **options: Any,
    ) -> None:
        validation = {domain: self._stored(domain, "validation") for domain in scored}
        inputs = {"--init": self.previous is not None, "domains": list(scored)}
        with run.claim(trainer.settings, trainer.model.architecture, inputs):
            if not run.has_begun:
                run.keep_tokenizer(self.tokenizer)
            judge = partial(PerplexityJudge, self.tokenizer.vocabulary, validation)
            train(run, trainer, start, batches, judge, **options)

    def _new(self, rows: Rows, layout: StateLayout) -> State:
        stage = self.stage
        return layout.new(
            first_weights(stage.growth.after, stage.settings, [rows], self.tokenizer.vocabulary)
        )

    def _grown(self, layout: StateLayout) -> State:
        growth = self.stage.growth
        assert self.previous is not None
        return layout.grown(self._restored(self.previous, growth.before), growth, self.stage.carries_moments)

    def _recovered(self, layout: StateLayout) -> State:
        recovery = self.folder.recovery(self.stage.number, self.stage.domain)
        state = self._restored(recovery, self.stage.growth.after)
        return state if self.stage.carries_moments else layout.new(state["params"])

    def _restored(self, run: RunFolder, architecture: Architecture) -> State:
        return restore_on_devices(run, StateLayout(architecture, self.stage.settings.optimizer, self.mesh))

    def _stored(self, domain: str, name: str) -> Rows:
        return self.folder.rows(domain, name, self.stage.growth.after, self.tokenizer.vocabulary)

    def _memory(self, domains: Sequence[str]) -> Rows:
        return Joined([self._stored(domain, "memory") for domain in domains], self.stage.settings.data.length)

    def _batches(
        self, new: Rows, replayed: Sequence[str], shares: tuple[float, float], settings: Settings, use: str
    ) -> Batches:
        memory = self._memory(replayed if any(shares) else [])
        steps, size, copies = settings.train.steps, settings.train.batch_size, settings.masking.static_copies
        return Mixture(new, memory, shares, steps, size, self.stage.seed_for(use), copies)

    def _plain_objective(self) -> LanguageModelling:
        return self.objective.for_training(self.tokenizer, self.stage.growth.after, self.stage.settings)

    def _objective(self, model: Model) -> tuple[Objective, Past]:
        stage, plain, method = self.stage, self._plain_objective(), self.stage.settings.lifelong.method
        if method not in STRENGTHS or self.previous is None or not stage.earlier:
            return plain, {}
        strength = STRENGTHS[method] if (given := stage.settings.lifelong.strength) is None else given
        former = self._restored(self.previous, stage.growth.before)["params"]
        if method == "distill":
            return Distilling(plain, model, strength), {"teacher": former}
        rows, seed = self._memory(stage.earlier), stage.seed_for("importance")
        matters = importance(method, model, replace(plain, training=False), former, rows, self.mesh, seed)
        # The average over the earlier domains becomes their sum.
        stiffness = jax.tree.map(lambda x: strength * len(stage.earlier) * x, matters)
        return plain, {
            "anchor": former,
            "stiffness": jax.device_put(stiffness, jax.tree.map(lambda x: x.sharding, former)),
        }
