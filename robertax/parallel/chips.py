"""What is known of the chips in a mesh."""

from dataclasses import dataclass

from jax.sharding import Mesh

from robertax.parallel.mesh import AnyMesh

# Dense bfloat16 TFLOP/s of one device, by a part of JAX's `device_kind`. The first match counts.
_PEAK_TFLOPS = {
    "TPU v4 lite": 137,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5e": 197,
    "TPU v5": 459,
    "TPU v6": 920,
    "NVIDIA A100": 312,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H100": 989,
    "NVIDIA H200 NVL": 835,
    "NVIDIA H200": 989,
}


@dataclass(frozen=True)
class Chip:
    platform: str  # cpu, gpu or tpu
    kind: str
    memory_bytes: int | None = None  # What JAX may use. None on a CPU.
    compute_capability: str = ""

    @property
    def peak_flops(self) -> float | None:
        return next((tflops * 1e12 for name, tflops in _PEAK_TFLOPS.items() if name in self.kind), None)

    @property
    def has_cudnn_attention(self) -> bool:
        major = self.compute_capability.partition(".")[0]  # AMD's are names, such as gfx90a.
        return major.isdigit() and int(major) >= 8

    @property
    def default_precision(self) -> str:
        """bfloat16 is slower than float32 on CPUs, and on GPUs before Ampere."""
        return "bfloat16" if self.platform == "tpu" or self.has_cudnn_attention else "float32"


def chip_of(mesh: AnyMesh) -> Chip:
    if not isinstance(mesh, Mesh):
        return Chip(mesh.abstract_device.platform, mesh.abstract_device.device_kind)
    device = mesh.devices.flat[0]
    memory = (device.memory_stats() or {}).get("bytes_limit")
    return Chip(device.platform, device.device_kind, memory, getattr(device, "compute_capability", ""))
