"""Products in 8 bits, in the form that XLA hands to cuBLASLt on Hopper.

Each tensor is scaled by its own largest value at the time, so there is no state to save.
"""

import jax
import jax.numpy as jnp

from robertax.kernels.fusion import stored

# Gradients span a wider range, and get a bit more of exponent.
_VALUES, _GRADIENTS = jnp.float8_e4m3fn, jnp.float8_e5m2
type Scaled = tuple[jax.Array, jax.Array]


def _quantized(x: jax.Array, dtype: jax.typing.DTypeLike) -> tuple[Scaled, Scaled]:
    """`x` and its transpose, with their scale: Hopper sums only along the last axis of both factors."""
    least = jnp.maximum(jnp.abs(x).max().astype(jnp.float32), 1e-30) / float(jnp.finfo(dtype).max)
    # The next power of two, which bfloat16 holds exactly.
    scale = 2 * (least.view(jnp.uint32) & 0x7F800000).view(jnp.float32)
    values = (x * (1 / scale)).astype(dtype)
    values, transposed = stored((values, values.T))
    return (values, scale), (transposed, scale)


def _product(a: Scaled, b: Scaled, dtype: jnp.dtype, precision: str) -> jax.Array:
    """At the default precision, cuBLASLt adds up faster and less exactly."""
    product = jnp.einsum("ik,jk->ij", a[0], b[0], precision=precision, preferred_element_type=dtype)
    return product * (a[1] * b[1]).astype(dtype)  # Only in this type does XLA fold it into the product.


def _forward(x: jax.Array, weight: jax.Array) -> tuple[jax.Array, tuple]:
    (rows, columns), (by_input, by_output) = _quantized(x, _VALUES), _quantized(weight, _VALUES)
    return _product(rows, by_output, x.dtype, "default"), (columns, by_input)


def _backward(kept: tuple, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    (x, weight), (rows, columns) = kept, _quantized(dy, _GRADIENTS)
    return _product(rows, weight, dy.dtype, "highest"), _product(x, columns, dy.dtype, "highest")


fp8_product = jax.custom_vjp(lambda x, weight: _forward(x, weight)[0])
fp8_product.defvjp(_forward, _backward)
