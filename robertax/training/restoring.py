"""Reads checkpoints, onto every host and without changing any file. A damaged one is passed over."""

from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from data_pipeline.console import say
from data_pipeline.errors import UserError
from data_pipeline.folders import Json
from data_pipeline.storage.files import fetched
from robertax.models.parameters import Params, Records
from robertax.optim.optimizer import State
from robertax.parallel.hosts import gather, on_leader
from robertax.parallel.transfer import place
from robertax.parallel.watchdog import phase
from robertax.training.checkpoints import brief, flat
from robertax.training.progress import Progress
from robertax.training.run_folder import RunFolder
from robertax.training.state import StateLayout


def restore_state(run: RunFolder, abstract: State, step: int | None = None) -> tuple[State, Progress]:
    """Of `step`, or else of the newest checkpoint that is whole."""
    moments = flat(abstract["optimizer"])
    saved, progress = _restore(run, step, {"params": abstract["params"], "optimizer": moments})
    optimizer = jax.tree.unflatten(
        jax.tree.structure(abstract["optimizer"]), [saved["optimizer"][name] for name in moments]
    )
    return {"params": saved["params"], "optimizer": optimizer}, progress


def restore_on_devices(run: RunFolder, layout: StateLayout, step: int | None = None) -> State:
    return place(restore_state(run, layout.abstract, step)[0], layout.shardings)


def restore_params(run: RunFolder, records: Records) -> tuple[Params, Progress]:
    saved, progress = _restore(run, None, {"params": records})
    return saved["params"], progress


def _restore(run: RunFolder, asked: int | None, parts: dict[str, Any]) -> tuple[Any, Progress]:
    if not (steps := run.steps() if asked is None else [asked]):
        raise UserError(f"{run.path} has no checkpoint yet")
    for step in steps[::-1]:
        folder = run.shelf.folder(step)
        with phase("reading a checkpoint"):
            progress, fault = on_leader(partial(run.shelf.examine, step, tuple(parts)))
            if was_whole := not fault:
                saved, fault = _read(folder, parts)
                if not (fault := next(filter(None, gather(fault)), None)):
                    return saved, _progress(run, step, progress)
        if asked is None and step not in run.steps():  # The run is training, and has pruned it meanwhile.
            return _restore(run, asked, parts)
        if was_whole and "checksums" in progress:
            raise UserError(f"{folder} is whole, but could not be read ({fault})")
        # A finished run stands for its last weights, and for no others.
        if run.result or asked is not None:
            raise UserError(
                f"{folder} cannot be read ({fault}): restore it from a copy, "
                f"or move it out of {run.shelf.path} to use the one before"
            )
        say(f"Warning: {folder} cannot be read ({fault}), and is passed over")
    raise UserError(
        f"{run.shelf.path} has no checkpoint that can be read: restore one from a copy, or choose a new --out"
    )


def _read(checkpoint: Path, parts: dict[str, Any]) -> tuple[Any, str | None]:
    from robertax.training.array_files import read_arrays

    saved = {}
    try:
        with fetched(checkpoint, tuple(parts)) as folder:
            for part, wanted in parts.items():
                try:
                    saved[part] = read_arrays(folder / part, wanted)
                except MemoryError:
                    raise
                except Exception as error:  # Orbax raises a bare Exception for a damaged array.
                    return None, brief(error)
                if any(np.shape(saved[part].get(name, ())) != like.shape for name, like in wanted.items()):
                    return None, "it is of another model"
    except FileNotFoundError as error:  # Pruned from a bucket during the download.
        return None, brief(error)
    return saved, None


def _progress(run: RunFolder, step: int, saved: Json) -> Progress:
    saved["rows"] = saved["rows"] if "rows" in saved else step * run.original_batch_size
    saved["spikes"] = tuple(saved.get("spikes", ()))
    return Progress(**{field.name: saved[field.name] for field in fields(Progress) if field.name in saved})
