"""The pretraining objectives: masked tokens for RoBERTa, and the next token for GPT-2."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from data_pipeline.tokenizers import Vocabulary
from robertax.models.transformer import Forward
from robertax.objectives.masking import mask_tokens

VALIDATION_RATE = 0.15

# The arrays of data_pipeline.order.HostBatch, on the device.
Batch = dict[str, jax.Array]
# A summed loss and its weight. The step adds up both, and divides once.
Sums = tuple[jax.Array, jax.Array]
# (model, batch) -> Sums. A step that has a teacher passes it as a third argument.
Objective = Callable[..., Sums]


@dataclass(frozen=True)
class LanguageModelling:
    vocabulary: Vocabulary
    causal: bool
    rate: float = VALIDATION_RATE
    training: bool = False

    def __call__(self, model: Forward, batch: Batch) -> Sums:
        logits, targets, used = self.predict(model, batch)
        return sum_where(used, cross_entropy(logits, targets))

    def predict(self, model: Forward, batch: Batch) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Logits [rows * slots, vocabulary], and the targets and which of them count, both [rows, slots]."""
        tokens, lengths, keys = batch["tokens"], batch["lengths"], batch["keys"] if self.training else None
        if not self.causal:
            masked = mask_tokens(tokens, lengths, batch["keys"], self.vocabulary, self.rate)
            return model(masked.inputs, lengths, masked.positions, keys), masked.targets, masked.used
        used = jnp.arange(tokens.shape[1]) < lengths[:, None] - 1
        if not self.training:
            # Only with a prompt is a row's first token predicted, so it is not scored.
            used &= tokens < self.vocabulary.size
        return model(tokens, lengths, None, keys), jnp.roll(tokens, -1, axis=1), used


def sum_where(used: jax.Array, losses: jax.Array) -> Sums:
    return jnp.where(used.ravel(), losses, 0).sum(), used.sum(dtype=jnp.float32)


def cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    wide = logits.astype(jnp.float32)
    # A comparison fuses with the softmax, where indexing would put a scatter into the gradient.
    is_target = jnp.arange(logits.shape[1]) == targets.reshape(-1, 1)
    return jax.nn.logsumexp(wide, axis=1) - jnp.where(is_target, wide, 0).sum(1)
