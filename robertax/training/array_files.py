"""A flat dict of arrays in a folder, through Orbax. That is slow to import, so this is imported late."""

from collections.abc import Iterable
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

_FILE_BYTES = 2**26  # Several files are uploaded at once.


def write_arrays(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    with _checkpointer() as writer:
        writer.save(folder.resolve(), ocp.args.PyTreeSave(arrays, ocdbt_target_data_file_size=_FILE_BYTES))
    (folder / "commit_success.txt").write_bytes(b"")  # Orbax puts this host's path in it.


def read_arrays(folder: Path, names: Iterable[str]) -> dict[str, np.ndarray]:
    as_numpy = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
    with _checkpointer() as reader:
        return reader.restore(folder.resolve(), ocp.args.PyTreeRestore(restore_args=as_numpy))


def _checkpointer() -> ocp.Checkpointer:
    """One that waits for no other host. Weights hardly compress."""
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
