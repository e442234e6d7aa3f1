"""Many copies of a game that is written agent by agent, as one environment."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.arrays import Array
from pipeline.data.specs import BehaviorSpec
from pipeline.data.step import ACTIVE, Actions, Step
from pipeline.envs.gym.global_state import GlobalState
from pipeline.envs.gym.spaces import Spaces, check_names
from pipeline.envs.gym.third_party import ArenaSettings, Game, Report, kind_of
from pipeline.envs.gym.wrappers import notes_on
from pipeline.envs.parameters import Parameters
from pipeline.envs.protocol import EnvContext, Statistic, Tick, agent_id_sensor
from pipeline.envs.slots import Slots
from pipeline.errors import PipelineError, choices

log = logging.getLogger(__name__)
_EPISODES_BEFORE_A_WARNING = 100
_NOTHING = np.zeros(2)


class _Membership(NamedTuple):
    behavior: str
    group: Hashable
    team: int
    slot: int = 0
    number: int = 0  # of its group, among all the arenas'


class _Row(NamedTuple):
    report: Report
    arena: int
    slot: int
    group: int
    team: int
    group_reward: Array  # the game's own, and as the wrappers give it
    state: Any


class Arenas:
    """Steps each copy of a Gymnasium or PettingZoo game in turn. One copy is one arena."""

    def __init__(
        self,
        games: Sequence[Game],
        settings: ArenaSettings,
        context: EnvContext,
        notes: Sequence[str] = (),
    ) -> None:
        self._games, self._settings = games, settings
        self._notes = (*notes, *notes_on(games[0].env))
        self._rng = np.random.default_rng(context.seed)
        self._parameters: Parameters = {}
        self._spaces: dict[str, Spaces] = {}
        self._teams: dict[Hashable, int] = {}
        self._slots: dict[str, Slots] = defaultdict(Slots)
        self._groups = Slots()
        # For each arena, its living agents, and the group reward that each has not yet been told:
        # the game's own, and as the wrappers give it.
        self._memberships: list[dict[Hashable, _Membership]] = [{} for _ in games]
        self._pending_rewards: list[dict[Hashable, Array]] = [{} for _ in games]
        self._asking: dict[str, list[tuple[int, Hashable]]] = {}
        self._keys: set[str] = set()  # of the infos that the first episodes ended with
        self._episodes, self._started = 0, False
        self._behaviors = games[0].behaviors()
        self._state = GlobalState(games[0]) if settings.global_state else None
        self._states: list[Any] = [None] * len(games)  # the latest of each arena
        self._ids: dict[Hashable, Array] = {}  # one-hot, among the agents of its kind
        if settings.agent_id:
            for kind in set(self._behaviors.values()):
                agents = [agent for agent, own in self._behaviors.items() if own == kind]
                self._ids |= zip(agents, np.eye(len(agents), dtype=np.float32), strict=True)
        self.specs: dict[str, BehaviorSpec] = {}
        groups = defaultdict(set)
        for agent in self._behaviors:
            behavior, group, *_ = self._membership(games[0], agent)
            groups[group].add(behavior)
        self.teammates = list(groups.values())
        self._check_names(context)
        self.frames_per_second = max(games[0].env.metadata.get("render_fps", 10), 4)

    def set_parameters(self, parameters: Parameters) -> None:
        self._parameters = parameters

    def reset(self) -> Tick:
        rows: dict[str, list[_Row]] = defaultdict(list)
        self._started = True
        for arena, memberships in enumerate(self._memberships):
            for agent in list(memberships):
                self._leave(arena, agent)
            self._add_rows(arena, self._begin(arena), rows)
        return self._tick(rows, 0)

    def step(self, actions: Mapping[str, Actions]) -> Tick:
        moves: list[dict[Hashable, Any]] = [{} for _ in self._games]
        for name, asking in self._asking.items():
            given = self._spaces[name].unstack(actions[name]) if asking else []
            for (arena, agent), action in zip(asking, given, strict=True):
                moves[arena][agent] = action
        rows: dict[str, list[_Row]] = defaultdict(list)
        for arena, game in enumerate(self._games):
            reports = game.step(moves[arena])
            if over := all(report.status != ACTIVE for report in reports):
                # A game may write its next episode into the arrays that it has just returned.
                reports = [
                    r._replace(observation=deepcopy(r.observation), mask=deepcopy(r.mask))
                    for r in reports
                ]
            self._add_rows(arena, reports, rows)
            if over:
                self._look_for_statistics(reports)
                self._add_rows(arena, self._begin(arena), rows)
        return self._tick(rows, len(self._games))

    def render(self) -> Array | None:
        env = self._games[0].env
        return env.render() if getattr(env, "render_mode", None) == "rgb_array" else None

    def close(self) -> None:
        for game in self._games:
            game.env.close()

    def _begin(self, arena: int) -> list[Report]:
        game = self._games[arena]
        for name, sampler in self._parameters.items():
            owner, attribute = _attribute(game, name)
            value, old = float(sampler.draw(self._rng, 1)[0]), getattr(owner, attribute)
            whole = isinstance(old, int | np.integer) and (value.is_integer() or abs(value) > 1)
            setattr(owner, attribute, round(value) if whole else value)
        return game.reset(int(self._rng.integers(2**31)))

    def _membership(self, game: Game, agent: Hashable) -> _Membership:
        settings = self._settings
        behavior = kind = self._behaviors.get(agent) or kind_of(agent)
        if agent not in self._behaviors and (settings.agent_id or not settings.share_policy):
            raise PipelineError(
                f"env.{'agent_id' if settings.agent_id else 'share_policy'}: the agent '{agent}' "
                "is not among the environment's possible_agents. List every agent there."
            )
        if not settings.share_policy and [*self._behaviors.values()].count(kind) > 1:
            behavior = agent if isinstance(agent, str) else f"{kind}_{agent}"
        if behavior not in self._spaces:
            example = partial(_first_observation, game, agent) if not self._started else None
            self._spaces[behavior] = Spaces(*game.spaces(agent), settings, example)
            spec = self._spaces[behavior].spec
            more = (agent_id_sensor(len(self._ids[agent])),) if self._ids else ()
            state = self._state.sensors if self._state else ()
            sensors = (*spec.sensors, *more, *state)
            self.specs[behavior] = replace(spec, sensors=sensors, notes=(*self._notes, *spec.notes))
        group: Hashable = ("alone", agent)
        if settings.groups == "kind" or (settings.groups == "auto" and not game.takes_turns):
            group = kind
        elif isinstance(settings.groups, tuple):
            group = next((names for names in settings.groups if str(agent) in names), group)
        # Agents that come and go under ever new names are not given a team each.
        side = group if agent in self._behaviors else behavior
        return _Membership(behavior, group, self._teams.setdefault(side, len(self._teams)))

    def _add_rows(self, arena: int, reports: list[Report], rows: dict[str, list[_Row]]) -> None:
        memberships, pending = self._memberships[arena], self._pending_rewards[arena]
        sharing = "mean" if self._games[arena].one_reward else self._settings.shared_reward
        if sharing != "none":
            reports = self._share(arena, reports, mean=sharing == "mean")
        if self._state:
            state = self._state.read(self._games[arena], reports)
            if state is None and any(report.status == ACTIVE for report in reports):
                raise PipelineError("env.global_state: put 'state' in the info of every step.")
            self._states[arena] = self._states[arena] if state is None else state
        for report in reports:
            agent = report.agent
            if agent not in memberships:
                if report.status != ACTIVE:  # It ended before its first turn came.
                    continue
                self._enter(arena, agent)
            behavior, _, team, slot, number = memberships[agent]
            shared, state = pending.pop(agent, _NOTHING), self._states[arena]
            rows[behavior].append(_Row(report, arena, slot, number, team, shared, state))
        for report in reports:
            if report.status != ACTIVE and report.agent in memberships:
                self._leave(arena, report.agent)

    def _enter(self, arena: int, agent: Hashable) -> None:
        own = self._membership(self._games[arena], agent)
        slot = self._slots[own.behavior].take((arena, agent))
        number = self._groups.take((arena, own.group), member=agent)
        self._memberships[arena][agent] = own._replace(slot=slot, number=number)

    def _leave(self, arena: int, agent: Hashable) -> None:
        behavior, group, *_ = self._memberships[arena].pop(agent)
        self._pending_rewards[arena].pop(agent, None)
        self._slots[behavior].release((arena, agent))
        self._groups.release((arena, group), member=agent)

    def _share(self, arena: int, reports: list[Report], mean: bool) -> list[Report]:
        """Turn each group's own rewards into one reward for the group."""
        memberships, pending = self._memberships[arena], self._pending_rewards[arena]
        members, earned = defaultdict(list), defaultdict[Hashable, Array](_NOTHING.copy)
        for agent, membership in memberships.items():
            members[membership.group].append(agent)
        for report in reports:
            if report.agent in memberships:
                own = report.reward if report.own_reward is None else report.own_reward
                earned[memberships[report.agent].group] += (own, report.reward)
        for group, total in earned.items():
            share = total / (len(members[group]) if mean else 1)
            for agent in members[group]:
                pending[agent] = pending.get(agent, 0.0) + share
        game = self._games[arena]
        if game.takes_turns and any(own != shaped for own, shaped in earned.values()):
            raise PipelineError(
                "env.shared_reward: in a turn-based game, it cannot go with a wrapper that changes "
                "rewards. Share them in a wrapper too."
            )
        return [report._replace(reward=0.0, own_reward=None) for report in reports]

    def _tick(self, rows: dict[str, list[_Row]], ticks: int) -> Tick:
        tick, self._asking = Tick({}, ticks), {}
        for name, added in rows.items():
            spaces = self._spaces[name]
            reports, arena, slot, group, team, group_reward, states = zip(*added, strict=True)
            agents, observations, infos, rewards, status, masks, own = zip(*reports, strict=True)
            shared, shaped = np.array(group_reward), None
            if self._games[0].own_rewards:
                shaped, rewards = np.stack([rewards, shared[:, 1]], 1), tuple(r or 0 for r in own)
            obs = spaces.stack(observations)
            obs += [np.array([self._ids[agent] for agent in agents])] if self._ids else []
            obs += self._state.spaces.stack(states) if self._state else []
            ended = [row for row in added if row.report.status != ACTIVE and row.report.info]
            stated = any("outcome" in row.report.info for row in ended)
            tick.steps[name] = Step.of(
                slot,
                obs,
                rewards,
                status,
                mask=spaces.masks(masks),
                group=group,
                group_reward=shared[:, 0],
                shaped=shaped,
                arena=arena,
                team=team,
                outcome=[(i or {}).get("outcome", np.nan) for i in infos] if stated else None,
            )
            self._asking[name] = [(r.arena, r.report.agent) for r in added if not r.report.status]
            for key in self._settings.statistics:
                told = {row.arena: row.report.info[key] for row in ended if key in row.report.info}
                if told:
                    values = np.array(list(told.values()), float)
                    tick.statistics.append(Statistic(key, values, np.array(list(told))))
        return tick

    def _look_for_statistics(self, last: list[Report]) -> None:
        """An info's keys are known only from play, and a key may come in some episodes only."""
        if self._episodes < _EPISODES_BEFORE_A_WARNING and self._settings.statistics:
            self._episodes += 1
            self._keys.update(str(key) for report in last for key in report.info or ())
            if self._episodes == _EPISODES_BEFORE_A_WARNING:
                for name in sorted(set(self._settings.statistics) - self._keys):
                    log.warning(
                        "env.statistics: none of %d episodes ended with '%s' in its info. %s",
                        *(self._episodes, name, choices(name, self._keys) if self._keys else ""),
                    )

    def _check_names(self, context: EnvContext) -> None:
        settings, agents = self._settings, list(map(str, self._behaviors))
        check_names(settings, list(self._spaces.values()))
        for name in context.parameters:
            _attribute(self._games[0], name)
        if isinstance(settings.groups, tuple):
            for name in set().union(*settings.groups) - set(agents):
                raise PipelineError(f"env.groups: no agent is '{name}'. {choices(name, agents)}")


def _first_observation(game: Game, agent: Hashable) -> Any:
    """The agent's, or in a turn-based game the first player's."""
    reports = game.reset(0)
    return next((r for r in reports if r.agent == agent), reports[0]).observation


def _attribute(game: Game, name: str) -> tuple[Any, str]:
    """The object and attribute that a parameter, such as `length` or `world.damping`, sets."""
    *path, attribute = name.split(".")
    owner = reduce(lambda owner, part: getattr(owner, part, None), path, game.env.unwrapped)
    if not hasattr(owner, attribute):
        numbers = [
            key
            for key, value in getattr(owner, "__dict__", {}).items()
            if isinstance(value, int | float) and not key.startswith("_")
        ]
        raise PipelineError(
            f"The curriculum sets '{name}', but the environment has no such attribute. "
            + choices(attribute, numbers)
        )
    return owner, attribute
