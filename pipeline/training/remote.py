"""A collector that plays apart from the trainer, on another thread or another machine.

It is sent a `Request`, and answers with a `Segment` of ticks. It shares nothing with the trainer.
"""

import copy
import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from pipeline.algos.recording import RecordingActor
from pipeline.data.arrays import Array
from pipeline.data.episodes import StepInfo
from pipeline.data.specs import BehaviorSpec
from pipeline.data.step import Actions, Step
from pipeline.data.teams import TeamSpec
from pipeline.envs.parameters import Parameters
from pipeline.envs.protocol import Environment, Tick
from pipeline.fast.acting import make_actor
from pipeline.nets.policy import Policy
from pipeline.seeds import derived_seed
from pipeline.self_play.remote import LeagueNews, RemoteLeague, Standings
from pipeline.training.collector import Collector, Experience
from pipeline.training.settings import TeamRule

#: A segment ends here even if no agent that learns has decided.
_MOST_TICKS = 1024


@dataclass
class Writes:
    """What one tick does to one behaviour's table, in this order."""

    abandoned: list[Array | None] = field(default_factory=list)
    added: tuple[Step, StepInfo] | None = None
    decided: tuple[Array, Actions, int, dict[str, Array]] | None = None


class Outbox:
    """Stands in for a learner's table, and keeps what is written for the trainer to repeat."""

    def __init__(self, spec: BehaviorSpec, extra: tuple[str, ...]) -> None:
        self.spec, self.extra, self.writes = spec, extra, Writes()

    def abandon(self, slots: Array | None = None) -> None:
        self.writes.abandoned.append(slots)

    def add(self, step: Step, info: StepInfo) -> slice:
        self.writes.added = (step, info)
        return slice(0)

    def decide(self, slot: Array, actions: Actions, version: int = 0, **extra: Array) -> None:
        self.writes.decided = (slot, actions[np.arange(len(slot))], version, extra)


@dataclass
class Blueprint:
    """What a collector makes a behaviour's recording actor from."""

    spec: BehaviorSpec
    policy: Policy  # on the CPU
    recording: RecordingActor  # with an outbox for its table, and with no actor yet

    @classmethod
    def of(cls, recording: RecordingActor) -> "Blueprint":
        table, policy, bare = recording.table, recording.actor.policy, copy.copy(recording)
        vars(bare).update(table=Outbox(table.spec, table.extra), actor=None)
        return cls(table.spec, copy.deepcopy(policy).cpu(), copy.deepcopy(bare))


@dataclass
class Request:
    """What to play with. What the collector has been sent before is left out."""

    steps: int  # how many decisions to make
    behaviors: dict[str, dict[str, float]]  # all of them, each with what its learner has published
    blueprints: dict[str, Blueprint]
    weights: dict[str, list[Array]]
    finished: set[str]
    parameters: Parameters | None
    tag: int
    reset: bool
    standings: Standings


@dataclass
class PlayedTick:
    experience: Experience
    writes: dict[str, Writes]
    news: LeagueNews


@dataclass
class Segment:
    ticks: list[PlayedTick]
    steps: int
    #: The environment's behaviours, and the same with teams in place of their members, if new.
    specs: tuple[dict[str, BehaviorSpec], dict[str, BehaviorSpec]] | None
    in_play: dict[str, set[int]]  # the opponents that are in mid-game


def weights_of(policy: Policy) -> list[torch.Tensor]:
    return [*policy.parameters(), *policy.buffers()]


class RemoteCollector:
    def __init__(self, env: Environment, may_team: TeamRule, seed: int) -> None:
        self._league, self._seed = RemoteLeague(derived_seed(seed, "league")), seed
        self._collector = Collector(env, may_team.settings.env, self._league, may_team)
        self._weights: dict[str, list[Array]] = {}  # views of each policy's own
        self._parameters: Parameters = {}
        self._told: tuple[set[str], set[str]] = (set(), set())
        self._waiting: Tick | None = None  # for the trainer to send a new behaviour's blueprint
        self._declared = False
        self.stopping = threading.Event()

    def play(self, request: Request) -> Segment:
        self._follow(request)
        collector, ticks, steps = self._collector, list[PlayedTick](), 0
        while steps < request.steps and len(ticks) < _MOST_TICKS and not self.stopping.is_set():
            tick = self._waiting = self._waiting or collector.advance(lambda: self._parameters)
            if self._new_specs() or collector.teams.specs.keys() - collector.actors.keys():
                break
            self._waiting = None
            collector.check(tick)
            # Copies, since a game may write into its arrays again before the trainer reads them.
            tick.steps = {name: step[np.arange(len(step))] for name, step in tick.steps.items()}
            experience = collector.observe(tick, request.tag)
            collector.act(experience.reports)
            writes = {name: self._take(actor.table) for name, actor in collector.actors.items()}
            steps += sum(len(each.decided[0]) for each in writes.values() if each.decided)
            news, self._league.news = self._league.news, LeagueNews()
            ticks.append(PlayedTick(experience, writes, news))
        if specs := self._new_specs():
            self._told = (set(specs[0]), set(specs[1]))
        in_play = collector.matchmaker.opponents_in_play
        playing = {name: in_play(name) for name in request.standings.pools}
        return Segment(ticks, steps, specs, playing)

    def _follow(self, request: Request) -> None:
        collector = self._collector
        for name in collector.actors.keys() - request.behaviors.keys():
            collector.remove(name)
        for name, blueprint in request.blueprints.items():
            self._add(name, blueprint)
        if not self._declared:  # After a checkpoint's teams, as in lockstep.
            self._declared = True
            collector.teams.form_declared()
        for name, weights in request.weights.items():
            for own, values in zip(self._weights[name], weights, strict=True):
                own[...] = values
        for name, published in request.behaviors.items():
            vars(collector.actors[name]).update(published)
        collector.finished = request.finished
        self._league.follow(request.standings, collector.matchmaker.opponents_in_play)
        if request.parameters is not None:
            self._parameters = request.parameters
            collector.env.set_parameters(request.parameters)
        if request.reset:
            collector.actions = self._waiting = None

    def _add(self, name: str, blueprint: Blueprint) -> None:
        collector, spec, policy = self._collector, blueprint.spec, blueprint.policy
        if isinstance(spec, TeamSpec) and name not in collector.teams.specs:
            collector.teams.add(spec)  # Another collector has found it, or a checkpoint had it.
            collector.actions = self._waiting = None
        seed = derived_seed(self._seed, name)
        blueprint.recording.actor = make_actor(policy, seed, policy.settings.deterministic)
        collector.add(name, blueprint.recording)
        self._weights[name] = [each.detach().numpy() for each in weights_of(policy)]

    def _new_specs(self) -> tuple[dict[str, BehaviorSpec], dict[str, BehaviorSpec]] | None:
        both = (self._collector.env.specs, self._collector.teams.specs)
        known = both[0].keys() == self._told[0] and both[1].keys() == self._told[1]
        return None if known else (dict(both[0]), dict(both[1]))

    @staticmethod
    def _take(outbox: Any) -> Writes:
        writes: Writes = outbox.writes
        outbox.writes = Writes()
        return writes
