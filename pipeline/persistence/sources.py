"""Where weights and players come from: runs, checkpoints, ONNX files and functions."""

import re
from pathlib import Path

from pipeline.data.specs import BehaviorSpec
from pipeline.errors import PipelineError, choices
from pipeline.fast.acting import make_actor
from pipeline.nets.players import OnnxPlayer, Player, RandomPlayer, ScriptedPlayer
from pipeline.nets.policy import Policy
from pipeline.persistence import checkpoints, mlagents_runs
from pipeline.persistence.checkpoints import Checkpoint
from pipeline.settings import locate
from pipeline.tracking.journal import JOURNAL
from pipeline.tracking.lookup import find_run


def read_source(
    source: str | Path,
    output_dir: Path,
    behavior: str | None = None,
    spec: BehaviorSpec | None = None,
) -> Checkpoint:
    """A checkpoint file, or a run's latest. `RUN@best` and `RUN@STEP` choose another.

    ML-Agents' files are read too. For those it helps to know the `behavior` and its `spec`.
    """
    if is_from_mlagents(source):
        return mlagents_runs.read(source, behavior, spec)
    if (file := Path(source).expanduser()).is_file():
        return checkpoints.read(file)
    run, which = split_source(str(source))
    folder = find_run(run, output_dir)
    available = {str(step): path for step, path in checkpoints.listed(folder).items()}
    if (best := checkpoints.best_path(folder)).exists():
        available["best"] = best
    if which is not None and which not in available:
        raise PipelineError(f"{folder} has no checkpoint '{which}'. {choices(which, available)}")
    found = checkpoints.read(available[which]) if which else checkpoints.read_latest(folder)
    if found is None and "best" in available:  # As in a run that was imported.
        found = checkpoints.read(best)
    if found is None:
        raise PipelineError(f"{folder} has no checkpoint yet. Resume it first.")
    return found


def is_from_mlagents(source: str | Path) -> bool:
    ours = (Path(source).expanduser() / JOURNAL).exists()
    return not ours and bool(mlagents_runs.checkpoint_files(source))


def split_source(source: str) -> tuple[str, str | None]:
    marked = re.fullmatch(r"(.+)@(best|\d+)", source)
    exists = Path(source).expanduser().exists()
    return (marked[1], marked[2]) if marked and not exists else (source, None)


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


def load_player(
    source: str,
    behavior: str,
    spec: BehaviorSpec,
    output_dir: Path,
    seed: int,
    deterministic: bool = False,
) -> Player:
    """`random`, a run or checkpoint, an ONNX file, or a function as `module:name`."""
    if source == "random":
        return RandomPlayer(spec, seed)
    if source.endswith(".onnx"):
        return OnnxPlayer(Path(source).expanduser(), spec)
    if re.fullmatch(r"[\w.]{2,}:[\w.]+", source):
        return ScriptedPlayer(locate(source), spec)
    policy = policy_in(read_source(source, output_dir, behavior, spec), behavior)
    if difference := spec.difference(policy.spec):
        raise PipelineError(f"{source} does not fit the behaviour '{behavior}': {difference}.")
    return make_actor(policy, seed, deterministic)
