"""The training step, and the steps that score and predict.

Weights and moments rest in float32, sharded over `fsdp`. A step casts and gathers the weights
once, each shard sums gradients over its own microbatches, and one reduction ends it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

from robertax.models.model import Model
from robertax.models.parameters import Params
from robertax.objectives.objective import Batch, Objective, Sums
from robertax.optim.optimizer import State, guarded_update
from robertax.parallel.chips import chip_of
from robertax.parallel.mesh import ROW_AXES, AnyMesh
from robertax.parallel.sharding import (
    BATCH_SPEC,
    fsdp_axis,
    on_each_row_shard,
    on_each_tensor_shard,
    sum_over,
)
from robertax.training.noise import signal_and_noise, squared_norm

# The objective's averages, `gradient_norm`, its real `tokens`, and whether the step was `sound`.
# With squares, also the `signal` and the `noise` of the gradient.
type Outcome = dict[str, jax.Array]


class Past(TypedDict, total=False):
    """What a lifelong baseline keeps of the model as it was before this stage."""

    teacher: Params  # Handed to the objective.
    anchor: Params  # Each weight is pulled back to it, as by a spring of this stiffness.
    stiffness: Params


def summed_gradients(
    model: Model,
    objective: Callable[..., Sums],
    mesh: AnyMesh,
    each: Callable[[jax.Array], jax.Array] = jnp.asarray,
    *,
    is_padded: bool = False,
    with_squares: bool = False,
) -> Callable[..., tuple[Sums, Params]]:
    """The objective, and `each` of its gradient, summed over microbatches and devices.

    A batch that `is_padded` ends in empty microbatches, which are passed over.
    """

    def loss(params: Params, rows: Batch, ramp: jax.Array, teachers: list[Params]) -> tuple[jax.Array, Sums]:
        sums = objective(partial(model.bind(params), ramp=ramp), rows, *teachers)
        return sums.loss, sums

    @jax.jit  # So that it is traced once, for its shapes and for the loop.
    def microbatch(*inputs: Any) -> tuple[Sums, Params]:
        gradients, sums = jax.grad(loss, has_aux=True)(*inputs)
        if with_squares:
            sums = sums._replace(means=sums.means | {"squares": (squared_norm(gradients), sums.weight**2)})
        return sums, {name: each(value.astype(jnp.float32)) for name, value in gradients.items()}

    def add_up(shards: Params, batch: Batch, ramp: jax.Array, teachers: list[Params]) -> tuple[Sums, Params]:
        params, *teachers = (_gather(model, mesh, tree) for tree in (shards, *teachers))

        def part(index: jax.Array | int) -> tuple[Sums, Params]:
            return microbatch(params, jax.tree.map(lambda x: x[index], batch), ramp, teachers)

        count = batch["lengths"].any(1).sum() if is_padded else len(batch["lengths"])
        zeros = optax.tree.zeros_like(jax.eval_shape(part, 0))
        sums, gradients = jax.lax.fori_loop(0, count, lambda i, total: optax.tree.add(total, part(i)), zeros)
        return sum_over(sums, mesh, *ROW_AXES), _scatter(model, mesh, gradients)

    def sharded(params: Params, batch: Batch, ramp: jax.Array, *teachers: Params) -> tuple[Sums, Params]:
        specs = _fsdp_specs(model, mesh)
        inputs = (specs, BATCH_SPEC, P(), [specs] * len(teachers))
        return on_each_row_shard(add_up, mesh, inputs, (P(), specs))(params, batch, ramp, list(teachers))

    return sharded


def training_step(
    model: Model,
    objective: Objective,
    optimizer: optax.GradientTransformation,
    mesh: AnyMesh,
    **options: bool,
) -> Callable[[State, Batch, jax.Array, jax.Array, Past], tuple[State, Outcome]]:
    sum_gradients = summed_gradients(model, objective, mesh, jnp.asarray, **options)

    def step(
        state: State, batch: Batch, learning_rate: jax.Array, ramp: jax.Array, past: Past
    ) -> tuple[State, Outcome]:
        params, teachers = state["params"], [past["teacher"]] if "teacher" in past else []
        sums, gradients = sum_gradients(params, objective.over_whole_batch(batch), ramp, *teachers)
        gradients = jax.tree.map(lambda x: x / jnp.where(sums.weight > 0, sums.weight, 1), gradients)
        outcome = {"tokens": batch["lengths"].sum(dtype=jnp.uint32)}
        if squares := sums.means.pop("squares", None):
            rows = jnp.count_nonzero(batch["lengths"])
            outcome |= signal_and_noise(squares, squared_norm(gradients), sums.weight, rows)
        for name, anchor in past.get("anchor", {}).items():
            gradients[name] += past["stiffness"][name] * (params[name] - anchor)
        norm = jnp.sqrt(squared_norm(gradients))
        sound = jnp.isfinite(sums.loss) & jnp.isfinite(norm)
        state = guarded_update(
            optimizer, state, gradients, learning_rate, sound, chip_of(mesh).platform == "cpu"
        )
        return state, {**sums.averages(), "gradient_norm": norm, "sound": sound, **outcome}

    return step


def scoring_step(model: Model, objective: Objective, mesh: AnyMesh) -> Callable[..., Sums]:
    return _inference(
        model, objective, mesh, lambda sums: sum_over(jax.tree.map(jnp.sum, sums), mesh, *ROW_AXES), P()
    )


def prediction_step(
    model: Model, predict: Callable[..., jax.Array], mesh: AnyMesh
) -> Callable[..., jax.Array]:
    """Gives `predict`'s result for each row, [microbatches, rows, ...]."""
    return _inference(model, predict, mesh, lambda outputs: outputs, BATCH_SPEC)


def _inference(model: Model, each: Callable, mesh: AnyMesh, combine: Callable, spec: P) -> Callable:
    def run(shards: Params, batch: Batch, ramp: jax.Array) -> Any:
        forward = partial(model.bind(_gather(model, mesh, shards)), ramp=ramp)
        return combine(jax.lax.map(lambda rows: each(forward, rows), batch))

    return on_each_row_shard(run, mesh, (_fsdp_specs(model, mesh), BATCH_SPEC, P()), spec)


def _fsdp_specs(model: Model, mesh: AnyMesh) -> dict[str, P]:
    axes = {name: fsdp_axis(record, mesh) for name, record in model.records.items()}
    return {name: P() if axis is None else P(*[None] * axis, "fsdp") for name, axis in axes.items()}


def _gather(model: Model, mesh: AnyMesh, shards: Params) -> Params:
    params = {}
    for name, record in model.records.items():
        # Tables stay float32: a bfloat16 scatter, their gradient, is slow and loses counts on repeated ids.
        value = shards[name].astype(model.execution.precision if record.kind == "matrix" else jnp.float32)
        axis = fsdp_axis(record, mesh)
        gather = partial(jax.lax.all_gather, axis_name="fsdp", axis=axis, tiled=True)
        params[name] = value if axis is None else on_each_tensor_shard(gather, record, mesh)(value)
    return params


def _scatter(model: Model, mesh: AnyMesh, gradients: Params) -> Params:
    shards = {}
    for name, record in model.records.items():
        if (axis := fsdp_axis(record, mesh)) is None:
            shards[name] = sum_over(gradients[name], mesh, "fsdp")
        else:
            scatter = partial(jax.lax.psum_scatter, axis_name="fsdp", scatter_dimension=axis, tiled=True)
            shards[name] = on_each_tensor_shard(scatter, record, mesh)(gradients[name])
    return sum_over(shards, mesh, "data")
