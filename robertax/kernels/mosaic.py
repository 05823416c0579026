"""Pallas Mosaic GPU kernels for Hopper: the norm with its branch, and GELU, each in one pass each way.

A warp holds a token in its registers, so a sum along the token needs no shared memory.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from robertax.kernels.gelu import gelu_and_slope, xla_gelu
from robertax.kernels.norm import Branch, Norm, xla_norm
from robertax.kernels.random_bits import drop, hashed, in_stream

_WARPS, _LANES = 4, 32
# Whole waves on 132 multiprocessors, whether each has room for two blocks or three.
_BLOCKS = 132 * 6
_GELU_COLUMNS = 256


def _layout(columns: int) -> Any:
    """Of [warps, columns]: a warp's lanes lie side by side, each with as long a vector as divides."""
    vector = math.gcd(columns // _LANES, 4)  # Mosaic cannot sum longer ones across warps.
    tiling = plgpu.Tiling(((_WARPS, _LANES * vector), (vector,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


def _load(ref: Any, layout: Any) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def _over_tokens(
    body: Callable, inputs: Sequence[jax.Array], columns: int, outputs: int, sums: int = 0
) -> list[jax.Array]:
    """Run `body(layout, *tiles)` on float32 tiles of [warps, columns].

    `inputs` are activations [tokens, width], parameters [width], or uint32 numbers [tokens]. Of the body's
    results, the first `outputs` are activations, and the other `sums` are added up over the tokens.
    """
    first = inputs[0]
    (tokens, width), layout = first.shape, _layout(columns)
    tiles, tile = tokens // _WARPS, (_WARPS, columns)
    blocks = min(tiles, _BLOCKS)

    def kernel(*refs: Any) -> None:
        block, part = jax.lax.axis_index("block"), pl.ds(jax.lax.axis_index("part") * columns, columns)

        def read(ref: Any, rows: Any) -> jax.Array:
            if len(ref.shape) == 2:
                return _load(ref.at[rows, part], layout).astype(jnp.float32)
            axis = 0 if ref.dtype == jnp.uint32 else 1
            return _spread(_load(ref.at[(rows, part)[axis]], layout.reduce(1 - axis)), axis, tile, layout)

        def step(turn: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            rows = pl.ds((turn * blocks + block) * _WARPS, _WARPS)
            results = body(layout, *(read(ref, rows) for ref in refs[: len(inputs)]))
            for ref, result in zip(refs[len(inputs) :], results[:outputs], strict=False):
                ref[rows, part] = result.astype(ref.dtype)
            return [total + result for total, result in zip(totals, results[outputs:], strict=True)]

        zeros = [plgpu.layout_cast(jnp.zeros(tile), layout) for _ in range(sums)]
        totals = jax.lax.fori_loop(0, jax.lax.div(tiles - block + blocks - 1, blocks), step, zeros)
        for ref, total in zip(refs[len(inputs) + outputs :], totals, strict=True):
            ref[block, part] = total.sum(0)

    results = plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct(first.shape, first.dtype)] * outputs
        + [jax.ShapeDtypeStruct((blocks, width), jnp.float32)] * sums,
        grid=(blocks, width // columns),
        grid_names=("block", "part"),
        # No thread reads what another writes, so stores need no barriers.
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=_WARPS * columns * 4,
        ),
    )(*inputs)
    return [*results[:outputs], *(partial_sums.sum(0) for partial_sums in results[outputs:])]


def _spread(vector: jax.Array, axis: int, shape: tuple[int, ...], layout: Any) -> jax.Array:
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(vector, shape, (axis,)), layout)


def _mean(layout: Any, x: jax.Array) -> jax.Array:
    return _spread(x.sum(1) * (1 / x.shape[1]), 0, x.shape, layout)


def _normalize(layout: Any, x: jax.Array, epsilon: float) -> tuple[jax.Array, jax.Array]:
    centred = x - _mean(layout, x)
    gain = _spread(jax.lax.rsqrt((centred * centred).sum(1) * (1 / x.shape[1]) + epsilon), 0, x.shape, layout)
    return centred * gain, gain


def _token_keys(branch: Branch) -> list[jax.Array]:
    """Each token's key, with its place in the row counted in. None without dropout."""
    if branch.keys is None or not branch.rate:
        return []
    (tokens, width), rows = branch.product.shape, len(branch.keys)
    offsets, scrambles = jnp.repeat(in_stream(branch.keys, branch.stream), tokens // rows, axis=0).T
    return [offsets + jnp.arange(tokens, dtype=jnp.uint32) % (tokens // rows) * width, scrambles]


def _dropout(layout: Any, x: jax.Array, rate: float, keys: Sequence[jax.Array]) -> jax.Array:
    if not keys:
        return x
    return drop(
        x, rate, hashed(plgpu.layout_cast(jax.lax.broadcasted_iota("uint32", x.shape, 1), layout), *keys)
    )


def _norm_forward(x: jax.Array, norm: Norm, branch: Branch, epsilon: float) -> tuple[jax.Array, tuple]:
    def body(layout: Any, *tiles: jax.Array) -> list[jax.Array]:
        residual, product, bias, scale, shift, *keys = tiles
        # Rounded first, as the backward pass sees it.
        total = (residual + _dropout(layout, product + bias, branch.rate, keys)).astype(x.dtype)
        return [_normalize(layout, total.astype(jnp.float32), epsilon)[0] * scale + shift, total]

    inputs = [x, branch.product, branch.bias, norm.scale, norm.shift, *_token_keys(branch)]
    y, total = _over_tokens(body, inputs, x.shape[1], outputs=2)
    return y, (total, norm.scale, branch)


def _norm_backward(epsilon: float, kept: tuple, gradient: jax.Array) -> tuple[jax.Array, Norm, Branch]:
    total, scale, branch = kept

    def body(layout: Any, x: jax.Array, dy: jax.Array, scale: jax.Array, *keys: jax.Array) -> list[jax.Array]:
        (normal, gain), scaled = _normalize(layout, x, epsilon), dy * scale
        dx = gain * (scaled - _mean(layout, scaled) - normal * _mean(layout, scaled * normal))
        dropped = _dropout(layout, dx, branch.rate, keys)
        return [dx, *([dropped] if keys else []), dropped, dy * normal, dy]

    keys = _token_keys(branch)
    *written, bias, scale, shift = _over_tokens(
        body, [total, gradient, scale, *keys], total.shape[1], outputs=2 if keys else 1, sums=3
    )
    return written[0], Norm(scale, shift, None), branch.gradient(written[-1], bias)


_norm = jax.custom_vjp(lambda *inputs: _norm_forward(*inputs)[0], nondiff_argnums=(3,))
_norm.defvjp(_norm_forward, _norm_backward)


def mosaic_norm(x: jax.Array, norm: Norm, branch: Branch, epsilon: float) -> jax.Array:
    """XLA's runs during a growth ramp, and on a number of tokens that does not fill the warps."""
    fits = norm.channel_weights is None and len(x) % _WARPS == 0
    return (_norm if fits else xla_norm)(x, norm, branch, epsilon)


def _gelu_forward(x: jax.Array, bias: jax.Array, approximate: bool) -> tuple[jax.Array, tuple]:
    def body(_: Any, x: jax.Array, bias: jax.Array) -> list[jax.Array]:
        return [gelu_and_slope(x + bias, approximate)[0]]

    return _over_tokens(body, [x, bias], math.gcd(x.shape[1], _GELU_COLUMNS), 1)[0], (x, bias)


def _gelu_backward(approximate: bool, kept: tuple, gradient: jax.Array) -> tuple[jax.Array, ...]:
    def body(_: Any, dy: jax.Array, x: jax.Array, bias: jax.Array) -> list[jax.Array]:
        return [dy * gelu_and_slope(x + bias, approximate)[1]] * 2

    return tuple(_over_tokens(body, [gradient, *kept], math.gcd(gradient.shape[1], _GELU_COLUMNS), 1, sums=1))


_gelu = jax.custom_vjp(lambda *inputs: _gelu_forward(*inputs)[0], nondiff_argnums=(2,))
_gelu.defvjp(_gelu_forward, _gelu_backward)


def mosaic_gelu(x: jax.Array, bias: jax.Array, approximate: bool) -> jax.Array:
    return (xla_gelu if len(x) % _WARPS else _gelu)(x, bias, approximate)
