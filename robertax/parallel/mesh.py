"""The (data, fsdp, tensor) mesh."""

import math
from collections import Counter
from collections.abc import Sequence

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh

from data_pipeline.errors import UserError
from robertax.models.architecture import Architecture
from robertax.settings import MeshSettings

AXES = ("data", "fsdp", "tensor")
ROW_AXES = AXES[:2]
AXIS_TYPES = (AxisType.Auto,) * len(AXES)
# Beyond this, shards grow too thin for a chip's tiles and the memory saved is slight.
_DEFAULT_FSDP = 8

type AnyMesh = Mesh | AbstractMesh


def mesh_shape(
    settings: MeshSettings, models: Sequence[Architecture], devices: int, slices: int = 1
) -> tuple[int, int, int]:
    """One that suits each of the shapes that a model will have. Only `data` spans slices."""
    tensor = settings.tensor
    left = max(1, devices // (tensor * (settings.data or slices)))
    widths = (model.width for model in models)
    fsdp = settings.fsdp or (left if settings.data else math.gcd(left, _DEFAULT_FSDP, *widths))
    data = settings.data or max(1, devices // (fsdp * tensor))
    if data * fsdp * tensor != devices:
        raise UserError(
            f"mesh.data x mesh.fsdp x mesh.tensor is {data} x {fsdp} x {tensor}, "
            f"but the number of devices is {devices}"
        )
    if data % slices:
        raise UserError(
            f"mesh.fsdp x mesh.tensor is {fsdp} x {tensor}, but must divide the {devices // slices} devices "
            f"of one slice or GPU node: only mesh.data spans the {slices} of them"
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
    # XLA gives the GPUs of each node a slice_index too.
    sizes = Counter(getattr(device, "slice_index", 0) for device in devices).values()
    if len(set(sizes)) > 1:
        raise UserError(f"each slice or GPU node must have as many devices, but they have {sorted(sizes)}")
    slices = len(sizes)
    data, fsdp, tensor = mesh_shape(settings, models, len(devices), slices)
    shape = (data // slices, fsdp, tensor)
    # Unlike jax.make_mesh, this may split an axis of a TPU's torus, as fsdp=8 needs on larger slices.
    grid = (
        mesh_utils.create_hybrid_device_mesh(shape, (slices, 1, 1), devices, allow_split_physical_axes=True)
        if slices > 1
        else mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    )
    return Mesh(grid, AXES, axis_types=AXIS_TYPES)


def row_shards(mesh: AnyMesh) -> int:
    """Into how many parts a batch is split."""
    return math.prod(mesh.shape[axis] for axis in ROW_AXES)
