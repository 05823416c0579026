"""One transformer for all families: BERT and RoBERTa are post-LN, and GPT-2 is pre-LN and causal."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from robertax.kernels.attention import Kernel, xla_attention
from robertax.kernels.fusion import relay
from robertax.kernels.norm import Branch
from robertax.kernels.operations import XLA, Operations
from robertax.kernels.random_bits import DROPOUT, dropout
from robertax.models.architecture import Architecture
from robertax.models.examples import Examples
from robertax.models.heads import Head, NextSentence, TaskHead
from robertax.models.layers import LayerNorm, Linear
from robertax.models.parameters import INIT_SCALE, parameter


@dataclass(frozen=True)
class Execution:
    """How a model is computed, as opposed to what it computes."""

    precision: str = "float32"
    attention: Kernel = field(default_factory=Kernel)
    remat: bool = False
    operations: Operations = XLA


def _first_stream(layer: int) -> int:
    """A layer drops out in three places."""
    return DROPOUT + 1 + 3 * layer


class Embeddings(nnx.Module):
    def __init__(self, model: Architecture):
        width, positions = ("width", model.width), model.first_position + model.max_length
        is_masked, pad = not model.is_causal, model.pad_id
        self.tokens = parameter(
            "table", ("vocab", model.vocab_size), width, zero_row=pad if is_masked else None
        )
        self.positions = parameter(
            "table", ("position", positions), width, zero_row=pad if model.first_position else None
        )
        self.segments = parameter("table", ("segment", model.segments), width) if is_masked else None
        self.norm = LayerNorm(model) if is_masked else None
        self.first_position = model.first_position
        self.second_segment = int(model.family == "bert" and model.segments > 1)

    def __call__(
        self, tokens: jax.Array, examples: Examples | None, norm_weights: jax.Array | None, precision: str
    ) -> jax.Array:
        # Slices where they will do: a look-up's gradient is a scatter, which is slow where indices repeat.
        positions = self.positions[...][self.first_position :][: tokens.shape[1]]
        if examples is not None:
            positions = positions[examples.positions]
        if self.segments is not None:
            first, second = self.segments[...][0], self.segments[...][self.second_segment]
            positions = positions + (
                first if examples is None else jnp.where(examples.is_second[..., None], second, first)
            )
        x = (self.tokens[...][tokens] + positions).reshape(tokens.size, -1).astype(precision)
        return x if self.norm is None else self.norm(x, norm_weights)


class Layer(nnx.Module):
    def __init__(self, model: Architecture, execution: Execution, number: int):
        width, heads, mlp = ("width", model.width), ("heads", model.width), ("mlp", model.mlp_width)
        # Pre-LN branches all add to one sum, so GPT-2 starts each smaller.
        spread = INIT_SCALE / (2 * model.layers) ** 0.5 if model.has_pre_norm else INIT_SCALE
        self.query, self.key, self.value = (Linear(width, heads) for _ in range(3))
        self.mix = Linear(heads, width, "branch end", spread)
        self.up, self.down = Linear(width, mlp), Linear(mlp, width, "branch end", spread)
        self.attention_norm = LayerNorm(model, None if model.has_pre_norm else "inner norm")
        self.mlp_norm = LayerNorm(model, None if model.has_pre_norm else "outer norm")
        self.model, self.execution, self.stream = model, execution, _first_stream(number)

    def __call__(
        self,
        x: jax.Array,
        extent: jax.Array,
        keys: jax.Array | None,
        places: jax.Array | None,
        norm_weights: jax.Array | None,
    ) -> jax.Array:
        """[rows * length, width] to the same, or to the tokens at `places` [rows, slots] alone."""
        model, attend, kernels = self.model, self.execution.attention.attend, self.execution.operations

        def pick(y: jax.Array) -> jax.Array:
            if places is None:
                return y
            # A pair's opener may also fill a slot for a masked token that is not used.
            wanted = (places + jnp.arange(0, len(y), len(y) // len(places))[:, None]).ravel()
            return y.at[wanted].get(unique_indices=not model.next_sentence, mode="promise_in_bounds")

        def end(last: Linear, y: jax.Array, stream: int) -> Branch:
            return Branch(last.product(y, kernels), last.bias[...], keys, model.dropout, stream)

        def attention(for_query: jax.Array, for_key: jax.Array, for_value: jax.Array) -> Branch:
            def heads(project: Linear, y: jax.Array) -> jax.Array:
                return project(y, kernels).reshape(len(extent), -1, model.heads, model.head_size)

            k, v = heads(self.key, for_key), heads(self.value, for_value)
            rest = (k, v, extent, model.attention_dropout, keys, self.stream, model.is_causal)
            if attend is xla_attention:
                context = xla_attention(heads(self.query, pick(for_query)), *rest, places)
                return end(self.mix, context.reshape(-1, model.width), self.stream + 1)
            context = attend(heads(self.query, for_query), *rest)  # The fused kernels take whole rows.
            return end(self.mix, pick(context.reshape(x.shape)), self.stream + 1)

        def mlp(y: jax.Array) -> Branch:
            return end(self.down, self.up.then_gelu(y, model.family == "gpt2", kernels), self.stream + 2)

        first = self.attention_norm(x, norm_weights) if model.has_pre_norm else x
        second = relay(first)
        third = relay(second)
        attended = attention(first, second, third)
        if model.has_pre_norm:
            x = attended.added_to(pick(x))
            return mlp(self.mlp_norm(x, norm_weights)).added_to(x)
        x = self.attention_norm(pick(third), norm_weights, attended, kernels)
        return self.mlp_norm(x, norm_weights, mlp(x), kernels)


class Transformer(nnx.Module):
    def __init__(self, model: Architecture, execution: Execution):
        self.embeddings = Embeddings(model)
        self.layers = nnx.List([Layer(model, execution, number) for number in range(model.layers)])
        self.head = Head(model) if model.head == "language" else TaskHead(model, _first_stream(model.layers))
        self.next_sentence = NextSentence(model) if model.next_sentence else None
        self.model, self.execution = model, execution

    def __call__(
        self,
        tokens: jax.Array,
        lengths: jax.Array,
        positions: jax.Array | None = None,
        keys: jax.Array | None = None,
        *,
        examples: Examples | None = None,
        pooled: jax.Array | None = None,
        ramp: jax.Array | float = 1.0,
    ) -> Any:
        """Logits [rows * slots, vocabulary or labels] at `positions` [rows, slots], or else at every token.

        `tokens` [rows, length] are padded on the right, and a row's `positions` all differ. `keys` [rows, 2]
        switch dropout on. `ramp` is the share of the architecture's ramp that is still to go.
        Each of a row's `examples` is computed as if it were alone. With `pooled` [rows, pairs] beside
        `positions`, the result is those logits and the next-sentence logits there, [rows * pairs, 2].
        """
        rows, extent = len(tokens), lengths if examples is None else examples.numbers
        wanted = [some for some in (positions, pooled) if some is not None]
        places = jnp.hstack(wanted) if wanted else None
        weights = 1 + ramp * (jnp.array(self.model.norm_weights) - 1) if self.model.norm_weights else None
        apply = jax.checkpoint(Layer.__call__) if self.execution.remat else Layer.__call__
        # Accelerators round the inputs of a float32 product unless told not to.
        with jax.default_matmul_precision("highest" if self.execution.precision == "float32" else "default"):
            x = self.embeddings(tokens, examples, weights, self.execution.precision)
            x = dropout(x, self.model.dropout, keys, DROPOUT)
            for number, layer in enumerate(self.layers, 1):
                x = apply(layer, x, extent, keys, places if number == len(self.layers) else None, weights)
            if isinstance(self.head, TaskHead):
                return self.head(x, keys, weights)
            if pooled is None or self.next_sentence is None:
                return self.head(x, self.embeddings.tokens[...], weights)
            parts = jnp.split(x.reshape(rows, -1, self.model.width), [wanted[0].shape[1]], axis=1)
            x, openers = (part.reshape(-1, self.model.width) for part in parts)
            return self.head(x, self.embeddings.tokens[...], weights), self.next_sentence(openers)


# A transformer with values, and with its place in the ramp.
type Forward = Callable[..., Any]
