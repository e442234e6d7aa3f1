"""VMAS scenarios, whose simulator plays all its copies at once."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from pipeline.data.arrays import Array
from pipeline.data.step import ACTIVE, Actions, Step
from pipeline.envs.gym.spaces import Spaces
from pipeline.envs.gym.third_party import explaining_kwargs, kind_of, statuses_of
from pipeline.envs.parameters import Parameters
from pipeline.envs.protocol import EnvContext, EnvSettings, Seat, Tick
from pipeline.errors import PipelineError, choices

#: The random play that shows whether a scenario's agents all get one reward.
_TRIAL_COPIES, _TRIAL_TICKS = 64, 50


class VmasSettings(EnvSettings):
    groups_span_behaviors = True

    id: str
    shared_reward: Literal["auto", "none", "sum", "mean"]

    @property
    def label(self) -> str:
        return self.id


class Vmas:
    """The agents of one kind share a behaviour, and in each copy they are a group and a team."""

    def __init__(self, settings: VmasSettings, context: EnvContext) -> None:
        try:
            import vmas
        except ImportError:
            raise PipelineError('env=vmas needs pip install ".[vmas]".') from None
        known = [*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios]
        if settings.id not in known and not settings.id.endswith(".py"):
            raise PipelineError(
                f"env.id: VMAS has no '{settings.id}'. {choices(settings.id, known)}"
            )
        self._copies = np.arange(settings.num_envs)
        self._shared_random = vmas.simulator.environment.Environment.vmas_random_state
        self._random = self._shared_random[:]

        def new(copies: int, seed: int) -> Any:
            kwargs = deepcopy(settings.kwargs) | {"dict_spaces": False}  # That is only a container.
            with explaining_kwargs(settings.kwargs):
                return vmas.make_env(
                    settings.id, copies, seed=seed, terminated_truncated=True, **kwargs
                )

        with self._own_random_state():
            trial = None
            if settings.shared_reward == "auto":
                trial = _rewards_of_random_play(new(_TRIAL_COPIES, 0))
            self._env = new(settings.num_envs, context.seed)
        kinds = [kind_of(agent.name) for agent in self._env.agents]
        self.seats = [
            Seat(kind, agent.name, kind)
            for kind, agent in zip(kinds, self._env.agents, strict=True)
        ]
        self._members: dict[str, list[int]] = defaultdict(list)  # by behaviour
        for index, kind in enumerate(kinds):
            self._members[kind].append(index)
        self._spaces = {name: self._spaces_of(name) for name in self._members}
        self.specs = {name: each.spec for name, each in self._spaces.items()}
        self._sharing = dict.fromkeys(self._members, settings.shared_reward)
        if trial is not None:
            for name, members in self._members.items():
                self._choose_sharing(name, trial[members])

    def _choose_sharing(self, name: str, rewards: Array) -> None:
        """`rewards` is [members, moments]."""
        shared = len(rewards) > 1 and rewards.any() and (rewards == rewards[0]).all()
        self._sharing[name] = "mean" if shared else "none"
        if len(rewards) > 1:
            note = (
                "Its agents all get one reward, which counts once. env.shared_reward changes that."
                if shared
                else "Its agents' rewards are added up. If they are copies of one reward, set "
                "env.shared_reward=mean."
            )
            self.specs[name] = replace(self.specs[name], notes=(note,))

    def set_parameters(self, parameters: Parameters) -> None:
        if parameters:
            raise PipelineError("A VMAS scenario cannot take parameters. Set env.kwargs instead.")

    def reset(self) -> Tick:
        with self._own_random_state():
            return Tick(self._steps(self._copies, self._env.reset()), 0)

    def step(self, actions: Mapping[str, Actions]) -> Tick:
        moves: dict[int, Array] = {}
        for name, members in self._members.items():
            given = self._spaces[name].act(actions[name])  # VMAS moves them to its device.
            moves |= zip(members, np.split(given, len(members)), strict=True)
        with self._own_random_state():
            seen, rewards, terminated, truncated, _ = self._env.step(
                [m for _, m in sorted(moves.items())]
            )
            status = statuses_of(_arrays(terminated), _arrays(truncated))
            # Some scenarios give [copies, 1].
            reward = np.stack([_arrays(each).reshape(len(status)) for each in rewards])
            over = np.flatnonzero(status)
            if not len(over):
                return Tick(self._steps(self._copies, seen, reward), len(self._copies))
            ends = self._steps(over, seen, reward, status)
            seen = self._restart(over)
        goes_on = self._steps(self._copies, seen, reward * (status == ACTIVE))
        return Tick({n: Step.join([ends[n], goes_on[n]]) for n in ends}, len(self._copies))

    def close(self) -> None:
        """There is nothing to release."""

    def _restart(self, copies: Array) -> Any:
        if len(copies) == len(self._copies):
            return self._env.reset()
        for copy in copies.tolist():
            self._env.reset_at(copy, return_observations=False)
        return self._env.get_from_scenario(True, False, False, False)[0]

    def _steps(
        self, copies: Array, seen: Any, reward: Array | None = None, status: Array | None = None
    ) -> dict[str, Step]:
        """These copies' reports, agent after agent. `reward` is [agents, E] and `status` [E]."""
        steps = {}
        for team, (name, members) in enumerate(self._members.items()):
            sensors = zip(
                *(self._spaces[name].observe(_arrays(seen[i])) for i in members), strict=True
            )
            obs = [np.concatenate([part[copies] for part in parts]) for parts in sensors]
            arena = np.tile(copies, len(members))
            number = np.arange(len(members)).repeat(len(copies))
            own = np.zeros(len(arena)) if reward is None else reward[members][:, copies].ravel()
            shared = np.zeros(len(arena))
            if self._sharing[name] != "none":
                combine = np.mean if self._sharing[name] == "mean" else np.sum
                shared = np.tile(combine(own.reshape(len(members), -1), axis=0), len(members))
                own = np.zeros(len(arena))
            steps[name] = Step.of(
                arena * len(members) + number,
                obs,
                own,
                ACTIVE if status is None else status[arena],
                group=arena * len(self._members) + team,
                group_reward=shared,
                arena=arena,
                team=team,
                seat=np.take(members, number),
            )
        return steps

    def _spaces_of(self, name: str) -> Spaces:
        both = (self._env.observation_space, self._env.action_space)
        first, *others = ([_converted(each[i]) for each in both] for i in self._members[name])
        if any(other != first for other in others):
            raise PipelineError(
                f"The agents named '{name}' have different spaces, so they cannot share a policy. "
                "Give each kind its own name in the scenario."
            )
        return Spaces(first[0], first[1])

    @contextmanager
    def _own_random_state(self) -> Iterator[None]:
        """VMAS keeps one for all its instances, so an evaluation would disturb training."""
        self._shared_random[:] = self._random
        yield
        self._random = self._shared_random[:]


def _rewards_of_random_play(env: Any) -> Array:
    """[agents, moments]"""
    ticks = [env.step(env.get_random_actions())[1] for _ in range(_TRIAL_TICKS)]
    return np.hstack([[_arrays(each).ravel() for each in rewards] for rewards in ticks])


def _converted(space: Any) -> spaces.Space[Any]:
    """VMAS has the spaces of Gym, which came before Gymnasium."""
    if isinstance(space, Mapping):
        return spaces.Dict({key: _converted(part) for key, part in space.items()})
    if hasattr(space, "nvec"):
        return spaces.MultiDiscrete(space.nvec)
    return spaces.Discrete(space.n) if hasattr(space, "n") else spaces.Box(space.low, space.high)


def _arrays(seen: Any) -> Any:
    if isinstance(seen, dict):
        return {key: _arrays(part) for key, part in seen.items()}
    return seen.cpu().numpy()
