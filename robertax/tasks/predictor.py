"""Runs a model over every example of a set, once each."""

import math
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from data_pipeline.console import progress_bar, say
from data_pipeline.folders import Json
from data_pipeline.packing import Packing, Places
from robertax.errors import Diverged
from robertax.kernels.attention import TPU_BLOCK
from robertax.models.model import Model
from robertax.models.parameters import Params
from robertax.objectives.supervised import Supervised
from robertax.parallel.chips import chip_of
from robertax.parallel.hosts import require_agreement
from robertax.parallel.mesh import row_shards
from robertax.parallel.watchdog import phase, tick
from robertax.settings import Settings
from robertax.tasks.dataset import Dataset
from robertax.training.execution import model_for_mesh
from robertax.training.feed import to_devices
from robertax.training.microbatch import divisors, useful_rows
from robertax.training.step import prediction_step

_FEWEST_IN_A_BATCH = 64  # With fewer, rows fill badly, unless the examples are much alike in length.
# On a CPU, each such amount of tokens x layers x width^2 repays compiling a shape of its own.
_WORK_OF_A_BUCKET, _MOST_BUCKETS = 1.5e11, 16


def pack(dataset: Dataset, sizes: np.ndarray, batch_size: int, mesh: Mesh) -> tuple[Packing, Settings]:
    """Also the settings with the batches' shape, in which `train.batch_size` counts rows."""
    settings, shards, platform = dataset.settings, row_shards(mesh), chip_of(mesh).platform
    # Attention's products equal the rest at six widths. With its softmax, a CPU gets there at one.
    costly_length = dataset.model.width * (1 if platform == "cpu" else 3)
    packing = Packing(sizes, batch_size, shards, TPU_BLOCK if platform == "tpu" else 8, costly_length)
    most = settings.train.microbatch_size
    microbatch = divisors(packing.rows // shards, most)[0] if most else None
    train = replace(settings.train, batch_size=packing.rows, microbatch_size=microbatch)
    return packing, replace(settings, train=train, data=replace(settings.data, length=packing.length))


class Predictor:
    def __init__(self, dataset: Dataset, mesh: Mesh):
        self.dataset, self._mesh, self.compile_seconds = dataset, mesh, 0.0
        sizes, options = dataset.sequences.sizes, dataset.sequences.slices.shape[1]
        require_agreement("their examples: give each the same files", lambda: zlib.crc32(sizes.tobytes()))
        plain = Model(replace(dataset.model, dropout=0.0, attention_dropout=0.0))
        self._buckets: list[tuple[np.ndarray, Packing]] = []
        for items in (buckets := self._by_length()):
            useful = useful_rows(plain, chip_of(mesh), options * math.ceil(sizes[items].mean()))
            packing, settings = pack(
                dataset,
                sizes[items],
                row_shards(mesh) * max(useful, _FEWEST_IN_A_BATCH // min(len(buckets), 4)),
                mesh,
            )
            self._buckets.append((items, packing))
        self._model = model_for_mesh(plain.architecture, settings, mesh)
        self._steps: dict[Packing, jax.stages.Compiled] = {}
        self._last: Any = None

    def predictions(
        self, params: Params, should_stop: Callable[[], bool] = lambda: False
    ) -> list[Any] | None:
        """None if told to stop."""
        sequences, is_span = self.dataset.sequences, self.dataset.task.head == "span"
        logits: list[Any] = [None] * len(sequences.sizes)

        def read(places: Places, outputs: jax.Array) -> None:
            if not np.isfinite(found := np.asarray(outputs).reshape(-1, *outputs.shape[2:])).all():
                raise Diverged("the model's outputs are not finite: was optimizer.learning_rate too high?")
            for item, row, column, slot in zip(*places, strict=True):
                logits[item] = (
                    found[row, column : column + sequences.sizes[item]] if is_span else found[row, slot]
                )

        batches = [
            (items, packing, step) for items, packing in self._buckets for step in range(packing.steps)
        ]
        unread = []
        with phase("predicting", 1), progress_bar("predict", iterable=batches) as coming:
            for items, packing, step in coming:
                tick()
                if should_stop():
                    return None
                places = packing.batch(step)
                places = places._replace(items=items[places.items])
                unread.append((places, self._run(params, packing, places)))
                if len(unread) > 1:  # One batch late, which keeps the device busy and the queue short.
                    read(*unread.pop(0))
        read(*unread.pop())
        return self.dataset.predictions(logits)

    def score(self, predictions: Sequence[Any] | None) -> Json:
        assert predictions is not None
        return {"examples": len(predictions), **self.dataset.score(predictions)}

    def _by_length(self) -> list[np.ndarray]:
        """Buckets with as many tokens each. A long row makes each of its tokens attend further."""
        sizes, model = self.dataset.sequences.sizes, self.dataset.model
        work = float(sizes.sum()) * self.dataset.sequences.slices.shape[1] * model.layers * model.width**2
        count = (
            int(np.clip(work / _WORK_OF_A_BUCKET, 1, _MOST_BUCKETS))
            if chip_of(self._mesh).platform == "cpu"
            else 1
        )
        order = sizes.argsort(kind="stable")
        cuts = sizes[order].cumsum().searchsorted(sizes.sum() * np.arange(1, count) / count)
        return [items for items in np.split(order, cuts) if len(items)]

    def _run(self, params: Params, packing: Packing, places: Places) -> jax.Array:
        model, mesh, rows = self._model, self._mesh, packing.rows // row_shards(self._mesh)
        batch = self.dataset.sequences.lay_out(*places, (packing.rows, packing.length))
        most = self.dataset.settings.train.microbatch_size or useful_rows(
            model, chip_of(mesh), batch["tokens"][0].size
        )
        inputs = params, to_devices(batch, rows // divisors(rows, most)[0], mesh), np.float32(1)
        if packing not in self._steps:
            jax.block_until_ready(self._last)  # Or its time would pass for compiling.
            began = time.perf_counter()
            step = prediction_step(model, Supervised(model.architecture, packing.slots).logits, mesh)
            everywhere = NamedSharding(mesh, PartitionSpec())
            self._steps[packing] = (
                jax.jit(step, out_shardings=everywhere).lower(*inputs).compile(model.compiler_options)
            )
            self.compile_seconds += time.perf_counter() - began
        self._last = self._steps[packing](*inputs)
        return self._last


def flag_single_class(score: Json) -> None:
    if score["single_class"]:
        say(
            "Warning: the model gives every example the same answer. "
            "A small model needs a higher optimizer.learning_rate, such as 3e-4, and a large one a lower or "
            "another seed. A --grid tries several in the same --out"
        )
