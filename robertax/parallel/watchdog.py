"""Ends a command that cannot end by itself, and says which host failed, and in which phase.

A thread that waits in a collective cannot be interrupted, so this ends the whole process.
"""

import ctypes
import json
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import NoReturn

from data_pipeline.errors import timeout
from robertax.errors import CRASHED, UNAVAILABLE, Ending, Terminated, describe, ending_of
from robertax.parallel.hosts import Team, did_not_start, name_hosts

SLOW = 6  # The patience for a phase that has no steps. A bucket's own deadline comes first.
_STATUSES = "robertax/status"
_LOOK_SECONDS = 0.25
_HANDLER_SECONDS = 1.5  # For Python to handle SIGTERM.
_GRACE_BEATS = 20  # For hosts to fail together, before one that fails alone takes the others with it.
_SLOWEST_STEPS = 10  # A pause is not suspect until it is this many times the longest so far.


@dataclass
class Status:
    command: int = 0  # A script may run several.
    beats: int = 0
    phase: str = "starting"
    patience: float = math.inf  # How many timeouts the phase may go without a tick.
    ticks: int = 0
    compilations: int = 0  # Under way.
    ending: Ending | None = None
    verdict: Ending | None = None


status = Status()
_last_words: list[Callable[[Ending], object]] = []


def tick() -> None:
    status.ticks += 1


@contextmanager
def phase(name: str, patience: float = math.inf) -> Iterator[None]:
    """After a failure the name stays, for the message."""
    before = status.phase, status.patience
    status.phase, status.patience = name, patience
    tick()
    try:
        yield
    finally:
        status.patience = before[1]
    status.phase = before[0]
    tick()


@contextmanager
def before_exit(last_words: Callable[[Ending], object]) -> Iterator[None]:
    """What the watchdog does, in a thread of its own, if it ends the process meanwhile."""
    _last_words.append(last_words)
    try:
        yield
    finally:
        _last_words.remove(last_words)


def await_verdict() -> None:
    """Longer than the watchdog takes to find out what went wrong, and to end the process."""
    time.sleep(3 * timeout() + 60)


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _hold_abort(_: int) -> None:
    """Native code may abort because another host has failed."""
    status.ending = status.ending or (CRASHED, "aborted in native code")
    await_verdict()


