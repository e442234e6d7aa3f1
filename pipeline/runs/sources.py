"""Naming and choosing weights: RUN, RUN@best, RUN@STEP, and a checkpoint's behaviours."""

import re
from pathlib import Path
from typing import Protocol

from pipeline.data.specs import BehaviorSpec
from pipeline.errors import PipelineError, choices
from pipeline.nets.players import Player
from pipeline.nets.policy import Policy
from pipeline.runs import checkpoints
from pipeline.runs.checkpoints import Checkpoint


class SourceReader(Protocol):
    """Gives what `init_from`, a teacher or an opponent names, wherever that comes from."""

    def read(
        self, source: str, behavior: str | None = None, spec: BehaviorSpec | None = None
    ) -> Checkpoint:
        """`behavior` and its `spec` say what the weights are wanted for."""

    def player(
        self, source: str, behavior: str, spec: BehaviorSpec, seed: int, deterministic: bool = False
    ) -> Player: ...


def split_source(source: str) -> tuple[str, str | None]:
    """RUN, and any `best` or STEP after its @."""
    marked = re.fullmatch(r"(.+)@(best|\d+)", source)
    exists = Path(source).expanduser().exists()
    return (marked[1], marked[2]) if marked and not exists else (source, None)


def checkpoint_files(folder: Path, which: str | None) -> dict[str, Path]:
    """By step, and `best`. It is an error if `which` is not among them."""
    available = {str(step): path for step, path in checkpoints.listed(folder).items()}
    if (best := checkpoints.best_path(folder)).exists():
        available["best"] = best
    if which is not None and which not in available:
        raise PipelineError(f"{folder} has no checkpoint '{which}'. {choices(which, available)}")
    return available


def read_run(folder: Path, which: str | None) -> Checkpoint:
    """The checkpoint at a step, the best model, or else the latest checkpoint."""
    available = checkpoint_files(folder, which)
    found = checkpoints.read(available[which]) if which else checkpoints.read_latest(folder)
    if found is None and "best" in available:  # As in a run that was imported.
        found = checkpoints.read(available["best"])
    if found is None:
        raise PipelineError(f"{folder} has no checkpoint yet. Resume it first.")
    return found


def matching(checkpoint: Checkpoint, behavior: str | None) -> str | None:
    """The checkpoint's behaviour of this name, or else its only one."""
    names = list(checkpoint["policies"])
    return behavior if behavior in names else names[0] if len(names) == 1 else None


def policy_in(checkpoint: Checkpoint, behavior: str | None) -> Policy:
    name = matching(checkpoint, behavior)
    if name is None:
        problem = f"has no behaviour '{behavior}'" if behavior else "has several behaviours"
        raise PipelineError(f"The run {problem}. {choices(behavior or '', checkpoint['policies'])}")
    return Policy.from_checkpoint(checkpoint["policies"][name])
