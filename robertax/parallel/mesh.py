"""The (data, fsdp, tensor) mesh."""

import math
from collections.abc import Sequence

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh

from data_pipeline.errors import UserError
from robertax.models.architecture import Architecture
from robertax.settings import MeshSettings

AXES = ("data", "fsdp", "tensor")
ROW_AXES = AXES[:2]
# Beyond this, shards grow too thin for a chip's tiles and the memory saved is slight.
_DEFAULT_FSDP = 8

AnyMesh = Mesh | AbstractMesh


def mesh_shape(settings: MeshSettings, models: Sequence[Architecture], devices: int) -> tuple[int, int, int]:
    """One that suits each of the shapes that a model will have."""
    tensor = settings.tensor
    left = max(1, devices // (tensor * (settings.data or 1)))
    widths = (model.width for model in models)
    fsdp = settings.fsdp or (left if settings.data else math.gcd(left, _DEFAULT_FSDP, *widths))
    data = settings.data or max(1, devices // (fsdp * tensor))
    if data * fsdp * tensor != devices:
        raise UserError(
            f"mesh.data x mesh.fsdp x mesh.tensor is {data} x {fsdp} x {tensor}, "
            f"but the number of devices is {devices}"
        )
    for model in models:
        if model.width % fsdp:
            raise UserError(f"mesh.fsdp={fsdp} must divide model.width={model.width}")
        if model.heads % tensor or model.mlp_width % tensor:
            raise UserError(
                f"mesh.tensor={tensor} must divide model.heads={model.heads} "
                f"and model.mlp_width={model.mlp_width}"
            )
    return data, fsdp, tensor


def make_mesh(settings: MeshSettings, models: Sequence[Architecture], devices: Sequence[jax.Device]) -> Mesh:
    shape = mesh_shape(settings, models, len(devices))
    # Unlike jax.make_mesh, this may split an axis of a TPU's torus, as fsdp=8 needs on larger slices.
    grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * 3)


def row_shards(mesh: AnyMesh) -> int:
    """Into how many parts a batch is split."""
    return math.prod(mesh.shape[axis] for axis in ROW_AXES)
