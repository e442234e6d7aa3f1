"""The ML-Agents file behind a preset, so that a search can return its winner in that form."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pipeline.settings.nested import put
from pipeline.system.files import read_json, write_json, write_yaml

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainerFile:
    """`pipeline-learn --to-hydra` saves this beside the preset that it writes."""

    name: str
    document: dict[str, Any]  # the settings as the user gave them
    places: dict[str, list[str]]  # for each of our dotted keys, its path in the document

    @staticmethod
    def path(config_dir: str | Path, preset: str) -> Path:
        return Path(config_dir, "trainer_file", f"{preset}.json")

    @classmethod
    def of_preset(cls, config_dir: str | None, preset: str | None) -> Self | None:
        saved = read_json(cls.path(config_dir, preset), absent={}) if config_dir and preset else {}
        return cls(**saved) if saved else None

    def save(self, config_dir: Path, preset: str) -> None:
        write_json(self.path(config_dir, preset), vars(self))

    def write(self, folder: Path, values: Mapping[str, Any]) -> Path:
        """Write the file into `folder`, with `values` (by our dotted keys) put in their places."""
        document = copy.deepcopy(self.document)
        for key, value in values.items():
            if key not in self.places:
                log.warning("%s has no place in an ML-Agents file, so it is left out.", key)
                continue
            put(document, tuple(self.places[key]), value)
        write_yaml(folder / self.name, document)
        return folder / self.name
