"""A team of several behaviours, laid out as one behaviour with padding."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

import numpy as np

from pipeline.data.arrays import Array
from pipeline.data.specs import ActionSpec, BehaviorSpec, Sensor
from pipeline.data.step import Actions, Step


@dataclass(frozen=True)
class TeamSpec(BehaviorSpec):
    """Behaviours that share groups. As one behaviour they share episodes, a table and a critic.

    The first sensor says which member an agent is. The members' sensors follow side by side, and
    an agent has zeros in those that it lacks. Members with equal sensors share them. Actions are
    padded to the largest member's: a choice that an agent lacks is masked, a branch that it lacks
    has one choice, and continuous values are in -1..1.
    """

    names: tuple[str, ...]
    members: tuple[BehaviorSpec, ...]
    places: tuple[tuple[int, ...], ...]  # for each member, where its sensors are among the team's

    @classmethod
    def of(cls, members: Mapping[str, BehaviorSpec]) -> "TeamSpec":
        specs = tuple(members.values())
        sensors = [Sensor("member", (1,), "categories", choices=((0, len(specs)),))]
        first: dict[tuple[Sensor, ...], int] = {}
        visible = [spec.for_policy.sensors for spec in specs]
        hidden = [spec.sensors[len(own) :] for spec, own in zip(specs, visible, strict=True)]
        for name, block in zip([*members] * 2, visible + hidden, strict=True):
            if block not in first:
                first[block] = len(sensors)
                sensors += [replace(sensor, name=f"{name}.{sensor.name}") for sensor in block]
        places = tuple(
            tuple(first[block] + index for block in blocks for index in range(len(block)))
            for blocks in zip(visible, hidden, strict=True)
        )
        sizes = zip_longest(*(spec.actions.branches for spec in specs), fillvalue=1)
        actions = ActionSpec(max(spec.actions.continuous for spec in specs), tuple(map(max, sizes)))
        return cls(tuple(sensors), actions, tuple(members), specs, places)

    @property
    def name(self) -> str:
        names = self.names
        return "+".join(names if len(names) <= 3 else (names[0], f"{len(names) - 1} more"))

    @cached_property
    def for_policy(self) -> "TeamSpec":
        return self.of({name: spec.for_policy for name, spec in members_of("", self).items()})

    @cached_property
    def owned(self) -> Array:
        """[members, sensors] whether a sensor is the member's own, and not padding."""
        return np.array([np.isin(range(len(self.sensors)), own) for own in self.places])

    @cached_property
    def choices(self) -> tuple[Array, ...]:
        """For each member, where its discrete choices are among the team's."""
        starts = [span.start for span in self.actions.spans]
        return tuple(
            np.array([starts[i] + j for i, n in enumerate(branches) for j in range(n)], np.int64)
            for branches in (spec.actions.branches for spec in self.members)
        )

    def sensor_name(self, member: str, own_name: str) -> str:
        """What the team calls one of a member's sensors. A name that it lacks stays as it is."""
        index = self.names.index(member)
        pairs = zip(self.members[index].sensors, self.places[index], strict=True)
        return next((self.sensors[i].name for own, i in pairs if own.name == own_name), own_name)

    def pad(self, member: int, step: Step) -> Step:
        """One member's reports as the team's. Its slot s becomes s * members + member."""
        own, count = dict(zip(self.places[member], step.obs, strict=True)), len(step)
        own[0] = np.full((count, 1), member, np.float32)
        obs = tuple(
            own[index] if index in own else np.zeros((count, *sensor.shape), sensor.dtype)
            for index, sensor in enumerate(self.sensors)
        )
        mask = np.zeros((count, self.actions.choices), bool)
        mask[:, self.choices[member]] = True if step.mask is None else step.mask
        for span in self.actions.spans[len(self.members[member].actions.branches) :]:
            mask[:, span.start] = True
        return replace(step, slot=step.slot * len(self.members) + member, obs=obs, mask=mask)

    def unpad(self, member: int, step: Step) -> Step:
        """Reports of one member's agents, with its own sensors and mask."""
        choices = self.choices[member]
        mask = step.mask[:, choices] if step.mask is not None and len(choices) else None
        return replace(step, obs=tuple(step.obs[i] for i in self.places[member]), mask=mask)

    def pad_actions(self, member: int, actions: Actions) -> Actions:
        spec, padded = self.members[member].actions, Actions.zeros(len(actions.discrete), self)
        unit = (actions.continuous - spec.middle) / np.maximum(spec.reach, 1e-9)
        padded.continuous[:, : spec.continuous] = unit
        padded.discrete[:, : len(spec.branches)] = actions.discrete
        return padded

    def unpad_actions(self, member: int, actions: Actions) -> Actions:
        spec = self.members[member].actions
        continuous = spec.middle + spec.reach * actions.continuous[:, : spec.continuous]
        return Actions(continuous, actions.discrete[:, : len(spec.branches)])


def rows_by_member(obs: Sequence[Array]) -> Iterator[tuple[int, Array]]:
    """Each member that a team's observations hold, with its rows among them."""
    member = obs[0][:, 0]
    return ((int(each), (member == each).nonzero()[0]) for each in np.unique(member))


def members_of(name: str, spec: BehaviorSpec) -> dict[str, BehaviorSpec]:
    """The behaviours of a team, or else the one behaviour."""
    if isinstance(spec, TeamSpec):
        return dict(zip(spec.names, spec.members, strict=True))
    return {name: spec}


def spec_from_plain(plain: dict[str, Any]) -> BehaviorSpec:
    if "members" not in plain:
        return BehaviorSpec.from_plain(plain)
    members = map(BehaviorSpec.from_plain, plain["members"])
    return TeamSpec.of(dict(zip(plain["names"], members, strict=True)))
