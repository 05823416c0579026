"""Google Cloud Storage through gcsfs, with a deadline, and with no failure taken for an absent file."""

import asyncio
import errno
import os
import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import fsspec
from gcsfs.core import GCSFileSystem
from gcsfs.retry import is_retriable
from google.auth.exceptions import TransportError
from upath import UPath

from data_pipeline.errors import Unavailable, UserError, timeout
from data_pipeline.storage.files import needing_room

_RANGE_BYTES, _AT_ONCE = 2**25, 16
_NAME = re.compile(r"gs://[a-z0-9][a-z0-9._-]*(/.*)?")


class PatientFileSystem(GCSFileSystem):
    async def _call(self, method: str, path: str, *args: str, **options: Any) -> Any:
        """gcsfs backs off and retries for half a minute. This goes on until the deadline."""
        bucket, last = "gs://" + re.findall(r"\bb/([^/?]+)", path.format(*args) if args else path)[0], ""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout()):
                while True:
                    try:
                        return await super()._call(method, path, *args, **options)
                    except FileNotFoundError, FileExistsError:
                        raise
                    except Exception as error:  # Of any of five libraries.
                        last = " ".join(str(error).split())
                        if not is_retriable(error) and not isinstance(error, TimeoutError | TransportError):
                            raise OSError(errno.EIO, last, bucket) from error
                    await asyncio.sleep(1)
        raise Unavailable(f"{bucket} has failed or stalled for {timeout():g} s{last and f' ({last})'}")

    async def _isfile(self, path: str) -> bool:
        return await self._type_of(path) == "file"

    async def _isdir(self, path: str) -> bool:
        return await self._type_of(path) == "directory"

    async def _type_of(self, path: str) -> str | None:
        """fsspec answers False to both questions whatever goes wrong."""
        try:
            return (await self._info(path))["type"]
        except FileNotFoundError:
            return None


fsspec.register_implementation("gs", PatientFileSystem, clobber=True)


def bucket_path(name: str) -> Any:
    if not _NAME.fullmatch(name):
        raise UserError(f"{name} names no bucket: is a shell variable unset?")
    if "#" in name or "?generation=" in name:
        raise UserError(f"{name}: in a bucket, # marks an object's version, so choose a name without it")
    os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")  # It asks the metadata server where it runs.
    # Like Google's own clients, send no credentials to an emulator.
    token = "anon" if os.environ.get("STORAGE_EMULATOR_HOST") else None
    return UPath(name.rstrip("/"), token=token, use_listings_cache=False)


def listing(folder: Any, is_deep: bool = True) -> dict[str, dict[str, Any]]:
    """The objects in a folder, each with its `size`, `crc32c` and `generation`."""
    prefix, found = folder.path.rstrip("/") + "/", []
    with suppress(FileNotFoundError):
        found = (
            folder.fs.find(folder.path, detail=True).values() if is_deep else folder.fs.ls(folder.path, True)
        )
    return {
        details["name"].removeprefix(prefix): details
        for details in found
        # Some tools write an object for each folder.
        if details["type"] == "file"
        and details["name"].startswith(prefix)
        and not details["name"].endswith("/")
    }


def download(folder: Any, objects: Mapping[str, Mapping[str, Any]], target: Path) -> None:
    """Some of a `listing`, in ranges, many at a time."""

    def fetch(name: str, start: int) -> None:
        end, generation = min(start + _RANGE_BYTES, objects[name]["size"]), objects[name]["generation"]
        data = folder.fs.cat_file((folder / name).path, start, end, generation=generation)
        with (target / name).open("r+b") as file:
            file.seek(start)
            file.write(data)

    for name in objects:
        if not (target / name).resolve().is_relative_to(target.resolve()):
            raise UserError(f"{folder} holds an object whose name leads out of it: {name}")
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).touch()
    with needing_room(target, lambda: sum(details["size"] for details in objects.values())):
        _each(fetch, [(name, at) for name in objects for at in range(0, objects[name]["size"], _RANGE_BYTES)])


def upload(files: Mapping[Path, Any]) -> None:
    _each(lambda file, target: target.fs.put_file(str(file), target.path), files.items())


def copy(files: Mapping[Any, Any]) -> None:
    _each(lambda file, target: target.fs.cp_file(file.path, target.path), files.items())


def delete(files: Iterable[Any]) -> None:
    def remove(file: Any) -> None:
        with suppress(FileNotFoundError):  # A retry may follow a request that worked.
            file.fs.rm_file(file.path)

    _each(remove, zip(files))


def _each(function: Callable[..., object], jobs: Iterable[tuple]) -> None:
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        list(pool.map(lambda job: function(*job), jobs))
    finally:
        pool.shutdown(cancel_futures=True)
