"""A run's folder of checkpoints: which there are, which are whole, and which may go."""

import re
import stat
from collections.abc import Collection
from itertools import count
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.folders import Json, read_json
from data_pipeline.storage.files import SPARE, checksums, folders_in, names_in, remove_folder, rename_folder
from data_pipeline.storage.paths import DRAFT, in_bucket

ARRAYS, PROGRESS = ("params", "optimizer"), "progress/metadata"
_OURS = {*ARRAYS, "progress", "_CHECKPOINT_METADATA", "commit_success.txt", DRAFT}
_STEP = re.compile("0|[1-9][0-9]*")
# The second is from before format 5.
_DRAFTS = re.compile(rf"{re.escape(SPARE)}|\d+\.orbax-checkpoint-tmp.*")


class Shelf:
    """For one host to use."""

    def __init__(self, run: Path):
        self.path = run / "checkpoints"

    def folder(self, step: int) -> Path:
        return self.path / str(step)

    def steps(self) -> list[int]:
        """Oldest first. They may be damaged, but none is a save that was cut short, or a stray folder."""
        found = {int(name): names for name, names in folders_in(self.path).items() if _STEP.fullmatch(name)}
        return sorted(
            step for step, names in found.items() if DRAFT not in names and (names & _OURS or not names)
        )

    def progress(self, step: int) -> Json:
        return read_json(self.folder(step) / PROGRESS)

    def examine(self, step: int, parts: tuple[str, ...] = ARRAYS) -> tuple[Json, str | None]:
        """Its progress and its fault. Before format 5, with no checksums, only reading shows damage."""
        try:
            progress = self.progress(step)
        except FileNotFoundError, UserError:
            return {}, f"{PROGRESS} is missing or damaged"
        if progress.get("step") != step:
            return progress, f"it holds step {progress.get('step')}"
        expected = {
            name: crc for name, crc in progress.get("checksums", {}).items() if name.startswith(parts)
        }
        try:
            found = checksums(self.folder(step), parts) if expected else {}
        except FileNotFoundError:  # The job has pruned it just now.
            found = {}
        changed = (name for name, crc in expected.items() if found.get(name) != crc)
        faults = (f"{name} is {'changed' if name in found else 'missing'}" for name in changed)
        return progress, next(faults, None)

    def prune(self, keep: Collection[int | None]) -> None:
        """Also clears what kills have left. One that the user has added to or made read-only stays."""
        for name, names in folders_in(self.path).items():
            is_old = _STEP.fullmatch(name) and int(name) not in keep and names <= _OURS
            folder = self.path / name
            is_kept = not in_bucket(folder) and (
                folder.is_symlink() or not folder.stat().st_mode & stat.S_IWUSR
            )
            if (is_old or _DRAFTS.fullmatch(name)) and not is_kept:
                remove_folder(folder)

    def set_aside(self, after: int, reason: str) -> list[str]:
        """Frees the numbers of the later checkpoints, without deleting them. Returns their new names."""
        moved, taken = [], names_in(self.path)
        for step in self.steps()[::-1]:
            if step > after:
                names = (f"{step}.{reason}" + f"-{number}" * (number > 1) for number in count(1))
                moved.append(next(name for name in names if name not in taken))
                rename_folder(self.folder(step), moved[-1])
        return moved
