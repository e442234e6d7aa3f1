"""Earlier policies, from which `stage=bots` picks weaker ones."""

import copy
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from pipeline.runs import checkpoints
from pipeline.runs.checkpoints import Checkpoint
from pipeline.runs.folder import CHECKPOINTS, HISTORY
from pipeline.training.callbacks import Callback, Training

log = logging.getLogger(__name__)
#: Skill grows fastest at first, so each gap is this much of the run so far: 16 in a tenfold.
_GAP = 0.15


class History(Callback):
    """Policies wait in memory, and are written with the next checkpoint."""

    def on_start(self, training: Training) -> None:
        self._waiting: list[Checkpoint] = []
        self._steps, self._version = training.steps, -1

    def on_tick(self, training: Training) -> None:
        if training.steps > self._steps * (1 + _GAP):
            trainer = training.trainer
            version = sum(each.learner.version for each in trainer.behaviors.values())
            if version != self._version:
                self._steps, self._version = training.steps, version
                self._waiting.append(copy.deepcopy(trainer.policies()))

    def on_checkpoint(self, training: Training) -> None:
        if self._waiting:
            path = checkpoints.path_at(training.folder, self._steps, HISTORY)
            checkpoints.write(path, {"history": self._waiting, "policies": {}})
            self._waiting = []


def read_history(folder: Path) -> list[Checkpoint]:
    files = _whole(checkpoints.listed(folder, HISTORY).values())
    return [each for saved in files for each in saved["history"]]


def kept_policies(folder: Path) -> list[Checkpoint]:
    """The history, the checkpoints and the best models."""
    best = sorted((folder / CHECKPOINTS).glob("best*.safetensors"))
    return [*read_history(folder), *_whole([*best, *checkpoints.listed(folder).values()])]


def _whole(paths: Iterable[Path]) -> Iterator[Checkpoint]:
    for path in paths:
        try:
            yield checkpoints.read(path)
        except checkpoints.DamagedError as error:
            log.warning("%s It is left out.", error)
