"""The pretraining objectives: masked tokens, with or without the next sentence, and the next token."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from data_pipeline.formats import most_pairs
from data_pipeline.tokenizers import Tokenizer, Vocabulary
from data_pipeline.tokenizers.pieces import word_joints
from robertax.models.architecture import Architecture
from robertax.models.examples import find_examples
from robertax.models.transformer import Forward
from robertax.objectives.masking import Masked, mask_tokens
from robertax.objectives.objective import Batch, Objective, Sums, cross_entropy, sum_where
from robertax.settings import Settings

VALIDATION_RATE = 0.15


class Predictions(NamedTuple):
    logits: jax.Array  # [rows * slots, classes]
    targets: jax.Array  # [rows, slots]
    used: jax.Array  # [rows, slots]

    def losses(self) -> tuple[jax.Array, jax.Array]:
        return sum_where(self.used, cross_entropy(self.logits, self.targets))


@dataclass(frozen=True)
class LanguageModelling(Objective):
    vocabulary: Vocabulary
    causal: bool
    rate: float = VALIDATION_RATE  # With `rates` in the batch, the highest of them.
    training: bool = False
    packed: bool = False
    next_sentence: bool = False
    joints: np.ndarray | None = field(default=None, compare=False)  # For masking whole words.

    @classmethod
    def for_scoring(
        cls, vocabulary: Vocabulary, model: Architecture, settings: Settings
    ) -> LanguageModelling:
        """Whatever `masking` says, so that losses compare."""
        format = model.format(settings.data)
        pairs = model.next_sentence and format.has_pairs
        return cls(vocabulary, model.is_causal, packed=format.is_packed, next_sentence=pairs)

    @classmethod
    def for_training(
        cls, tokenizer: Tokenizer | Vocabulary, model: Architecture, settings: Settings
    ) -> LanguageModelling:
        """A bare vocabulary has no words: each token is one."""
        masking, joints = settings.masking, None
        vocabulary = tokenizer.vocabulary if isinstance(tokenizer, Tokenizer) else tokenizer
        if masking.whole_words:
            joints = (
                word_joints(tokenizer)
                if isinstance(tokenizer, Tokenizer)
                else np.zeros(vocabulary.size, np.uint8)
            )
        plain = cls.for_scoring(vocabulary, model, settings)
        return replace(plain, rate=masking.highest_rate, training=True, joints=joints)

    def __call__(self, model: Forward, batch: Batch) -> Sums:
        tokens, pairs = self.predict(model, batch)
        loss, weight = tokens.losses()
        if pairs is None:
            return Sums(loss, weight, {})
        pair_loss, count = pairs.losses()
        correct = sum_where(pairs.used, pairs.logits.argmax(1) == pairs.targets.ravel())[0]
        means = {
            "loss": (loss, weight),
            "next_sentence_loss": (pair_loss, count),
            "next_sentence_accuracy": (100.0 * correct, count),
        }
        return Sums(loss + batch["pair_weight"][0] * pair_loss if self.training else loss, weight, means)

    def over_whole_batch(self, batch: Batch) -> Batch:
        """BERT adds a mean over pairs to a mean over masked tokens, and the step divides by the tokens."""
        if not self.next_sentence:
            return batch
        tokens = jax.vmap(lambda rows: self.masked(rows).used.sum())(batch).sum()
        pairs = jax.vmap(lambda rows: self._opens(rows).sum())(batch).sum()
        return batch | {"pair_weight": jnp.full(batch["lengths"].shape, tokens / jnp.maximum(pairs, 1))}

    def masked(self, batch: Batch) -> Masked:
        """A pair's first token carries its label, which no `mask` may see."""
        if self.packed:
            batch = batch | {"tokens": jnp.where(self._opens(batch), self.vocabulary.start, batch["tokens"])}
        return self.mask(batch)

    def mask(self, batch: Batch) -> Masked:
        keys, rates = batch.get("mask_keys", batch["keys"]), batch.get("rates")
        return mask_tokens(
            batch["tokens"], batch["lengths"], keys, self.vocabulary, self.rate, rates, self.joints
        )

    def predict(self, model: Forward, batch: Batch) -> tuple[Predictions, Predictions | None]:
        """Of tokens, and of whether each pair's B is random."""
        tokens, lengths, keys = batch["tokens"], batch["lengths"], batch["keys"] if self.training else None
        if self.causal:
            used = jnp.arange(tokens.shape[1]) < lengths[:, None] - 1
            if not self.training:
                # Only with a prompt is a row's first token predicted, so it is not scored.
                used &= tokens < self.vocabulary.size
            return Predictions(model(tokens, lengths, None, keys), jnp.roll(tokens, -1, axis=1), used), None
        inputs, positions, targets, used = self.masked(batch)
        examples = find_examples(inputs, lengths, self.vocabulary) if self.packed else None
        if not self.next_sentence:
            return Predictions(
                model(inputs, lengths, positions, keys, examples=examples), targets, used
            ), None
        is_pair, firsts = jax.lax.top_k(self._opens(batch).astype(jnp.float32), most_pairs(tokens.shape[1]))
        is_random = jnp.where(jnp.take_along_axis(tokens, firsts, axis=1) == self.vocabulary.mask, 1, 0)
        logits, pair_logits = model(inputs, lengths, positions, keys, examples=examples, pooled=firsts)
        return Predictions(logits, targets, used), Predictions(pair_logits, is_random, is_pair > 0)

    def _opens(self, batch: Batch) -> jax.Array:
        """Where each example of a packed row begins: see data_pipeline.formats.Packed."""
        tokens = batch["tokens"]
        is_real = jnp.arange(tokens.shape[1]) < batch["lengths"][:, None]
        return is_real & ((tokens == self.vocabulary.start) | (tokens == self.vocabulary.mask))
