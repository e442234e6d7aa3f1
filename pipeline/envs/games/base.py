"""What the built-in games share: episodes, parameters, reports and a canvas."""

import itertools
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from PIL import Image, ImageDraw

from pipeline.data.arrays import Array
from pipeline.data.specs import BehaviorSpec
from pipeline.data.state import Stateful
from pipeline.data.step import ACTIVE, TERMINATED, TRUNCATED, Actions, Step
from pipeline.envs.parameters import Parameters
from pipeline.envs.protocol import EnvContext, EnvSettings, Seat, Statistic, Tick
from pipeline.errors import PipelineError, choices

#: Stay, right, left, down, up.
MOVES = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])


class VectorGame(Stateful):
    """A game of E arenas with A seats each. A subclass keeps its arrays in `self.world`.

    `env.kwargs` holds the value that each parameter has unless the curriculum sets it.
    """

    saved = ("rng", "world", "drawn", "alive", "clock")

    frames_per_second: ClassVar[float] = 6
    behavior: ClassVar[str]
    spec: ClassVar[BehaviorSpec]
    teams: ClassVar[tuple[int, ...]]  # the team of each seat; each team is one group
    limits: ClassVar[dict[str, tuple[float, float]]]  # the range of each parameter
    rounded: ClassVar[tuple[str, ...]] = ()  # those that it takes as whole numbers

    def __init__(self, settings: EnvSettings, context: EnvContext) -> None:
        teams = np.array(self.teams)
        #: Each seat's number within its team. The teams share a policy for each number.
        self._numbers = np.tril(teams == teams[:, None], -1).sum(axis=1)
        names = [f"{self.behavior}_{number}" for number in range(self._numbers.max() + 1)]
        self.seats = [Seat(self.behavior, name, 0) for name in names]
        self.specs = {self.behavior: self.spec}
        self.rng = np.random.default_rng(context.seed)
        self.count = count = settings.num_envs
        self.alive = np.zeros((count, len(self.teams)), bool)
        self.clock = np.zeros(count, np.int64)
        self.world = self.empty_world()
        self._defaults = settings.kwargs
        self._parameters: Parameters = {}
        self._check([*settings.kwargs, *context.parameters], settings.kwargs)
        self.drawn = {name: np.zeros(count) for name in self.limits}  # for each arena's episode

    def empty_world(self) -> dict[str, Array]:
        raise NotImplementedError

    def begin(self, arenas: Array) -> None:
        """Lay out a new episode in these arenas, and mark who is alive."""
        raise NotImplementedError

    def advance(self, actions: Actions) -> tuple[Array, Array, Array]:
        """Play actions [E, A, ...], and update who is alive.

        Returns each team's reward [E, teams], and which arenas terminated and timed out [E].
        """
        raise NotImplementedError

    def observe(self, arenas: Array) -> Array:
        """[arenas, A, features]"""
        raise NotImplementedError

    def allowed(self, arenas: Array) -> Array | None:
        """[arenas, A, choices]"""
        return None

    def statistics(self, arenas: Array, reward: Array) -> dict[str, Array]:
        """What to report of these arenas, whose episodes have just ended with `reward`."""
        return {}

    def check_parameters(self, parameters: Parameters) -> None:
        self._check(list(parameters), {n: s.mean_value() for n, s in parameters.items()})

    def set_parameters(self, parameters: Parameters) -> None:
        self.check_parameters(parameters)
        self._parameters = parameters

    def reset(self) -> Tick:
        arenas = np.arange(self.count)
        self._restart(arenas)
        return Tick({self.behavior: self._report(arenas, self.alive)}, 0, rounded=self.rounded)

    def step(self, actions: Mapping[str, Actions]) -> Tick:
        was_alive, spec = self.alive.copy(), self.spec.actions
        seated = Actions(
            np.zeros((*was_alive.shape, spec.continuous), np.float32),
            np.zeros((*was_alive.shape, len(spec.branches)), np.int64),
        )
        seated[was_alive] = actions[self.behavior]
        self.clock += 1
        reward, terminated, timed_out = self.advance(seated)

        tick = Tick({}, self.count, rounded=self.rounded)
        over = terminated | timed_out | ~self.alive.any(axis=1)
        ended = was_alive & (~self.alive | over[:, None])
        steps = []
        if ended.any():
            status = np.where(self.alive & ~terminated[:, None], TRUNCATED, TERMINATED)
            arenas = np.flatnonzero(ended.any(axis=1))
            steps.append(self._report(arenas, ended[arenas], reward, status))
        if over.any():
            arenas = np.flatnonzero(over)
            for name, values in self.statistics(arenas, reward[arenas]).items():
                tick.statistics.append(Statistic(name, values.astype(float), arenas))
            self._restart(arenas)
        steps.append(self._report(np.arange(self.count), self.alive, reward * ~over[:, None]))
        tick.steps = {self.behavior: Step.join(steps)}
        return tick

    def close(self) -> None:
        """There is nothing to release."""

    def _restart(self, arenas: Array) -> None:
        for name, (low, high) in self.limits.items():
            sampler = self._parameters.get(name)
            values = sampler.draw(self.rng, len(arenas)) if sampler else self._defaults[name]
            self.drawn[name][arenas] = np.clip(values, low, high)
        self.clock[arenas] = 0
        self.begin(arenas)

    def _report(
        self, arenas: Array, who: Array, reward: Array | None = None, status: Array | None = None
    ) -> Step:
        index, seat = np.nonzero(who)
        arena, team, allowed = arenas[index], np.take(self.teams, seat), self.allowed(arenas)
        seen = self.observe(arenas)[index, seat].astype(np.float32)
        return Step.of(
            arena * len(self.teams) + seat,
            [seen],
            status=ACTIVE if status is None else status[arena, seat],
            mask=None if allowed is None else allowed[index, seat],
            group=arena * (max(self.teams) + 1) + team,
            group_reward=0.0 if reward is None else reward[arena, team],
            arena=arena,
            team=team,
            seat=self._numbers[seat],
        )

    def _check(self, names: list[str], values: Mapping[str, Any]) -> None:
        for name in names:
            if name not in self.limits:
                raise PipelineError(
                    f"{self.behavior} has no parameter '{name}'. {choices(name, self.limits)}"
                )
        for name, value in values.items():
            low, high = self.limits[name]
            if not isinstance(value, int | float) or not low <= value <= high:
                raise PipelineError(
                    f"{self.behavior}'s '{name}' should be from {low:g} to {high:g}, not {value!r}."
                )


