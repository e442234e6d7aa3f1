"""A run that was fetched from a server may name code and programs. Those wait for `trust=true`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pipeline.errors import PipelineError
from pipeline.runs.folder import checkpoint_header, is_run, saved_config
from pipeline.settings.components import BUILT_IN
from pipeline.settings.migrate import RENAMED
from pipeline.settings.nested import Place
from pipeline.system import shell
from pipeline.system.files import read_json, write_json

#: In a fetched run's folder until it is trusted: the names in its settings, and in its networks.
UNTRUSTED = "untrusted.json"
_CODE_KEYS = ("_target_", "loss", "advantage", "callbacks", "side_channels", "wrappers")
_PROGRAMS = (("env", "path"), ("env", "host"), ("ray", "address"))


def withhold(folder: Path) -> None:
    """For a run or a model that has just been fetched. Nothing that it names is imported."""
    headers = [checkpoint_header(path) for path in folder.rglob("*.safetensors")]
    settings = [header.get("settings") for header in headers]
    if is_run(folder):  # Or it is only a model.
        settings.append(saved_config(folder))
    networks = {name for place, name in _texts(headers) if "encoders" in place}
    names = {name for each in settings for name in names_in(each)}
    write_json(folder / UNTRUSTED, {"all": sorted(names | networks), "networks": sorted(networks)})


def require(folder: Path, of: Literal["all", "networks"]) -> None:
    if names := read_json(folder / UNTRUSTED, absent={}).get(of):
        how = shell.command(stage="export", run=folder, trust="true")
        once = f", or run this once: {how}" if is_run(folder) else "."
        raise PipelineError(
            f"{folder} was fetched from a server, and names code or programs that are not "
            f"pipeline's: {', '.join(names)}. If you trust them, add trust=true{once}"
        )


def grant(folder: Path) -> None:
    (folder / UNTRUSTED).unlink(missing_ok=True)


def names_in(settings: Any) -> Iterator[str]:
    """The code and the programs that are not pipeline's own."""
    if isinstance(settings, dict) and "sweep" in settings:  # They can choose any file or launcher.
        yield "a sweep's overrides"
    for place, text in _texts(settings):
        if place[:2] == ("env", "kwargs"):  # Data, for the game that is named.
            continue
        if place == ("env", "id"):
            is_ours = _is_registered(text, settings["env"].get("_target_"))
        elif place[-1] in _CODE_KEYS or "encoders" in place:
            is_ours = text in (*BUILT_IN, *RENAMED, *RENAMED.values())
        elif place[-1] in ("critic", "mixer"):
            is_ours = text.isidentifier()  # A short name.
        elif place[-1] in ("teacher", "opponents", "anchors"):
            is_ours = ":" not in text
        else:
            is_ours = place not in _PROGRAMS and (place, text) != (("rollout",), "ray")
        if not is_ours:
            yield text


def _is_registered(name: str, target: Any) -> bool:
    """Whether an environment's id imports nothing that its library has not listed."""
    is_vmas = RENAMED.get(str(target), target) == "vmas"
    return bool(re.fullmatch(r"\w+" if is_vmas else r"[\w/-]+-v\d+", name))


def _texts(value: Any, place: Place = ()) -> Iterator[tuple[Place, str]]:
    """A list's entries have the list's own place."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _texts(inner, (*place, str(key)))
    elif isinstance(value, list):
        for inner in value:
            yield from _texts(inner, place)
    elif isinstance(value, str) and place:
        yield place, value
