"""Which behaviour, group and team each agent of a third-party game belongs to."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from pipeline.data.arrays import NONE
from pipeline.data.specs import BehaviorSpec, Sensor
from pipeline.envs.gym.spaces import Spaces, check_names
from pipeline.envs.gym.third_party import ArenaSettings, Game, kind_of
from pipeline.envs.gym.wrappers import Wrapping
from pipeline.envs.protocol import Seat
from pipeline.envs.slots import Slots
from pipeline.errors import PipelineError, choices


class Member(NamedTuple):
    """A living agent."""

    behavior: str
    group: Hashable
    team: int
    seat: int
    slot: int = 0
    group_number: int = 0  # among all the arenas' groups


class Seating:
    """`first_observation` gives an agent's, and is called only where its space leaves doubt."""

    def __init__(
        self,
        game: Game,
        settings: ArenaSettings,
        wrapping: Wrapping,
        state: Sequence[Sensor],
        first_observation: Callable[[Hashable], Any],
    ) -> None:
        self._settings, self._wrapping, self._state = settings, wrapping, state
        self.spaces: dict[str, Spaces] = {}
        self.specs: dict[str, BehaviorSpec] = {}
        self._declared: dict[str, tuple[Any, Any]] = {}
        self._teams: dict[Hashable, int] = {}
        self._slots: dict[str, Slots] = defaultdict(Slots)
        self._groups = Slots()
        self._behaviors = game.behaviors()
        self._seats = {agent: index for index, agent in enumerate(self._behaviors)}
        self.seats = []
        for agent, behavior in self._behaviors.items():
            self._declare(behavior, game, agent, partial(first_observation, agent))
            name = agent if isinstance(agent, str) else f"{behavior}_{agent}"
            self.seats.append(Seat(behavior, name, self.member(game, agent).group))
        check_names(settings, list(self.spaces.values()))
        if isinstance(settings.groups, tuple):
            agents = list(map(str, self._behaviors))
            for name in set().union(*settings.groups) - set(agents):
                raise PipelineError(f"env.groups: no agent is '{name}'. {choices(name, agents)}")

    def follow_change(self, game: Game) -> None:
        """A lesson has had the game made again. It may have more agents, but no other spaces."""
        for agent, behavior in game.behaviors().items():
            behavior = self._behaviors.setdefault(agent, behavior)
            if behavior not in self.spaces or game.spaces(agent) == self._declared[behavior]:
                continue
            known = self.spaces[behavior].spec
            now = Spaces(*game.spaces(agent), self._settings).spec
            difference = known.difference(now)
            if difference or known.actions != now.actions or _codes(known) != _codes(now):
                raise PipelineError(
                    f"With a lesson's arguments, the spaces of '{behavior}' change "
                    f"({difference or 'their ranges differ'}). A policy needs the same ones in "
                    "every lesson, so have the game pad them to the largest."
                )

    def member(self, game: Game, agent: Hashable) -> Member:
        """Without a slot."""
        groups, behavior = self._settings.groups, self._behaviors.get(agent) or kind_of(agent)
        self._declare(behavior, game, agent, None)
        group: Hashable = ("alone", agent)
        if groups == "kind" or (groups == "auto" and not game.takes_turns):
            group = behavior
        elif isinstance(groups, tuple):
            group = next((names for names in groups if str(agent) in names), group)
        # Agents that come and go under ever new names are not given a team each.
        side = group if agent in self._behaviors else behavior
        team = self._teams.setdefault(side, len(self._teams))
        return Member(behavior, group, team, self._seats.get(agent, NONE))

    def enter(self, arena: int, game: Game, agent: Hashable) -> Member:
        behavior, group, team, seat, *_ = self.member(game, agent)
        slot = self._slots[behavior].take((arena, agent))
        return Member(behavior, group, team, seat, slot, self._groups.take((arena, group), agent))

    def leave(self, arena: int, agent: Hashable, member: Member) -> None:
        self._slots[member.behavior].release((arena, agent))
        self._groups.release((arena, member.group), agent)

    def _declare(
        self, behavior: str, game: Game, agent: Hashable, example: Callable[[], Any] | None
    ) -> None:
        if behavior not in self.spaces:
            declared = self._declared[behavior] = game.spaces(agent)
            self.spaces[behavior] = Spaces(*declared, self._settings, example)
            spec = self._wrapping.spec(self.spaces[behavior].spec)
            self.specs[behavior] = replace(spec, sensors=(*spec.sensors, *self._state))


def _codes(spec: BehaviorSpec) -> list[Any]:
    return [sensor.choices for sensor in spec.sensors]
