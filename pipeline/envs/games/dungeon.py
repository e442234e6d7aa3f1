"""Dungeon: one of three must give its life to slay the dragon, so that another can escape.

Whoever meets the dragon dies with it, and the key drops there. The only reward is the group's 1
when the key reaches the door. The dragon roams, and some of the time it flees.
"""

import numpy as np

from pipeline.data.arrays import Array
from pipeline.data.specs import ActionSpec, BehaviorSpec, Sensor
from pipeline.data.step import Actions
from pipeline.envs.games.base import MOVES, Canvas, VectorGame

AGENTS = 3
OTHERS = np.array([[1, 2], [2, 0], [0, 1]])
NOBODY = -1
SENSES = (
    *("way to the dragon or key",) * 2,
    *("way to the door",) * 2,
    *("ways to the teammates",) * 4,
    *("own place",) * 2,
    *("teammates alive",) * 2,
    *("dragon alive", "key on the floor", "has the key", "a teammate has the key"),
)


class Dungeon(VectorGame):
    behavior = "Dungeon"
    spec = BehaviorSpec(
        (Sensor("senses", (16,), labels=SENSES),), ActionSpec(branches=(len(MOVES),))
    )
    teams = (0,) * AGENTS
    rounded = ("size",)
    limits = {
        "size": (3, 40),
        "dragon_speed": (0, 1),
        "dragon_cunning": (0, 1),
        "ticks_per_cell": (1, 100),
    }

    def empty_world(self) -> dict[str, Array]:
        return {
            "size": np.zeros(self.count, np.int64),
            "agents": np.zeros((self.count, AGENTS, 2), np.int64),
            "door": np.zeros((self.count, 2), np.int64),
            "prize": np.zeros((self.count, 2), np.int64),  # the dragon, and then its key
            "slain": np.zeros(self.count, bool),
            "holder": np.zeros(self.count, np.int64),
        }

    def begin(self, arenas: Array) -> None:
        world, size = self.world, self.drawn["size"][arenas].round().astype(np.int64)
        # Five different cells: each is a random stride further on, within one lap of the room.
        cells = size[:, None] ** 2
        strides = self.rng.integers(1, np.maximum(cells // 5, 1) + 1, (len(arenas), 5))
        cell = self.rng.permuted((self.rng.integers(cells) + strides.cumsum(1)) % cells, axis=1)
        spots = np.stack(np.divmod(cell, size[:, None]), axis=-1)
        world["size"][arenas], world["agents"][arenas] = size, spots[:, :AGENTS]
        world["door"][arenas], world["prize"][arenas] = spots[:, -2], spots[:, -1]
        world["slain"][arenas], world["holder"][arenas] = False, NOBODY
        self.alive[arenas] = True

    def advance(self, actions: Actions) -> tuple[Array, Array, Array]:
        world, arenas = self.world, np.arange(self.count)
        agents, prize, holder = world["agents"], world["prize"], world["holder"]
        agents += MOVES[actions.discrete[..., 0]]
        np.clip(agents, 0, world["size"][:, None, None] - 1, out=agents)

        taking = self._at(prize) & (world["slain"] & (holder == NOBODY))[:, None]
        holder[:] = np.where(taking.any(axis=1), taking.argmax(axis=1), holder)
        self._fight()
        self._move_dragon()
        self._fight()

        carried = holder != NOBODY
        prize[carried] = agents[arenas, holder][carried]
        escaped = carried & (prize == world["door"]).all(axis=1)
        timed_out = self.clock >= self.drawn["ticks_per_cell"] * world["size"]
        return escaped[:, None].astype(np.float32), escaped, timed_out

    def _at(self, place: Array) -> Array:
        """[E, A] who is alive on that cell."""
        there: Array = (self.world["agents"] == place[:, None]).all(axis=2)
        return there & self.alive

    def _fight(self) -> None:
        meeting = self._at(self.world["prize"]) & ~self.world["slain"][:, None]
        arenas = np.flatnonzero(meeting.any(axis=1))
        self.alive[arenas, meeting[arenas].argmax(axis=1)] = False
        self.world["slain"][arenas] = True

    def _move_dragon(self) -> None:
        world = self.world
        moves, flees = self.rng.random((2, self.count))
        arenas = np.flatnonzero(~world["slain"] & (moves < self.drawn["dragon_speed"]))
        options = world["prize"][arenas, None] + MOVES[1:]  # [moving, 4, 2]
        options = options.clip(0, world["size"][arenas, None, None] - 1)
        safety = abs(options[:, :, None] - world["agents"][arenas, None]).sum(axis=3).min(axis=2)
        fleeing = (flees < self.drawn["dragon_cunning"])[arenas, None]
        choice = (safety * fleeing + self.rng.random(safety.shape)).argmax(axis=1)
        world["prize"][arenas] = options[np.arange(len(arenas)), choice]

    def observe(self, arenas: Array) -> Array:
        world = {name: values[arenas] for name, values in self.world.items()}
        agents, holder, alive = world["agents"], world["holder"][:, None], self.alive[arenas]
        senses = np.empty((len(arenas), AGENTS, 16), np.float32)
        mates = (agents[:, OTHERS] - agents[:, :, None]) * alive[:, OTHERS, None]
        senses[..., 0:2] = world["prize"][:, None] - agents
        senses[..., 2:4] = world["door"][:, None] - agents
        senses[..., 4:8] = mates.reshape(-1, AGENTS, 4)
        # Near things need telling apart more than far ones, in a room of any size.
        senses[..., :8] /= 1 + abs(senses[..., :8]) / 2
        senses[..., 8:10] = 2 * agents / (world["size"][:, None, None] - 1) - 1
        senses[..., 10:12] = alive[:, OTHERS]
        senses[..., 12] = ~world["slain"][:, None]
        senses[..., 13] = world["slain"][:, None] & (holder == NOBODY)
        senses[..., 14] = holder == np.arange(AGENTS)
        senses[..., 15] = (holder != NOBODY) & (holder != np.arange(AGENTS))
        return senses

    def allowed(self, arenas: Array) -> Array:
        target = self.world["agents"][arenas, :, None] + MOVES
        inside = (target >= 0) & (target < self.world["size"][arenas, None, None, None])
        return np.asarray(inside[..., 0] & inside[..., 1])

    def statistics(self, arenas: Array, reward: Array) -> dict[str, Array]:
        return {"Dungeon/Escaped": reward[:, 0], "Dungeon/Slain": self.world["slain"][arenas]}

    def render(self) -> Array:
        world = {name: values[0] for name, values in self.world.items()}
        canvas = Canvas(world["size"], world["size"], "#1b1d27")
        canvas.tiles(world["size"], "#2c3040")
        canvas.box(world["door"] + 0.5, (0.32, 0.44), "#3fb950")
        for cell in world["agents"][self.alive[0]]:
            canvas.disc(cell + 0.5, 0.36, "#58a6ff")
        prize = world["prize"] + 0.5
        if world["slain"]:
            canvas.disc(prize - (0.14, 0), 0.15, "#ffd33d")
            canvas.box(prize + np.array([0.08, 0]), (0.2, 0.05), "#ffd33d")
        else:
            canvas.disc(prize, 0.46, "#f85149")
            for side in (-0.16, 0.16):
                canvas.disc(prize + np.array([side, -0.1]), 0.08, "#ffd33d")
        return canvas.picture()
