"""The kernels for all but attention, and the trial that they must pass before use."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from robertax.kernels.gelu import xla_gelu
from robertax.kernels.norm import Branch, Norm, xla_norm
from robertax.kernels.products import xla_product
from robertax.kernels.trial import both_ways, is_close


@dataclass(frozen=True)
class Operations:
    """Those of the layers. The embeddings and the heads always have XLA's."""

    description: str = ""
    product: Callable[..., jax.Array] = xla_product
    gelu: Callable[..., jax.Array] = xla_gelu
    norm: Callable[..., jax.Array] = xla_norm


XLA = Operations()
# Enough tokens that some of Mosaic's blocks take a second turn.
_TRIAL_LENGTH = 1024


def find_fault(
    candidate: Operations, widths: tuple[int, int], rate: float, approximate: bool, tolerance: float
) -> str | None:
    """Try an MLP of those `widths`, with its dropout `rate` and norm."""
    rng, (width, mlp), rows = np.random.default_rng(0), widths, 4
    keys = rng.integers(0, 2**32, (rows, 2), np.uint32)
    x, cotangent = jnp.asarray(rng.normal(size=(2, rows * _TRIAL_LENGTH, width)), jnp.bfloat16)
    up, down = jnp.asarray(rng.normal(size=(2, width, mlp)) / mlp**0.5, jnp.bfloat16)
    vectors = [rng.standard_normal(size, np.float32) for size in (mlp, width, width, width)]

    def run(kernels: Operations) -> list[np.ndarray]:
        def block(x: jax.Array, up: jax.Array, down: jax.Array, *vectors: jax.Array) -> jax.Array:
            inner_bias, bias, scale, shift = vectors
            hidden = kernels.gelu(kernels.product(x, up), inner_bias, approximate)
            branch = Branch(kernels.product(hidden, down), bias, jnp.asarray(keys), rate, 1)
            return kernels.norm(x, Norm(scale, shift, None), branch, 1e-5)

        return both_ways(block, [x, up, down.T, *vectors], cotangent)

    try:
        matches = all(is_close(*pair, tolerance) for pair in zip(run(candidate), run(XLA), strict=True))
    except Exception as error:  # It cannot be lowered, compiled or launched. Pallas has errors of its own.
        return "failed its trial on this GPU: " + str(error).partition("\n")[0]
    return None if matches else "failed its trial on this GPU: it does not match the reference"
