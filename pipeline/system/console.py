"""Log lines and errors on the user's terminal."""

import contextlib
import errno
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console

from pipeline.errors import BelowMarkError, CancelledError, PipelineError, StoppedError
from pipeline.system.secrets import hidden

log = logging.getLogger(__name__)
_STYLES = {logging.WARNING: ("Warning: ", "yellow"), logging.ERROR: ("Error: ", "red")}
_DISK_ERRORS = (errno.ENOSPC, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.EEXIST)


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
        on_a_terminal = console.is_terminal and _errors.is_terminal
        stream = _errors if record.levelno >= logging.WARNING and not on_a_terminal else console
        stream.print(printable(prefix + hidden(self.format(record))), style=style, soft_wrap=True)


def show_log(level: int = logging.INFO) -> None:
    logger = logging.getLogger("pipeline")
    logger.setLevel(level)
    logger.propagate = False
    if not any(isinstance(handler, _Handler) for handler in logger.handlers):
        logger.addHandler(_Handler())


def _print_traceback(_kind: object, error: BaseException, _trace: object) -> None:
    sys.stderr.write(hidden("".join(traceback.format_exception(error))))


def exit_code(command: Callable[[], None], if_cancelled: int = 130) -> int:
    """Run a command. A fault that the user can mend gives one message, and no traceback."""
    sys.excepthook = _print_traceback
    try:
        # A game's own print() must not fail either.
        with contextlib.redirect_stdout(sys.stdout and _Output(sys.stdout)):
            command()
    except (KeyboardInterrupt, StoppedError) as stop:
        log.info("%s", str(stop) or "Stopped.")
        return if_cancelled if isinstance(stop, KeyboardInterrupt | CancelledError) else 130
    except PipelineError as error:
        log.error("%s", error, exc_info=log.isEnabledFor(logging.DEBUG))
        return 3 if isinstance(error, BelowMarkError) else 1
    except OSError as error:
        if error.errno not in _DISK_ERRORS:
            raise
        log.error("%s. Make room or choose another folder. Checkpoints are whole.", error)
        return 1
    finally:
        console.file.flush()
    return 0
