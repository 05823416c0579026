"""Each parameter's record, from which its first value, sharding, decay and Hugging Face layout follow."""

import zlib
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np
from flax import nnx

INIT_SCALE = 0.02

Kind = Literal["matrix", "table", "bias", "scale"]


@dataclass(frozen=True)
class Record:
    kind: Kind
    axes: tuple[str, ...]  # vocab, position, segment, width, heads (all heads, end to end) or mlp
    shape: tuple[int, ...]
    summed_axis: int | None = None  # The axis that the parameter's product sums over.
    zero_row: int | None = None  # Padding's row of a table starts at zero.


Records = dict[str, Record]
# Flat, by dotted name: "layers.0.attention.query.weight".
Params = dict[str, Any]
Axis = tuple[str, int]


def parameter(kind: Kind, *axes: Axis, **details: int) -> Any:
    """Declare a parameter. It has no value until the model is bound to some."""
    names, shape = zip(*axes, strict=True)
    return nnx.Param(jax.ShapeDtypeStruct(shape, np.float32), record=Record(kind, names, shape, **details))


def initial_params(records: Records, seed: int) -> Params:
    """Drawn by NumPy, so that they are the same on every mesh and version of JAX."""
    return {
        name: _initial_value(record, [seed, zlib.crc32(name.encode())]) for name, record in records.items()
    }


def _initial_value(record: Record, seed: list[int]) -> np.ndarray:
    if record.kind in ("bias", "scale"):
        return np.full(record.shape, record.kind == "scale", np.float32)
    value = INIT_SCALE * np.random.default_rng(seed).standard_normal(record.shape, np.float32)
    if record.zero_row is not None:
        value[record.zero_row] = 0
    return value
