"""Judges and logs the steps that the loop has launched."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import jax

from data_pipeline.console import say
from data_pipeline.folders import Json
from robertax import pacing
from robertax.errors import Diverged, Interrupted
from robertax.models.parameters import Params
from robertax.optim.optimizer import State
from robertax.parallel.hosts import Poll
from robertax.training.checkpoints import Checkpoints
from robertax.training.metrics import MetricsLog
from robertax.training.progress import Progress, last_before
from robertax.training.run_folder import RunFolder
from robertax.training.step import Outcome
from robertax.training.trainer import Trainer
from robertax.training.validation import perplexity


class Judge(Protocol):
    """Scores the model while it trains, and says what the run came to."""

    keeps_weights: bool  # If so, the run needs no checkpoint of its last step.

    def is_due(self, step: int) -> bool:
        """The last step is scored whatever this says."""

    def metrics(self, params: Params, step: int, should_stop: Callable[[], bool]) -> Json | None:
        """None if told to stop."""

    def gives_up(self, step: int) -> bool:
        """Whether to end the run early, after scoring that step."""

    def result(self, last: Json) -> Json:
        """Given the last record of the metrics."""


class Monitor:
    """Speeds cover the steps since the last record, without validation."""

    def __init__(
        self,
        run: RunFolder,
        trainer: Trainer,
        judge: Judge,
        log: MetricsLog,
        checkpoints: Checkpoints,
        progress: Progress,
        last_step: int,
    ):
        self.run, self.trainer, self.judge, self.last_step = run, trainer, judge, last_step
        self.checkpoints = checkpoints
        self.progress = self._recorded = progress  # Of the last step that was read, and that was logged.
        self._settings, self._log, self._since = trainer.settings, log, time.perf_counter()
        self._unread: list[tuple[float, Outcome]] = []
        self._bad_steps = 0
        self.waited = 0.0

    def launched(self, learning_rate: float, outcome: Outcome) -> None:
        self.catch_up()
        self._unread.append((learning_rate, outcome))

    def catch_up(self) -> None:
        while self._unread:
            rate, outcome = self._unread.pop()
            self._read(rate, {name: value.item() for name, value in jax.device_get(outcome).items()})

    def validates(self, step: int) -> bool:
        return self.judge.is_due(step) or step == self.last_step

    def validate(self, state: State, should_stop: Callable[[], bool]) -> bool:
        """False if it was told to stop first."""
        step, began, poll = self.progress.step, time.perf_counter(), Poll()
        if self._log.has_validated(step):
            return True
        metrics = self.judge.metrics(state["params"], step, lambda: poll(should_stop())[0])
        self._since += time.perf_counter() - began
        if metrics:
            self._log.write(step, **metrics)
        return bool(metrics)

    def is_over(self) -> bool:
        step = self.progress.step
        is_scored = not self._unread and self._log.has_validated(step)
        return is_scored and (step == self.last_step or self.judge.gives_up(step))

    def result(self) -> Json:
        step = self.progress.step
        if not self.is_over():
            saved = f"saved step {step:,}" if step else "took no step"
            raise Interrupted(f"{saved} and stopped: repeat the command to resume")
        if self.progress.spike_step and self._settings.guard.spike and step == self._settings.train.steps:
            raise self._explosion()
        return {"step": step, "tokens": self.progress.tokens, **self.judge.result(self._log.last)}

    def _read(self, learning_rate: float, outcome: Json) -> None:
        before, model = self.progress, self.trainer.model.architecture
        step, rows = before.step + 1, before.rows + pacing.size_after(self._settings.train, before.step)
        self.progress = replace(before, step=step, tokens=before.tokens + outcome.pop("tokens"), rows=rows)
        parts = [outcome.pop(name) for name in ("signal", "noise") if name in outcome]
        self._bad_steps = 0 if outcome.pop("sound") else self._bad_steps + 1
        if self._bad_steps:
            say(f"step {step:,}  skipped, as it is not finite on rows {before.rows:,} to {rows - 1:,}")
        elif model.head == "language":
            self.progress = self.progress.watching(outcome["loss"], self._settings)
            self.progress = self.progress.hearing(*parts) if parts else self.progress
        if step % self._settings.log.every_steps == 0 or self.validates(step):
            if model.head == "language":
                outcome["perplexity"], outcome["batch_size"] = perplexity(outcome["loss"]), rows - before.rows
                outcome["noise_scale"] = self.progress.noise_scale if parts else None
            self._record(outcome | {"learning_rate": learning_rate})
        if self._bad_steps == self._settings.guard.bad_steps:
            raise Diverged(
                f"{self._bad_steps} steps in a row, up to step {step:,}, were not finite: "
                f"add debug.nans=true to find the cause, or {self._rollback()}"
            )
        if self.progress.spikes != before.spikes:
            say(f"Warning: {self._spike()}. The last checkpoint before it will stay")
        if (since := self.progress.spike_step) and step - since >= self._settings.guard.spike_steps:
            raise self._explosion()

    def _record(self, outcome: Json) -> None:
        now, progress = time.perf_counter(), self.progress
        seconds, steps = now - self._since, progress.step - self._recorded.step
        speed = (progress.tokens - self._recorded.tokens) / seconds
        self._log.write(
            progress.step,
            **outcome,
            tokens=progress.tokens,
            tokens_per_second=speed,
            mfu=self.trainer.mfu(speed),
            data_wait=self.waited / seconds,
            seconds_left=(self._settings.train.steps - progress.step) * seconds / steps,
        )
        self._since, self._recorded, self.waited = now, progress, 0.0

    def _spike(self) -> str:
        now = self.progress
        return f"the mean loss rose from {now.level:.2f} to {now.smoothed:.2f} after step {now.calm_step:,}"

    def _explosion(self) -> Diverged:
        return Diverged(f"{self._spike()}: add guard.spike=none to go on anyway, or {self._rollback()}")

    def _rollback(self) -> str:
        rate = f"optimizer.learning_rate={self._settings.optimizer.learning_rate / 2:g}"
        self.checkpoints.finish()
        if (good := last_before(self.progress.calm_step, self.run.steps())) is None:
            return f"start a new run with a lower rate, such as {rate}"
        skip = self.progress.step - good + self.run.skipped_rows(good) // self._settings.train.batch_size
        skipping = f", or with resume.skip_steps={skip}" if "--data" in self.run.inputs else ""
        return f"roll back: add resume.from_step={good} with resume.accept_changes=true {rate}{skipping}"
