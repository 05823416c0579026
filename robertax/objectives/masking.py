"""Dynamic masking on the device, with a fixed number of prediction slots in each row."""

import math
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from data_pipeline.tokenizers import Vocabulary
from robertax.kernels import random_bits as bits

MASKED_SHARE, RANDOM_SHARE = 0.8, 0.1


class Masked(NamedTuple):
    inputs: jax.Array  # int32 [rows, length]
    positions: jax.Array  # int32 [rows, slots], all different within a row
    targets: jax.Array  # int32 [rows, slots]
    used: jax.Array  # bool [rows, slots]


def mask_tokens(
    tokens: jax.Array, lengths: jax.Array, keys: jax.Array, vocabulary: Vocabulary, rate: float
) -> Masked:
    length = tokens.shape[1]
    slots = math.ceil(rate * (length - 2))
    special = np.array(vocabulary.special)
    candidate = (jnp.arange(length) < lengths[:, None]) & (tokens[..., None] != special).all(-1)
    candidate &= tokens < vocabulary.size  # The ids beyond are prompts.
    candidates = candidate.sum(1, keepdims=True)
    # Rounded at random, as in fairseq, so that short rows are masked at the same rate as long ones.
    counts = jnp.minimum(jnp.floor(rate * candidates + bits.uniform(keys, bits.MASK_COUNT, (1,))), candidates)
    scores = bits.uniform(keys, bits.MASK_POSITIONS, (length,))
    # A prompt moves the text along by one. The masks move with it, so that scores compare with and without.
    scores = jnp.where(tokens[:, 1:2] >= vocabulary.size, jnp.roll(scores, 1, axis=1), scores)
    scores = jnp.where(candidate, scores, -1)
    positions = jax.lax.top_k(scores, slots)[1]
    used = jnp.arange(slots) < counts
    targets = jnp.take_along_axis(tokens, positions, axis=1)

    ordinary = vocabulary.size - len(special)
    draws = (bits.random_bits(keys, bits.MASK_REPLACEMENT, (slots,)) % ordinary).astype(jnp.int32)
    # The n-th ordinary id is n plus the number of special ids that come before it.
    replacements = draws + (draws[..., None] >= special - np.arange(len(special))).sum(-1)
    kind = bits.uniform(keys, bits.MASK_KIND, (slots,))
    shown = jnp.where(kind < MASKED_SHARE, cast(int, vocabulary.mask), replacements)
    shown = jnp.where(used & (kind < MASKED_SHARE + RANDOM_SHARE), shown, targets)
    return Masked(
        jnp.put_along_axis(tokens, positions, shown, axis=1, inplace=False), positions, targets, used
    )
