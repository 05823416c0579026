"""Writes files and folders so that each is whole or plainly unfinished, whenever the job is killed."""

import base64
import errno
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import ModuleType

from filelock import FileLock

from data_pipeline.storage.paths import DRAFT, SCRATCH, cache_folder, in_bucket

SPARE = f"{SCRATCH}tmp"  # Beside a folder, while it is written or deleted.
_MARK = f"{DRAFT}/{SCRATCH}mark"


def names_in(folder: Path) -> list[str]:
    """Empty if there is no such folder. Any other failure is raised."""
    if in_bucket(folder) and not folder.exists():
        return []
    try:
        return sorted(child.name for child in folder.iterdir())
    except FileNotFoundError:
        return []


def folders_in(folder: Path) -> dict[str, set[str]]:
    """The names in each. A bucket lists them all at once."""
    if not in_bucket(folder):
        return {name: set(names_in(folder / name)) for name in names_in(folder) if (folder / name).is_dir()}
    found: dict[str, set[str]] = {}
    for name, *within in (file.split("/") for file in _files_in(folder)):
        if within:
            found.setdefault(name, set()).add(within[0])
    return found


def checksums(folder: Path, parts: tuple[str, ...]) -> dict[str, str]:
    """The CRC-32C of each file beneath those parts of a folder. A bucket lists it without a download."""
    if in_bucket(folder):
        found = _bucket().listing(folder)
        return {name: details["crc32c"] for name, details in found.items() if name.startswith(parts)}
    import google_crc32c

    sums = {}
    for name in filter(lambda name: name.startswith(parts), _files_in(folder)):
        with (folder / name).open("rb") as file:
            checksum = google_crc32c.Checksum()
            for block in iter(partial(file.read, 2**22), b""):
                checksum.update(block)
        sums[name] = base64.b64encode(checksum.digest()).decode()
    return sums


@contextmanager
def fetched(folder: Path, parts: tuple[str, ...]) -> Iterator[Path]:
    """The folder on a disk for a while, with at least the files whose names begin so."""
    if not in_bucket(folder):
        yield folder
        return
    objects = {name: found for name, found in _bucket().listing(folder).items() if name.startswith(parts)}
    copy = draft_for(Path("fetched"))
    with FileLock(copy.with_suffix(".lock")):
        try:
            _bucket().download(folder, objects, _emptied(copy))
            yield copy
        finally:
            _emptied(copy)


def write_bytes(path: Path, data: bytes) -> None:
    if in_bucket(path):
        _writable_bucket()
        path.fs.pipe_file(path.path, data)  # type: ignore[attr-defined]
        return
    with replacing(path) as draft:
        draft.write_bytes(data)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file on a disk to write, which takes the place of `path` only once it is whole."""
    draft = draft_for(path) if in_bucket(path) else path.with_name(SCRATCH + path.name)
    draft.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield draft
        _move({draft: path})
    except OSError as error:
        error.filename = error.filename or (str(path) if error.errno else None)  # A failed write names none.
        raise
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields a folder on a disk to fill, which becomes `folder` only once it is whole."""
    draft = _emptied(draft_for(folder.parent) if in_bucket(folder) else folder.with_name(SPARE))
    try:
        draft.mkdir(parents=True)
        yield draft
        if names_in(folder):
            raise FileExistsError(
                errno.EEXIST, "it is in the way, and robertax did not write it", str(folder)
            )
        if in_bucket(folder):
            with marked_unfinished(folder):
                move_into(draft, folder)
        else:
            for path in [*draft.rglob("*"), draft]:
                _sync(path)
            draft.rename(folder)
            _sync(folder.parent)
    finally:
        _emptied(draft)


def move_into(draft: Path, folder: Path) -> None:
    _move({draft / name: folder / name for name in _files_in(draft)})


@contextmanager
def marked_unfinished(folder: Path) -> Iterator[None]:
    """A bucket cannot rename a folder. The mark stays unless all goes well."""
    if in_bucket(folder):
        write_bytes(folder / _MARK, b"")
    yield
    if in_bucket(folder):
        remove_file(folder / _MARK)


def remove_file(path: Path) -> None:
    if in_bucket(path):
        _writable_bucket().delete([path])
    else:
        path.unlink(missing_ok=True)


def remove_folder(folder: Path) -> None:
    """What is left of it after a kill does not pass for whole."""
    if in_bucket(folder):
        with marked_unfinished(folder):
            _writable_bucket().delete(folder / name for name in _files_in(folder) if name != _MARK)
    else:
        _emptied(folder if folder.name == SPARE else folder.rename(_emptied(folder.with_name(SPARE))))


def rename_folder(folder: Path, name: str) -> None:
    if in_bucket(folder):
        _writable_bucket().copy({folder / file: folder.parent / name / file for file in _files_in(folder)})
        remove_folder(folder)
    else:
        folder.rename(folder.with_name(name))


def draft_for(path: Path) -> Path:
    """On this disk, for a path in a bucket. It is the same each time, so that kills leave no pile."""
    return cache_folder() / "drafts" / hashlib.sha256(str(path).encode()).hexdigest()[:24]


@contextmanager
def needing_room(path: Path, size: Callable[[], float]) -> Iterator[None]:
    """A full disk names no file, and does not say how much would do."""
    try:
        yield
    except Exception as error:  # TensorStore and safetensors give only the text of the system's error.
        full = [n for n in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) if os.strerror(n) in str(error)]
        if not full:
            raise
        place = cache_folder() if in_bucket(path) else path
        need = f"it needs about {max(size() / 1e6, 0.1):,.1f} MB. Make room, and repeat the command"
        raise OSError(full[0], f"{os.strerror(full[0])}: {need}", str(place)) from error


def _move(files: dict[Path, Path]) -> None:
    if any(map(in_bucket, files.values())):
        _writable_bucket().upload(files)
        return
    for file, target in files.items():
        _sync(file)
        target.parent.mkdir(parents=True, exist_ok=True)
        file.replace(target)


def _files_in(folder: Path) -> list[str]:
    if in_bucket(folder):
        return sorted(_bucket().listing(folder))
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


def _emptied(folder: Path) -> Path:
    with suppress(FileNotFoundError):
        shutil.rmtree(folder)
    return folder


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _bucket() -> ModuleType:
    from data_pipeline.storage import bucket  # Slow to import.

    return bucket


def _writable_bucket() -> ModuleType:
    from data_pipeline.storage.lease import require_leases

    require_leases()
    return _bucket()
