import signal
import time

import pytest

import robertax
from robertax.parallel.signals import terminating


class Unlucky:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)


def test_a_sigterm_that_lands_in_a_finalizer_still_stops_the_command():
    with pytest.raises(robertax.Interrupted), terminating():
        Unlucky()
        time.sleep(20)
