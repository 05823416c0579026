"""The ways in which a command stops early, and the exit code of each."""

from data_pipeline.errors import Unavailable, UserError

CRASHED, BAD_INPUT, DIVERGED, UNAVAILABLE, RESUME_ME, ABORTED = 1, 2, 3, 69, 75, 130
# An exit code and one line.
type Ending = tuple[int, str]


class Interrupted(Exception):
    """Ctrl-C or SIGTERM stopped the run, and nothing is lost. The same call resumes it."""


class Diverged(Exception):
    """The loss exploded, or stopped being finite."""


class Terminated(KeyboardInterrupt):
    """SIGTERM on its way out of a command. No `except Exception` takes it for a failure of its own."""

    def __str__(self) -> str:
        return "stopped by SIGTERM, with nothing to save: repeat the command to go on"


_CODES: dict[type[BaseException], int] = {
    UserError: BAD_INPUT,
    Diverged: DIVERGED,
    Unavailable: UNAVAILABLE,
    Interrupted: RESUME_ME,
    Terminated: RESUME_ME,
    KeyboardInterrupt: ABORTED,
}
_LABELS = {CRASHED: "crashed: ", BAD_INPUT: "error: ", DIVERGED: "diverged: ", UNAVAILABLE: "unavailable: "}


def ending_of(error: BaseException) -> Ending:
    if isinstance(error, OSError):
        return BAD_INPUT, f"{error.filename}: {error.strerror}" if error.filename else str(error)
    if isinstance(error, MemoryError):
        return BAD_INPUT, f"the host is out of memory ({error})"
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), CRASHED)
    return code, f"{type(error).__name__}: {error}" if code == CRASHED else str(error) or "stopped"


def error_of(ending: Ending) -> BaseException:
    """What another host ended with."""
    return next((kind for kind, code in _CODES.items() if code == ending[0]), RuntimeError)(ending[1])


def describe(ending: Ending) -> str:
    return _LABELS.get(ending[0], "") + " ".join(ending[1].splitlines())
