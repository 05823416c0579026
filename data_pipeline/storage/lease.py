"""A lock in a bucket: an object that its holder keeps rewriting, and that others may take once it stops."""

import json
import threading
import time
import uuid
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from gcsfs.retry import GenerationMismatchError

from data_pipeline.errors import Unavailable, UserError, timeout

_LONGEST_SECONDS, _RENEWALS = 60, 6
_held: list[Lease] = []


class Lease:
    def __init__(self, file: Any, holder: str):
        self._file, self._seconds = file, min(_LONGEST_SECONDS, timeout())
        self._record = {"holder": holder, "seconds": self._seconds, "id": uuid.uuid4().hex}
        self._generation, self._renewed = 0, 0.0
        self._renewing, self._released = threading.Lock(), threading.Event()

    def acquire(self) -> str | None:
        """None once it is ours, or else who holds it, as soon as they show that they are alive."""
        first = None
        while True:
            record, generation, is_live = read_lease(self._file)
            if not is_live and self._write(generation):
                _held.append(self)
                threading.Thread(target=self._keep, daemon=True).start()
                return None
            if is_live and (first := first or generation) != generation:
                return record["holder"]
            time.sleep(self._seconds / _RENEWALS / 4)

    def renew(self) -> None:
        with self._renewing:
            is_due = time.time() - self._renewed >= self._seconds / _RENEWALS
            if is_due and not self._released.is_set() and not self._write(self._generation):
                raise UserError(f"another job took over {self._file.parent} while this one was silent")

    def release(self) -> None:
        with suppress(ValueError):
            _held.remove(self)
        with suppress(OSError, Unavailable), self._renewing:  # It lapses in any case.
            self._released.set()
            bucket, name, _ = self._file.fs.split_path(self._file.path)
            self._file.fs.call("DELETE", "b/{}/o/{}", bucket, name, ifGenerationMatch=str(self._generation))

    def _keep(self) -> None:
        while not self._released.wait(self._seconds / _RENEWALS / 2):
            with suppress(OSError, Unavailable, UserError):  # The next write will say so.
                self.renew()

    def _write(self, generation: int) -> bool:
        """Only over that generation, where 0 means that there is no object."""
        began, data = time.time(), json.dumps(self._record).encode()
        try:
            written = self._file.fs.pipe_file(self._file.path, data, if_generation_match=generation)
            self._generation, self._renewed = int(written["generation"]), began
        except FileNotFoundError:
            raise UserError(f"{self._file.parent}: there is no such bucket") from None
        except FileExistsError, GenerationMismatchError:
            record, generation, _ = read_lease(self._file)
            # A request that worked, but whose answer was lost, collides with its own retry.
            return record == self._record and self._write(generation)
        return True


def read_lease(file: Any) -> tuple[dict[str, Any], int, bool]:
    """Its record, its generation, and whether it still holds, by the server's clock alone."""
    try:
        headers, content = file.fs.call("GET", file.fs.url(file.path))
    except FileNotFoundError:
        return {}, 0, False
    record = json.loads(content or "{}")  # The lock of a run that was copied from a disk is empty.
    age = parsedate_to_datetime(headers["Date"]) - parsedate_to_datetime(headers["Last-Modified"])
    return record, int(headers["X-Goog-Generation"]), age.total_seconds() <= record.get("seconds", -1)


def require_leases() -> None:
    """Before a write. A job that froze may have lost its folder to another."""
    for lease in _held.copy():
        lease.renew()
