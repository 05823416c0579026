"""Writes arrays as safetensors, without a second copy of them in memory."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from robertax.models.parameters import Params


def save_weights(path: Path, weights: Params, metadata: dict[str, str]) -> None:
    """Others may read it as they may any new file. By itself, safetensors would keep it private."""
    path.touch()
    mode = path.stat().st_mode
    save_file({name: np.ascontiguousarray(value) for name, value in weights.items()}, path, metadata)
    with suppress(OSError):  # A mounted bucket or a FAT disk has no modes.
        path.chmod(mode)
