"""Ctrl-C, SIGTERM and SIGHUP, put off until the run is in a state that can be saved."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, Self

import psutil

from pipeline.errors import CancelledError, ClosedError, PipelineError, PreemptedError, StoppedError
from pipeline.system import windows

#: How long a signal waits for the tick to end, before it breaks into a game that may have hung.
GRACE_SECONDS = 3.0
#: What submitit has Slurm send before it takes a job's node away.
_PREEMPTION = getattr(signal, "SIGUSR2", None)
_SAVING_SECONDS = 120


def _stop_signals() -> list[int]:
    """Those that this system has and that are not ignored, as SIGHUP is under nohup."""
    if threading.current_thread() is not threading.main_thread():
        return []
    names = {"SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"} & signal.Signals.__members__.keys()
    numbers = [signal.Signals[name] for name in names]
    heeded = [n for n in numbers if n == signal.SIGINT or signal.getsignal(n) != signal.SIG_IGN]
    if _PREEMPTION and callable(signal.getsignal(_PREEMPTION)):
        heeded.append(_PREEMPTION)
    return [*heeded]


class Interrupts:
    """While this is entered, a signal raises StoppedError: at once, unless it is being deferred.

    A second Ctrl-C ends the grace period, and a third waits for nothing. Where a launcher has a
    handler of its own, the decision to stop is left to that.
    """

    def __init__(self) -> None:
        self._earlier: dict[int, Any] = {}
        self._pending: list[int] = []
        self._presses = 0
        self._received_at = 0.0
        self._launcher_acted = False
        self._timer: threading.Timer | None = None
        self._overdue = False  # the next signal is the timer's
        self._can_stop: Callable[[], bool] | None = None

    def __enter__(self) -> Self:
        self._earlier = {number: signal.signal(number, self._receive) for number in _stop_signals()}
        if sys.platform == "win32" and self._earlier:
            windows.treat_closing_as_a_signal()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._cancel_timer()
        for number, handler in self._earlier.items():
            signal.signal(number, handler)
        if error is None:  # This run is complete, but a sweep must not begin its next job.
            self.handle()
        elif isinstance(error, SystemExit) and not self._launcher_acted:
            raise PipelineError(
                f"The game, or other code that the run uses, called sys.exit({error.code!r}). "
                "Have it end its episode, or raise an error that says what is wrong."
            ) from error

    @contextlib.contextmanager
    def deferred(self, can_stop: Callable[[], bool] = lambda: False) -> Iterator[None]:
        """Signals wait for `handle`, or after the grace period only until `can_stop`."""
        before, self._can_stop = self._can_stop, can_stop
        try:
            yield
        finally:
            self._can_stop = before

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """Within `deferred`, a stretch in which signals do not wait."""
        before, self._can_stop = self._can_stop, None
        try:
            self.handle()
            yield
        finally:
            self._can_stop = before

    @property
    def pressing(self) -> bool:
        """Whether a signal has waited so long that work in hand should be dropped."""
        return bool(self._pending) and time.monotonic() - self._received_at > GRACE_SECONDS / 3

    def handle(self, save: Callable[[], None] = lambda: None) -> None:
        """Act on waiting signals. `save` comes before a launcher's handler, which may exit."""
        while self._pending:
            self._cancel_timer()
            if self._is_a_launchers(number := self._pending.pop(0)):
                save()
            self._stop(number)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        overdue, self._overdue = self._overdue, False
        if not overdue:
            self._pending.append(number)
            self._received_at = time.monotonic()
            self._presses += number == signal.SIGINT
        if self._can_stop is None or self._presses > 2:
            self.handle()
        elif self._pending and not self._is_a_launchers(number):
            if (overdue or self._presses > 1) and self._can_stop():
                self.handle()
            elif overdue or self._timer is None:
                self._timer = threading.Timer(GRACE_SECONDS, self._remind, [number])
                self._timer.daemon = True
                self._timer.start()

    def _remind(self, number: int) -> None:
        self._overdue = True
        if sys.platform == "win32":  # There only SIGINT wakes the main thread from a wait.
            signal.raise_signal(signal.SIGINT)
        else:
            signal.pthread_kill(threading.main_thread().ident or 0, number)

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer.join()
            self._timer = None

    def _is_a_launchers(self, number: int) -> bool:
        earlier = self._earlier[number]
        ours = isinstance(getattr(earlier, "__self__", None), Interrupts)
        return number != signal.SIGINT and callable(earlier) and not ours

    def _stop(self, number: int) -> None:
        if not self._is_a_launchers(number):
            kinds = {signal.SIGINT: CancelledError, signal.SIGTERM: StoppedError}
            kind = kinds.get(signal.Signals(number), ClosedError)
            raise kind(f"Stopped by {signal.Signals(number).name}.")
        self._launcher_acted = True
        try:
            self._earlier[number](number, None)
        except SystemExit as error:
            raise PreemptedError(error.code) from None


class SweepInterrupts(Interrupts):
    """Lets the jobs in child processes save first, since a launcher that is stopped kills them."""

    def __init__(self, folder: Path, log: str) -> None:
        super().__init__()
        self._folder, self._log = folder.resolve(), log

    def _stop(self, number: int) -> None:
        if self._is_a_launchers(number):
            return super()._stop(number)
        logs = {child: self._logs(child) for child in psutil.Process().children()}
        jobs = {child: files for child, files in logs.items() if files}
        if sys.platform != "win32":  # There the console has told them.
            for job in jobs:
                with contextlib.suppress(psutil.Error):
                    job.terminate()
        deadline = time.monotonic() + (_SAVING_SECONDS if self._presses < 3 else 0)
        with self.deferred():
            while time.monotonic() < deadline and any(self._logs(j) & jobs[j] for j in jobs):
                time.sleep(0.1)
        raise KeyboardInterrupt  # Hydra reports any other exception as a failure.

    def _logs(self, process: psutil.Process) -> set[Path]:
        """The logs in the sweep's folder that it has open, as a job has until its run ends."""
        try:
            files = [Path(file.path) for file in process.open_files()]
        except psutil.Error:
            return set()
        return {f for f in files if f.name == self._log and f.is_relative_to(self._folder)}
