"""What the step needs of an objective."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

# The arrays of data_pipeline.order.HostBatch, on the device.
type Batch = dict[str, jax.Array]


class Sums(NamedTuple):
    """The step adds up each over microbatches and devices, and divides once."""

    loss: jax.Array
    weight: jax.Array
    means: dict[str, tuple[jax.Array, jax.Array]]  # What else to report, as a sum and a count.

    def averages(self) -> dict[str, jax.Array]:
        """A mean that is named `loss` is reported in place of the whole objective."""
        sums = {"loss": (self.loss, self.weight), **self.means}
        return {name: total / (count + (count == 0)) for name, (total, count) in sums.items()}


class Objective:
    # (model, microbatch) -> Sums. A step that has a teacher passes it as a third argument.
    __call__: Callable[..., Sums]

    def over_whole_batch(self, batch: Batch) -> Batch:
        """Adds what no microbatch can know by itself."""
        return batch


def sum_where(used: jax.Array, losses: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.where(used.ravel(), losses, 0).sum(), used.sum(dtype=jnp.float32)


@jax.custom_vjp
def cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """Its gradient is computed in one pass over the logits, which are all that is kept."""
    return _forward(logits, targets)[0]


def _forward(logits: jax.Array, targets: jax.Array) -> tuple[jax.Array, tuple]:
    targets, total = targets.reshape(-1, 1), jax.nn.logsumexp(logits.astype(jnp.float32), 1, keepdims=True)
    return (total - jnp.take_along_axis(logits, targets, 1, mode="clip")).ravel(), (logits, targets, total)


def _backward(kept: tuple, weights: jax.Array) -> tuple[jax.Array, None]:
    logits, targets, total = kept
    errors = jnp.exp(logits - total) - (jnp.arange(logits.shape[1]) == targets)
    return (errors * weights[:, None]).astype(logits.dtype), None


cross_entropy.defvjp(_forward, _backward)
