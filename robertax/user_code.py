"""A recipe or an objective is the user's own code, in which anything can go wrong."""

import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from data_pipeline.errors import UserError
from data_pipeline.storage.paths import PathLike


def run_file(path: Path) -> dict[str, Any]:
    """What it defines. As a script does, it finds the modules beside it."""
    sys.path.insert(0, folder := str(path.resolve().parent))
    try:
        with user_code(path):
            return runpy.run_path(str(path))
    finally:
        sys.path.remove(folder)


@contextmanager
def user_code(source: PathLike) -> Iterator[None]:
    """Names the last line of the file `source` that an error passed through."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if frame.filename == str(source)]
        reason = str(error).partition("\n")[0]
        raise UserError(f"{source}{''.join(lines[-1:])}: {type(error).__name__}: {reason}") from error
