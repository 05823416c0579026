"""Hardware that is named, such as v5e-256, but need not be here."""

import math
import os
import re
from dataclasses import dataclass

import jax
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh

from data_pipeline.console import say
from data_pipeline.errors import UserError
from robertax.parallel.chips import Chip
from robertax.parallel.mesh import AXES, AXIS_TYPES

# JAX's `device_kind` for each name.
_KINDS = {
    "v4": "TPU v4",
    "v5e": "TPU v5 lite",
    "v5p": "TPU v5p",
    "v6e": "TPU v6 lite",
    "h100": "NVIDIA H100 80GB HBM3",
    "a100": "NVIDIA A100-SXM4-80GB",
    "a100-40gb": "NVIDIA A100-SXM4-40GB",
}
_ALIASES = {"v5litepod": "v5e", "trillium": "v6e", "h100-80gb": "h100", "a100-80gb": "a100"}
_FLAT = "1x1 2x2 2x4 4x4 4x8 8x8 8x16 16x16"
_CUBIC = "2x2x1 2x2x2 2x2x4 2x4x4 4x4x4 4x4x8 4x4x12 4x8x8 8x8x8 8x8x12 8x8x16 8x16x16 16x16x16"
_TOPOLOGIES = {"v4": _CUBIC, "v5e": _FLAT, "v5p": f"{_CUBIC} 16x16x24", "v6e": _FLAT}
_GPUS_IN_A_NODE = 8
_MOST_DEVICES = 2**16


@dataclass(frozen=True)
class Target:
    family: str
    sides: tuple[int, ...]  # Of one slice, in chips. A GPU node is a slice with one side.
    slices: int

    @classmethod
    def named(cls, name: str, slices: int = 1) -> Target:
        text = re.sub(r"^(tpu|nvidia)[-_ ]?", "", str(name).strip().lower())
        stem, size = found.groups() if (found := re.fullmatch(r"(.+)[-_x:](\d{1,9})", text)) else (text, "")
        if (family := _ALIASES.get(stem, stem)) not in _KINDS:
            raise UserError(
                f"--target {name} is not known: give one of {', '.join(_KINDS)} and a size, "
                "such as v5e-256 or h100-8"
            )
        if family in _TOPOLOGIES:
            shapes = [tuple(map(int, shape.split("x"))) for shape in _TOPOLOGIES[family].split()]
            # The names of v4 and v5p count cores, and JAX joins a chip's two into one device.
            sizes = {str(math.prod(sides) * (len(sides) - 1)): sides for sides in shapes}
            if size not in sizes:
                raise UserError(f"--target {name} is not a slice: {family}-N comes in {', '.join(sizes)}")
            target = cls(family, sizes[size], slices)
        else:
            gpus = int(size or 1)
            if not gpus or gpus % min(gpus, _GPUS_IN_A_NODE):
                raise UserError(
                    f"--target {name} does not fill its nodes: "
                    f"{family}-N comes in 1 to {_GPUS_IN_A_NODE}, and in multiples of {_GPUS_IN_A_NODE}"
                )
            target = cls(family, (min(gpus, _GPUS_IN_A_NODE),), slices * math.ceil(gpus / _GPUS_IN_A_NODE))
        if not 0 < target.devices <= _MOST_DEVICES:
            raise UserError(
                f"--slices {slices} of {name} must come to between 1 and {_MOST_DEVICES:,} devices"
            )
        return target

    @property
    def devices(self) -> int:
        return math.prod(self.sides) * self.slices

    @property
    def chip(self) -> Chip:
        return Chip.on_paper("tpu" if self.family in _TOPOLOGIES else "gpu", _KINDS[self.family])

    def abstract_mesh(self, shape: tuple[int, ...]) -> AbstractMesh:
        cores = 2 if len(self.sides) == 3 else 1
        device = AbstractDevice(device_kind=self.chip.kind, num_cores=cores, platform=self.chip.platform)
        return AbstractMesh(shape, AXES, AXIS_TYPES, abstract_device=device)

    def devices_to_compile_for(self) -> list[jax.Device] | None:
        """libtpu's, which compile but cannot run. None without it."""
        if self.chip.platform != "tpu":
            return None
        # Or libtpu, as it loads, asks a metadata server which TPU this machine has.
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
        is_cubic = len(self.sides) == 3
        # An axis closes into a ring in whole cubes of 4x4x4, or where it spans a flat pod.
        rings = [min(self.sides) >= 4] * 3 if is_cubic else [*(side == 16 for side in self.sides), False]
        try:
            return topologies.get_topology_desc(
                platform="tpu",
                topology_name=f"{self.family.removesuffix('p')}:{'x'.join(map(str, self.sides))}",
                chip_config_name="megacore" if is_cubic else "default",
                chips_per_host_bounds=(2, 2, 1) if math.prod(self.sides) > 1 else (1, 1, 1),
                num_slices=self.slices,
                wrap=tuple(rings),
            ).devices
        except RuntimeError as error:
            if "not installed" not in str(error):
                say(f"Lowering without compiling, as libtpu failed: {' '.join(str(error).split())}")
            return None
