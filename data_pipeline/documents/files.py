"""Finds a corpus's files, on a disk or in a bucket, and opens them whatever they are compressed with."""

import bz2
import glob
import gzip
import lzma
import re
import zlib
from collections.abc import Iterator
from compression import zstd
from pathlib import Path
from typing import IO, Any

from data_pipeline.console import say
from data_pipeline.documents import tfds
from data_pipeline.errors import UserError
from data_pipeline.folders import MANIFEST, read_manifest
from data_pipeline.storage.paths import PathLike, as_path, in_bucket

# The largest window, as in archives that were made with `zstd --long`.
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
_COMPRESSIONS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": lambda raw: _without_trailer(bz2.BZ2File(raw)),
    rb"\xfd7zXZ": lambda raw: _without_trailer(lzma.LZMAFile(raw)),  # noqa: SIM115
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda raw: zstd.open(raw, options=_ZSTD_OPTIONS),
}
_COMPRESSED_SUFFIX = re.compile(r"\.(gz|bz2|xz|zstd?)$")
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_SMALLEST_ARCHIVE_BYTES = 10
# gzip and bzip2 report damage as an OSError.
DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)
_UNREAD_SUFFIXES = {".arrow", ".html", ".xml", ".pdf", ".docx", ".xlsx", ".zip", ".tar", ".tgz", ".7z"}


def find_files(name: PathLike) -> list[Path]:
    if str(name).startswith(tfds.PREFIX):
        return [as_path(shard) for shard in tfds.shards_by_name(str(name))]
    files = [file for match in matches(name) for file in _files_under(match)]
    if not files:
        raise UserError(f"{name}: the corpus is empty, there are no files in it")
    return files


def matches(name: PathLike) -> list[Path]:
    """What a path or a glob names."""
    path = as_path(name)
    if path.exists():
        return [path]
    if in_bucket(name):
        bucket, _, pattern = str(name).removeprefix("gs://").partition("/")
        found = list(as_path(f"gs://{bucket}/").glob(pattern)) if glob.has_magic(pattern) else []
    else:
        found = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    if not found:
        raise UserError(f"{name}: no such file or folder")
    return sorted(found)


def suffix_of(path: Path) -> str:
    """That of what the file holds."""
    return Path(_COMPRESSED_SUFFIX.sub("", path.name.lower())).suffix


def decompressed(path: Path, raw: IO[bytes]) -> IO[bytes]:
    """By its first bytes, as names are often wrong."""
    signature = raw.read(len(_LFS_POINTER))
    raw.seek(0)
    if len(signature) < _SMALLEST_ARCHIVE_BYTES and _COMPRESSED_SUFFIX.search(path.name.lower()):
        raise UserError(f"{path}: the archive is cut off; fetch it again")
    if signature.startswith(b"PK\x03\x04"):
        raise UserError(f"{path}: cannot read a zip file or a workbook; unpack it, or save it as CSV")
    if signature == _LFS_POINTER:
        raise UserError(f"{path} is only a Git LFS pointer; fetch its content with `git lfs pull`")
    return next((unpack(raw) for start, unpack in _COMPRESSIONS.items() if re.match(start, signature)), raw)


def _without_trailer(file: Any) -> IO[bytes]:
    """Python takes a later stream that begins badly for a harmless trailer, and silently stops there."""
    file._buffer.raw._trailing_error = ()
    return file


def _files_under(path: Path) -> Iterator[Path]:
    if path.is_dir():
        if manifest := read_manifest(path):
            raise UserError(f"{path} is a robertax {manifest['kind']}, not text")
        if tfds.is_dataset(path):
            yield from (path / name for name in tfds.shard_names(path))
            return
        for child in sorted(path.iterdir()):
            # A run may well lie inside its corpus, as with --data . --out run.
            if child.is_dir() and (child / MANIFEST).is_file():
                say(f"Passing over {child}, which robertax wrote")
            elif not child.name.startswith(".") and child != path:
                yield from _files_under(child)
    elif not path.is_file():
        raise UserError(f"{path} is not a regular file: a corpus is read more than once")
    elif suffix_of(path) in _UNREAD_SUFFIXES:
        raise UserError(
            f"{path}: cannot read {suffix_of(path)} files; convert it to plain text or JSON Lines"
        )
    else:
        yield path
