"""Soccer, two against two. A goal ends the game: 1 to the team that scored, and -1 to the other.

Positions are complex numbers on a walled pitch, centred on 0. Each team sees the pitch turned so
that it attacks to the right, so one policy can play either side. Running into the ball kicks it.
"""

import numpy as np

from pipeline.data.arrays import Array
from pipeline.data.specs import ActionSpec, BehaviorSpec, Sensor
from pipeline.data.step import Actions
from pipeline.envs.games.base import Canvas, VectorGame

LENGTH, WIDTH, CORNER = 1.0, 0.62, 1.42  # from the centre; corners are cut at |x| + |y|
PLAYER, BALL = 0.06, 0.035
FACING = np.array([1, 1, -1, -1])
MATE, RIVALS = np.array([1, 0, 3, 2]), np.array([[2, 3], [2, 3], [0, 1], [0, 1]])
#: Stand still, or run in one of eight directions.
RUNS = np.append(0, np.exp(2j * np.pi * np.arange(8) / 8))


def _inside(place: Array, radius: float) -> Array:
    x, y = abs(place.real).clip(max=LENGTH - radius), abs(place.imag).clip(max=WIDTH - radius)
    beyond = (x + y - CORNER + radius).clip(0) / 2
    return np.asarray(
        np.copysign(x - beyond, place.real) + 1j * np.copysign(y - beyond, place.imag)
    )


def _direction(gap: Array) -> Array:
    return np.asarray(gap / (abs(gap) + 1e-9))


class Soccer(VectorGame):
    frames_per_second = 15
    behavior = "Soccer"
    spec = BehaviorSpec((Sensor("senses", (20,)),), ActionSpec(branches=(len(RUNS),)))
    teams = (0, 0, 1, 1)
    limits = {"goal_width": (0.1, 0.8), "ticks": (1, 10_000)}

    def empty_world(self) -> dict[str, Array]:
        # Stored as pairs of floats, since a checkpoint holds no complex numbers.
        bodies = {"players": 4, "speeds": 4, "ball": 1, "flight": 1}
        return {name: np.zeros((self.count, 2 * count)) for name, count in bodies.items()}

    def _bodies(self) -> list[Array]:
        return [values.view(complex) for values in self.world.values()]

    def begin(self, arenas: Array) -> None:
        players, speeds, ball, flight = self._bodies()
        across = self.rng.uniform(-0.4, 0.4, (len(arenas), 5))
        players[arenas] = (
            FACING * -self.rng.uniform(0.25, 0.8, (len(arenas), 4)) + 1j * across[:, :4]
        )
        ball[arenas] = 1j * across[:, 4:]
        speeds[arenas], flight[arenas], self.alive[arenas] = 0, 0, True

    def advance(self, actions: Actions) -> tuple[Array, Array, Array]:
        players, speeds, ball, flight = self._bodies()
        speeds[:] = 0.5 * speeds + 0.025 * FACING * RUNS[actions.discrete[..., 0]]
        players += speeds
        gaps = players[:, :, None] - players[:, None]
        players += (_direction(gaps) * (2 * PLAYER - abs(gaps)).clip(0) / 2).sum(axis=2)
        players[:] = _inside(players, PLAYER)

        touching = abs(ball - players) < PLAYER + BALL + 0.02
        kicks = touching * (0.045 * _direction(ball - players) + 1.1 * speeds)
        kicked = touching.any(axis=1, keepdims=True)
        flight[:] = np.where(kicked, kicks.sum(axis=1, keepdims=True), 0.93 * flight)
        ball += flight
        in_the_mouth = abs(ball.imag) < self.drawn["goal_width"][:, None] / 2
        goal = (np.sign(ball.real) * (in_the_mouth & (abs(ball.real) > LENGTH - BALL)))[:, 0]

        wall = _direction(_inside(ball, BALL) - ball)
        flight -= 1.8 * wall * (flight * wall.conj()).real.clip(max=0)
        ball[:] = _inside(ball, BALL)
        return np.outer(goal, [1, -1]), goal != 0, self.clock >= self.drawn["ticks"]

    def observe(self, arenas: Array) -> Array:
        players, speeds, ball, flight = (body[arenas] for body in self._bodies())
        rivals = players[:, RIVALS] - players[..., None]
        rivals = np.take_along_axis(rivals, abs(rivals).argsort(axis=2), axis=2)  # Nearest first.
        ball, flight = (np.broadcast_to(body, players.shape) for body in (ball, flight))
        senses = [
            players,
            10 * speeds,
            ball,
            10 * flight,
            ball - players,
            _direction(ball - players),
        ]
        senses += [players[:, MATE] - players, players[:, MATE] - ball, *np.moveaxis(rivals, 2, 0)]
        return np.asarray((np.stack(senses, axis=2) * FACING[:, None]).view(float))

    def statistics(self, arenas: Array, reward: Array) -> dict[str, Array]:
        return {"Soccer/Goals": abs(reward[:, 0])}

    def render(self) -> Array:
        centre, mouth = np.array([LENGTH + 0.08, WIDTH + 0.04]), self.drawn["goal_width"][0] / 2
        canvas = Canvas(2 * centre[0], 2 * centre[1], "#14301c")
        side, end = CORNER - WIDTH, CORNER - LENGTH
        outline = np.array([[side, WIDTH], [LENGTH, end], [LENGTH, -end], [side, -WIDTH]])
        canvas.polygon(centre + np.concatenate([outline, -outline]), "#2e7d43")
        canvas.disc(centre, 0.18, "#9fd3ad")
        canvas.disc(centre, 0.17, "#2e7d43")
        canvas.box(centre, (0.004, WIDTH), "#9fd3ad")
        for team, colour in enumerate(("#58a6ff", "#f85149")):
            canvas.box(
                centre + np.array([(2 * team - 1) * (LENGTH + 0.03), 0]), (0.03, mouth), colour
            )
            for player in self.world["players"][0].reshape(2, 2, 2)[team]:
                canvas.disc(centre + player, PLAYER, colour)
        canvas.disc(centre + self.world["ball"][0], BALL, "white")
        return canvas.picture()
