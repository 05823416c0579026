"""Decides how a model is computed on a mesh: its precision and its kernels."""

from data_pipeline.console import say
from robertax.kernels.attention import Kernel
from robertax.models.architecture import Architecture
from robertax.models.model import Model
from robertax.models.transformer import Execution
from robertax.parallel.chips import chip_of
from robertax.parallel.mesh import AnyMesh
from robertax.settings import Settings
from robertax.training.kernel_choice import choose_attention, choose_operations


def model_for_mesh(architecture: Architecture, settings: Settings, mesh: AnyMesh) -> Model:
    chip, train = chip_of(mesh), settings.train
    precision = chip.default_precision if train.precision == "auto" else train.precision
    kernel = Kernel()
    if train.attention == "auto":
        kernel = choose_attention(
            chip,
            mesh,
            precision,
            settings.data.length,
            architecture.head_size,
            architecture.attention_dropout,
            train.remat,
            architecture.is_causal,
            architecture.head != "language" or architecture.format(settings.data).is_packed,
        )
    operations = choose_operations(
        chip, mesh, precision, architecture, mosaic=train.kernels == "mosaic", fp8=train.products == "fp8"
    )
    if chip.is_present:
        axes = ", ".join(f"{name} {size}" for name, size in mesh.shape.items())
        kernels = ". ".join(filter(None, [f"Attention: {kernel.description}", operations.description]))
        say(f"Devices: {mesh.size} x {chip.kind} ({axes}), {precision}. {kernels}")
    return Model(architecture, Execution(precision, kernel, train.remat, operations))
