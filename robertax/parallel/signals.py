"""SIGTERM stops a command at once, unless the loop has steps to save first."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from robertax.errors import Interrupted, Terminated

_is_heard = threading.Event()  # A handler has SIGTERM in hand, or will once it comes.


@contextmanager
def terminating() -> Iterator[None]:
    def stop(*_: object) -> None:
        _is_heard.set()
        raise Terminated

    def repeat_if_lost(fault: sys.UnraisableHookArgs) -> None:
        """Python discards what a handler raises in a finalizer, or in JAX's hook on garbage collection."""
        if not isinstance(fault.exc_value, Terminated):
            return report(fault)
        _is_heard.clear()
        return threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGTERM)).start()

    _is_heard.clear()
    report = sys.unraisablehook
    if _can_handle():
        sys.unraisablehook = repeat_if_lost
    try:
        with _handling({signal.SIGTERM: stop}):
            yield
    except Terminated as notice:
        raise Interrupted(str(notice)) from None
    finally:
        if _can_handle():
            sys.unraisablehook = report


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yields a function that tells whether a stop was asked for. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    _is_heard.set()
    try:
        with _handling({signal.SIGINT: note, signal.SIGTERM: note}):
            yield lambda: bool(received)
    finally:
        if not received:
            _is_heard.clear()


@contextmanager
def unheard_termination() -> Iterator[Callable[[], bool]]:
    """Python runs no handler during a compilation. Yields what tells any thread that SIGTERM is waiting."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def is_waiting() -> bool:
        with suppress(OSError):
            numbers = reader.recv(4096, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            return signal.SIGTERM in numbers and not _is_heard.is_set()
        return False

    with reader, writer:
        previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False) if _can_handle() else None
        try:
            yield is_waiting
        finally:
            if previous is not None:
                signal.set_wakeup_fd(previous)


@contextmanager
def _handling(handlers: dict[int, Callable]) -> Iterator[None]:
    previous = {number: signal.signal(number, new) for number, new in handlers.items() if _can_handle()}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _can_handle() -> bool:
    return threading.current_thread() is threading.main_thread()
