"""The opponents of one behaviour in self-play, and their ratings."""

import copy
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.algos.settings import SelfPlaySettings
from pipeline.data.state import Stateful
from pipeline.nets.players import Actor, Player
from pipeline.nets.policy import Policy

#: In an array of players: the policy that is learning.
LEARNER = 0


@dataclass
class Opponent:
    player: Player
    source: str | None  # None for a frozen copy of the learner
    rating: float
    learner_score: float = 0.5  # the learner's recent mean result against it


@dataclass(frozen=True)
class Odds:
    """How likely each opponent is to be drawn. It holds no network, so it is cheap to send."""

    settings: SelfPlaySettings
    anchors: list[int]
    latest: int
    others: list[int]  # the snapshots, and then the fixed opponents
    learner_scores: list[float]  # against each of those

    def draw(self, rng: np.random.Generator) -> int:
        settings = self.settings
        anchored, latest, pick = rng.random(3).tolist()
        if self.anchors and anchored < settings.anchor_share:
            return self.anchors[int(pick * len(self.anchors))]
        if latest < settings.play_against_latest_model_ratio:
            return self.latest
        if settings.sampling == "uniform":
            return self.others[int(pick * len(self.others))]
        # Prioritised fictitious self-play (Vinyals et al. 2019), with a floor.
        bounds = list(accumulate((1 - score) ** 2 + 0.01 for score in self.learner_scores))
        return self.others[bisect_left(bounds, pick * bounds[-1])]


class OpponentPool(Stateful):
    """Snapshots of a learning policy, as in ML-Agents' self-play, and any fixed players.

    Opponents are numbered from 1. One that leaves the pool stays until its games have ended.
    """

    saved = ("rng", "elo", "fixed", "anchors", "latest", "snapshots", "steps")

    def __init__(
        self, settings: SelfPlaySettings, policy: Policy, load: Callable[[str], Player], seed: int
    ) -> None:
        self.settings, self._policy, self._load = settings, policy, load
        self.rng, self.elo = np.random.default_rng(seed), settings.initial_elo
        self.opponents: dict[int, Opponent] = {}
        self._retired: list[Actor] = []  # frozen copies that have left the pool
        self.fixed = [self._add(source) for source in settings.opponents]
        self.anchors = [self._add(source) for source in dict.fromkeys(settings.anchors)]
        self.latest = self._add(None)
        self.snapshots = [self._add(None)]
        self.steps = 0  # the learner's, when the pool was last refreshed

    def _add(self, source: str | None) -> int:
        number = max(self.opponents, default=LEARNER) + 1
        player = self._load(source) if source else self._frozen()
        self.opponents[number] = Opponent(player, source, self.elo)
        return number

    def _frozen(self) -> Actor:
        """A retired copy has built its graphs, which a new one would hardly live to repay."""
        seed = int(self.rng.integers(2**63))
        if not self._retired:
            return self._new_copy(seed)
        actor = self._retired.pop()
        actor.policy.load_state_dict(self._policy.state_dict())
        actor.rng, actor.memories = np.random.default_rng(seed), actor.memories[:0]
        return actor

    def _new_copy(self, seed: int = 0) -> Actor:
        return Actor(copy.deepcopy(self._policy).cpu(), seed)

    def refresh(self, steps: int, playing: Callable[[], set[int]]) -> None:
        """Take the copies that have fallen due. `playing` gives the opponents in mid-game."""
        settings, before, self.steps = self.settings, self.steps, steps
        saving = steps // settings.save_steps > before // settings.save_steps
        period = max(settings.swap_steps, 1)
        swapping = steps // period > before // period
        if saving:
            self.snapshots = [*self.snapshots, self._add(None)][-settings.window :]
        if swapping:
            self.latest = self._add(None)
        if saving or swapping:
            kept = self.drawable | playing()
            for number in sorted(self.opponents.keys() - kept):
                player = self.opponents.pop(number).player
                assert isinstance(player, Actor)
                self._retired.append(player)

    @property
    def drawable(self) -> set[int]:
        return {self.latest, *self.snapshots, *self.fixed, *self.anchors}

    def odds(self) -> Odds:
        others = self.snapshots + self.fixed
        scores = [self.opponents[number].learner_score for number in others]
        return Odds(self.settings, self.anchors, self.latest, others, scores)

    def draw(self) -> int:
        """The opponent for a new game."""
        return self.odds().draw(self.rng)

    def player(self, number: int) -> Player:
        return self.opponents[number].player

    def anchor_name(self, number: int) -> str | None:
        source = self.opponents[number].source
        return Path(source).name if source and number in self.anchors else None

    def state_dict(self) -> dict[str, Any]:
        opponents = {}
        for number, opponent in self.opponents.items():
            player = opponent.player
            weights = player.policy.state_dict() if isinstance(player, Actor) else None
            opponents[number] = vars(opponent) | {"player": player.state_dict(), "weights": weights}
        retired = [actor.state_dict() for actor in self._retired]
        return super().state_dict() | {"opponents": opponents, "retired": retired}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.opponents = {}
        for number, saved in state["opponents"].items():
            source = saved["source"]
            player = self._load(source) if source else self._new_copy()
            player.load_state_dict(saved["player"])
            if isinstance(player, Actor):
                player.policy.load_state_dict(saved["weights"])
            self.opponents[number] = Opponent(
                player, source, saved["rating"], saved["learner_score"]
            )
        self._retired = []
        for saved in state.get("retired", ()):  # Earlier formats have none.
            self._retired.append(actor := self._new_copy())
            actor.load_state_dict(saved)
        super().load_state_dict(state)
