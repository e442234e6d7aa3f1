"""Keeping passwords and tokens out of what is shown and stored."""

import hashlib
import os
import re
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from pipeline.errors import PipelineError
from pipeline.system.texts import map_texts

_NAMES = re.compile(
    r"(^|_)(TOKEN|SECRET|PASS(WORD|WD)?|(API)?KEY|CREDENTIALS?)($|_)", re.IGNORECASE
)
_REFERENCE = re.compile(r"\$\{secret:(\w+)(?:,(\w+))?\}")
_IN_ADDRESSES = re.compile(r"(?<=://)[^/\s:]*:[^/\s]+(?=@)")
#: A shorter text is not taken for a secret, unless its variable's name says that it is one.
_SHORTEST = 8
_revealed: set[str] = set()


def is_named_as_a_secret(variable: str) -> bool:
    return bool(_NAMES.search(variable))


def may_be_a_secret(variable: str) -> bool:
    value = os.environ.get(variable, "")
    if not value or os.path.exists(value):
        return False
    return is_named_as_a_secret(variable) or len(value) >= _SHORTEST


def reference_to(variable: str, check: str | None = None) -> str:
    """What settings hold in place of its value."""
    return f"${{secret:{variable},{check}}}" if check else f"${{secret:{variable}}}"


def check_of(value: str) -> str:
    """Tells that a value has changed. It is too short to tell what the value is."""
    return "c" + hashlib.sha256(value.encode(errors="replace")).hexdigest()[:4]


def revealed(value: Any) -> Any:
    """A copy of plain settings, with the value of each secret in place of its reference."""
    return map_texts(lambda text: _REFERENCE.sub(_value_of, text), value)


def hidden(text: str) -> str:
    """For a message, which may quote a library's error or a game's."""
    forms = {form for secret in (*_revealed, *_of_the_store()) for form in _forms_of(secret)}
    for secret in sorted(forms, key=len, reverse=True):
        text = text.replace(secret, "***")
    return _IN_ADDRESSES.sub("***", text)


def _forms_of(secret: str) -> list[str]:
    """As it stands in a `repr`, and in an address."""
    encoded = [quote(secret), quote(secret, safe=""), quote_plus(secret), unquote(secret)]
    return [secret, repr(secret)[1:-1], *encoded]


def _value_of(reference: re.Match[str]) -> str:
    if (value := os.environ.get(reference[1])) is None:
        raise PipelineError(
            f"The settings take a value from the environment variable {reference[1]}, and runs do "
            "not store such values. Set it, on each machine that plays."
        )
    if reference[2] not in (None, check_of(value)):
        raise PipelineError(
            f"The environment variable {reference[1]} has changed since the run took a setting "
            "from it. Set it as it was, or give that setting again to use the new value."
        )
    if len(value) > 3:  # Or hiding it would garble other words.
        _revealed.add(value)
    return value


def _of_the_store() -> list[str]:
    """The credentials in MLflow's variables. Those in its address may hold any character."""
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    found = re.findall(r"://(.+:.+)@", uri)
    found += re.findall(r"(?i)[?&;]\w*(?:password|pwd|token|secret|key|sig)=([^&;]+)", uri)
    for name, value in os.environ.items():
        ours = name.startswith(("MLFLOW_", "DATABRICKS_"))
        if ours and is_named_as_a_secret(name) and len(value) >= _SHORTEST:
            found.append(value)
    return found
