"""Training, playing and recording from a script or a notebook."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from pipeline.data.arrays import Array
from pipeline.data.step import Actions, Step
from pipeline.demos.episodes import Episode, demonstration_of
from pipeline.demos.writing import write
from pipeline.envs.gym.observations import Space
from pipeline.errors import PipelineError, choices
from pipeline.nets.action_distribution import ActionDistribution
from pipeline.nets.players import Actor, Decision, Script, ScriptedPlayer
from pipeline.nets.policy import Policy
from pipeline.nets.threads import restoring_threads
from pipeline.runs.sources import policy_in
from pipeline.settings.groups import BUILT_IN_GROUPS, Groups
from pipeline.settings.interpolation import escaped
from pipeline.settings.overrides import Override
from pipeline.stages import trained
from pipeline.stages.command import Command, command_line
from pipeline.stages.dispatch import evaluation_of, run_stage
from pipeline.stages.evaluate import Evaluated
from pipeline.stages.sources import Sources
from pipeline.sweeps.sweep import is_asked_for
from pipeline.system.console import show_log
from pipeline.training.callbacks import Callback
from pipeline.training.callbacks import Training as Training  # For `pipeline.Training`.

if TYPE_CHECKING:
    import pandas as pd

Observations = ArrayLike | Sequence[ArrayLike] | Mapping[str, ArrayLike]


@dataclass(frozen=True)
class Result:
    """What `train` returns."""

    folder: Path
    run_id: str | None  # None until an offline run has been synced
    steps: int
    train_seconds: float
    eval_return: float | None


@restoring_threads()
def train(
    *overrides: str,
    config_dir: str | Path | None = None,
    callbacks: Sequence[Callback | str] = (),
    **settings: Any,
) -> Result:
    """Train as `python -m pipeline` would with these overrides. Keywords are more of them.

    A callback that is given by its class's name is stored with the run, and one that is an object
    is not.
    """
    objects = [each for each in callbacks if isinstance(each, Callback)]
    names = [each for each in callbacks if isinstance(each, str)]
    if len(objects) + len(names) < len(callbacks):
        raise PipelineError("callbacks: each should be a pipeline.Callback, or a class's name.")
    if names:
        settings["callbacks"] = names
    command, typed = _command(overrides, config_dir, settings)
    if command.stage.stage != "train":
        raise PipelineError("train() runs only stage=train.")
    summary = run_stage(command, typed, objects)
    figures = (summary[key] for key in ("run_id", "steps", "train_seconds", "eval_return"))
    return Result(Path(summary["folder"]), *figures)


@restoring_threads()
def record(
    player: Script, folder: str | Path, *overrides: str, episodes: int = 10, **settings: Any
) -> list[Path]:
    """Write `.demo` files of `player(obs, mask)` in the environment that the overrides choose."""
    run = _command(overrides, None, settings)[0].settings
    eval_envs = trained.eval_envs_of(run)
    return trained.record(
        eval_envs, lambda _, spec: ScriptedPlayer(player, spec), run.seed, episodes, Path(folder)
    )


def save_demos(
    path: str | Path,
    episodes: Iterable[Episode],
    observation_space: Space,
    action_space: Space,
) -> Path:
    """Write arrays as a new `.demo` file, which `demos` then takes. The spaces are Gymnasium's."""
    path = Path(path).expanduser()
    if path.suffix != ".demo" or path.exists():
        raise PipelineError(f"{path}: name a file that ends in .demo, and does not exist yet.")
    write(demonstration_of(episodes, observation_space, action_space, path))
    return path


@restoring_threads()
def evaluate(
    run: str | Path, *overrides: str, config_dir: str | Path | None = None, **settings: Any
) -> Evaluated:
    """Score a run, a checkpoint, an ONNX file or an MLflow model, as `stage=evaluate` would."""
    named = {"stage": "evaluate", "run": escaped(str(run))}
    return evaluation_of(*_command(overrides, config_dir, settings | named))


@restoring_threads()
def explain(
    run: str | Path, *overrides: str, config_dir: str | Path | None = None, **settings: Any
) -> "pd.DataFrame":
    """Play a run's agents for `episodes`, and give a row for each of their decisions.

    It has what the agent saw and did, how likely that was, the rewards, and the critic's value and
    advantage in the game's units. `run` may also be `RUN@best` or `RUN@STEP`.
    """
    from pipeline.stages.explain import decisions  # Only this waits for pandas.

    named = {"stage": "explain", "run": escaped(str(run))}
    command, _ = _command(overrides, config_dir, settings | named)
    assert command.folder is not None
    return decisions(command.settings, str(run), command.folder, command.stage.episode_count)


