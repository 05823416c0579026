"""Makes a job the only writer of a folder. A dead job's lock clears by itself."""

import fcntl
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import filelock

from data_pipeline.console import say
from data_pipeline.errors import UserError
from data_pipeline.storage.paths import SCRATCH, in_bucket, require_writable

LOCK, _HOLDER = f"{SCRATCH}lock", f"{SCRATCH}holder"
_UNKNOWN = "another job"


class InUse(UserError):
    """Another job holds the folder."""


def lock(folder: Path, wait: bool = False) -> Callable[[], None]:
    """Returns what releases it."""
    require_writable(folder)
    me = f"process {os.getpid()} on {socket.gethostname()}, since {now()}"
    acquire, release = (_lease if in_bucket(folder) else _file_lock)(folder, me)
    if holder := acquire():
        if not wait:
            raise InUse(f"{folder} is in use by {holder}: stop that job, or choose another --out")
        say(f"Waiting for {folder}, which is in use by {holder}")
        while acquire():
            time.sleep(0.1)
    return release


def holder_of(folder: Path) -> str | None:
    """Changes no file."""
    if in_bucket(folder):
        from data_pipeline.storage.lease import read_lease

        record, _, is_live = read_lease(folder / LOCK)
        return record["holder"] if is_live else None
    with suppress(OSError), (folder / LOCK).open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return (folder / _HOLDER).read_text()
    return None


def now() -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime())


type _Lock = tuple[Callable[[], str | None], Callable[[], None]]


def _lease(folder: Path, me: str) -> _Lock:
    from data_pipeline.storage.lease import Lease

    lease = Lease(folder / LOCK, me)
    return lease.acquire, lease.release


def _file_lock(folder: Path, me: str) -> _Lock:
    held = filelock.FileLock(folder / LOCK, thread_local=False)

    def acquire() -> str | None:
        try:
            held.acquire(timeout=0.2)  # `holder_of` may have it for a moment.
        except filelock.Timeout:
            return holder_of(folder) or _UNKNOWN
        with suppress(OSError):  # A full disk is for the job to report.
            (folder / _HOLDER).write_text(me)
        return None

    def release() -> None:
        if held.is_locked:
            (folder / _HOLDER).unlink(missing_ok=True)
            held.release()

    return acquire, release
