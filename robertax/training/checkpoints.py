"""Asynchronous Orbax checkpoints: flat dicts of arrays, which open on any mesh."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from data_pipeline.errors import UserError
from data_pipeline.folders import Json
from robertax.models.parameters import Params, Records
from robertax.optim.optimizer import State
from robertax.settings import CheckpointSettings
from robertax.training.run_folder import RunFolder


@dataclass
class Progress:
    """All that there is to know of the data's position. Python's integers do not wrap at 2**31."""

    step: int = 0
    tokens: int = 0


class Checkpoints:
    def __init__(self, run: RunFolder, settings: CheckpointSettings):
        self._run, self._settings = run, settings
        self._saved_at = time.monotonic()
        # Orbax deletes an old checkpoint only once the new one is complete.
        options = ocp.CheckpointManagerOptions(max_to_keep=settings.keep, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(run.checkpoints.resolve(), options=options)

    def is_due(self, step: int) -> bool:
        minutes = (time.monotonic() - self._saved_at) / 60
        return step % self._settings.every_steps == 0 or minutes >= self._settings.every_minutes

    def save(self, state: State, progress: Progress) -> None:
        """Returns once the state is copied to the host; the files are written in the background."""
        items = ocp.args.Composite(
            params=ocp.args.StandardSave(state["params"]),
            optimizer=ocp.args.StandardSave(_flat(state["optimizer"])),
            progress=ocp.args.JsonSave(asdict(progress)),
        )
        with self._saving():
            self._manager.save(progress.step, args=items, force=True)
        self._saved_at = time.monotonic()

    def close(self) -> None:
        """Waits for the last save, and raises if it failed."""
        with self._saving():
            self._manager.wait_until_finished()
            self._manager.close()

    @contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            step = self._run.last_step()
            kept = f"step {step} is the last good checkpoint" if step else "there is no checkpoint yet"
            raise UserError(f"could not save in {self._run.checkpoints} ({_brief(error)}); {kept}") from error


def save_untrained(run: RunFolder, state: State, result: Json) -> None:
    """Finish a claimed run at step 0, with a model that was made rather than trained."""
    if run.last_step() is None:
        with closing(Checkpoints(run, run.settings.checkpoint)) as checkpoints:
            checkpoints.save(state, Progress())
    run.finish(result)


def restore_state(run: RunFolder, abstract: State, step: int | None = None) -> tuple[State, Progress]:
    """Of `step`, or else of the newest checkpoint."""
    moments = _flat(abstract["optimizer"])
    saved = _restore(run, step, params=abstract["params"], optimizer=moments)
    optimizer = jax.tree.unflatten(
        jax.tree.structure(abstract["optimizer"]), [saved["optimizer"][name] for name in moments]
    )
    return {"params": saved["params"], "optimizer": optimizer}, Progress(**saved["progress"])


def restore_params(run: RunFolder, records: Records) -> tuple[Params, Progress]:
    """On the host, and without changing any file."""
    saved = _restore(
        run, None, params={name: np.empty(record.shape, np.float32) for name, record in records.items()}
    )
    return saved["params"], Progress(**saved["progress"])


def _restore(run: RunFolder, step: int | None, **trees: Any) -> Any:
    if (step := run.last_step() if step is None else step) is None:
        raise UserError(f"{run.path} has no checkpoint yet")
    folder = run.checkpoints / str(step)
    items = {name: ocp.args.StandardRestore(tree) for name, tree in trees.items()}
    try:
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as reader:
            return reader.restore(
                folder.resolve(), ocp.args.Composite(progress=ocp.args.JsonRestore(), **items)
            )
    except jax.errors.JaxRuntimeError:
        raise
    except Exception as error:  # Orbax raises a bare Exception for a damaged array.
        raise UserError(
            f"{folder} cannot be read ({_brief(error)}): "
            f"move it out of {run.checkpoints} to use the one before"
        ) from error


def _flat(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): x
        for path, x in jax.tree.leaves_with_path(tree)
    }


def _brief(error: Exception) -> str:
    return " ".join(str(error).partition(" [source locations")[0].split())[:400]
