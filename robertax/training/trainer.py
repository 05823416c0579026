"""Lays a model out on a mesh, and compiles the step for it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from data_pipeline.console import say
from data_pipeline.errors import UserError
from robertax import pacing
from robertax.models.model import Model
from robertax.objectives.objective import Batch, Objective
from robertax.optim.optimizer import State
from robertax.parallel.chips import chip_of
from robertax.parallel.mesh import AnyMesh, row_shards
from robertax.parallel.sharding import BATCH_SPEC
from robertax.recipes import DECLARED, override
from robertax.settings import Settings
from robertax.training.memory import Memory, compiled_bytes, step_memory
from robertax.training.microbatch import USABLE_MEMORY, divisors, microbatch_candidates, rows_per_device
from robertax.training.state import StateLayout
from robertax.training.step import Outcome, Past, training_step

# The settings that the compiled step does not depend on, by how their names begin.
_SCHEDULE = (
    *(
        "seed",
        "model.start",
        "train.steps",
        "train.tokens",
        "train.batch_ramp",
        "task.epochs",
        "task.patience",
    ),
    *("optimizer.learning_rate", "optimizer.scaling", "optimizer.reference_batch_size"),
    *("optimizer.schedule", "optimizer.warmup", "optimizer.cooldown"),
)
_DEFAULT_SCHEDULE = {name: field.default for name, field in DECLARED.items() if name.startswith(_SCHEDULE)}


def without_schedule(settings: Settings) -> Settings:
    """Equal for runs that can share a trainer."""
    return override(settings, _DEFAULT_SCHEDULE)


class Trainer:
    """Nothing is compiled or allocated until it is asked for, so the mesh may be an abstract one.

    `sample` is a batch on the host, where batches are not those of pretraining.
    """

    def __init__(
        self,
        model: Model,
        objective: Objective,
        settings: Settings,
        mesh: AnyMesh,
        past: Past | None = None,
        sample: Mapping[str, np.ndarray] | None = None,
    ):
        self.model, self.objective, self.settings, self.mesh = model, objective, settings, mesh
        self.past: Past = past or {}
        self.chip, self.shards = chip_of(mesh), row_shards(mesh)
        self._sample, self._length = sample, sample["tokens"][0].size if sample else settings.data.length
        sizes = microbatch_candidates(settings.train, self.chip, self.shards, self._length)
        # The estimate only saves compilations: the compiler has the last word.
        self._candidates = [size for size in sizes if self.may_fit(size)] or sizes[-1:]
        self._steps: dict[str, jax.stages.Compiled] = {}
        self.microbatch = self._candidates[0]
        self.layout = StateLayout(model.architecture, settings.optimizer, mesh, model.execution.precision)

    @property
    def microbatches(self) -> int:
        return self.settings.train.batch_size // (self.shards * self.microbatch)

    @property
    def batch_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        rows = (self.microbatches, self.shards * self.microbatch)
        array = partial(jax.ShapeDtypeStruct, sharding=NamedSharding(self.mesh, BATCH_SPEC))
        if self._sample:
            return {name: array((*rows, *x.shape[1:]), x.dtype) for name, x in self._sample.items()}
        keys, masking = array((*rows, 2), np.uint32), self.settings.masking
        return {
            "tokens": array((*rows, self.settings.data.length), np.int32),
            "lengths": array(rows, np.int32),
            "keys": keys,
            **({"mask_keys": keys} if masking.static_copies else {}),
            **({"rates": array(rows, np.float32)} if masking.final_rate else {}),
            **({"replayed": array(rows, np.bool_)} if "teacher" in self.past else {}),
        }

    def memory(self, microbatch: int) -> Memory:
        """An estimate."""
        return step_memory(
            self.model,
            self.chip,
            self.mesh,
            rows=microbatch,
            length=self._length,
            masking_rate=self.settings.masking.highest_rate,
            accumulates=microbatch * self.shards < self.settings.train.batch_size,
            past=self.past,
        )

    def may_fit(self, microbatch: int) -> bool:
        return not self.chip.memory_bytes or self._has_room_for(sum(self.memory(microbatch)))

    def _has_room_for(self, size: int) -> bool:
        # A size that the user chose may use the reserve.
        share = 1 if self.settings.train.microbatch_size else USABLE_MEMORY
        return not self.chip.memory_bytes or size <= share * self.chip.memory_bytes

    @property
    def compiled_bytes(self) -> int:
        """The compiler's figure for the largest step so far."""
        return max(map(compiled_bytes, self._steps.values()))

    def step_function(self, done: int = 0) -> Callable[..., tuple[State, Outcome]]:
        """(state, batch, learning rate, ramp) -> the next state. Once the ramp is over, none of it runs.

        It compiles once: the schedule in `settings` may be replaced between runs.
        """
        if not self._steps:
            self._steps["plain"] = self.compile()
        if (
            self.model.architecture.norm_weights
            and pacing.ramp_left(self.settings, done)
            and "ramp" not in self._steps
        ):
            say("Compiling the step for the ramp")
            self._steps["ramp"] = self._compiled(ramping=True)
        plain, ramping = self._steps["plain"], self._steps.get("ramp", self._steps["plain"])

        def step(state: State, batch: Batch, rate: float, ramp: float = 0.0) -> tuple[State, Outcome]:
            return (ramping if ramp else plain)(state, batch, np.float32(rate), np.float32(ramp), self.past)

        return step

    def trace(self, ramping: bool = False) -> jax.stages.Traced:
        model = self.model if ramping else Model(self.model.architecture.after_ramp(), self.model.execution)
        whole = NamedSharding(self.mesh, P())
        number = jax.ShapeDtypeStruct((), np.float32, sharding=whole)
        has_parts = self.microbatches * self.shards > 1 and model.architecture.head == "language"
        step = training_step(
            model,
            self.objective,
            self.layout.optimizer,
            self.mesh,
            is_padded=bool(self.settings.train.first_batch_size),
            with_squares=has_parts and self.settings.log.noise_scale,
        )
        jitted = jax.jit(step, donate_argnums=0, out_shardings=(self.layout.shardings, whole))
        return jitted.trace(self.layout.abstract, self.batch_shapes, number, number, self.past)

    def _compiled(self, ramping: bool = False) -> jax.stages.Compiled:
        return self.trace(ramping).lower().compile(self.model.compiler_options)

    def compile(self) -> jax.stages.Compiled:
        """The step, with the largest microbatch that fits."""
        for microbatch in self._candidates:
            self.microbatch = microbatch
            say(f"Compiling the step: {self.microbatches} x {self.microbatch} rows on each device")
            try:
                compiled = self._compiled()
            except jax.errors.JaxRuntimeError as error:
                if not _is_out_of_memory(error):
                    raise
            else:
                if self._has_room_for(compiled_bytes(compiled)):
                    return compiled
        raise self.out_of_memory()

    @contextmanager
    def explaining_out_of_memory(self) -> Iterator[None]:
        """Memory can still run out in a step that compiled, as when another job shares the GPU."""
        try:
            yield
        except jax.errors.JaxRuntimeError as error:
            if _is_out_of_memory(error):
                raise self.out_of_memory() from error
            raise

    def out_of_memory(self) -> UserError:
        smaller = divisors(rows_per_device(self.settings.train, self.shards), self.microbatch - 1)
        likely = [size for size in smaller if self.may_fit(size)] or smaller[-1:]
        cures = [f"set train.microbatch_size={size}" for size in likely[:1]]
        cures += ["set train.remat=true"] * (not self.model.execution.remat)
        cures += ["raise mesh.fsdp or mesh.tensor" if self.mesh.size > 1 else "use more devices"]
        return UserError(
            f"a microbatch of {self.microbatch} does not fit in a device's memory: "
            f"{', '.join(cures)}, or make the model smaller"
        )

    def mfu(self, tokens_per_second: float) -> float | None:
        """The share of the chips' peak that goes into the model's matrix products."""
        if self.model.architecture.head != "language":
            return None
        flops = self.model.architecture.training_flops(
            self.settings.data.length, self.settings.masking.highest_rate
        )
        peak = self.chip.peak_flops
        return tokens_per_second * flops / (peak * self.mesh.size) if peak else None


def _is_out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error)
