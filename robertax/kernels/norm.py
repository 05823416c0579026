"""LayerNorm, with the end of a residual branch before it: bias, dropout and sum.

Its gradient is written out, to keep only the norm's input and two numbers for each token.
JAX's own passes several float32 copies of the activations through memory.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from robertax.kernels.fusion import stored
from robertax.kernels.random_bits import dropout


class Norm(NamedTuple):
    scale: jax.Array
    shift: jax.Array
    channel_weights: jax.Array | None  # In the statistics. They have no gradient.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Branch:
    """A residual branch's last product, [rows * tokens, width], and what is still to be done to it."""

    product: jax.Array
    bias: jax.Array
    keys: jax.Array | None
    rate: float = field(metadata={"static": True})
    stream: int = field(metadata={"static": True})

    def dropout(self, x: jax.Array) -> jax.Array:
        return dropout(x, self.rate, self.keys, self.stream)

    def added_to(self, x: jax.Array) -> jax.Array:
        return (x + self.dropout(self.product + self.bias)).astype(x.dtype)

    def gradient(self, product: jax.Array, bias: jax.Array) -> Branch:
        return replace(self, product=product, bias=bias, keys=None)


def _forward(x: jax.Array, norm: Norm, branch: Branch | None, epsilon: float) -> tuple[jax.Array, tuple]:
    def mean(values: jax.Array) -> jax.Array:
        weights = norm.channel_weights
        return (values if weights is None else values * weights).mean(-1, keepdims=True)

    x = x if branch is None else branch.added_to(x)
    wide = x.astype(jnp.float32)
    centre = mean(wide)
    if x.dtype == jnp.float32:
        variance = mean(jnp.square(wide - centre))
    else:  # In the same pass as the mean. What cancels is far less than bfloat16 has already lost.
        variance = jnp.maximum(mean(jnp.square(wide)) - jnp.square(centre), 0)
    x, centre, gain = stored((x, centre, jax.lax.rsqrt(variance + epsilon)))
    y = ((x - centre) * gain * norm.scale + norm.shift).astype(x.dtype)
    return stored(y), (x, centre, gain, norm, branch)


def _backward(_: float, kept: tuple, dy: jax.Array) -> tuple[jax.Array, Norm, Branch | None]:
    # One pass sums along each token, and a second writes the gradients and sums over tokens.
    *statistics, norm, branch = kept
    x, centre, gain, dy, keys = stored((*statistics, dy, branch and branch.keys))
    scaled = dy * norm.scale
    means = [values.mean(-1, keepdims=True) for values in (scaled, scaled * ((x - centre) * gain))]
    x, centre, gain, dy, (level, slope) = stored((x, centre, gain, dy, means))
    normal = (x - centre) * gain
    pull = level + slope * normal
    dx = gain * (dy * norm.scale - (pull if norm.channel_weights is None else pull * norm.channel_weights))
    if branch is not None:
        dropped = replace(branch, keys=keys).dropout(dx)
        branch = branch.gradient(dropped.astype(x.dtype), dropped.sum(0))
    return dx.astype(x.dtype), Norm((dy * normal).sum(0), dy.sum(0, dtype=jnp.float32), None), branch


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def xla_norm(x: jax.Array, norm: Norm, branch: Branch | None, epsilon: float) -> jax.Array:
    """Of `x` [tokens, width], with the branch added."""
    return _forward(x, norm, branch, epsilon)[0]


xla_norm.defvjp(_forward, _backward)
