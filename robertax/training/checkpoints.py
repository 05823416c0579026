"""Saves flat dicts of whole arrays, which open on any mesh. The leader writes them in the background."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import asdict
from typing import Any

import jax
import numpy as np

from data_pipeline.errors import Unavailable, UserError
from data_pipeline.folders import Json, write_json
from data_pipeline.storage.files import checksums, needing_room, new_folder
from robertax.errors import Diverged, ending_of
from robertax.optim.optimizer import State
from robertax.parallel.hosts import is_leader, on_leader
from robertax.parallel.transfer import collect
from robertax.parallel.watchdog import SLOW, phase
from robertax.settings import CheckpointSettings
from robertax.training.progress import Progress
from robertax.training.run_folder import RunFolder
from robertax.training.shelf import ARRAYS, PROGRESS


class Checkpoints:
    def __init__(
        self, run: RunFolder, settings: CheckpointSettings, first: Callable[[], None] = lambda: None
    ):
        """`first` is done before each checkpoint counts."""
        from robertax.training.array_files import write_arrays  # Now, lest it fail only at the first save.

        self._write_arrays = write_arrays
        self._run, self._shelf, self._settings, self._first = run, run.shelf, settings, first
        self._saved_at = time.monotonic()
        self._writer, self._writing = ThreadPoolExecutor(1), list[Future]()

    def is_due(self, step: int) -> bool:
        return bool(self._settings.every_steps and step % self._settings.every_steps == 0)

    def is_overdue(self) -> bool:
        """By this host's clock. Also once a save has failed, as the next then raises its error."""
        has_failed = any(save.done() and save.exception() for save in self._writing)
        return has_failed or time.monotonic() - self._saved_at >= 60 * self._settings.every_minutes

    def save(self, state: State, progress: Progress) -> None:
        """Returns once the state is copied to the leader."""
        self.finish()
        with phase("saving", SLOW):
            arrays = collect({name: flat(state[name]) for name in ARRAYS}, is_leader())  # type: ignore[literal-required]
        if is_leader():
            self._writing = [self._writer.submit(self._write, arrays, progress)]
        self._saved_at = time.monotonic()

    def finish(self) -> None:
        """Waits for the last save, and raises on every host if it failed."""
        with phase("saving", SLOW):
            on_leader(lambda: [save.result() for save in self._writing])

    def close(self, *_: object) -> None:
        """Whatever else has gone wrong, a save that is under way needs no other host."""
        wait(self._writing)
        self._writer.shutdown()

    def _write(self, arrays: dict[str, dict[str, np.ndarray]], progress: Progress) -> None:
        every = {name: value for part in arrays.values() for name, value in part.items()}
        if broken := next((name for name, value in every.items() if not np.isfinite(value).all()), None):
            raise Diverged(f"{broken} is not finite after step {progress.step:,}, so {self._kept()}")
        self._first()
        folder = self._shelf.folder(progress.step)
        try:
            with (
                needing_room(folder, lambda: sum(x.nbytes for x in every.values())),
                new_folder(folder) as draft,
            ):
                for name, part in arrays.items():
                    self._write_arrays(draft / name, part)
                write_json(draft / PROGRESS, asdict(progress) | {"checksums": checksums(draft, ARRAYS)})
        except (OSError, ValueError) as error:
            raise UserError(
                f"could not save step {progress.step:,} ({brief(error)}); {self._kept()}"
            ) from error
        except Unavailable as error:
            raise Unavailable(f"could not save step {progress.step:,} ({error}); {self._kept()}") from error
        self._run.note_save()
        steps = self._shelf.steps()
        self._shelf.prune(keep=[*steps[-self._settings.keep :], *progress.protected(steps)])

    def _kept(self) -> str:
        try:
            steps = self._shelf.steps()
        except OSError, Unavailable:
            return "the earlier checkpoints stay"
        return f"step {steps[-1]:,} is the last good checkpoint" if steps else "there is no checkpoint yet"


def save_untrained(run: RunFolder, state: State, result: Json) -> None:
    """Finish a claimed run at step 0, with a model that was made rather than trained."""
    if run.last_step() is None:
        with closing(Checkpoints(run, run.settings.checkpoint)) as checkpoints:
            checkpoints.save(state, Progress())
            checkpoints.finish()
    run.finish(result)


def flat(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): x
        for path, x in jax.tree.leaves_with_path(tree)
    }


def brief(error: Exception) -> str:
    text = ending_of(error)[1] if isinstance(error, OSError) else str(error)
    return " ".join(text.partition(" [source locations")[0].split())[:400]
