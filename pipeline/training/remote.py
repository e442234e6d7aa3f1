"""A collector that plays apart from the trainer, on another thread or another machine.

It is sent a `Request`, and answers with a `Segment` of ticks. It shares nothing with the trainer.
"""

import copy
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from pipeline.algos.recording import RecordingActor
from pipeline.data.arrays import Array
from pipeline.data.seeds import derived_seed
from pipeline.data.specs import BehaviorSpec
from pipeline.data.teams import TeamSpec
from pipeline.envs.parameters import Parameters
from pipeline.envs.protocol import Environment, Tick
from pipeline.nets.players import Actor, Player
from pipeline.nets.policy import Policy
from pipeline.self_play.league import League
from pipeline.self_play.opponents import Odds, OpponentPool
from pipeline.training.actors import TrainingCollector
from pipeline.training.collector import Experience
from pipeline.training.settings import TeamRule

#: A segment ends here even if no agent that learns has decided.
_MOST_TICKS = 1024


@dataclass
class Blueprint:
    """What a collector makes a behaviour's recording actor from."""

    policy: Policy  # on the CPU
    recording: RecordingActor  # with no actor yet

    @classmethod
    def of(cls, recording: RecordingActor) -> Self:
        bare = copy.copy(recording)
        del bare.actor
        return cls(copy.deepcopy(recording.actor.policy).cpu(), copy.deepcopy(bare))


@dataclass
class Standings:
    """Who learns, and who can be drawn. An opponent's player is sent to a collector only once."""

    team: int
    teams: list[int]
    odds: dict[str, Odds]
    players: dict[str, dict[int, Player]]

    @classmethod
    def of(
        cls, league: League, pools: Mapping[str, OpponentPool], sent: Mapping[str, set[int]]
    ) -> Self:
        players = {
            name: {n: copy.deepcopy(pool.player(n)) for n in pool.drawable - sent.get(name, set())}
            for name, pool in pools.items()
        }
        odds = {name: pool.odds() for name, pool in pools.items()}
        return cls(league.team, list(league.members), odds, players)


@dataclass
class SentOpponents:
    """One behaviour's, as a collector has been sent them."""

    odds: Odds
    players: dict[int, Player]
    rng: np.random.Generator

    def draw(self) -> int:
        return self.odds.draw(self.rng)

    def player(self, number: int) -> Player:
        return self.players[number]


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
class Segment:
    ticks: list[Experience]
    steps: int
    #: The environment's behaviours, and the same with teams in place of their members, if new.
    specs: tuple[dict[str, BehaviorSpec], dict[str, BehaviorSpec]] | None
    in_play: dict[str, set[int]]  # the opponents that are in mid-game


def weights_of(policy: Policy) -> list[torch.Tensor]:
    return [*policy.parameters(), *policy.buffers()]


class RemoteCollector:
    def __init__(self, env: Environment, may_team: TeamRule, seed: int) -> None:
        self._collector, self._seed = TrainingCollector(env, may_team), seed
        self._rng = np.random.default_rng(derived_seed(seed, "league"))
        self._players: dict[str, dict[int, Player]] = {}  # each behaviour's opponents
        self._weights: dict[str, list[Array]] = {}  # views of each policy's own
        self._told: tuple[set[str], set[str]] = (set(), set())
        self._waiting: Tick | None = None  # for the trainer to send a new behaviour's blueprint
        self._declared = False
        self.stopping = threading.Event()

    def play(self, request: Request) -> Segment:
        self._follow(request)
        collector, ticks, steps = self._collector, list[Experience](), 0
        while steps < request.steps and len(ticks) < _MOST_TICKS and not self.stopping.is_set():
            tick = self._waiting = self._waiting or collector.advance()
            if self._new_specs() or collector.teams.specs.keys() - collector.actors.keys():
                break
            self._waiting = None
            # Copies, since a game may write into its arrays again before the trainer reads them.
            tick.steps = {name: step[np.arange(len(step))] for name, step in tick.steps.items()}
            experience = collector.observe(tick, request.tag)
            collector.matchmaker.draw()
            collector.act(experience, collector.decide)
            for observed in experience.behaviors.values():
                if record := observed.decided:
                    record.actions = record.actions[np.arange(len(record.slot))]
                    steps += len(record.slot)
            ticks.append(experience)
        if specs := self._new_specs():
            self._told = (set(specs[0]), set(specs[1]))
        in_play = collector.matchmaker.opponents_in_play
        playing = {name: in_play(name) for name in request.standings.odds}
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
        self._follow_league(request.standings)
        if request.parameters is not None:
            collector.teams.set_parameters(request.parameters)
        if request.reset:
            collector.actions = self._waiting = None

    def _follow_league(self, standings: Standings) -> None:
        matchmaker = self._collector.matchmaker
        matchmaker.follow(standings.team, standings.teams)
        for name, odds in standings.odds.items():
            players = self._players.get(name, {}) | standings.players[name]
            kept = {odds.latest, *odds.anchors, *odds.others} | matchmaker.opponents_in_play(name)
            self._players[name] = {number: players[number] for number in kept & players.keys()}
            matchmaker.opponents[name] = SentOpponents(odds, self._players[name], self._rng)

    def _add(self, name: str, blueprint: Blueprint) -> None:
        collector, spec, policy = self._collector, blueprint.recording.spec, blueprint.policy
        if isinstance(spec, TeamSpec) and name not in collector.teams.specs:
            collector.teams.add(spec)  # Another collector has found it, or a checkpoint had it.
            collector.actions = self._waiting = None
        seed = derived_seed(self._seed, name)
        blueprint.recording.actor = Actor(
            policy, seed, policy.settings.deterministic, explores=True
        )
        collector.add(name, blueprint.recording)
        self._weights[name] = [each.detach().numpy() for each in weights_of(policy)]

    def _new_specs(self) -> tuple[dict[str, BehaviorSpec], dict[str, BehaviorSpec]] | None:
        both = (self._collector.teams.env.specs, self._collector.teams.specs)
        known = both[0].keys() == self._told[0] and both[1].keys() == self._told[1]
        return None if known else (dict(both[0]), dict(both[1]))
