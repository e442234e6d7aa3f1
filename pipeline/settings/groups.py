"""Hydra's part: the groups of YAML files, and composing a choice from each."""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Glob
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.errors import PipelineError, choices
from pipeline.settings.defaults import CONF, conf_file
from pipeline.settings.documents import read_file
from pipeline.settings.nested import Block, merged
from pipeline.settings.overrides import Override

#: Those that `conf/config.yaml` chooses from. The user's own are added to them.
BUILT_IN_GROUPS = ("algo", "env", "curriculum", "preset", "launcher", "search")
#: A primary config that chooses and sets nothing, to see what one choice sets by itself.
BARE = "pipeline_bare"


class Documents(FileConfigSource):
    """Hydra's plugin for a folder of files that are read with our limits and messages."""

    @staticmethod
    def scheme() -> str:
        return "documents"

    def load_config(self, config_path: str) -> ConfigResult:
        text, document = read_file(Path(self.path, self._normalize_file_name(config_path)))
        header = "\n".join(re.findall(r"(?m)^# *@package .*", text))  # Even below a comment.
        where = f"{self.scheme()}://{self.path}"
        return ConfigResult(
            self.provider, where, OmegaConf.create(document), self._get_header_dict(header)
        )


class Groups:
    """The files of `conf/`, and those of the user's `config_dir`.

    Those that a sweep has saved in its `snapshot` come before both. Each set of choices is read
    from the disk once.
    """

    def __init__(self, config_dir: str | Path | None = None, snapshot: Path | None = None) -> None:
        self.config_dir = os.path.abspath(config_dir) if config_dir else None
        self._roots = [CONF]
        if snapshot and snapshot.is_dir():
            self._roots.insert(0, snapshot)
        elif self.config_dir and not os.path.isdir(self.config_dir):
            raise PipelineError(f"--config-dir: there is no folder '{config_dir}'.")
        if self.config_dir and os.path.isdir(self.config_dir):
            self._roots.append(Path(self.config_dir))
        self._composed: dict[tuple[str, ...], DictConfig] = {}

    @cached_property
    def hydra(self) -> Hydra:
        """One of our own, since the program that calls us may use Hydra too."""
        version.setbase("1.3")
        Plugins.instance().register(Documents)
        bare = [{group: None} for group in BUILT_IN_GROUPS]
        ConfigStore.instance().store(BARE, {"defaults": ["_self_", *bare]})
        first, *others = (f"{Documents.scheme()}://{root}" for root in self._roots)
        search_path = create_config_search_path(first)
        for other in reversed(others):
            search_path.append("pipeline", other, SearchPathQuery("main"))
        return Hydra("pipeline", ConfigLoaderImpl(search_path))

    def is_choice(self, override: Override) -> bool:
        """Whether it chooses a group's file, and does not set a key."""
        group = override.key.partition("@")[0]
        if override.is_hydras or override.text.startswith("{"):
            return False
        if group in BUILT_IN_GROUPS or re.search("[@/]", override.key):
            return True
        # A setting can share a group's name: `+experiment=base` chooses, and `experiment=x` sets.
        is_a_setting = not isinstance(conf_file("config").get(group, {}), dict)
        return bool(self.options(group)) and (override.prefix == "+" or not is_a_setting)

    def options(self, group: str) -> list[str]:
        """The names of a group's files."""
        return sorted({path.stem for root in self._roots for path in (root / group).glob("*.yaml")})

    def compose(self, overrides: Sequence[Override], primary: str = "config") -> DictConfig:
        """With the choices among `overrides`, and Hydra's own settings. Do not change it."""
        arguments = self.arguments(overrides, primary)
        if (key := (primary, *arguments)) not in self._composed:
            try:
                config = self.hydra.config_loader.load_configuration(
                    primary, arguments, RunMode.RUN
                )
            except (HydraException, OmegaConfBaseException, ValueError) as error:
                text = str(error).partition("Config search path")[0].strip()
                cause = f"\n{error.__cause__}" if error.__cause__ else ""
                raise PipelineError(text + cause) from None
            except RecursionError:
                raise PipelineError("A defaults list includes itself. Remove that entry.") from None
            self._composed[key] = config
        return self._composed[key]

    def arguments(self, overrides: Sequence[Override], primary: str = "config") -> list[str]:
        """The choices and Hydra's own settings, as its strict grammar wants them."""
        arguments = []
        searching = any(each.key == "hydra.searchpath" for each in overrides)
        for number, each in enumerate(overrides):
            if each.is_hydras or (each.prefix == "~" and self.is_choice(each)):
                value = f"={each.quoted}" if each.text else ""
                arguments.append(f"{each.prefix}{each.key}{value}")
            elif self.is_choice(each) and each.value in (None, "None"):
                if each.key in ("env", "curriculum"):
                    arguments.append(f"{each.key}=none")
                elif all(later.key != each.key for later in overrides[number + 1 :]):
                    arguments.append(f"~{each.key}")  # Hydra would also delete a later choice.
            elif self.is_choice(each):
                choice = self._checked_choice(each, searching)
                is_new = self._adds_a_group(each, overrides[:number], primary)
                arguments.append(f"{'+' if is_new else ''}{each.key}={choice}")
        if "~algo" in arguments and primary == "config":
            arguments.append("copies=none")  # By default it is named after the choice of algo.
        return arguments

    def save(self, overrides: Sequence[Override], snapshot: Path) -> None:
        """Copy the files that these choices read. A file that the snapshot has already is kept."""
        loader, arguments = self.hydra.config_loader, self.arguments(overrides)
        for entry in loader.compute_defaults_list("config", arguments, RunMode.RUN).defaults:
            name = f"{entry.config_path}.yaml"
            source = self._file(name)
            if source and ".." not in Path(name).parts and not (snapshot / name).exists():
                (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, snapshot / name)

    def users_values(self, overrides: Sequence[Override], but_for: str = "") -> Block:
        """What the user's own files and any preset set, among those that these choices read."""
        loader, arguments = self.hydra.config_loader, self.arguments(overrides, BARE)
        values: Block = {}
        for entry in loader.compute_defaults_list(BARE, arguments, RunMode.RUN).defaults:
            name = f"{entry.config_path}.yaml"
            file = self._file(name)
            holds_defaults = (CONF / name).is_file() and not name.startswith("preset/")
            if file is None or entry.config_path == but_for or holds_defaults:
                continue
            block = read_file(file)[1]
            block.pop("defaults", None)
            for part in reversed(entry.package.split(".") if entry.package else []):
                block = {part: block}
            values = merged(values, block)
        return values

    def _adds_a_group(self, choice: Override, earlier: Sequence[Override], primary: str) -> bool:
        """Hydra wants a `+` before a group that no defaults list has yet."""
        if choice.key in BUILT_IN_GROUPS:
            return False
        if choice.prefix == "+":
            return True
        return choice.key not in self.compose(earlier, primary).hydra.runtime.choices

    def _file(self, name: str) -> Path | None:
        return next((root / name for root in self._roots if (root / name).is_file()), None)

    def expanded(self, override: Override) -> Override:
        """For a sweep: marked if it is a choice, and with `glob(...)` written out."""
        override = replace(override, of_a_group=self.is_choice(override))
        pattern: object = override.parsed.value()
        if not isinstance(pattern, Glob):
            return override
        matching = pattern.filter(self.options(override.key.partition("@")[0]))
        return replace(override, text=f"choice({','.join(matching)})")

    def _checked_choice(self, override: Override, searching: bool) -> str:
        """Hydra silently ignores a misspelt choice in a group that is optional."""
        group, choice = override.key.partition("@")[0], override.value
        for name in choice if isinstance(choice, list) else [choice]:
            if not (searching or self._file(f"{group}/{name}.yaml")):
                hint = choices(str(name), self.options(group))
                raise PipelineError(f"{group}: there is no '{name}'. {hint}")
        return override.text
