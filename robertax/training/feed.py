"""Brings batches from the hosts to the devices, ahead of the step. A host reads only its own rows."""

from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from data_pipeline.order import Picked
from robertax import pacing
from robertax.objectives.objective import Batch
from robertax.parallel.mesh import AnyMesh
from robertax.parallel.sharding import BATCH_SPEC
from robertax.training.trainer import Trainer

_READ_AHEAD = 3
# Those places of the batch that follows a number of steps.
type AnyBatches = Callable[[int, Picked], Mapping[str, Any]]


def own_places(size: int, microbatches: int, mesh: AnyMesh) -> np.ndarray:
    """The rows of a batch that this host's devices take."""
    places = np.arange(size).reshape(microbatches, -1)
    shards = NamedSharding(mesh, BATCH_SPEC).addressable_devices_indices_map(places.shape)
    return np.unique([places[index] for index in shards.values()])


def to_devices(batch: Mapping[str, Any], microbatches: int, mesh: AnyMesh, size: int | None = None) -> Batch:
    """A whole batch or, given its `size`, the rows at `own_places`."""

    def put(rows: np.ndarray) -> jax.Array:
        shape = (microbatches, (size or len(rows)) // microbatches, *rows.shape[1:])
        split = rows.reshape(microbatches, -1, *rows.shape[1:])
        return jax.make_array_from_process_local_data(NamedSharding(mesh, BATCH_SPEC), split, shape)

    return jax.tree.map(put, batch)


def feed(batches: AnyBatches, trainer: Trainer, done: int) -> Generator[Batch]:
    """The batches that follow `done` steps, without end."""
    wanted, settings, size = trainer.batch_shapes, trainer.settings, trainer.settings.train.batch_size
    places = own_places(size, trainer.microbatches, trainer.mesh)

    def load(step: int) -> Batch:
        filled = places[places < pacing.size_after(settings.train, step)]
        rates = np.full(len(filled), pacing.masking_rate(settings, step), np.float32)
        batch = {name: x for name, x in dict(batches(step, filled), rates=rates).items() if name in wanted}
        if empty := len(places) - len(filled):  # While the batch grows, its shape stays.
            batch = {name: np.pad(x, [(0, empty), *[(0, 0)] * (x.ndim - 1)]) for name, x in batch.items()}
        return to_devices(batch, trainer.microbatches, trainer.mesh, size)

    with ThreadPoolExecutor(1) as reader:
        yield from reader.map(load, count(done), buffersize=_READ_AHEAD)
