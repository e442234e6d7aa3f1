"""Composing a configuration from overrides, with Hydra's errors made readable."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.cli.config_files import checked_files
from pipeline.cli.overrides import GROUPS, key_of, literal, parsed
from pipeline.errors import PipelineError, choices
from pipeline.nested import value_at
from pipeline.settings import CONF

_ABSENT = ("null", "None")


def compose(overrides: Sequence[str], config_dir: str | None = None) -> DictConfig:
    """The configuration for normalised `overrides`, with Hydra's own part."""
    for override in parsed(overrides):
        if override.is_sweep_override():
            raise PipelineError(
                f"'{override.input_line.lstrip('+')}' has several values. Add -m to sweep over "  # type: ignore[union-attr]
                "them, or write a list as [a,b]."
            )
    search = (
        [f"hydra.searchpath=[{literal('file://' + os.path.abspath(config_dir))}]"]
        if config_dir
        else []
    )
    with own_hydra():
        try:
            _check_choices(overrides, config_dir)
            return hydra.compose("config", [*overrides, *search], return_hydra_config=True)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
            text = str(error).partition("Config search path")[0].strip()
            cause = f"\n{error.__cause__}" if error.__cause__ else ""
            raise PipelineError(text + cause) from None
        except TypeError as error:
            raise PipelineError(f"{error}. Name a list's entry by its number, from 0.") from None
        except RecursionError:
            raise PipelineError("A defaults list includes itself. Remove that entry.") from None


@contextlib.contextmanager
def own_hydra() -> Iterator[None]:
    """A Hydra instance for the block, even inside a program that has its own."""
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with checked_files(), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = outer


def _check_choices(overrides: Sequence[str], config_dir: str | None) -> None:
    """Hydra silently ignores a misspelt choice in a group that is optional."""
    roots = [CONF, *([Path(config_dir)] if config_dir else [])]
    if not roots[-1].is_dir():
        raise PipelineError(f"--config-dir: there is no folder '{config_dir}'.")
    for override in overrides:
        group, choice = key_of(override).partition("@")[0], override.partition("=")[2]
        if group in GROUPS and not override.startswith("~") and choice not in _ABSENT:
            valid = {path.stem for root in roots for path in (root / group).glob("*.yaml")}
            searching = any(key_of(other) == "hydra.searchpath" for other in overrides)
            if choice.strip("'\"") not in valid and not searching:
                raise PipelineError(f"{group}: there is no '{choice}'. {choices(choice, valid)}")


def is_multirun(config: DictConfig) -> bool:
    """Whether the configuration itself asks for a sweep, as a search's does."""
    return str(config.hydra.mode).endswith("MULTIRUN")


def plain(config: DictConfig) -> dict[str, Any]:
    """As Python values, without Hydra's own part."""
    try:
        keys = [key for key in config if key != "hydra"]
        values = OmegaConf.to_container(OmegaConf.masked_copy(config, keys), resolve=True)  # type: ignore[arg-type]
    except OmegaConfBaseException as error:
        raise PipelineError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    assert isinstance(values, dict)
    return {str(key): value for key, value in values.items()}


def typed_by_user(config: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """The values that `overrides` set, by dotted key."""
    keys = [key_of(override).rpartition("@")[2] for override in overrides]
    ours = [key for key in keys if not re.match(r"launcher$|search$|hydra[./]", key)]
    return {key: value_at(config, key.split(".")) for key in ours}
