"""Baton: a relay, in which the group's size changes all the time.

Only the newest agent can eat the food, for 1 to the group. It can then press the button, which
spawns a teammate and new food. Each agent beyond the first costs the group a little every tick,
so those whose turn is over should leave by the exit.
"""

import numpy as np

from pipeline.data.arrays import Array
from pipeline.data.specs import ActionSpec, BehaviorSpec, Sensor
from pipeline.data.step import Actions
from pipeline.envs.games.base import MOVES, Canvas, VectorGame

SEATS = 6
HUNGRY, FED, SPENT = 0, 1, 2
PLACES = ("food", "button", "exit")


class Baton(VectorGame):
    behavior = "Baton"
    spec = BehaviorSpec((Sensor("senses", (10,)),), ActionSpec(branches=(len(MOVES),)))
    teams = (0,) * SEATS
    rounded = ("size",)
    limits = {"size": (3, 40), "ticks": (1, 10_000), "upkeep": (0, 1)}

    def empty_world(self) -> dict[str, Array]:
        return {
            "agents": np.zeros((self.count, SEATS, 2), np.int64),
            "phase": np.zeros((self.count, SEATS), np.int64),
            "meals": np.zeros(self.count, np.int64),
            **{place: np.zeros((self.count, 2), np.int64) for place in PLACES},
        }

    def _size(self, arenas: Array | slice) -> Array:
        return self.drawn["size"][arenas].round().astype(np.int64)[:, None]

    def begin(self, arenas: Array) -> None:
        world, size = self.world, self._size(arenas)
        world["exit"][arenas] = 0
        world["button"][arenas] = size - 1
        world["meals"][arenas] = 0
        self.alive[arenas] = False
        self._spawn(arenas, np.zeros_like(arenas))

    def _spawn(self, arenas: Array, seats: Array) -> None:
        world, size = self.world, self._size(arenas)
        self.alive[arenas, seats], world["phase"][arenas, seats] = True, HUNGRY
        world["agents"][arenas, seats] = size // 2
        world["food"][arenas] = self.rng.integers(1, size, (len(arenas), 2))

    def advance(self, actions: Actions) -> tuple[Array, Array, Array]:
        world, agents, phase = self.world, self.world["agents"], self.world["phase"]
        agents += MOVES[actions.discrete[..., 0]]
        np.clip(agents, 0, self._size(slice(None))[..., None] - 1, out=agents)
        at = {p: (agents == world[p][:, None]).all(axis=2) & self.alive for p in PLACES}

        # A seat that is left this tick is not given out until the next.
        free = ~self.alive
        pressing = at["button"] & (phase == FED) & free.any(axis=1, keepdims=True)
        eating = at["food"] & (phase == HUNGRY)
        phase += eating | pressing
        world["meals"] += eating.any(axis=1)
        self.alive &= ~at["exit"]
        arenas = np.flatnonzero(pressing.any(axis=1))
        self._spawn(arenas, free[arenas].argmax(axis=1))

        cost = self.drawn["upkeep"] * (self.alive.sum(axis=1) - 1).clip(0)
        dropped = ~(self.alive & (phase != SPENT)).any(axis=1)  # The baton left with its holder.
        return (eating.any(axis=1) - cost)[:, None], dropped, self.clock >= self.drawn["ticks"]

    def observe(self, arenas: Array) -> Array:
        agents, phase = self.world["agents"][arenas], self.world["phase"][arenas]
        gaps = np.concatenate([self.world[p][arenas, None] - agents for p in PLACES], axis=2)
        crowd = self.alive[arenas].mean(axis=1)[:, None, None].repeat(SEATS, axis=1)
        return np.concatenate([gaps / (1 + abs(gaps) / 2), np.eye(3)[phase], crowd], axis=2)

    def statistics(self, arenas: Array, reward: Array) -> dict[str, Array]:
        return {"Baton/Meals": self.world["meals"][arenas]}

    def render(self) -> Array:
        world = {name: values[0] for name, values in self.world.items()}
        size, alive = round(self.drawn["size"][0]), self.alive[0]
        canvas = Canvas(size, size, "#1b1d27")
        canvas.tiles(size, "#2c3040")
        canvas.box(world["exit"] + 0.5, (0.32, 0.44), "#3fb950")
        canvas.box(world["button"] + 0.5, 0.3, "#bc8cff")
        if (world["phase"][alive] == HUNGRY).any():
            canvas.disc(world["food"] + 0.5, 0.2, "#ffd33d")
        for cell, phase in zip(world["agents"][alive], world["phase"][alive], strict=True):
            canvas.disc(cell + 0.5, 0.36, ("#58a6ff", "#ffd33d", "#8b949e")[phase])
        return canvas.picture()
