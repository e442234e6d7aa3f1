"""One behaviour's agents in one Unity process: from their records to steps, and back."""

import logging
from collections.abc import Collection
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np

from pipeline.data.arrays import Array, every
from pipeline.data.specs import BehaviorSpec
from pipeline.data.step import ACTIVE, TERMINATED, TRUNCATED, Step
from pipeline.envs.slots import Slots
from pipeline.envs.unity.actions import ActionEncoder, action_spec
from pipeline.envs.unity.messages import AgentInfoList
from pipeline.envs.unity.observations import ObservationDecoder, Order

log = logging.getLogger(__name__)
_SCALARS = attrgetter("id", "done", "max_step_reached", "group_id", "reward", "group_reward")


def split_key(key: str) -> tuple[str, int]:
    """`Name?team=N` as its name and its team."""
    name, marked, team = key.rpartition("?team=")
    return (name, int(team)) if marked and team.removeprefix("-").isdecimal() else (key, 0)


class AgentRegistry:
    """Gives the living agents of one process their slots, and their groups numbers.

    Unity does not say who shares a game, so each group is an arena of its own.
    """

    def __init__(self) -> None:
        self.slots, self.groups = Slots(), Slots()
        # By key and agent id: its slot, its group's number, and Unity's id of that group.
        self.living: dict[tuple[str, int], tuple[int, int, int]] = {}
        self._left: list[tuple[str, int, int]] = []

    def enter(self, key: str, agent: int, group_id: int) -> tuple[int, int, int]:
        """An agent can be put in a group, or taken out of one, before any of its reports."""
        entry = self.living.get((key, agent))
        if entry is None or entry[2] != group_id:
            if entry is not None:
                self._left.append((key, agent, entry[2]))
            group = self.groups.take(_group_key(key, agent, group_id), member=(key, agent))
            entry = self.living[key, agent] = (self.slots.take((key, agent)), group, group_id)
        return entry

    def leave(self, key: str, agent: int, group_id: int) -> tuple[int, int, int]:
        """A game may unregister an agent just before it ends. It still ends in its group."""
        entry = self.enter(key, agent, group_id or self.living[key, agent][2])
        del self.living[key, agent]
        self.slots.release((key, agent))
        self._left.append((key, agent, entry[2]))
        return entry

    def free_empty_groups(self) -> None:
        """Only after a whole message, so that no number means two groups within one step."""
        for key, agent, group_id in set(self._left):
            entry = self.living.get((key, agent))
            if entry is None or entry[2] != group_id:
                self.groups.release(_group_key(key, agent, group_id), member=(key, agent))
        self._left.clear()


def _group_key(key: str, agent: int, group_id: int) -> int | tuple[str, int]:
    """Unity's group ids hold across behaviours. Its group 0 is no group."""
    return group_id or (key, agent)


class AgentList:
    """The agents under one key, such as `Striker?team=1`."""

    def __init__(
        self,
        brain: Any,
        first: bytes,
        versions: tuple[str, str],
        order: Order,
        for_critics: Collection[str] = (),
    ) -> None:
        protocol, package = versions
        self.key: str = brain.brain_name
        self._decoder = ObservationDecoder(AgentInfoList.FromString(first).value[0], package, order)
        sensors = [
            replace(sensor, role="critic") if sensor.name in for_critics else sensor
            for sensor in self._decoder.sensors
        ]
        self._order = sorted(range(len(sensors)), key=lambda i: sensors[i].role == "critic")
        self.spec = BehaviorSpec(tuple(sensors[i] for i in self._order), action_spec(brain))
        self.encoder = ActionEncoder(self.spec.actions, protocol[:4] in ("1.0.", "1.1.", "1.2."))
        self.asking = 0  # how many actions the last list wants
        self._warned = False

    def _allow_something(self, mask: Array, done: tuple[bool, ...]) -> None:
        """Only a development build checks that a branch has a legal choice."""
        actions = self.spec.actions
        legal = np.logical_or.reduceat(mask, [span.start for span in actions.spans], 1)
        if not every(legal):
            mask |= ~legal.repeat(actions.branches, 1)
            of_the_living = legal[~np.array(done)]
            if not self._warned and not every(of_the_living):
                self._warned = True
                log.warning(
                    "An agent of '%s' has every choice of branch %d masked, so it may take any. "
                    "Leave one unmasked, such as a no-op.",
                    self.key,
                    of_the_living.all(0).argmin(),
                )

    def step(self, data: bytes, team: int, registry: AgentRegistry) -> Step | None:
        key, agents = self.key, AgentInfoList.FromString(data).value
        obs, mask = self._decoder.decode(data, agents, self.spec.actions.choices)
        ids, done, interrupted, group_ids, reward, group_reward = zip(
            *map(_SCALARS, agents), strict=True
        )
        if mask is not None:
            self._allow_something(mask, done)
        # Ends come first, since an id can end and begin again in one list. An end with no
        # earlier decision, as after a reset, means nothing.
        order, entries, status = [], [], []
        if any(done):
            for index, agent in enumerate(ids):
                if done[index] and (key, agent) in registry.living:
                    order.append(index)
                    entries.append(registry.leave(key, agent, group_ids[index]))
                    status.append(TRUNCATED if interrupted[index] else TERMINATED)
        deciding = [index for index, ended in enumerate(done) if not ended]
        entries += [registry.enter(key, ids[i], group_ids[i]) for i in deciding]
        self.asking = len(deciding)
        if not entries:
            return None
        rows = np.array(order + deciding) if len(deciding) < len(ids) else slice(None)
        slot, group, _ = zip(*entries, strict=True)
        groups = np.array(group, np.int64)
        return Step(
            slot=np.array(slot, np.int64),
            obs=tuple(obs[sensor][rows] for sensor in self._order),
            mask=None if mask is None else mask[rows],
            reward=np.array(reward, np.float32)[rows],
            status=np.array(status + [ACTIVE] * len(deciding), np.int8),
            group=groups,
            group_reward=np.array(group_reward, np.float32)[rows],
            arena=groups,
            team=np.array([team] * len(entries), np.int64),
            outcome=None,
            ended=len(order),
        )
