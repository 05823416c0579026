"""The folders that robertax writes. Each has a manifest, and is either whole or plainly unfinished."""

import hashlib
import json
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from data_pipeline.console import say
from data_pipeline.entries import ENTRIES, require_entries
from data_pipeline.errors import UserError
from data_pipeline.storage.files import draft_for, marked_unfinished, move_into, names_in, write_bytes
from data_pipeline.storage.locks import LOCK, lock
from data_pipeline.storage.paths import DRAFT, SCRATCH, cache_folder, in_bucket

MANIFEST = "robertax.json"
# Every version that was ever released must still open: see docs/formats.md before changing one.
FORMAT_VERSIONS = {"run": 7, "lifelong": 6} | dict.fromkeys(
    (
        "store",
        "domain",
        "tokenizer",
        "export",
        "index",
        "copy",
        "check",
        "finetune",
        "suite",
        "sweep",
        "report",
    ),
    1,
)

# A draft that holds this file, with the same `request` in it, is one to go on from.
PROGRESS = f"{SCRATCH}progress"

type Json = dict[str, Any]


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def digest_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def read_json(path: Path) -> Json:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} does not hold a JSON object")
    return value


def write_json(path: Path, value: Json) -> None:
    write_bytes(path, json.dumps(value, indent=2).encode())


def read_manifest(folder: Path) -> Json:
    """The folder's manifest: empty where robertax did not write the folder, or has not finished."""
    if not (folder / MANIFEST).is_file():
        return {}
    manifest = read_json(folder / MANIFEST)
    if manifest.get("format_version") not in range(1, FORMAT_VERSIONS.get(manifest.get("kind", ""), 0) + 1):
        raise UserError(f"{folder / MANIFEST} has a format that this release does not know: upgrade robertax")
    require_entries(folder / MANIFEST, manifest, ENTRIES.get(manifest["kind"], {}))
    return manifest


def write_manifest(folder: Path, kind: str, **entries: Any) -> None:
    write_json(folder / MANIFEST, {"kind": kind, **entries, "format_version": FORMAT_VERSIONS[kind]})


def require_unused(folder: Path) -> None:
    if _is_used(folder):
        raise _taken(folder)


def _is_used(folder: Path) -> bool:
    return folder.is_file() or any(not name.startswith(SCRATCH) for name in names_in(folder))


def _taken(folder: Path) -> UserError:
    return UserError(f"{folder} already holds something else: choose a new or empty folder")


def build_once(
    out: Path | None, kind: str, request: Json, write: Callable[[Path], Json], cache: Path | None = None
) -> tuple[Path, Json]:
    """Have `write` fill `out`, or a folder in the cache, unless the same request already has.

    Returns the folder and what `write` returned. Of several hosts that ask, one writes and the others wait.
    """
    folder = out or (cache or cache_folder()) / kind / fingerprint([FORMAT_VERSIONS[kind], request])
    if not (manifest := read_manifest(folder)):
        # Another host may be at work. Its draft outlasts the writing of its manifest, so look in this order.
        if _is_used(folder) and not (folder / DRAFT).exists() and not read_manifest(folder):
            raise _taken(folder)
        is_new, release = not folder.exists(), lock(folder, wait=True)
        try:
            manifest = read_manifest(folder) or _build(folder, kind, request, write)
        finally:
            if not in_bucket(folder):  # While it is still ours, and not the next writer's.
                (folder / LOCK).unlink(missing_ok=True)
            release()
            if is_new and not manifest and not in_bucket(folder):
                with suppress(OSError):
                    folder.rmdir()
    if manifest["kind"] != kind:
        raise _taken(folder)
    if manifest["request"] != request:
        raise UserError(f"{folder} already holds a different {kind}: choose another folder, or delete it")
    for name, size in manifest.get("files", {}).items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            raise UserError(f"{folder / name} is missing or changed: delete {folder} to make it again")
    return folder, manifest["result"]


def on_disk(folder: Path, patterns: Sequence[str]) -> Path:
    """The folder or, if it is in a bucket, a copy of some of its files that the cache keeps."""
    if not in_bucket(folder):
        return folder
    from data_pipeline.storage.bucket import download, listing

    wanted = {
        name: found
        for name, found in listing(folder, is_deep=False).items()
        if any(fnmatch(name, pattern) for pattern in patterns)
    }

    def write(draft: Path) -> Json:
        if (size := sum(found["size"] for found in wanted.values())) > 10**8:
            say(f"Copying {size / 1e6:,.0f} MB of {folder} into {draft.parent}")
        download(folder, wanted, draft)
        return {}

    contents = {name: [found["size"], found["crc32c"]] for name, found in wanted.items()}
    return build_once(None, "copy", contents, write)[0]


def request_of(folder: Path) -> Json | None:
    """What it was made from or, if there is a draft to go on from, is being made from."""
    progress = _draft_of(folder) / PROGRESS
    return (read_manifest(folder) or (read_json(progress) if progress.exists() else {})).get("request")


def _draft_of(folder: Path) -> Path:
    return draft_for(folder) if in_bucket(folder) else folder / DRAFT


def _build(folder: Path, kind: str, request: Json, write: Callable[[Path], Json]) -> Json:
    draft = _draft_of(folder)
    if request_of(folder) != request:
        shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True, exist_ok=True)
    try:
        result = write(draft)
    except BaseException as error:
        if isinstance(error, OSError) and error.errno and not error.filename:
            error.filename = str(folder)
        if isinstance(error, UserError) or not (draft / PROGRESS).exists():
            shutil.rmtree(draft)
        raise
    for file in draft.glob(f"{SCRATCH}*"):
        file.unlink()
    sizes = {file.name: file.stat().st_size for file in sorted(draft.iterdir())}
    with marked_unfinished(folder):
        move_into(draft, folder)
        write_manifest(folder, kind, request=request, result=result, files=sizes)
    shutil.rmtree(draft)
    return {"kind": kind, "request": request, "result": result, "files": sizes}
