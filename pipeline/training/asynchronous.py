"""The trainer's side of collectors that play on while it learns."""

import logging
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace

import numpy as np

from pipeline.data.arrays import Array, required_length
from pipeline.data.specs import BehaviorSpec
from pipeline.data.teams import members_of
from pipeline.envs.protocol import Environment
from pipeline.training.collector import Experience
from pipeline.training.remote import Blueprint, Request, Segment, Standings, weights_of
from pipeline.training.rollout import Rollout
from pipeline.training.trainer import Trainer

log = logging.getLogger(__name__)
#: The requests that a collector holds: one that it plays, and one so that it need not wait.
DEPTH = 2
_AHEAD = DEPTH + 1  # segments, with the one that the trainer is taking in
_MOST_STARTS = 2**16


class Numbering:
    """Each collector counts its slots and arenas from 0. This gives each a number in the run."""

    def __init__(self) -> None:
        self._numbers: dict[int, Array] = defaultdict(lambda: np.zeros(0, np.int64))
        self._used = 0

    def of(self, collector: int, own: Array | None = None) -> Array:
        """By default, all that the collector has had."""
        numbers = self._numbers[collector]
        if own is not None and (more := required_length(own) - len(numbers)) > 0:
            new = np.arange(self._used, self._used + more)
            numbers = self._numbers[collector] = np.append(numbers, new)
            self._used += more
        return numbers if own is None else np.asarray(numbers[own])


@dataclass
class Link:
    """What the trainer knows of one start of one collector."""

    index: int  # which a restart keeps
    start: int  # which no other start has
    blueprints: set[str] = field(default_factory=set)
    versions: dict[str, int] = field(default_factory=dict)
    changes: int = -1  # how many times the parameters had changed, when it was last told them
    resets: int = 0
    offered: deque[dict[str, set[int]]] = field(default_factory=deque)  # in each open request
    has_players: dict[str, set[int]] = field(default_factory=dict)
    in_play: dict[str, set[int]] = field(default_factory=dict)


