"""Errors that the user can fix. They are shown as one message, with no traceback."""

import difflib
from collections.abc import Iterable


class PipelineError(Exception):
    """Bad settings or input, or a missing resource. The message names the cause and the remedy."""


class NotFiniteError(PipelineError):
    """A NaN or an infinity turned up. The message names where."""


class StoppedError(PipelineError):
    """The run was ended from outside, as by SIGTERM."""


class CancelledError(StoppedError):
    """The user ended the run by hand: with Ctrl-C, or the Editor's Stop button."""


class ClosedError(StoppedError):
    """Its terminal was closed. Windows then leaves a program only a few seconds."""


class BelowMarkError(PipelineError):
    """A model scored less than `evaluation.pass_mark`."""


class PreemptedError(SystemExit):
    """A cluster took the job's node away. Its launcher has queued it again, and wants an exit."""

    def __str__(self) -> str:
        return "The cluster took its node away, and has queued it again."


def choices(given: str, valid: Iterable[str]) -> str:
    """The sentences that follow "there is no such name"."""
    names = sorted(valid)
    lowered = {name.lower(): name for name in names}
    # One slip is a larger share of a short name.
    closest = difflib.get_close_matches(given.lower(), lowered, 1, 0.75 if len(given) > 3 else 0.65)
    guess = f"Did you mean '{lowered[closest[0]]}'? " if closest else ""
    return f"{guess}Valid choices: {', '.join(names) or 'none'}."
