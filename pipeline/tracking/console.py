"""What the user sees: log lines, and a progress bar where there is a terminal."""

import contextlib
import errno
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from pipeline.errors import PipelineError, StoppedError

log = logging.getLogger(__name__)
_STYLES = {logging.WARNING: ("Warning: ", "yellow"), logging.ERROR: ("Error: ", "red")}
_PLAIN_PERIOD = 5.0
_OF_THE_DISK = (errno.ENOSPC, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.EEXIST)


class _Output:
    """A standard stream whose reader may go away, as `head` or a closed terminal does."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._stream, attribute)

    def write(self, text: str) -> int:
        with self._or_discard():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._or_discard():
            self._stream.flush()

    @contextlib.contextmanager
    def _or_discard(self) -> Iterator[None]:
        try:
            yield
        except OSError:  # From now on child processes, and the flush at exit, succeed too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


class _Console(Console):
    """Rich's own exits the program when a pipe closes."""

    @property  # type: ignore[misc]
    def file(self) -> Any:
        return _Output(super().file)


console = _Console(highlight=False, markup=False, emoji=False)
_errors = _Console(stderr=True, highlight=False, markup=False, emoji=False)


def printable(text: str) -> str:
    """Names come from users and games, and must not be able to steer the terminal."""
    text = "".join(c if c.isprintable() or c == "\n" else "?" for c in text)
    return text.encode(console.encoding, "replace").decode(console.encoding)


class _Handler(logging.Handler):
    """Warnings and errors go to stderr, so that stdout can be redirected to a file."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix, style = _STYLES.get(record.levelno, ("", ""))
        # On a terminal, only the progress bar's own console can write above the bar.
        apart = record.levelno >= logging.WARNING and not (
            console.is_terminal and _errors.is_terminal
        )
        stream = _errors if apart else console
        stream.print(printable(prefix + self.format(record)), style=style, soft_wrap=True)


def show_log(level: int = logging.INFO) -> None:
    logger = logging.getLogger("pipeline")
    logger.setLevel(level)
    logger.propagate = False
    if not any(isinstance(handler, _Handler) for handler in logger.handlers):
        logger.addHandler(_Handler())


def exit_code(command: Callable[[], None]) -> int:
    """Run a command. A fault that the user can mend gives one message, and no traceback."""
    try:
        # A game's own print() must not fail either.
        with contextlib.redirect_stdout(sys.stdout and _Output(sys.stdout)):
            command()
    except (KeyboardInterrupt, StoppedError) as stop:
        log.info("%s", str(stop) or "Stopped.")
        return 130
    except PipelineError as error:
        log.error("%s", error, exc_info=log.isEnabledFor(logging.DEBUG))
        return 1
    except OSError as error:
        if error.errno not in _OF_THE_DISK:
            raise
        log.error("%s. Make room or choose another folder. Checkpoints are whole.", error)
        return 1
    finally:
        console.file.flush()
    return 0


@dataclass(frozen=True)
class Standing:
    """How a run stands."""

    steps: int
    budget: int
    rate: float  # steps a second
    figures: str  # such as the latest reward
    lessons: list[str]

    def __str__(self) -> str:
        left = round(max(self.budget - self.steps, 0) / self.rate) if self.rate else 0
        parts = (f"{self.steps:,}/{self.budget:,} steps", f"{self.rate:,.0f}/s")
        return "  ".join(filter(None, (*parts, f"{timedelta(seconds=left)} left", self.figures)))


@contextlib.contextmanager
def progress(standing: Callable[[], Standing]) -> Iterator[Callable[[], None]]:
    """Yields a function to call often. It shows how things stand, when it is time to."""
    live = Live(console=console, auto_refresh=False, transient=True)
    drawn = console.is_terminal and not console.is_dumb_terminal
    period = 0.25 if drawn else _PLAIN_PERIOD
    due = time.monotonic() + min(period, 1.0)

    def show() -> None:
        nonlocal due
        if time.monotonic() < due:
            return
        due, now = time.monotonic() + period, standing()
        if not drawn:
            log.info("%s", "  ".join([str(now), *now.lessons]))
            return
        line = Table.grid(padding=(0, 1))
        line.add_row(ProgressBar(now.budget, now.steps, width=20), Text(printable(str(now))))
        lessons = (Text(printable(lesson), style="cyan") for lesson in now.lessons)
        live.update(Group(line, *lessons), refresh=True)

    with live if drawn else contextlib.nullcontext():
        yield show
