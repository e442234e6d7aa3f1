"""Earlier policies, from which `stage=bots` picks weaker ones."""

import copy
from pathlib import Path

from pipeline.persistence import checkpoints
from pipeline.persistence.checkpoints import Checkpoint
from pipeline.training.trainer import Trainer

FOLDER = "history"
#: Skill grows fastest at first, so each gap is this much of the run so far: 16 in a tenfold.
_GAP = 0.15


class History:
    """Policies wait in memory, and are written with the next checkpoint."""

    def __init__(self, trainer: Trainer, folder: Path) -> None:
        self._trainer, self._folder = trainer, folder / FOLDER
        self._waiting: list[Checkpoint] = []
        self._steps, self._version = trainer.steps, -1

    def note(self) -> None:
        trainer = self._trainer
        if trainer.steps > self._steps * (1 + _GAP):
            version = sum(each.learner.version for each in trainer.behaviors.values())
            if version != self._version:
                self._steps, self._version = trainer.steps, version
                self._waiting.append(copy.deepcopy(trainer.policies()))

    def save(self) -> None:
        if self._waiting:
            path = self._folder / f"step-{self._steps:012d}.safetensors"
            checkpoints.write(path, {"history": self._waiting, "policies": {}})
            self._waiting = []


def read_history(folder: Path) -> list[Checkpoint]:
    files = sorted((folder / FOLDER).glob("step-*.safetensors"))
    return [each for path in files for each in checkpoints.read(path)["history"]]
