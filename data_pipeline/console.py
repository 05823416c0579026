"""Messages and progress bars. All go to standard error, which leaves standard output for results."""

import sys
from typing import Any

from tqdm import tqdm


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def progress_bar(label: str, **options: Any) -> tqdm:
    """A bar that is drawn on a terminal only, so that log files stay readable."""
    return tqdm(desc=label, disable=None, dynamic_ncols=True, leave=False, **options)