class TrainedPolicy:
    """Acts for a batch of agents. With an LSTM, row i must be the same agent in every call."""

    def __init__(self, policy: Policy, deterministic: bool, seed: int) -> None:
        self.spec = policy.spec
        self._actor = Actor(policy, seed, deterministic)

    def act(
        self,
        obs: Observations,
        mask: ArrayLike | None = None,
        first: ArrayLike = False,
    ) -> Actions:
        """`obs` is [N, ...], or for several sensors a list of those, or a dict by their names.

        `mask` [N, choices] is true where allowed. `first` [N] is true where an episode begins.
        The actions are the game's own, as an exported model's are.
        """
        decision, _ = self._decide(obs, mask, first)
        return decision.actions.as_exported(self.spec.actions)

    def distribution(
        self,
        obs: Observations,
        mask: ArrayLike | None = None,
        first: ArrayLike = False,
    ) -> ActionDistribution:
        """What `act` would draw from, given the same arguments. It changes no memory."""
        before = copy.deepcopy((self._actor.memories, self._actor.rng))
        decision, allowed = self._decide(obs, mask, first)
        self._actor.memories, self._actor.rng = before
        return ActionDistribution.of(self._actor.policy, decision.outputs, allowed)

    def _decide(
        self, obs: Observations, mask: ArrayLike | None, first: ArrayLike
    ) -> tuple[Decision, Array | None]:
        sensors = self.spec.sensors
        given: Any = obs
        names = [sensor.name for sensor in sensors]
        if isinstance(obs, Mapping) and obs.keys() >= set(names):
            given = obs = [obs[name] for name in names]
        if isinstance(obs, Mapping) or (len(sensors) > 1 and len(given) < len(sensors)):
            raise PipelineError(
                f"obs: give an array for each of the sensors {names}, in a list or a dict."
            )
        listed = len(sensors) > 1 or (
            isinstance(obs, list | tuple) and np.ndim(given[0]) > len(sensors[0].shape)
        )
        arrays = [
            _batch(part, s.shape)
            for part, s in zip(given if listed else [obs], sensors, strict=False)
        ]
        count = len(arrays[0])
        allowed = None if mask is None else np.asarray(mask, bool).reshape(count, -1)
        step = Step.of(np.arange(count), arrays, mask=allowed)
        step.check(self.spec, "act()")
        return self._actor.decide(step, np.broadcast_to(np.logical_not(first), count)), allowed


def _batch(values: Any, shape: tuple[int, ...]) -> Array:
    array = np.array(values)
    array = array if array.dtype == np.uint8 and len(shape) == 3 else array.astype(np.float32)
    return array[None] if array.shape == shape else array


def load_policy(
    run: str | Path,
    behavior: str | None = None,
    *,
    deterministic: bool = True,
    seed: int = 0,
    output_dir: str | Path = "outputs",
    trust: bool = False,
) -> TrainedPolicy:
    """`run` is a run, `RUN@best`, `RUN@STEP`, a checkpoint, or a model's MLflow address."""
    sources = Sources(Path(output_dir))
    if trust:
        sources.trust(str(run))
    checkpoint = sources.read(str(run))
    if behavior is not None and behavior not in checkpoint["policies"]:
        hint = choices(behavior, checkpoint["policies"])
        raise PipelineError(f"The run has no behaviour '{behavior}'. {hint}")
    return TrainedPolicy(policy_in(checkpoint, behavior), deterministic, seed)


def _command(
    overrides: Sequence[str], config_dir: str | Path | None, settings: dict[str, Any]
) -> tuple[Command, str]:
    show_log()
    groups, given = Groups(config_dir), list(map(Override.read, overrides))
    for key, value in settings.items():
        is_a_choice = key in BUILT_IN_GROUPS and isinstance(value, str)
        given.append(Override(key, value) if is_a_choice else Override.of(key, value))
    if is_asked_for(groups, given):
        raise PipelineError("A sweep or a search runs only as a command: python -m pipeline -m.")
    return Command.of(groups, given), command_line(given, groups.config_dir)