class Watchdog:
    """Time is counted in its own looks, so that a laptop's sleep or a jump of the clock is no silence."""

    def __init__(self, is_terminated: Callable[[], bool], is_alone: bool):
        self._is_terminated, self._timeout = is_terminated, timeout()
        # Alone, a long step on a CPU or a breakpoint is likelier than a hang.
        self._watches_steps = not is_alone or "ROBERTAX_TIMEOUT" in os.environ
        self._team, self._statuses = Team(None, 0, 1), dict[int, Status]()
        self._closed, self._exchanging = (
            threading.Event(),
            threading.Thread(target=self._exchange, daemon=True),
        )
        self.error: BaseException | None = None
        vars(status).update(asdict(Status(status.command + 1)))
        threading.Thread(target=self._watch, daemon=True).start()

    def join(self, team: Team) -> None:
        self._team = team
        self._exchanging.start()
        ctypes.CDLL(None).signal(signal.SIGABRT, _hold_abort)

    def close(self) -> None:
        self._closed.set()
        if self._team.size > 1:
            self._exchanging.join(10)  # A call that is under way as Python exits aborts the process.
            ctypes.CDLL(None).signal(signal.SIGABRT, None)

    @property
    def _beat(self) -> float:
        """Each host reads every status, so the traffic goes as the square of their number."""
        return max(0.25, self._team.size / 64)

    def _exchange(self) -> None:
        """Apart from `_watch`, as a call to a frozen coordinator never returns."""
        client, key = self._team.client, f"{_STATUSES}/{self._team.host}"
        while True:
            status.beats += 1
            with suppress(RuntimeError):  # It shows as silence.
                client.key_value_set(key, json.dumps(asdict(status)), allow_overwrite=True)
                found = client.key_value_dir_get(_STATUSES)
                statuses = {int(name.rpartition("/")[2]): Status(**json.loads(text)) for name, text in found}
                self._statuses = {
                    host: own for host, own in statuses.items() if own.command >= status.command
                }
            if self._closed.wait(self._beat / 2):
                return

    def _watch(self) -> None:
        heard_at, beats, ticks = dict[int, float](), dict[int, int](), list[int]()
        now = moved_at = longest = failing = terminated = 0.0
        while not self._closed.wait(_LOOK_SECONDS):
            now, team, remote = now + _LOOK_SECONDS, self._team, self._statuses
            known = dict(sorted((remote | {team.host: status}).items()))
            for host in range(team.size if team.size > 1 else 0):
                if beats.get(host) != (count := remote[host].beats if host in remote else 0):
                    heard_at[host], beats[host] = now, count
            patience = max(math.inf if own.compilations else own.patience for own in known.values())
            if ticks != (ticks := [own.ticks for own in known.values()]) or patience == math.inf:
                longest, moved_at = max(longest, now - moved_at), now
            failures = [self._named(host, own.ending) for host, own in known.items() if own.ending]
            failure = min(failures, default=None)
            failing += _LOOK_SECONDS * bool(failure)
            terminated += _LOOK_SECONDS * self._is_terminated()

            if verdict := next((own.verdict for own in known.values() if own.verdict), None):
                self._exit(verdict)
            if terminated > _HANDLER_SECONDS:
                self._exit(self._named(team.host, ending_of(Terminated())))
            # A collective that fails because a host has died looks like a crash, until that host is missed.
            limit = (_GRACE_BEATS - 2) * self._beat if failure else self._timeout
            if silent := [host for host, last in heard_at.items() if now - last > limit]:
                explained = (ending for ending in failures if ending[0] != CRASHED)
                self._exit(min(explained, default=self._silence(silent, known)))
            if failure and failing > _GRACE_BEATS * self._beat:
                self._exit(failure)
            idle = min(heard_at.values(), default=now) - moved_at  # A silent host is to be named as that.
            if self._watches_steps and idle > max(patience * self._timeout, _SLOWEST_STEPS * longest):
                self._exit(self._standstill(known, idle))

    def _named(self, host: int, ending: Ending) -> Ending:
        return ending[0], f"host {host}: " * (self._team.size > 1) + ending[1]

    def _silence(self, silent: list[int], known: dict[int, Status]) -> Ending:
        cure = "repeat the command on every host"
        if self._team.host in silent:  # Its own beats do not come back.
            return UNAVAILABLE, f"host 0, the coordinator, stopped answering while {status.phase}: {cure}"
        if absent := [host for host in silent if host not in known]:
            return UNAVAILABLE, did_not_start(absent, self._team.size)
        return UNAVAILABLE, f"{name_hosts(silent)} stopped answering while {known[silent[0]].phase}: {cure}"

    def _standstill(self, known: dict[int, Status], seconds: float) -> Ending:
        fewest = min(known.values(), key=lambda own: own.ticks)
        behind = [host for host, own in known.items() if own.ticks == fewest.ticks]
        who = f", with {name_hosts(behind)} behind the others" if len(behind) < len(known) else ""
        return UNAVAILABLE, (
            f"stuck for {seconds:.0f} s while {fewest.phase}{who}: repeat the command, "
            "or raise ROBERTAX_TIMEOUT if it is only slow"
        )

    def _exit(self, ending: Ending) -> NoReturn:
        status.verdict = ending

        def finish() -> None:
            for last_words in _last_words[::-1]:
                with suppress(Exception):
                    last_words(ending)

        try:
            (finishing := threading.Thread(target=finish, daemon=True)).start()
            if self.error and ending[0] == CRASHED:
                traceback.print_exception(self.error)
            print(f"robertax: {describe(ending)}", file=sys.stderr, flush=True)
            if self._team.size > 1:
                time.sleep(3 * self._beat)  # For the others to hear of it.
            finishing.join(self._timeout)
        finally:
            os._exit(ending[0])
