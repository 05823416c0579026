"""Each parameter's record, from which its first value, sharding, decay, growth and hub layout follow."""

import zlib
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np
from flax import nnx

INIT_SCALE = 0.02

type Kind = Literal["matrix", "table", "bias", "scale"]
# What a layer's copy must change to do nothing: the last product of each residual branch and, in a
# post-LN layer, the norm between the branches and the one after them.
type Role = Literal["branch end", "inner norm", "outer norm"]


@dataclass(frozen=True)
class Record:
    kind: Kind
    axes: tuple[str, ...]  # vocab, position, segment, width, heads (all heads, end to end), mlp or label
    shape: tuple[int, ...]
    summed_axis: int | None = None  # The axis that the parameter's product sums over.
    zero_row: int | None = None  # Padding's row of a table starts at zero.
    role: Role | None = None
    spread: float = INIT_SCALE  # Of the first values of a matrix or table.

    @property
    def neutral(self) -> float:
        return 1.0 if self.kind == "scale" else 0.0


type Records = dict[str, Record]
# Flat, by dotted name: "layers.0.query.weight".
type Params = dict[str, Any]
type Axis = tuple[str, int]


def parameter(kind: Kind, *axes: Axis, **details: Any) -> Any:
    """Declare a parameter. It has no value until the model is bound to some."""
    names, shape = zip(*axes, strict=True)
    return nnx.Param(jax.ShapeDtypeStruct(shape, np.float32), record=Record(kind, names, shape, **details))


def layer_of(name: str) -> int | None:
    part, number = name.split(".")[:2]
    return int(number) if part == "layers" else None


def in_layer(name: str, number: int) -> str:
    """The name of the same parameter in another layer."""
    return f"layers.{number}.{name.split('.', 2)[2]}"


def initial_params(records: Records, seed: int) -> Params:
    """Drawn by NumPy, so that they are the same on every mesh and version of JAX."""
    return {
        name: _initial_value(record, [seed, zlib.crc32(name.encode())]) for name, record in records.items()
    }


def _initial_value(record: Record, seed: list[int]) -> np.ndarray:
    if record.kind in ("bias", "scale"):
        return np.full(record.shape, record.neutral, np.float32)
    value = record.spread * np.random.default_rng(seed).standard_normal(record.shape, np.float32)
    if record.zero_row is not None:
        value[record.zero_row] = 0
    return value
