"""Runs a command, and watches its clock, its memory and its log."""

import re
import subprocess
import threading
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

STARTED = "-- the clock starts --"


class Watched(NamedTuple):
    seconds: float  # Up to the line that it was stopped at, or else to its end.
    stopping_seconds: float
    megabytes: float  # The peak of its and its workers' resident memory together.
    exit_code: int
    log: str


def watch(command: list[str], stop_at: str | None = None, **options) -> Watched:
    """It gets SIGTERM at the first line that matches `stop_at`. It may print STARTED to restart the clock."""
    lines, sizes, stopped, began = [], [0], None, time.perf_counter()
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options)

    def sample() -> None:
        while process.returncode is None:
            with suppress(psutil.NoSuchProcess):
                sizes.append(sum(each.memory_info().rss for each in [process, *process.children()]))
            time.sleep(0.03)

    threading.Thread(target=sample, daemon=True).start()
    for line in process.stderr:
        lines.append(line)
        if line.startswith(STARTED):
            began = time.perf_counter()
        if stop_at and not stopped and re.match(stop_at, line):
            stopped = time.perf_counter()
            process.terminate()
    code, ended = process.wait(), time.perf_counter()
    stopped = stopped or ended
    return Watched(stopped - began, ended - stopped, max(sizes) / 1e6, code, "".join(lines))
