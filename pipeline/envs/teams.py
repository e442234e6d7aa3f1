"""Finding the behaviours that share groups, and reporting each such team as one behaviour."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from pipeline.data.arrays import NONE, Array, grown, required_length
from pipeline.data.specs import BehaviorSpec
from pipeline.data.step import Actions, Step
from pipeline.data.teams import TeamSpec
from pipeline.envs.protocol import Environment, EnvSettings, ListsAgents, Tick
from pipeline.envs.wrappers import Wrapper, find


class Teams(Wrapper):
    """The wrapper that every collector plays through. With no team, it changes nothing.

    Without `settings` it looks for none. `allowed` may keep some behaviours apart.
    """

    def __init__(
        self,
        env: Environment,
        settings: EnvSettings | None = None,
        allowed: Callable[[list[str]], bool] = lambda _: True,
    ) -> None:
        super().__init__(env)
        self._allowed, self._looking = allowed, settings is not None
        self._watching = self._comes_late = False
        if settings is not None:
            self._watching = settings.groups_span_behaviors or not settings.share_policy
            self._comes_late = settings.behaviors_may_come_late
        self._team_of: dict[str, TeamSpec] = {}  # by member
        self._refused: list[set[str]] = []
        self._groups: dict[str, Array] = {}  # by behaviour, [slots] each living agent's group
        self._asking: dict[str, int] = {}  # by member, the decisions that the last tick wants

    @property
    def specs(self) -> Mapping[str, BehaviorSpec]:
        """The environment's, with each team in place of its members."""
        specs, teams = self.env.specs, self._team_of
        if not teams:
            return specs
        alone = {name: spec for name, spec in specs.items() if name not in teams}
        return alone | {teams[name].name: teams[name] for name in specs if name in teams}

    def add(self, team: TeamSpec) -> None:
        self._team_of |= dict.fromkeys(team.names, team)

    def form_declared(self) -> None:
        """Form the teams that the environment knows of before it plays."""
        if self._looking and (listed := find(self.env, ListsAgents)):
            groups: dict[Hashable, list[str]] = {}
            for seat in listed.seats:
                groups.setdefault(seat.group, []).append(seat.behavior)
            self._form(groups.values())

    def reset(self) -> Tick:
        tick = self.env.reset()
        self._watch(tick, reset=True)
        return self.tick(tick)

    def step(self, actions: Mapping[str, Actions]) -> Tick:
        tick = self.env.step(self.actions(actions))
        if self._watch(tick, reset=False):  # A team that forms in mid-game begins afresh.
            return replace(self.reset(), was_reset=True)
        return self.tick(tick)

    def _watch(self, tick: Tick, reset: bool) -> bool:
        """Returns whether this tick made a team."""
        if not self._watching or (len(self.env.specs) < 2 and not self._comes_late):
            return False
        if reset:
            self._groups.clear()
        for name, slots in tick.lost.items():
            if name in self._groups:
                self._groups[name][slots[slots < len(self._groups[name])]] = NONE
        moved = [self._follow(name, step) for name, step in tick.steps.items() if len(step)]
        if not any(moved) or len(self._groups) < 2:
            return False
        sharing: dict[int, list[str]] = {}
        for name, groups in self._groups.items():
            for group in set(groups.tolist()) - {NONE}:
                sharing.setdefault(group, []).append(name)
        return self._form(dict.fromkeys(map(tuple, sharing.values())))

    def tick(self, tick: Tick) -> Tick:
        """The tick with each team's members as one step, which is checked."""
        if not self._team_of:
            return tick
        steps: dict[str, list[Step]] = {}
        self._asking = {}
        for name, step in tick.steps.items():
            if not len(step):
                continue
            if not tick.checked:  # Before padding, so that a message names the member.
                step.check(self.env.specs[name], f"Behaviour '{name}'")
            self._asking[name] = len(step) - step.ended
            if team := self._team_of.get(name):
                steps.setdefault(team.name, []).append(team.pad(team.names.index(name), step))
            else:
                steps.setdefault(name, []).append(step)
        lost: dict[str, Array] = {}
        for name, slots in tick.lost.items():
            team = self._team_of.get(name)
            own = slots * len(team.names) + team.names.index(name) if team else slots
            key = team.name if team else name
            lost[key] = np.append(lost.get(key, slots[:0]), own)
        joined = {name: Step.join(parts) for name, parts in steps.items()}
        return replace(tick, steps=joined, lost=lost, checked=True)

    def actions(self, actions: Mapping[str, Actions]) -> Mapping[str, Actions]:
        """By the environment's own behaviours."""
        if not self._asking:
            return actions
        split, taken = {}, dict.fromkeys(actions, 0)
        for name, count in self._asking.items():
            if count and (team := self._team_of.get(name)):
                own = actions[team.name][taken[team.name] : taken[team.name] + count]
                split[name] = team.unpad_actions(team.names.index(name), own)
                taken[team.name] += count
            elif count:
                split[name] = actions[name]
        return split

    def _follow(self, name: str, step: Step) -> bool:
        """Returns whether any agent is in another group than its slot was."""
        known = self._groups.get(name, step.slot[:0])
        groups = self._groups[name] = grown(known, required_length(step.slot), NONE)
        moved = bool(np.count_nonzero(groups[step.slot] != step.group))
        groups[step.slot[: step.ended]] = NONE
        groups[step.slot[step.ended :]] = step.group[step.ended :]
        return moved

    def _form(self, sharing: Iterable[Collection[str]]) -> bool:
        """Behaviours are a team if they share a group, or are linked by others that do."""
        formed = False
        for names in sharing:
            members: dict[str, BehaviorSpec] = {}
            for name in names:
                if name not in members and (team := self._team_of.get(name)):
                    members |= zip(team.names, team.members, strict=True)
                members.setdefault(name, self.env.specs[name])
            first = self._team_of.get(next(iter(names)))
            together_already = len(first.names) if first else 1
            if len(members) == together_already or set(members) in self._refused:
                continue
            if self._allowed(sorted(members)):
                self.add(TeamSpec.of(dict(sorted(members.items()))))
                formed = True
            else:
                self._refused.append(set(members))
        return formed
