"""The training step and the scoring step.

Weights and moments rest in float32, sharded over `fsdp`. A step casts and gathers the weights
once, each shard sums gradients over its own microbatches, and one reduction ends it.
"""

from collections.abc import Callable
from typing import TypedDict

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

from robertax.models.model import Model
from robertax.models.parameters import Params
from robertax.objectives.masked_lm import Batch, Objective
from robertax.optim.optimizer import State, guarded_update
from robertax.parallel.mesh import ROW_AXES, AnyMesh
from robertax.parallel.sharding import BATCH_SPEC, fsdp_axis, on_each_row_shard, sum_over

Sums = tuple[jax.Array, jax.Array]  # A summed loss and its weight.


class Outcome(TypedDict):
    loss: jax.Array
    gradient_norm: jax.Array
    sound: jax.Array


def training_step(
    model: Model, objective: Objective, optimizer: optax.GradientTransformation, mesh: AnyMesh
) -> Callable[[State, Batch, jax.Array], tuple[State, Outcome]]:
    def sum_gradients(shards: Params, batch: Batch) -> tuple[Sums, Params]:
        params = _gather(model, mesh, shards)
        differentiate = jax.value_and_grad(lambda p, rows: objective(model.bind(p), rows), has_aux=True)

        def add_microbatch(total: tuple[Sums, Params], rows: Batch) -> tuple[tuple[Sums, Params], None]:
            return jax.tree.map(jnp.add, total, differentiate(params, rows)), None

        zeros = jax.tree.map(lambda x: jnp.zeros(jnp.shape(x), jnp.float32), ((0, 0), params))
        (sums, gradients), _ = jax.lax.scan(add_microbatch, zeros, batch)
        return sum_over(sums, mesh, *ROW_AXES), _scatter(model, mesh, gradients)

    specs = _fsdp_specs(model, mesh)
    sharded = on_each_row_shard(sum_gradients, mesh, (specs, BATCH_SPEC), (P(), specs))

    def step(state: State, batch: Batch, learning_rate: jax.Array) -> tuple[State, Outcome]:
        (loss, weight), gradients = sharded(state["params"], batch)
        loss, gradients = jax.tree.map(lambda x: x / jnp.where(weight > 0, weight, 1), (loss, gradients))
        norm = optax.tree.norm(gradients)
        sound = jnp.isfinite(loss) & jnp.isfinite(norm)
        state = guarded_update(optimizer, state, gradients, learning_rate, sound)
        return state, {"loss": loss, "gradient_norm": norm, "sound": sound}

    return step


def scoring_step(model: Model, objective: Objective, mesh: AnyMesh) -> Callable[[Params, Batch], Sums]:
    def score(shards: Params, batch: Batch) -> Sums:
        bound = model.bind(_gather(model, mesh, shards))
        losses, weights = jax.lax.map(lambda rows: objective(bound, rows), batch)
        return sum_over((losses.sum(), weights.sum()), mesh, *ROW_AXES)

    return on_each_row_shard(score, mesh, (_fsdp_specs(model, mesh), BATCH_SPEC), P())


def _fsdp_specs(model: Model, mesh: AnyMesh) -> dict[str, P]:
    axes = {name: fsdp_axis(record, mesh) for name, record in model.records.items()}
    return {name: P() if axis is None else P(*[None] * axis, "fsdp") for name, axis in axes.items()}


def _gather(model: Model, mesh: AnyMesh, shards: Params) -> Params:
    params = {}
    for name, record in model.records.items():
        # Tables stay float32: a bfloat16 scatter, their gradient, is slow and loses counts on repeated ids.
        value = shards[name].astype(model.execution.precision if record.kind == "matrix" else jnp.float32)
        axis = fsdp_axis(record, mesh)
        params[name] = value if axis is None else jax.lax.all_gather(value, "fsdp", axis=axis, tiled=True)
    return params


def _scatter(model: Model, mesh: AnyMesh, gradients: Params) -> Params:
    shards = {}
    for name, record in model.records.items():
        if (axis := fsdp_axis(record, mesh)) is None:
            shards[name] = sum_over(gradients[name], mesh, "fsdp")
        else:
            shards[name] = jax.lax.psum_scatter(gradients[name], "fsdp", scatter_dimension=axis, tiled=True)
    return sum_over(shards, mesh, "data")
