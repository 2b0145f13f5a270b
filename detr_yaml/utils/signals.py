"""Ctrl-C, a cluster's SIGTERM and a closed terminal, as ways to stop without losing anything."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager


class Signalled(KeyboardInterrupt):
    """The work was stopped by a signal."""

    def __init__(self, number: int) -> None:
        self.status = 128 + number


@contextmanager
def handling(handler: Callable[[int], None]) -> Iterator[None]:
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    elif hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        numbers.remove(signal.SIGHUP)
    earlier = {number: signal.signal(number, lambda number, _: handler(number)) for number in numbers}
    try:
        yield
    finally:
        for number, previous in earlier.items():
            signal.signal(number, previous)


def interrupting() -> AbstractContextManager[None]:
    """Within this, each of them unwinds the stack as Ctrl-C does, so that open files are finished."""

    def interrupt(number: int) -> None:
        raise Signalled(number)

    return handling(interrupt)


class StopRequest:
    """To stop when the step under way is done. A second Ctrl-C interrupts at once."""

    signal: int | None = None  # the first that came

    def note(self, number: int) -> None:
        if self.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = self.signal or number


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    request = StopRequest()
    with handling(request.note):
        yield request
