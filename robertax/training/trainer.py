"""Lays a model out on a mesh, and compiles the step for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from data_pipeline.console import say
from data_pipeline.errors import UserError
from robertax.kernels.attention import Kernel
from robertax.kernels.choice import choose_attention
from robertax.models.architecture import Architecture
from robertax.models.model import Model
from robertax.models.parameters import Params
from robertax.models.transformer import Execution
from robertax.objectives.masked_lm import Objective
from robertax.optim.optimizer import State, make_optimizer
from robertax.parallel.chips import chip_of
from robertax.parallel.mesh import AnyMesh, row_shards
from robertax.parallel.sharding import BATCH_SPEC, state_shardings
from robertax.settings import Settings
from robertax.training.microbatch import USABLE_MEMORY, microbatch_candidates
from robertax.training.step import training_step


def model_for_mesh(architecture: Architecture, settings: Settings, mesh: AnyMesh) -> Model:
    chip, train = chip_of(mesh), settings.train
    precision = chip.default_precision if train.precision == "auto" else train.precision
    kernel = Kernel()
    if train.attention == "auto":
        head_size = architecture.width // architecture.heads
        kernel = choose_attention(
            chip,
            mesh,
            precision,
            settings.data.length,
            head_size,
            architecture.attention_dropout,
            train.remat,
        )
    axes = ", ".join(f"{name} {size}" for name, size in mesh.shape.items())
    say(f"Devices: {mesh.size} x {chip.kind} ({axes}), {precision}. Attention: {kernel.description}")
    return Model(architecture, Execution(precision, kernel, train.remat))


class Trainer:
    """Nothing is compiled or allocated until it is asked for, so the mesh may be an abstract one."""

    def __init__(self, model: Model, objective: Objective, settings: Settings, mesh: AnyMesh):
        self.model, self.objective, self.settings, self.mesh = model, objective, settings, mesh
        self.chip, self.shards = chip_of(mesh), row_shards(mesh)
        self._candidates = microbatch_candidates(
            settings.train, model, self.chip, self.shards, settings.data.length
        )
        self.microbatch = self._candidates[0]
        self._optimizer = make_optimizer(settings.optimizer, model.records)
        params = {
            name: jax.ShapeDtypeStruct(record.shape, np.float32) for name, record in model.records.items()
        }
        shapes = {"params": params, "optimizer": jax.eval_shape(self._optimizer.init, params)}
        self._shardings = state_shardings(shapes, model.records, mesh)
        self.abstract_state = jax.tree.map(lambda x, s: x.update(sharding=s), shapes, self._shardings)

    @property
    def microbatches(self) -> int:
        return self.settings.train.batch_size // (self.shards * self.microbatch)

    def new_state(self, params: Params) -> State:
        params = jax.device_put(params, self._shardings["params"])
        moments = jax.jit(self._optimizer.init, out_shardings=self._shardings["optimizer"])(params)
        return {"params": params, "optimizer": moments}

    def trace(self) -> jax.stages.Traced:
        rows, whole = (self.microbatches, self.shards * self.microbatch), NamedSharding(self.mesh, P())
        array = partial(jax.ShapeDtypeStruct, sharding=NamedSharding(self.mesh, BATCH_SPEC))
        batch = {
            "tokens": array((*rows, self.settings.data.length), np.int32),
            "lengths": array(rows, np.int32),
            "keys": array((*rows, 2), np.uint32),
        }
        step = training_step(self.model, self.objective, self._optimizer, self.mesh)
        jitted = jax.jit(step, donate_argnums=0, out_shardings=(self._shardings, whole))
        return jitted.trace(self.abstract_state, batch, jax.ShapeDtypeStruct((), np.float32, sharding=whole))

    def compile(self) -> jax.stages.Compiled:
        """The step, with the largest microbatch that fits."""
        for microbatch in self._candidates:
            self.microbatch = microbatch
            say(f"Compiling the step: {self.microbatches} x {self.microbatch} rows on each device")
            try:
                compiled = self.trace().lower().compile(dict(self.model.execution.attention.compiler_options))
            except jax.errors.JaxRuntimeError as error:
                if not _is_out_of_memory(error):
                    raise
            else:
                # A size that the user chose may use the reserve.
                share = 1 if self.settings.train.microbatch_size else USABLE_MEMORY
                if not self.chip.memory_bytes or _bytes_needed(compiled) <= share * self.chip.memory_bytes:
                    return compiled
        raise _out_of_memory(self.microbatch)

    @contextmanager
    def explaining_out_of_memory(self) -> Iterator[None]:
        """Memory can still run out in a step that compiled, as when another job shares the GPU."""
        try:
            yield
        except jax.errors.JaxRuntimeError as error:
            if _is_out_of_memory(error):
                raise _out_of_memory(self.microbatch) from error
            raise

    def mfu(self, tokens_per_second: float) -> float | None:
        """The share of the chips' peak that goes into the model's matrix products."""
        flops = self.model.architecture.training_flops(self.settings.data.length, self.settings.masking.rate)
        peak = self.chip.peak_flops
        return tokens_per_second * flops / (peak * self.mesh.size) if peak else None


def _is_out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error)


def _out_of_memory(microbatch: int) -> UserError:
    return UserError(
        f"a microbatch of {microbatch} does not fit in a device's memory: "
        "lower train.microbatch_size, set train.remat=true, or raise mesh.fsdp or mesh.tensor"
    )


def _bytes_needed(compiled: jax.stages.Compiled) -> int:
    sizes: Any = compiled.memory_analysis()
    if sizes is None:  # A backend need not say.
        return 0
    return (
        sizes.argument_size_in_bytes
        + sizes.output_size_in_bytes
        - sizes.alias_size_in_bytes
        + sizes.temp_size_in_bytes
    )
