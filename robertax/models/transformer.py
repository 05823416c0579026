"""RoBERTa: embeddings, post-LN layers and the masked-token head."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from flax import nnx

from robertax.kernels.attention import Kernel
from robertax.kernels.random_bits import DROPOUT, dropout
from robertax.models.architecture import Architecture
from robertax.models.layers import LayerNorm, Linear, affine, gelu
from robertax.models.parameters import parameter

# Matrix units want the vocabulary in whole tiles.
VOCAB_TILE = 128


@dataclass(frozen=True)
class Execution:
    """How a model is computed, as opposed to what it computes."""

    precision: str = "float32"
    attention: Kernel = field(default_factory=Kernel)
    remat: bool = False


class Embeddings(nnx.Module):
    def __init__(self, model: Architecture):
        width, positions = ("width", model.width), model.first_position + model.max_length
        # The head multiplies by the token table too, summing over its width.
        self.tokens = parameter(
            "table", ("vocab", model.vocab_size), width, summed_axis=1, zero_row=model.pad_id
        )
        self.positions = parameter("table", ("position", positions), width, zero_row=model.pad_id)
        self.segments = parameter("table", ("segment", model.segments), width)
        self.norm = LayerNorm(model)
        self.first_position = model.first_position

    def __call__(self, tokens: jax.Array) -> jax.Array:
        # Slices, not look-ups: a look-up's gradient is a scatter, which is slow where indices repeat.
        positions = self.positions[...][self.first_position :][: tokens.shape[1]] + self.segments[...][0]
        x = self.tokens[...][tokens] + positions
        return self.norm(x.reshape(tokens.size, -1))


class Layer(nnx.Module):
    def __init__(self, model: Architecture, execution: Execution, number: int):
        width, heads, mlp = ("width", model.width), ("heads", model.width), ("mlp", model.mlp_width)
        self.query, self.key, self.value = (Linear(width, heads) for _ in range(3))
        self.mix, self.attention_norm = Linear(heads, width), LayerNorm(model)
        self.up, self.down, self.mlp_norm = Linear(width, mlp), Linear(mlp, width), LayerNorm(model)
        self.model, self.attend, self.stream = model, execution.attention.attend, DROPOUT + 1 + 3 * number

    def __call__(
        self, x: jax.Array, lengths: jax.Array, keys: jax.Array | None, wanted: jax.Array | None
    ) -> jax.Array:
        """[rows * length, width] to the same, or to the `wanted` tokens alone."""
        model = self.model
        by_head = (len(lengths), -1, model.heads, model.width // model.heads)
        query, key, value = (project(x).reshape(by_head) for project in (self.query, self.key, self.value))
        context = self.attend(query, key, value, lengths, model.attention_dropout, keys, self.stream)
        context = context.reshape(x.shape)
        if wanted is not None:
            x, context = (
                y.at[wanted].get(unique_indices=True, mode="promise_in_bounds") for y in (x, context)
            )
        x = self.attention_norm(x + dropout(self.mix(context), model.dropout, keys, self.stream + 1))
        return self.mlp_norm(x + dropout(self.down(gelu(self.up(x))), model.dropout, keys, self.stream + 2))


class MaskedTokenHead(nnx.Module):
    def __init__(self, model: Architecture):
        self.transform = Linear(("width", model.width), ("width", model.width))
        self.norm = LayerNorm(model)
        self.bias = parameter("bias", ("vocab", model.vocab_size))

    def __call__(self, x: jax.Array, table: jax.Array) -> jax.Array:
        """Logits, [tokens, vocabulary filled up to whole tiles]. The filling has no probability."""
        filling = -len(table) % VOCAB_TILE
        table = jnp.pad(table.astype(x.dtype), ((0, filling), (0, 0)))
        bias = jnp.pad(self.bias[...], (0, filling), constant_values=-1e30)
        return affine(self.norm(gelu(self.transform(x))), table.T, bias)


class Transformer(nnx.Module):
    def __init__(self, model: Architecture, execution: Execution):
        self.embeddings = Embeddings(model)
        self.layers = nnx.List([Layer(model, execution, number) for number in range(model.layers)])
        self.head = MaskedTokenHead(model)
        self.model, self.execution = model, execution

    def __call__(
        self, tokens: jax.Array, lengths: jax.Array, positions: jax.Array, keys: jax.Array | None = None
    ) -> jax.Array:
        """Logits [rows * slots, vocabulary] at `positions` [rows, slots], which differ within a row.

        `tokens` [rows, length] are padded on the right. `keys` [rows, 2] switch dropout on.
        """
        wanted = (positions + tokens.shape[1] * jnp.arange(len(tokens))[:, None]).ravel()
        apply = jax.checkpoint(Layer.__call__) if self.execution.remat else Layer.__call__
        # Accelerators round the inputs of a float32 product unless told not to.
        with jax.default_matmul_precision("highest" if self.execution.precision == "float32" else "default"):
            x = dropout(self.embeddings(tokens), self.model.dropout, keys, DROPOUT).astype(
                self.execution.precision
            )
            for number, layer in enumerate(self.layers, 1):
                x = apply(layer, x, lengths, keys, wanted if number == len(self.layers) else None)
            return self.head(x, self.embeddings.tokens[...])
