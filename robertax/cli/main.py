"""Runs a command, prints its result, and turns errors into one line and an exit code."""

import json
import logging
import os
import sys

import robertax
from data_pipeline import console
from robertax.cli.parser import parse
from robertax.cli.printing import readable
from robertax.errors import CRASHED, describe, ending_of
from robertax.parallel.signals import terminating

# These must work beside a run that holds the chips, and on one worker of a pod.
_WITHOUT_CHIPS = ("export", "inspect", "plan", "report")


def main(words: list[str] | None = None) -> int:
    _silence_logged_tracebacks()
    try:
        with terminating():
            arguments = parse(sys.argv[1:] if words is None else words)
            command, as_json = arguments.pop("command"), arguments.pop("json", False)
            if overrides := arguments.get("overrides"):
                _check(overrides)
            if command in _WITHOUT_CHIPS:
                os.environ["JAX_PLATFORMS"] = "cpu"
            result = getattr(robertax, command)(**arguments)
        if not console.muted:
            _print(json.dumps(result) if as_json else readable(result, arguments.get("texts", [])))
    except (Exception, KeyboardInterrupt) as error:
        if (ending := ending_of(error))[0] == CRASHED:
            raise
        print(f"robertax: {describe(ending)}", file=sys.stderr)
        return ending[0]
    return 0


def _check(overrides: dict[str, str]) -> None:
    """So that a mistake does not wait for JAX to be imported."""
    from robertax.recipes import checked  # Nor --help for this.

    for name, text in overrides.items():
        checked(name, text)


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits.
        if not isinstance(error, BrokenPipeError):  # A reader such as `head` has had enough.
            raise OSError(error.errno, error.strerror, "standard output") from None


def _silence_logged_tracebacks() -> None:
    """Orbax and gcsfs raise each failure, but also log it.

    Orbax closes its event loop at the first array that fails. asyncio then logs the others that have failed,
    and those still under way die on the closed loop.
    """
    for name in ("absl", "asyncio", "gcsfs"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    report = sys.unraisablehook
    sys.unraisablehook = lambda fault: (
        None if str(fault.exc_value) == "Event loop is closed" else report(fault)
    )
