"""The door that all earlier work comes in by: our runs, MLflow's, ML-Agents', models and functions.

Beyond it everything is one of our checkpoints, or a player.
"""

import contextlib
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pipeline.data.specs import BehaviorSpec
from pipeline.errors import PipelineError
from pipeline.mlagents import pt_files
from pipeline.nets.export import stamp_of
from pipeline.nets.players import Actor, OnnxPlayer, Player, RandomPlayer, ScriptedPlayer
from pipeline.runs import checkpoints, trust
from pipeline.runs.checkpoints import Checkpoint
from pipeline.runs.folder import is_run
from pipeline.runs.sources import checkpoint_files, policy_in, read_run, split_source
from pipeline.settings.names import locate_maker
from pipeline.system import shell
from pipeline.tracking.lookup import find_nearby, find_run, is_run_id
from pipeline.tracking.registry import fetch_model, is_address
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sources:
    """A `SourceReader`."""

    output_dir: Path
    image_order: str | None = None  # that the game's images are read in, if there is a game

    @classmethod
    def of(cls, settings: RunSettings) -> Self:
        return cls(settings.output_dir, settings.env.image_order if settings.env else None)

    def folder(self, source: str, whole_run: bool = False) -> Path:
        """That of the run that `source` names. Unless `whole_run`, it can name a checkpoint."""
        if pt_files.is_from_mlagents(source):
            how = shell.command(stage="import", run=source)
            raise PipelineError(
                f"{source} was written by ML-Agents. First import it: {how}\n"
                "To train it further, you can also give pipeline-learn its YAML file and --resume."
            )
        if whole_run:
            return find_run(source, self.output_dir)
        if is_address(source):
            return find_run(str(fetch_model(source, self.output_dir).run_id), self.output_dir)
        if source.endswith(".onnx") and not self._is_in_a_run(source):
            if not (run := stamp_of(Path(source).expanduser()).get("run")):
                raise PipelineError(f"{source} does not say which run it is from.")
            return find_run(_an_id(run), self.output_dir)
        if (file := Path(source).expanduser()).is_file():
            inside = (str(each) for each in file.absolute().parents if is_run(each))
            return find_run(next(inside, source), self.output_dir)
        return find_run(split_source(source)[0], self.output_dir)

    def stands_alone(self, source: str) -> bool:
        """Whether it is a model that was taken out of its run, which may be far away."""
        is_a_model = Path(source).expanduser().is_file() and not pt_files.is_from_mlagents(source)
        return is_address(source) or (is_a_model and not self._is_in_a_run(source))

    def nearby(self, source: str) -> Path | None:
        """The run of a model that stands alone, if that needs no fetching."""
        if is_address(source):
            run = fetch_model(source, self.output_dir).run_id
        else:
            run = (
                stamp_of(Path(source).expanduser()).get("run") if source.endswith(".onnx") else None
            )
        return find_nearby(run, self.output_dir) if run else None

    def _is_in_a_run(self, file: str) -> bool:
        return any(map(is_run, Path(file).expanduser().absolute().parents))

    def read(
        self, source: str, behavior: str | None = None, spec: BehaviorSpec | None = None
    ) -> Checkpoint:
        """A checkpoint file, or a run's latest. `RUN@best` and `RUN@STEP` choose another."""
        if pt_files.is_from_mlagents(source):
            if spec and self.image_order:
                pt_files.check_images(spec.for_policy, self.image_order)
            return pt_files.read(source, behavior, spec)
        if is_address(source):
            source = str(fetch_model(source, self.output_dir).weights)
        if source.endswith(".onnx"):
            raise PipelineError(
                f"{source} can be played, but has no weights to read. Name its run."
            )
        if (file := Path(source).expanduser()).is_file():
            for folder in file.absolute().parents[:2]:
                trust.require(folder, "networks")
            return checkpoints.read(file)
        run, which = split_source(source)
        trust.require(folder := find_run(run, self.output_dir), "networks")
        return read_run(folder, which)

    def trust(self, source: str) -> None:
        """From now on, this source may use the code that it names, even if it was fetched."""
        with contextlib.suppress(PipelineError):  # Whatever reads it will explain.
            if is_address(source):
                trust.grant(fetch_model(source, self.output_dir).weights.parent)
            else:
                trust.grant(self.folder(source))

    def player(
        self, source: str, behavior: str, spec: BehaviorSpec, seed: int, deterministic: bool = False
    ) -> Player:
        """`random`, a run or checkpoint, an ONNX file, or a function as `module:name`."""
        if source == "random":
            return RandomPlayer(spec, seed)
        if source.endswith(".onnx"):
            return OnnxPlayer(Path(source).expanduser(), spec)
        if re.fullmatch(r"[\w.]{2,}:[\w.]+", source):
            return ScriptedPlayer(locate_maker(source, "a player"), spec)
        policy = policy_in(self.read(source, behavior, spec), behavior)
        if difference := spec.difference(policy.spec):
            raise PipelineError(f"{source} does not fit the behaviour '{behavior}': {difference}.")
        return Actor(policy, seed, deterministic)

    def check(self, source: str) -> None:
        """Refuse weights that are missing or unreadable now, and not once the game has started."""
        if pt_files.is_from_mlagents(source):
            pt_files.check(source)
        elif is_address(source):
            fetch_model(source, self.output_dir)
        elif not Path(source).expanduser().is_file():
            checkpoint_files(self.folder(source), split_source(source)[1])

    def lessons_reached(self, settings: RunSettings) -> dict[str, int]:
        """By the run that this one continues."""
        source = settings.continue_from
        if not source:
            return {}
        if not pt_files.is_from_mlagents(source):
            raise PipelineError(
                f"continue_from: {source} holds no .pt file of ML-Agents. For a run of this "
                "trainer, use resume, fork or init_from."
            )
        recorded, reached = pt_files.lessons_of(source), {}
        for name, listed in settings.curriculum.lessons.items():
            if name in recorded:
                reached[name] = min(recorded[name], len(listed) - 1)
            else:
                log.warning(
                    "The run did not record its lesson of '%s'. Unless you name one, with "
                    "lesson.%s=N or --lesson %s=N, it starts from the first.",
                    *(name, name, name),
                )
        return reached

    def earlier_policies(self, settings: RunSettings) -> list[Checkpoint]:
        """Those of the run that this one continues."""
        return pt_files.history_of(settings.continue_from) if settings.continue_from else []


def _an_id(text: str) -> str:
    """A file's own words must not be taken for a path."""
    if not is_run_id(text):
        raise PipelineError(f"The model names its run as {text!r:.80}, which is no run's id.")
    return text