class Asynchronous(Rollout):
    """Collectors play segments with the weights that were newest when they were asked to.

    The trainer takes a segment in tick by tick, as in lockstep, and only then is that collector
    asked for more than `DEPTH`. That bounds both the lag and the memory. A subclass carries the
    requests and the segments.
    """

    #: In a segment, for each behaviour.
    least_steps = 1

    def __init__(self, trainer: Trainer, env: Environment) -> None:
        super().__init__(trainer, env)
        self.links: list[Link] = []
        self._slots: dict[str, Numbering] = defaultdict(Numbering)
        self._arenas = Numbering()
        self._ticks: deque[Experience] = deque()  # of the segment that is being taken in
        self._from: Link | None = None
        self._pinned: dict[str, set[int]] = {}  # the opponents that that segment may have met
        self._changes = self._resets = self._starts = self._first_episode = 0
        self._largest_segment = 0  # in steps; a game with many agents overshoots what is asked
        self._warned = False

    def send(self, link: Link, request: Request) -> None:
        raise NotImplementedError

    def next_segment(self) -> tuple[Link, Segment]:
        """Waits for one. Each collector's come in the order of its requests."""
        raise NotImplementedError

    def connect(self, index: int) -> Link:
        """A collector has started. If it had started before, its episodes are lost."""
        for name, behavior in self.trainer.behaviors.items():
            behavior.learner.table.abandon(self._slots[name].of(index))
        self._first_episode = self._first_episode if self._starts else self._first_free_episode()
        link = Link(index, self._starts, resets=self._resets)
        self.links = [*(each for each in self.links if each.index != index), link]
        self._starts += 1
        return link

    def ask(self, link: Link) -> None:
        while len(link.offered) < DEPTH:
            self.send(link, self._request(link))

    def go_to(self, levels: dict[str, int]) -> None:
        super().go_to(levels)
        self._changes += 1

    def tick(self) -> None:
        began, seconds = time.perf_counter(), self.trainer.seconds
        while not self._ticks:
            link, segment = self.next_segment()
            self._from, self._pinned = link, self._opponents_of(link)
            link.offered.popleft()
            link.in_play = segment.in_play
            self._ticks.extend(segment.ticks)
            self._largest_segment = max(self._largest_segment, segment.steps)
            if segment.specs:
                self._declare(*segment.specs)
            self.ask(link)
        seconds["Environment"] += time.perf_counter() - began
        assert self._from is not None
        received, updating = time.perf_counter(), seconds["Update"]
        self.consistent = False
        experience = self._renumbered(self._from, self._ticks.popleft())
        changed, must_reset = self.trainer.take(experience, self._opponents_in_play)
        self.trainer.record_actions(experience)
        self._changes, self._resets = self._changes + changed, self._resets + must_reset
        self.consistent = True
        seconds["Inference"] += time.perf_counter() - received - (seconds["Update"] - updating)

    def _declare(self, specs: dict[str, BehaviorSpec], teams: dict[str, BehaviorSpec]) -> None:
        """This collector may not yet have heard of a larger team that another has found."""
        for name, spec in list(teams.items()):
            learners = {self.trainer.team_of.get(member) for member in members_of(name, spec)}
            if len(learners) == 1 and learners.isdisjoint({None, name}):
                del teams[name]
        self.trainer.add_all(specs, teams)

    def _request(self, link: Link) -> Request:
        trainer, blueprints, weights = self.trainer, {}, {}
        for name, behavior in trainer.behaviors.items():
            learner = behavior.learner
            if name not in link.blueprints:
                blueprints[name] = Blueprint.of(behavior.recording_actor(learner.policy))
            elif link.versions[name] != learner.version:
                tensors = weights_of(learner.policy)
                weights[name] = [each.detach().cpu().numpy().copy() for each in tensors]
            link.versions[name] = learner.version
        pools = {name: b.opponents for name, b in trainer.behaviors.items() if b.opponents}
        request = Request(
            self._segment_steps(),
            {name: behavior.learner.published() for name, behavior in trainer.behaviors.items()},
            blueprints,
            weights,
            {name for name, behavior in trainer.behaviors.items() if behavior.learner.finished},
            trainer.curriculum.parameters() if link.changes != self._changes else None,
            trainer.curriculum.tag,
            link.resets != self._resets,
            Standings.of(trainer.league, pools, link.has_players),
        )
        link.blueprints, link.changes, link.resets = set(link.versions), self._changes, self._resets
        link.has_players = {name: pool.drawable for name, pool in pools.items()}
        link.offered.append(link.has_players)
        return request

    def _segment_steps(self) -> int:
        """So that all the segments ahead together come to `max_lag` of the smallest rollout."""
        learners = [each.learner for each in self.trainer.behaviors.values()]
        size = min((each.rollout_size or 0 for each in learners if not each.finished), default=0)
        ahead = self.trainer.settings.max_lag * size
        return max(int(ahead / _AHEAD / len(self.links)), self.least_steps)

    def _opponents_of(self, link: Link) -> dict[str, set[int]]:
        found: dict[str, set[int]] = defaultdict(set)
        for by_name in (link.in_play, *link.offered):
            for name, numbers in by_name.items():
                found[name] |= numbers
        return found

    def _opponents_in_play(self, name: str) -> set[int]:
        others = (self._opponents_of(link)[name] for link in self.links)
        return self._pinned.get(name, set()).union(*others)

    def _renumbered(self, link: Link, experience: Experience) -> Experience:
        """With the run's numbers for its slots, arenas and episodes, and not its collector's."""
        known = self.trainer.behaviors  # A behaviour that has since joined a team is not.
        behaviors = {name: each for name, each in experience.behaviors.items() if name in known}
        lost = {name: slots for name, slots in experience.lost.items() if name in known}
        for name, observed in behaviors.items():
            arena = self._arenas.of(link.index, observed.step.arena)
            observed.step = replace(observed.step, arena=arena)
            if observed.decided and self._too_old(name, observed.decided.version):
                lost[name], observed.stored = None, None
        lost = {name: self._slots[name].of(link.index, slots) for name, slots in lost.items()}

        for name, observed in behaviors.items():
            if observed.stored:
                (step, info), slots = observed.stored, self._slots[name]
                step = replace(step, slot=slots.of(link.index, step.slot))
                episode = self._first_episode + info.episode * _MOST_STARTS + link.start
                observed.stored = step, replace(info, episode=episode)
                if observed.decided:
                    observed.decided.slot = slots.of(link.index, observed.decided.slot)
        for statistic in experience.statistics:
            if statistic.arena is not None:
                statistic.arena = self._arenas.of(link.index, statistic.arena)
        for game in experience.league.results:
            game.arena = int(self._arenas.of(link.index, np.array([game.arena]))[0])
        return replace(experience, behaviors=behaviors, lost=lost)

    def _too_old(self, name: str, version: int) -> bool:
        """Only a collector that is far slower than the others can fall so far behind."""
        learner, settings = self.trainer.behaviors[name].learner, self.trainer.settings
        if not learner.rollout_size or len(self.links) < 2:
            return False
        ahead = _AHEAD * len(self.links) * self._largest_segment / learner.rollout_size
        old = learner.version - version > max(settings.max_lag, ahead) + 2
        if old and not self._warned:
            self._warned = True
            log.warning(
                "A collector is so much slower than the others that some of its steps come too "
                "late to learn from. They are dropped. A larger max_lag keeps more of them."
            )
        return old
