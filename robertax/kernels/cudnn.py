"""cuDNN's fused attention for NVIDIA GPUs, and the trial that it must pass before use."""

from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np

# The public jax.nn.dot_product_attention wraps this function but hides its dropout.
from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

from robertax.kernels.attention import Attend, same_example, xla_attention
from robertax.kernels.trial import both_ways, is_close

# On jax 0.11.2, capturing cuDNN in a command buffer always fails with dropout, and now and then without.
COMPILER_OPTIONS = {"xla_gpu_enable_command_buffer": ""}


def cudnn_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    extent: jax.Array,
    rate: float,
    keys: jax.Array | None,
    stream: int,
    causal: bool,
) -> jax.Array:
    """Dropout follows `stream` and XLA's own count of calls, not the rows' keys."""
    if extent.ndim == 2:
        masks: dict = {
            "mask": same_example(extent, extent),
            "mask_type": MaskType.CAUSAL if causal else MaskType.NO_MASK,
        }
    else:
        masks = {"q_seqlen": jnp.full_like(extent, query.shape[1]), "kv_seqlen": jnp.maximum(extent, 1)}
        masks["mask_type"] = MaskType.PADDING_CAUSAL if causal else MaskType.PADDING
    scale, rate = query.shape[-1] ** -0.5, 0.0 if keys is None else rate
    return dot_product_attention(query, key, value, scale=scale, dropout_rate=rate, seed=stream, **masks)


def find_packing_fault(
    attend: Attend, rate: float, length: int, head_size: int, causal: bool = False
) -> str | None:
    """Try a kernel on packed rows. At the real length, as cuDNN's handling of a mask depends on it."""
    rng = np.random.default_rng(0)
    *inputs, cotangent = jnp.asarray(rng.normal(size=(4, 2, length, 2, head_size)), jnp.bfloat16)
    numbers = jnp.asarray(np.sort(rng.integers(0, 4, (2, length), np.int32)))

    def run(kernel: Attend, keys: jax.Array | None) -> list[np.ndarray]:
        return both_ways(
            lambda q, k, v: kernel(q, k, v, numbers, rate, keys, 1, causal),
            inputs,
            cotangent,
            COMPILER_OPTIONS,
        )

    if not all(map(is_close, run(attend, None), run(xla_attention, None), strict=True)):
        return "it does not keep packed examples apart"
    if rate and not np.isfinite(np.stack(run(attend, jnp.zeros((2, 2), jnp.uint32)))).all():
        return "its dropout is not finite on packed rows"
    return None


def find_fault(attend: Attend, rate: float, causal: bool) -> str | None:
    """Try a kernel as training uses it, and say what is wrong with it, if anything.

    The values are an identity matrix, so each output is the dropped-out probabilities themselves.
    """
    steps, microbatches, layers, rows, length, heads, size = 2, 2, 2, 2, 128, 2, 64
    shape = (microbatches, layers, rows, length, heads, size)
    query, key, cotangent = jnp.asarray(np.random.default_rng(0).normal(size=(3, *shape)), jnp.bfloat16)
    value = jnp.broadcast_to(jnp.eye(length, size, dtype=jnp.bfloat16)[:, None], shape)
    lengths, keys = jnp.full(rows, size, jnp.int32), jnp.zeros((rows, 2), jnp.uint32)
    visible = np.tri(length, size, 0 if causal else size, dtype=bool)

    def microbatch(arrays: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        def stack(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            return jnp.stack(
                [attend(q[i], k[i], v[i], lengths, rate, keys, i + 1, causal) for i in range(layers)]
            )

        output, backward = jax.vjp(stack, *arrays[:3])
        return output, *backward(arrays[3])

    @jax.jit
    def reference(kept: jax.Array) -> tuple[jax.Array, ...]:
        def forward(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            scores = jnp.einsum("...qhd,...khd->...qhk", q, k[..., :size, :, :]) * size**-0.5
            weights = jax.nn.softmax(scores, where=visible[:, None]) * kept / (1 - rate)
            return jnp.einsum("...qhk,...khd->...qhd", weights, v[..., :size, :, :])

        output, backward = jax.vjp(forward, *(x.astype(jnp.float32) for x in (query, key, value)))
        return output, *backward(cotangent.astype(jnp.float32))

    step = jax.jit(lambda *arrays: jax.lax.map(microbatch, arrays), compiler_options=COMPILER_OPTIONS)
    results = [np.array(jax.device_get(step(query, key, value, cotangent)), np.float32) for _ in range(steps)]
    masks = np.stack([result[0] != 0 for result in results])
    draws = masks.swapaxes(-2, -3)[..., visible].reshape(steps * microbatches, -1, visible.sum())
    if abs(draws.mean() - (1 - rate)) > 0.005:
        return "it drops the wrong share"
    # Independent masks differ in a share of 2 x rate x (1 - rate), and equal ones in none.
    # They must within a call, and for each head from call to call. cuDNN does pass a head's mask on to its
    # neighbour two calls later, where it falls on other text.
    pairs = (pair for group in (*draws, *draws.swapaxes(0, 1)) for pair in combinations(group, 2))
    if any(np.mean(a != b) < rate * (1 - rate) for a, b in pairs):
        return "it repeats its masks"
    for result, kept in zip(results, masks, strict=True):
        for found, expected in zip(result, jax.device_get(reference(kept)), strict=True):
            if not is_close(found, expected):
                return "its output or gradient does not match its mask"
    return None
