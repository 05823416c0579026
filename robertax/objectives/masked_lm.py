"""The masked-language-model objective."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from data_pipeline.tokenizers import Vocabulary
from robertax.models.transformer import Transformer
from robertax.objectives.masking import mask_tokens

VALIDATION_RATE = 0.15

# The arrays of data_pipeline.order.HostBatch, on the device.
Batch = dict[str, jax.Array]
# A summed loss and its weight. The step adds up both, and divides once.
Objective = Callable[[Transformer, Batch], tuple[jax.Array, jax.Array]]


@dataclass(frozen=True)
class MaskedLM:
    vocabulary: Vocabulary
    rate: float = VALIDATION_RATE
    dropout: bool = False

    def __call__(self, model: Transformer, batch: Batch) -> tuple[jax.Array, jax.Array]:
        masked = mask_tokens(batch["tokens"], batch["lengths"], batch["keys"], self.vocabulary, self.rate)
        logits = model(
            masked.inputs, batch["lengths"], masked.positions, batch["keys"] if self.dropout else None
        )
        losses = cross_entropy(logits, masked.targets.ravel())
        return jnp.where(masked.used.ravel(), losses, 0).sum(), masked.used.sum(dtype=jnp.float32)


def cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    wide = logits.astype(jnp.float32)
    # A comparison fuses with the softmax, where indexing would put a scatter into the gradient.
    is_target = jnp.arange(logits.shape[1]) == targets[:, None]
    return jax.nn.logsumexp(wide, axis=1) - jnp.where(is_target, wide, 0).sum(1)