class Canvas:
    """A picture to draw on in a game's own units."""

    PIXELS = 320
    _SMOOTHING = 2

    def __init__(self, width: float, height: float, colour: str) -> None:
        self._scale = self._SMOOTHING * self.PIXELS / width
        size = (self._SMOOTHING * self.PIXELS, round(height * self._scale))
        self._image = Image.new("RGB", size, colour)
        self._draw = ImageDraw.Draw(self._image)

    def box(self, centre: Any, half: Any, colour: str) -> None:
        self._draw.rectangle(self._corners(centre, half), fill=colour)

    def disc(self, centre: Any, radius: float, colour: str) -> None:
        self._draw.ellipse(self._corners(centre, radius), fill=colour)

    def polygon(self, corners: Array, colour: str) -> None:
        self._draw.polygon((corners * self._scale).ravel().tolist(), fill=colour)

    def tiles(self, size: int, colour: str) -> None:
        edges = [((cell + 0.03) * self._scale, (cell + 0.97) * self._scale) for cell in range(size)]
        for (left, right), (top, bottom) in itertools.product(edges, edges):
            self._draw.rectangle((left, top, right, bottom), fill=colour)

    def picture(self) -> Array:
        return np.asarray(self._image.reduce(self._SMOOTHING))

    def _corners(self, centre: Any, half: Any) -> list[float]:
        corners = np.concatenate([np.subtract(centre, half), np.add(centre, half)])
        return list(corners * self._scale)
