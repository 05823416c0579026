"""The transformer's small parts. Activations are [tokens, features]: XLA fuses two dimensions best."""

import jax
import jax.numpy as jnp
from flax import nnx

from robertax.models.architecture import Architecture
from robertax.models.parameters import Axis, parameter


def affine(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
    product = x @ weight.astype(x.dtype)
    # Broadcast before the cast, so that the bias's gradient is summed over tokens in float32.
    return product + jnp.broadcast_to(bias, product.shape).astype(x.dtype)


def gelu(x: jax.Array) -> jax.Array:
    """The exact form, as in the published models."""
    wide = x.astype(jnp.float32)
    return (wide * 0.5 * (1 + jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


class Linear(nnx.Module):
    def __init__(self, inputs: Axis, outputs: Axis):
        self.weight = parameter("matrix", inputs, outputs, summed_axis=0)
        self.bias = parameter("bias", outputs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return affine(x, self.weight[...], self.bias[...])


class LayerNorm(nnx.Module):
    def __init__(self, model: Architecture):
        self.weight = parameter("scale", ("width", model.width))
        self.bias = parameter("bias", ("width", model.width))
        self.epsilon = model.norm_epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        centred = wide - wide.mean(-1, keepdims=True)
        normal = centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + self.epsilon)
        return (normal * self.weight[...] + self.bias[...]).astype(x.dtype)
