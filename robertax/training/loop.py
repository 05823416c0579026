"""The training loop. It reads each step's outcome one step late, so that the device never waits."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import jax

from data_pipeline.console import progress_bar, say
from data_pipeline.errors import UserError
from data_pipeline.folders import Json
from data_pipeline.order import Shuffled
from robertax import pacing
from robertax.errors import CRASHED, Diverged, Interrupted, ending_of
from robertax.optim.optimizer import State
from robertax.optim.schedule import learning_rate
from robertax.parallel.hosts import Poll, gather, host_count, is_leader, on_leader, require_agreement
from robertax.parallel.signals import stop_requests
from robertax.parallel.transfer import place
from robertax.parallel.watchdog import SLOW, before_exit, phase, tick
from robertax.settings import Settings
from robertax.training.checkpoints import Checkpoints
from robertax.training.debugging import ProfilerWindow, first_bad_value
from robertax.training.feed import AnyBatches, feed
from robertax.training.metrics import MetricsLog, is_validation, read_records
from robertax.training.monitor import Judge, Monitor
from robertax.training.progress import Progress
from robertax.training.restoring import restore_state
from robertax.training.run_folder import RunFolder
from robertax.training.state import StateLayout
from robertax.training.trainer import Trainer
from robertax.training.wandb_log import open_wandb


def train(
    run: RunFolder,
    trainer: Trainer,
    start: Callable[[StateLayout], State],
    batches: AnyBatches,
    make_judge: Callable[[Trainer], Judge],
    *,
    schedule: Settings | None = None,
    is_last: bool = True,
    until: int | None = None,
) -> Json:
    """Train a claimed run to its end, from its newest checkpoint or else from `start`, and record the result.

    With a `schedule`, the learning rate follows the beginning of that longer run's. Unless the run
    `is_last`, a request to stop is passed on even if it comes too late to stop this one. With `until`,
    the run is saved at that step and left for another call to finish.
    """
    settings, steps = trainer.settings, trainer.settings.train.steps
    saved, progress = _resume(run, trainer)
    if until and until < steps and _is_past(run, progress.step, until):
        return {}
    if isinstance(batches, Shuffled):
        batches = replace(batches, shift=progress.rows - batches.first_row(progress.step))
    with _noted(run, trainer, progress.step), trainer.explaining_out_of_memory():
        with phase("compiling"):
            step_function = trainer.step_function(progress.step)
        kernel = trainer.model.execution.attention.description
        require_agreement("their microbatch or attention kernel", lambda: [trainer.microbatch, kernel])
        judge = make_judge(trainer)  # Compiling has settled the microbatch.
        with phase("setting up the weights", SLOW):
            state = start(trainer.layout) if saved is None else place(saved, trainer.layout.shardings)
        del saved
        # Around the loop, so that a signal cannot cut short the wait for the last save.
        with stop_requests() as should_stop, ExitStack() as stack:
            log = MetricsLog(run.path, progress.step)
            checkpoints = Checkpoints(run, settings.checkpoint, first=log.flush)
            for part in (log, checkpoints):
                stack.enter_context(closing(part))
                stack.enter_context(before_exit(part.close))
            if settings.log.wandb:
                log.mirror(partial(open_wandb, run.path, run.settings, run.starts[0]["time"]))
            monitor = Monitor(run, trainer, judge, log, checkpoints, progress, until or steps)
            with phase("training", patience=1):
                _loop(monitor, step_function, state, batches, should_stop, schedule or run.settings)
            checkpoints.finish()
            result = monitor.result()
            log.flush()
            if until in (None, steps):
                run.finish(result)
        if not is_last and any(gather(should_stop())):
            raise Interrupted(
                f"saved step {result['step']:,} of {run.path} and stopped: repeat the command to go on"
            )
    return result


def _is_past(run: RunFolder, step: int, end: int) -> bool:
    if step != end:
        return step > end
    return on_leader(lambda: any(is_validation(record, end) for record in read_records(run.path)))


def _resume(run: RunFolder, trainer: Trainer) -> tuple[State | None, Progress]:
    """The state is on the host."""
    on_leader(lambda: run.shelf.prune(keep=run.steps()))
    if (last := run.last_step()) is None:
        if run.has_saved:
            raise UserError(f"{run.shelf.path} has lost its checkpoints: restore them, or choose a new --out")
        return None, Progress()
    state, progress = restore_state(run, trainer.layout.abstract)
    if progress.step < last:
        moved = on_leader(lambda: run.shelf.set_aside(progress.step, "damaged"))
        say(f"What could not be read is now {', '.join(moved)} in {run.shelf.path}")
    return state, replace(progress, rows=progress.rows + run.skipped_rows(progress.step))


@contextmanager
def _noted(run: RunFolder, trainer: Trainer, step: int) -> Iterator[None]:
    """Records this start and its ending, for `inspect`."""
    if step:
        say(f"Resuming from step {step:,}")
    if step and run.starts and (before := run.starts[-1]["devices"]) != trainer.mesh.size:
        kept = (
            "Rows, masks and dropout stay the same, but for attention dropout in cuDNN"
            if trainer.model.architecture.head == "language"
            else "The batches stay the same, but dropout follows the packing, and so changes"
        )
        say(f"The number of devices was {before}, and is now {trainer.mesh.size}. {kept}")
    run.note_start(step, trainer.mesh.size)
    try:
        with before_exit(run.note_ending) if is_leader() else nullcontext():
            yield
    except BaseException as error:
        code, text = ending_of(error)
        if code == CRASHED and host_count() > 1 and isinstance(error, jax.errors.JaxRuntimeError):
            text = f"perhaps only because another host was lost: {text[:200]}"
        run.note_ending((code, text))
        raise
    run.note_ending((0, "finished" if run.result else "finished a phase"))


def _loop(
    monitor: Monitor,
    step_function: Callable,
    state: State,
    batches: AnyBatches,
    should_stop: Callable[[], bool],
    schedule: Settings,
) -> None:
    trainer, step, last = monitor.trainer, monitor.progress.step, monitor.last_step
    settings, checkpoints, poll = trainer.settings, monitor.checkpoints, Poll()
    with (
        closing(ProfilerWindow(settings.debug, monitor.run.path / "tensorboard")) as profiler,
        closing(feed(batches, trainer, step)) as coming,
        progress_bar("train", initial=step, total=last, unit="step") as bar,
    ):
        (stopping,) = poll(should_stop())
        if monitor.validates(step) and not stopping:
            stopping = not monitor.validate(state, should_stop)
        while step < last and not stopping and not monitor.is_over():
            profiler.before(step + 1, state)
            asked = time.perf_counter()
            batch = next(coming)
            monitor.waited += time.perf_counter() - asked
            rate, ramp = learning_rate(schedule, step), pacing.ramp_left(settings, step)
            tick()
            state, outcome = step_function(state, batch, rate, ramp)
            step += 1
            if settings.debug.nans and not outcome["sound"]:
                with phase("looking for the NaN"):
                    # The step was skipped, so these are still the weights that it saw.
                    cause = first_bad_value(trainer, state["params"], batch, ramp)
                raise Diverged(f"step {step:,} is not finite: {cause}")

            monitor.launched(rate, outcome)
            stopping, is_overdue = poll(should_stop(), checkpoints.is_overdue())
            is_kept = monitor.judge.keeps_weights and step == last
            saving = stopping or (not is_kept and (step == last or is_overdue or checkpoints.is_due(step)))
            if saving or monitor.validates(step):
                monitor.catch_up()
            if saving:
                checkpoints.save(state, monitor.progress)
            # Saved at this very step, so that the resumed run scores it.
            if monitor.validates(step) and (stopping or not monitor.validate(state, should_stop)):
                stopping = True
                if not saving:
                    checkpoints.save(state, monitor.progress)
            bar.update()
