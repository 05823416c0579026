"""The ways in which a run stops early that are not a mistake in its input."""


class Interrupted(Exception):
    """Ctrl-C or SIGTERM stopped the run after a save. The same call resumes it."""


class Diverged(Exception):
    """The loss or the gradient stopped being finite."""
