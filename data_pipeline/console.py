"""Messages and progress bars. All go to standard error, which leaves standard output for results."""

import sys
import threading
from contextlib import suppress
from typing import Any

from tqdm import tqdm

muted = False  # On every host but one.
# tqdm's own lock starts a tracker process, whose warning would follow the last words of a job that is ended.
tqdm.set_lock(threading.RLock())


def say(message: str) -> None:
    if not muted:
        with suppress(OSError):  # A log on a full disk, or a closed terminal, must not end a run.
            tqdm.write(message, file=sys.stderr)


def progress_bar(label: str, **options: Any) -> tqdm:
    """A bar that is drawn on a terminal only, so that log files stay readable."""
    return tqdm(desc=label, disable=muted or None, dynamic_ncols=True, leave=False, **options)
