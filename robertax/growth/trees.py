"""Applies a plan of growth to trees of arrays, one array at a time, from the parameters' records."""

import zlib
from functools import partial
from itertools import combinations
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding

from robertax.growth.plan import Growth
from robertax.kernels.random_bits import uniform
from robertax.models.model import Model
from robertax.models.parameters import Params, Record, in_layer, layer_of
from robertax.parallel.sharding import parameter_spec
from robertax.parallel.transfer import place

type Sources = tuple[np.ndarray | jax.Array | None, ...]  # For each axis.


def grow_params(params: Params, growth: Growth, mesh: Mesh | None = None) -> Params:
    """The parameters of `growth.after`. With a `mesh`, each is made already sharded."""
    grown = {}
    # As published, only the masked model's old weights get noise too.
    noise = growth.noise * growth.enlarges * np.array([1, not growth.after.is_causal], np.float32)
    for name, record in Model(growth.after).records.items():
        sharding = None if mesh is None else NamedSharding(mesh, parameter_spec(record, mesh))
        if _is_neutral(name, record, growth):
            grown[name] = place(np.full(record.shape, record.neutral, np.float32), sharding)
            continue
        sources = tuple(growth.sources(axis, layer_of(name)) for axis in record.axes)
        key = np.random.SeedSequence([growth.seed, zlib.crc32(name.encode())]).generate_state(2)[None]
        old = params[_source_name(name, growth)]
        grown[name] = _widen_now(
            old, sources, sharding, record.summed_axis, key, None if growth.exact else noise
        )
    return grown


def grow_optimizer_state(state: Any, growth: Growth, fresh: Any) -> Any:
    """An optax optimizer's `state`, carried into the shapes of `fresh`, its `init` of the grown parameters.

    Each copy gets its source's statistics, so it goes on in the same direction at the same pace.
    """
    old = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}
    before, after = Model(growth.before).records, Model(growth.after).records

    def carry(path: tuple[Any, ...], new: jax.Array) -> jax.Array:
        key = jax.tree_util.keystr(path)
        name = next((entry.key for entry in path if getattr(entry, "key", None) in after), None)
        if name is None:
            return old[key] if np.shape(old[key]) == np.shape(new) else new
        source = _source_name(name, growth)
        value = old[key.replace(repr(name), repr(source))]
        # A factored statistic, such as Adafactor's, has only some of its parameter's axes.
        axes = zip(after[name].axes, before[source].shape, after[name].shape, strict=True)
        for kept in combinations(axes, new.ndim):
            if [sizes for _, *sizes in kept] == [
                list(sizes) for sizes in zip(value.shape, new.shape, strict=False)
            ]:
                sources = tuple(growth.sources(axis, layer_of(name)) for axis, *_ in kept)
                return _widen_now(value, sources, new.sharding)
        return new

    return jax.tree.map_with_path(carry, fresh)


def _source_name(name: str, growth: Growth) -> str:
    layer = layer_of(name)
    return name if layer is None else in_layer(name, growth.layer_sources[layer])


def _is_neutral(name: str, record: Record, growth: Growth) -> bool:
    """A copied layer adds nothing to its input.

    A post-LN layer also normalizes it, which changes nothing only if it has just been normalized. So
    among a layer and its copies, the outer norm's gain and bias move to the last.
    """
    layer, sources = layer_of(name), growth.layer_sources
    if not growth.exact or layer is None or record.role is None:
        return False
    return sources[layer] in (sources[layer + 1 :] if record.role == "outer norm" else sources[:layer])


def _widen_now(*arguments: Any) -> jax.Array:
    """With dozens of these in flight, their collectives can deadlock on virtual CPU devices."""
    return jax.block_until_ready(_widen(*arguments))


@partial(jax.jit, static_argnames=("sharding", "summed_axis"))
def _widen(
    value: jax.Array,
    sources: Sources,
    sharding: Sharding | None,
    summed_axis: int | None = None,
    key: Any = None,
    noise: Any = None,
) -> jax.Array:
    """Gather along each axis and, along the one that is summed over, share each weight among its copies.

    The shares are random, so that copies come apart. With `noise`, for the new slices and for everything,
    they are equal instead.
    """
    old_shape, value = value.shape, jnp.copy(value)
    for axis, chosen in enumerate(sources):
        value = value if chosen is None else value.take(chosen, axis, mode="clip")
    # Never quite 0 or 1.
    draws = (uniform(key, stream, value.shape)[0].clip(2**-24) for stream in range(3))
    if summed_axis is not None and (chosen := sources[summed_axis]) is not None:
        # The floor keeps a total from zero where a chip's logarithm is rough near 1.
        parts = 1e-3 - jnp.log(next(draws)) if noise is None else jnp.ones_like(value)
        totals = jax.ops.segment_sum(parts.swapaxes(0, summed_axis), chosen, old_shape[summed_axis])
        value *= parts / totals[chosen].swapaxes(0, summed_axis)
        if noise is not None:
            is_new = jax.lax.broadcasted_iota(int, value.shape, summed_axis) >= old_shape[summed_axis]
            value += is_new * noise[0] * jax.scipy.special.ndtri(next(draws))
    if noise is not None:
        value += noise[1] * jax.scipy.special.ndtri(next(draws))
    return jax.lax.with_sharding_constraint(value, sharding) if isinstance(sharding, NamedSharding) else value
