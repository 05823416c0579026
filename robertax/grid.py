"""Reads `--grid`, for `sweep` and `finetune`."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.folders import Json
from robertax.recipes import Overrides, as_names, checked

MAX_RUNS = 1000
type Grid = Mapping[str, Any] | Sequence[str] | str
type Axes = dict[str, list[Any]]


def read_grid(grid: Grid | None, overrides: Overrides) -> Axes:
    """`grid` maps settings to their values, or is like ["optimizer.learning_rate=1e-5,2e-5"]."""
    if not isinstance(grid, Mapping):
        words = [(key.strip(), text) for key, _, text in (word.partition("=") for word in as_names(grid))]
        if len(grid := dict(words)) < len(words):
            raise UserError("--grid names a setting twice: give all its values at once, with commas between")
    axes = {}
    for key, given in grid.items():
        if isinstance(given, str):
            given = [word.strip() for word in given.strip("[] ").split(",") if word.strip()]
        values = given if isinstance(given, Sequence | np.ndarray) else [given]
        axes[key] = list(dict.fromkeys(checked(key, value) for value in values))
        if not axes[key]:
            raise UserError(f"--grid {key} has no values: write {key}=A,B,C without spaces")
        if key in overrides:
            raise UserError(f"{key} is given both in --grid and beside it: leave one out")
    if (count := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise UserError(f"--grid comes to {count:,} runs, and the most is {MAX_RUNS:,}")
    return axes


def points_of(axes: Axes) -> list[Json]:
    """The last axis changes fastest."""
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def name_of(point: Json) -> str:
    """For its folder."""
    parts = (f"{key.rpartition('.')[2]}-{value}" for key, value in point.items())
    return re.sub(r"[^\w.+-]+", "-", "_".join(parts), flags=re.ASCII)[:240]
