"""Hydra's files, read with the same limits and messages as an ML-Agents file."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from pipeline.documents import read_file


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra's source of files, with our reader. A launcher's worker refuses any other name."""

    def load_config(self, config_path: str) -> ConfigResult:
        text, document = read_file(Path(self.path, self._normalize_file_name(config_path)))
        # Hydra reads `# @package` only on the first line, so a comment above it would hide it.
        header = re.match(r"(?:\s*(?:#.*|---)\n)*?\s*(# *@package .*)", text.replace("\r", ""))
        return ConfigResult(
            config=OmegaConf.create(document),
            path=f"file://{self.path}",
            provider=self.provider,
            header=self._get_header_dict(header[1] if header else ""),
        )


@contextlib.contextmanager
def checked_files() -> Iterator[None]:
    """Only for the block, since the program that calls us may use Hydra too."""
    Plugins.instance()  # The first call registers Hydra's own sources.
    sources, groups = SourcesRegistry.instance().types, ConfigStore.instance().repo["hydra"]
    their_source, their_sweepers = sources["file"], groups["sweeper"]
    sources["file"] = FileConfigSource
    # If Hydra's Optuna plugin is installed, its schemas would be applied to our files of its names.
    groups["sweeper"] = {
        k: v for k, v in their_sweepers.items() if k not in ("optuna.yaml", "sampler")
    }
    try:
        yield
    finally:
        sources["file"], groups["sweeper"] = their_source, their_sweepers
