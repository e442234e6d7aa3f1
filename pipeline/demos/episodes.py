"""Episodes in Gymnasium's terms, as one demonstration."""

from collections.abc import Iterable
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from pipeline.data.arrays import Array
from pipeline.data.specs import ActionSpec
from pipeline.data.step import ACTIVE, TERMINATED, TRUNCATED, Actions, Step
from pipeline.demos.parsing import Demonstration
from pipeline.envs.gym.observations import Reading, Space, leaves
from pipeline.envs.gym.spaces import Spaces
from pipeline.errors import PipelineError
from pipeline.settings.defaults import conf_file


class Episode(NamedTuple):
    """T decisions of one agent. For a `Dict` or a `Tuple` space, the arrays are in a like nest."""

    observations: Any  # [T + 1, ...] with the one that follows the last action
    actions: Any  # [T, ...]
    rewards: Any  # [T]
    terminated: bool = False  # False if it was only cut short, as by a time limit


def demonstration_of(
    episodes: Iterable[Episode], observation: Space, action: Space, path: Path
) -> Demonstration:
    """The spaces are read as `env=gym` reads them by default, so that a policy fits the game."""
    if not (episodes := list(episodes)):
        raise PipelineError(f"{path}: there are no episodes.")
    defaults = conf_file("env/shared/third_party")
    how = Reading.parse({key: defaults[key] for key in Reading.model_fields})
    converter = Spaces(observation, action, how, lambda: episodes[0].observations)
    steps, actions = [], []
    for number, episode in enumerate(episodes):
        try:
            steps.append(_reports(episode, converter))
            actions.append(_actions(episode, action, converter.spec.actions))
        except (PipelineError, ValueError, TypeError, LookupError) as error:
            raise PipelineError(f"{path}, episode {number}: {error}") from None
    obs, reward, status = zip(*steps, strict=True)
    continuous, discrete = map(np.concatenate, zip(*actions, strict=True))
    return Demonstration(
        path,
        "",
        converter.spec,
        [np.concatenate(sensor) for sensor in zip(*obs, strict=True)],
        None,
        Actions(continuous.astype(np.float32), discrete.astype(np.int64)),
        np.concatenate(reward),
        np.concatenate(status),
    )


def _reports(episode: Episode, converter: Spaces) -> tuple[list[Array], Array, Array]:
    """[T + 1] each: the observations, the rewards that came with them, and the statuses."""
    obs = converter.observe(episode.observations)
    reward = np.append(0, episode.rewards).astype(np.float32)
    if len(obs[0]) != len(reward):
        raise PipelineError(
            f"{len(reward) - 1} rewards need {len(reward)} observations, with the one after the "
            f"last action, and there are {len(obs[0])}. If that one was not kept, repeat the last."
        )
    Step.of(np.arange(len(reward)), obs, reward).check(converter.spec, "its arrays")
    status = np.full(len(reward), ACTIVE)
    status[-1] = TERMINATED if episode.terminated else TRUNCATED
    return obs, reward, status


def _actions(episode: Episode, space: Space, spec: ActionSpec) -> tuple[Array, Array]:
    """[T + 1, ...] the continuous and the discrete ones. The last observation gets zeros."""
    count = len(episode.rewards)
    boxes, branches = [np.zeros((count, 0))], [np.zeros((count, 0))]
    for path, leaf in leaves(space):
        given = np.asarray(reduce(getitem, path, episode.actions), float)
        if len(given) != count or given.size != count * np.prod(leaf.shape or ()):
            raise PipelineError(
                f"expected {count} actions of {leaf}, one for each reward, and found an array of "
                f"shape {list(given.shape)}."
            )
        (boxes if isinstance(leaf, spaces.Box) else branches).append(given.reshape(count, -1))
    continuous, discrete = np.hstack(boxes), np.hstack(branches) - (spec.first or 0)
    is_a_choice = (discrete >= 0) & (discrete < spec.branches) & (discrete == discrete.round())
    if not (np.isfinite(continuous).all() and is_a_choice.all()):
        raise PipelineError(f"an action is not in {space}.")
    # An agent's own sample is often kept as it was before the game clipped it.
    continuous = continuous.clip(spec.middle - spec.reach, spec.middle + spec.reach)
    return np.pad(continuous, [(0, 1), (0, 0)]), np.pad(discrete, [(0, 1), (0, 0)])
