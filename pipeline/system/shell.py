"""Commands that we print, written so that they can be pasted into the user's shell."""

import re
import shlex
import sys


def command(*arguments: object, program: str = "python -m pipeline", **settings: object) -> str:
    """`program` with its arguments, and then each of `settings` as key=value.

    Settings need no quotes of Hydra's, since paths and names are read as they are typed. Only
    `${` is escaped, which would begin an interpolation.
    """
    overrides = [f"{key}={value}".replace("${", r"\${") for key, value in settings.items()]
    quote = _for_windows if sys.platform == "win32" else _for_posix
    return " ".join([program, *(quote(str(argument)) for argument in (*arguments, *overrides))])


def _for_posix(argument: str) -> str:
    return argument if re.fullmatch(r"[\w@%+=:,./-]+", argument) else shlex.quote(argument)


def _for_windows(argument: str) -> str:
    """Double quotes are the only ones that cmd and PowerShell share."""
    if re.fullmatch(r"[\w+=:./\\-]+", argument):
        return argument
    if re.search(r'[`"“”„]|\$[\w{(?^$:]|%\w+%', argument):
        # One of the two would expand this, and they share no escape. PowerShell is the default.
        return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", argument) + "'"
    return '"' + re.sub(r"\\+$", r"\g<0>\g<0>", argument) + '"'  # Or \" would be a plain quote.
