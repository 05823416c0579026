"""Turns what a user types into a path."""

import os
from pathlib import Path

import platformdirs

from data_pipeline.errors import UserError

# Locks and drafts. What a killed job leaves under this prefix does not make a folder someone else's.
SCRATCH = ".robertax-"
# A folder that holds this is being filled or emptied.
DRAFT = f"{SCRATCH}unfinished"

type PathLike = str | os.PathLike[str]


def in_bucket(name: PathLike) -> bool:
    return str(name).startswith("gs://")


def as_path(name: PathLike) -> Path:
    """One in a bucket can be listed, read and written like any other, but has no file behind it."""
    if not in_bucket(name):
        return local_path(name)
    from data_pipeline.storage.bucket import bucket_path  # Slow to import.

    return bucket_path(str(name))


def local_path(name: PathLike) -> Path:
    if "://" in str(name):
        cure = (
            "this must be on a disk" if in_bucket(name) else "the only buckets are gs://; copy or mount this"
        )
        raise UserError(f"{name}: {cure}")
    if not str(name):
        raise UserError("a path is empty: is a shell variable unset?")
    return Path(name).expanduser()


def require_writable(folder: Path) -> None:
    """Or the nearest above it, if it is still to be made."""
    if in_bucket(folder):
        return
    nearest = next((place for place in (folder, *folder.parents) if place.exists()), folder)
    if nearest.is_dir() and not os.access(nearest, os.W_OK):
        is_cache = folder.is_relative_to(cache_folder())
        cure = (
            "set ROBERTAX_CACHE to a folder that you can write"
            if is_cache
            else "make it writable, or choose another --out"
        )
        raise UserError(f"{nearest} is read-only: {cure}")


def cache_folder() -> Path:
    return local_path(os.environ.get("ROBERTAX_CACHE") or platformdirs.user_cache_dir("robertax"))
