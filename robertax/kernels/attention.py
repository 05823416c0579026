"""What an attention kernel is, and the plain reference that the others are tested against."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp

from robertax.kernels.random_bits import bits_at, drop

# (query, key, value: [rows, length, heads, head size], extent, dropout rate, row keys, stream, causal) -> the
# same shape. The extent is each row's length, [rows], or the number of each token's example, [rows, length].
# A token sees its own row or example, and no padding. Outputs at padding are arbitrary.
type Attend = Callable[
    [jax.Array, jax.Array, jax.Array, jax.Array, float, jax.Array | None, int, bool], jax.Array
]
# Splash takes rows in whole blocks.
TPU_BLOCK = 128


def same_example(queries: jax.Array, keys: jax.Array) -> jax.Array:
    """bool [rows, 1, queries, keys], from the number of each one's example."""
    return queries[:, None, :, None] == keys[:, None, None, :]


def xla_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    extent: jax.Array,
    rate: float,
    keys: jax.Array | None,
    stream: int,
    causal: bool,
    places: jax.Array | None = None,
) -> jax.Array:
    """With `places` [rows, queries], the queries are those of these tokens alone."""
    _, length, heads, size = key.shape
    columns = jnp.arange(length)
    places = columns[None] if places is None else places
    if extent.ndim == 2:
        real = same_example(jnp.take_along_axis(extent, places, axis=1), extent)
    else:
        real = columns < extent[:, None, None, None]
    if causal:
        real &= columns <= places[:, None, :, None]
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key).astype(jnp.float32) * size**-0.5
    # Finite, so that a row of nothing but padding gives no NaN.
    weights = _softmax(jnp.where(real, scores, -1e30), value.dtype)
    if rate and keys is not None:
        index = (jnp.arange(heads)[:, None, None] * length + places[:, None, :, None]) * length + columns
        weights = drop(weights, rate, bits_at(keys, stream, index.astype(jnp.uint32)))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _softmax(scores: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Its gradient needs its output alone, where JAX's own keeps the float32 exponentials too."""
    return jax.nn.softmax(scores).astype(dtype)


def _softmax_backward(_: jnp.dtype, weights: jax.Array, gradient: jax.Array) -> tuple[jax.Array]:
    weights, gradient = weights.astype(jnp.float32), gradient.astype(jnp.float32)
    # Rounded weights do not add up to one, and the difference would swamp a sharp head's small gradient.
    mean = (weights * gradient).sum(-1, keepdims=True) / weights.sum(-1, keepdims=True)
    return (weights * (gradient - mean),)


_softmax.defvjp(lambda *inputs: (_softmax(*inputs),) * 2, _softmax_backward)


@dataclass(frozen=True)
class Kernel:
    description: str = "XLA"
    attend: Attend = xla_attention
    compiler_options: Mapping[str, str] = field(default_factory=dict, hash=False)

    @property
    def stores_scores(self) -> bool:
        return self.attend is xla_attention
