"""Picks the kernels for a mesh. Each description says why, and goes into the log."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from robertax.kernels import cudnn
from robertax.kernels.attention import TPU_BLOCK, Attend, Kernel, xla_attention
from robertax.kernels.fp8 import fp8_product
from robertax.kernels.operations import XLA, Operations, find_fault
from robertax.models.architecture import Architecture
from robertax.parallel.chips import Chip
from robertax.parallel.mesh import AnyMesh


def choose_attention(
    chip: Chip,
    mesh: AnyMesh,
    precision: str,
    length: int,
    head_size: int,
    dropout: float,
    remat: bool = False,
    causal: bool = False,
    packed: bool = False,
) -> Kernel:
    if chip.platform == "tpu":
        from robertax.kernels import splash  # Pallas is slow to import.

        if dropout:
            return Kernel("XLA, as splash has no dropout (model.attention_dropout=0 is faster)")
        if length % TPU_BLOCK:
            return Kernel(f"XLA, as splash needs a data.length that is a multiple of {TPU_BLOCK}")
        if precision != "bfloat16":
            return Kernel("XLA, as splash does not multiply at full float32 precision")
        return Kernel("splash", _on_each_shard(splash.splash_attention, mesh))
    if chip.platform != "gpu":
        return Kernel()
    if not chip.has_cudnn_attention or precision != "bfloat16" or head_size % 8 or head_size > 128:
        return Kernel("XLA, as cuDNN needs Ampere or newer, bfloat16, and a head size in 8, 16 ... 128")
    if length % 2:
        return Kernel("XLA, as cuDNN needs an even data.length")
    if dropout and (mesh.size > 1 or remat):
        reason = "would be the same on every GPU" if mesh.size > 1 else "is untried with train.remat"
        return Kernel(f"XLA, as cuDNN's dropout {reason} (model.attention_dropout=0 is faster)")
    if not chip.is_present:
        # cuDNN cannot even be traced without CUDA. Wrapped, the stand-in is not charged for its scores.
        return Kernel("cuDNN if it passes its trial, with XLA lowered in its place", partial(xla_attention))
    try:
        fault = cudnn.find_fault(cudnn.cudnn_attention, dropout, causal)
        if packed and not fault:
            fault = cudnn.find_packing_fault(cudnn.cudnn_attention, dropout, length, head_size, causal)
    except RuntimeError as error:  # cuDNN is missing, too old for the card, or refuses the call.
        fault = str(error).partition("\n")[0]
    if fault:
        return Kernel(f"XLA, as cuDNN failed its trial on this GPU: {fault}")
    return Kernel("cuDNN", _on_each_shard(cudnn.cudnn_attention, mesh), cudnn.COMPILER_OPTIONS)


def _on_each_shard(attend: Attend, mesh: AnyMesh) -> Attend:
    """The step has already split the rows; a fused kernel must be handed its own heads too."""
    if mesh.shape["tensor"] == 1:
        return attend

    def sharded(
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        extent: jax.Array,
        rate: float,
        keys: jax.Array | None,
        stream: int,
        causal: bool,
    ) -> jax.Array:
        heads = P(None, None, "tensor")
        split = partial(jax.shard_map, axis_names={"tensor"}, out_specs=heads, check_vma=False)
        local = split(
            lambda q, k, v, n: attend(q, k, v, n, rate, keys, stream, causal),
            in_specs=(heads, heads, heads, P()),
        )
        return local(q, k, v, extent)

    return sharded


def choose_operations(
    chip: Chip, mesh: AnyMesh, precision: str, model: Architecture, mosaic: bool, fp8: bool
) -> Operations:
    chosen, notes, widths = XLA, [], (model.width, model.mlp_width)

    def ask(topic: str, name: str, obstacle: str | None, tolerance: float, **kernels: Any) -> Operations:
        if chip.compute_capability != "9.0" or precision != "bfloat16":
            obstacle = "needs a Hopper GPU and bfloat16"
        if not obstacle and chip.is_present:
            obstacle = find_fault(
                Operations("", **kernels), widths, model.dropout, model.family == "gpt2", tolerance
            )
        notes.append(f"{topic}: XLA, as {name} {obstacle}" if obstacle else f"{topic}: {name}")
        return chosen if obstacle else replace(chosen, **kernels)

    if mosaic:
        from robertax.kernels.mosaic import mosaic_gelu, mosaic_norm  # Pallas is slow to import.

        obstacle = "cannot be split over mesh.tensor" if mesh.shape["tensor"] > 1 else None
        if widths[0] > 1024 or any(width % 64 for width in widths):  # A wider token overflows the registers.
            obstacle = "needs widths that are multiples of 64, and a model.width of at most 1024"
        chosen = ask("Norm and GELU", "Mosaic", obstacle, 0.02, gelu=mosaic_gelu, norm=mosaic_norm)
    if fp8:
        chosen = ask("Products", "fp8", None, 0.15, product=fp8_product)
    return replace(chosen, description=". ".join(notes))
