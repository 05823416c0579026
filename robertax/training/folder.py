"""A folder that a command fills over time. One job writes to it, and of that job one host."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Literal

from data_pipeline.errors import UserError
from data_pipeline.folders import Json, read_manifest, require_unused, write_manifest
from data_pipeline.storage.files import remove_file, write_bytes
from data_pipeline.storage.locks import InUse, lock
from data_pipeline.storage.paths import SCRATCH, in_bucket, require_writable
from robertax.parallel.hosts import gather, host_count, name_hosts, on_leader
from robertax.parallel.watchdog import before_exit


class Folder:
    kind: str

    def __init__(self, path: Path):
        self.path, self._is_locked = path, False
        self.read_again()

    def read_again(self) -> None:
        self._manifest: Json = on_leader(self._read)

    @property
    def result(self) -> Json | None:
        return self._manifest.get("result")

    @cached_property
    def shared_cache(self) -> Path | None:
        """For prepared text that other hosts need, or that must outlive a preempted machine."""
        self._require_shared()
        cache = self.path / f"{SCRATCH}prepared"
        return cache if host_count() > 1 or in_bucket(cache) or cache.exists() else None

    @contextmanager
    def locked(self, if_held: Literal["refuse", "wait", "pass"] = "refuse") -> Iterator[bool]:
        """Yields whether it is ours. It may be locked again inside."""
        with ExitStack() as stack:

            def take() -> Json | None:
                try:
                    stack.callback(release := lock(self.path, wait=if_held == "wait"))
                except InUse:
                    if if_held == "pass":
                        return None
                    raise
                stack.enter_context(before_exit(lambda _: release()))
                return self._read()

            if not self._is_locked and (manifest := on_leader(take)) is not None:
                self._manifest, self._is_locked = manifest, True
                stack.callback(setattr, self, "_is_locked", False)
                self._require_shared()
            yield self._is_locked

    def require_writable(self) -> None:
        """For a command that has slow work to do before it takes the lock."""
        on_leader(lambda: require_writable(self.path))

    def finish(self, result: Json) -> None:
        self._record(result=result)

    def _read(self) -> Json:
        if (manifest := read_manifest(self.path)).get("kind") != self.kind:
            try:
                require_unused(self.path)
            except UserError:  # Another job of a sweep may have begun it just now.
                if (manifest := read_manifest(self.path)).get("kind") != self.kind:
                    raise
        return manifest

    def _record(self, **entries: object) -> None:
        self._manifest |= {"kind": self.kind, **entries}
        on_leader(lambda: write_manifest(self.path, **self._manifest))

    def _require_shared(self) -> None:
        if host_count() == 1 or in_bucket(self.path):
            return

        def leave_probe() -> str:
            write_bytes(probe := self.path / f"{SCRATCH}probe-{uuid.uuid4().hex}", b"")
            return probe.name

        probe = self.path / on_leader(leave_probe)
        seen = gather(probe.exists())
        on_leader(lambda: remove_file(probe))
        if blind := [host for host, has_seen in enumerate(seen) if not has_seen]:
            raise UserError(
                f"{name_hosts(blind)} cannot see {self.path}: --out must be in a gs:// bucket, "
                "or on a disk that all hosts share"
            )
