"""The league, as a collector sees it that plays apart from the trainer."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from pipeline.nets.players import Player
from pipeline.self_play.league import Game, League
from pipeline.self_play.opponents import OpponentPool

#: The arguments of `League.rate`.
Result = tuple[int, Mapping[str, int], int, float]


@dataclass
class Standings:
    """Who learns, and who can be drawn. An opponent's player is sent to a collector only once."""

    team: int
    pools: dict[str, OpponentPool]
    players: dict[str, dict[int, Player]]

    @classmethod
    def of(
        cls, league: League, pools: Mapping[str, OpponentPool], sent: Mapping[str, set[int]]
    ) -> "Standings":
        players = {
            name: {
                number: copy.deepcopy(pool.opponents[number].player)
                for number in pool.drawable - sent.get(name, set())
            }
            for name, pool in pools.items()
        }
        return cls(league.team, {name: pool.outline() for name, pool in pools.items()}, players)


@dataclass
class LeagueNews:
    """What the true league must hear of."""

    members: set[tuple[int, str]] = field(default_factory=set)
    results: list[Result] = field(default_factory=list)


class RemoteLeague(League):
    """Draws opponents itself, and leaves ratings and snapshots to the true league."""

    def __init__(self, seed: int) -> None:
        super().__init__({})
        self._pools: dict[str, OpponentPool] = {}
        self._rng, self.news = np.random.default_rng(seed), LeagueNews()

    def includes(self, name: str) -> bool:
        return name in self._pools

    def pool(self, name: str) -> OpponentPool:
        return self._pools[name]

    def follow(self, standings: Standings, in_play: Callable[[str], set[int]]) -> None:
        for name in self._pools.keys() - standings.pools.keys():
            self.forget(name)
        for name, pool in standings.pools.items():
            known = self._pools[name].opponents if name in self._pools else {}
            players = {n: each.player for n, each in known.items()} | standings.players[name]
            opponents = {number: known[number] for number in in_play(name) & known.keys()}
            opponents |= {n: replace(o, player=players[n]) for n, o in pool.opponents.items()}
            pool.opponents, pool.rng = opponents, self._rng
        self._pools = standings.pools
        if standings.team in self.members or not self.members:
            self.team = standings.team

    def register(self, members: set[tuple[int, str]]) -> None:
        super().register(members)
        self.news.members |= members

    def rate(
        self, team: int, opponents: Mapping[str, int], arena: int, result: float
    ) -> list[Game]:
        self.news.results.append((team, opponents, arena, result))
        return []

    def refresh(self, in_play: Callable[[str], set[int]]) -> None:
        """The true league takes the snapshots."""
