"""What is known of the chips in a mesh."""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from jax.sharding import Mesh

from robertax.parallel.mesh import AnyMesh


class Specs(NamedTuple):
    """As published. Only the chips that `plan` knows need more than a peak."""

    tflops: int  # Dense bfloat16.
    gibibytes: int = 0
    link_speed: float = 0  # GB/s one way, to a neighbour in the slice or the node.
    network_speed: float = 0  # GB/s one way to other slices: a chip's share of its host's.
    compute_capability: str = ""


# By a part of JAX's `device_kind`. The first match counts. docs/planning.md names the sources.
_SPECS = {
    "TPU v4 lite": Specs(137),
    "TPU v4": Specs(275, 32, 45, 6.25),
    "TPU v5 lite": Specs(197, 16, 50, 3.125),
    "TPU v5e": Specs(197, 16, 50, 3.125),
    "TPU v5": Specs(459, 95, 100, 6.25),
    "TPU v6": Specs(920, 32, 100, 12.5),
    "NVIDIA A100-SXM4-40GB": Specs(312, 40, 300, 25, "8.0"),
    "NVIDIA A100": Specs(312, 80, 300, 25, "8.0"),
    "NVIDIA H100 PCIe": Specs(756),
    "NVIDIA H100 NVL": Specs(835),
    "NVIDIA H100": Specs(989, 80, 450, 50, "9.0"),
    "NVIDIA H200 NVL": Specs(835),
    "NVIDIA H200": Specs(989),
}
# What JAX takes of a GPU's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise.
_GPU_SHARE = 0.75


@dataclass(frozen=True)
class Chip:
    platform: str  # cpu, gpu or tpu
    kind: str
    memory_bytes: int | None = None  # What JAX may use. None on a CPU.
    compute_capability: str = ""
    is_present: bool = True  # Nothing can run on a chip that is only planned for.

    @classmethod
    def on_paper(cls, platform: str, kind: str) -> Chip:
        specs = cls(platform, kind).specs
        memory = int(specs.gibibytes * 2**30 * (_GPU_SHARE if platform == "gpu" else 1))
        return cls(platform, kind, memory or None, specs.compute_capability, is_present=False)

    @property
    def specs(self) -> Specs:
        return next((specs for name, specs in _SPECS.items() if name in self.kind), Specs(0))

    @property
    def peak_flops(self) -> float | None:
        return self.specs.tflops * 1e12 or None

    @property
    def has_cudnn_attention(self) -> bool:
        major = self.compute_capability.partition(".")[0]  # AMD's are names, such as gfx90a.
        return major.isdigit() and int(major) >= 8

    @property
    def default_precision(self) -> str:
        """bfloat16 is slower than float32 on CPUs, and on GPUs before Ampere."""
        return "bfloat16" if self.platform == "tpu" or self.has_cudnn_attention else "float32"


ASSUMED_MFU = 0.4  # Where a time is worked out before anything has run.


def chip_of(mesh: AnyMesh) -> Chip:
    if not isinstance(mesh, Mesh):
        return Chip.on_paper(mesh.abstract_device.platform, mesh.abstract_device.device_kind)
    device, memory = mesh.devices.flat[0], None
    # Only this process's own devices can be asked. Those that libtpu offers for compiling may not answer.
    with suppress(RuntimeError, IndexError):
        memory = (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
    if device.platform == "tpu" and not memory:
        return Chip.on_paper(device.platform, device.device_kind)
    return Chip(device.platform, device.device_kind, memory, getattr(device, "compute_capability", ""))
