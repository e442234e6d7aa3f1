"""Ctrl-C and SIGTERM, put off until the run is in a state that can be saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from pipeline.errors import StoppedError

_STOPPING = ("SIGINT", "SIGTERM", "SIGBREAK")
#: What submitit has Slurm send before it takes a job's node away.
_WARNING = "SIGUSR2"


@contextlib.contextmanager
def deferred_signals(begun: Callable[[], bool]) -> Iterator[Callable[[Callable[[], None]], None]]:
    """Yields `handle(save)`, to be called between ticks. After a signal it raises StoppedError.

    Before training has `begun`, and on a second Ctrl-C, there is no wait. Where a launcher has
    a handler of its own, `handle` saves and then leaves the decision to that.
    """
    received: list[int] = []
    earlier: dict[int, Any] = {}

    def note(number: int, frame: FrameType | None) -> None:
        if not begun() or (number == signal.SIGINT and number in received):
            pass_on(number)
        else:
            received.append(number)

    def owned_by_a_launcher(number: int) -> bool:
        return number != signal.SIGINT and callable(earlier[number])

    def pass_on(number: int) -> None:
        if not owned_by_a_launcher(number):
            raise StoppedError(f"Stopped by {signal.Signals(number).name}.")
        earlier[number](number, None)

    def handle(save: Callable[[], None]) -> None:
        while received:
            if owned_by_a_launcher(number := received.pop(0)):
                save()
            pass_on(number)

    if threading.current_thread() is threading.main_thread():
        for name in (*_STOPPING, _WARNING):
            number = getattr(signal, name, None)
            if number and (name != _WARNING or callable(signal.getsignal(number))):
                earlier[number] = signal.signal(number, note)
    try:
        yield handle
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
