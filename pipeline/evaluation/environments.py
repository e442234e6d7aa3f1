"""Environments for evaluation: copies of its own, or training's."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pipeline.envs.building import global_generators_restored
from pipeline.envs.parameters import Parameters
from pipeline.envs.protocol import EnvContext, Environment, EnvSettings, Scorable
from pipeline.envs.teams import Teams
from pipeline.envs.workers import make_environment
from pipeline.envs.wrappers import find
from pipeline.errors import StoppedError
from pipeline.evaluation.matches import Match, PlayerFactory, Rival
from pipeline.evaluation.outcomes import Evaluation
from pipeline.runs.folder import GAME_LOGS
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)

Stop = Callable[[float], bool]
"""Whether to stop playing now, for a part of an evaluation that ends at this share of the whole."""


def never(share: float) -> bool:
    return False


def after(seconds: float) -> Stop:
    began = time.monotonic()
    return lambda share: time.monotonic() - began > share * seconds


@dataclass(frozen=True)
class EvalEnvFactory:
    """Gives an environment at fixed parameters. It is a new one, unless `borrow` lends it."""

    settings: EnvSettings
    parameters: Parameters
    max_ticks: int
    log_dir: Path | None = None
    borrow: Callable[[], AbstractContextManager[Environment]] | None = None

    @classmethod
    def of(cls, settings: RunSettings, folder: Path | None = None) -> "EvalEnvFactory":
        """The run's environment, at its target difficulty."""
        logs = folder and folder / GAME_LOGS / "evaluation"
        return cls(*settings.evaluations_game(), settings.evaluation.max_ticks, logs)

    @contextmanager
    def open(self, seed: int, episodes: int, render: bool = False) -> Iterator[Environment]:
        with self._borrowed() if self.borrow else self._new(seed, episodes, render) as env:
            env.set_parameters(self.parameters)
            yield env

    @contextmanager
    def _new(self, seed: int, episodes: int, render: bool) -> Iterator[Environment]:
        settings, most = self.settings, self.settings.num_envs
        if settings.extra_copies and not (settings.num_workers or settings.copies_are_processes):
            most = max(most, 32)  # More of them make fewer, larger batches.
        changes = {"num_envs": 1, "num_workers": 0} if render else {"num_envs": min(episodes, most)}
        context = EnvContext(seed, tuple(self.parameters), self.log_dir, render, scoring=True)
        with (
            global_generators_restored(),
            closing(make_environment(settings.model_copy(update=changes), context)) as env,
        ):
            yield env

    @contextmanager
    def _borrowed(self) -> Iterator[Environment]:
        assert self.borrow is not None
        with self.borrow() as env:
            scorable = find(env, Scorable)
            if scorable:
                scorable.set_scoring(True)
            yield env
            if scorable:
                scorable.set_scoring(False)

    def with_endless_groups(self) -> "EvalEnvFactory":
        return replace(self, settings=self.settings.model_copy(update={"endless_groups": True}))

    @contextmanager
    def kept_open(self, seed: int, episodes: int) -> Iterator["EvalEnvFactory"]:
        """For several evaluations in a row. A game that is dear to start is started once."""
        if self.borrow or not self.settings.copies_are_processes:
            yield self
            return
        with self._new(seed, episodes, render=False) as env:
            yield replace(self, borrow=lambda: nullcontext(env))

    def play(
        self, ours: PlayerFactory, seed: int, episodes: int, must_stop: Stop = never
    ) -> Evaluation:
        with self.open(seed, episodes) as env:
            teams, endless = Teams(env, self.settings), self.settings.endless_groups
            match = Match(teams, episodes, ours, None, endless)
            return match.play(self.max_ticks, partial(must_stop, 1))

    def play_against(
        self,
        ours: PlayerFactory,
        theirs: PlayerFactory,
        seed: int,
        games: int,
        must_stop: Stop = never,
    ) -> Evaluation:
        """Our scores against theirs. We play the first team in half the games, then the second."""
        ranks: dict[int, int] = {}
        halves = []
        with self.open(seed, games) as env:
            teams = Teams(env, self.settings)
            for parity, count in enumerate([games - games // 2, games // 2]):
                rival = Rival(theirs, parity, ranks)
                match = Match(teams, count, ours, rival, self.settings.endless_groups)
                stop = partial(must_stop, (parity + 1) / 2)
                halves.append(match.play(self.max_ticks, stop))
        if games > 1 and must_stop(1) and not all(half.scores for half in halves):
            return Evaluation({})  # One side alone may have an edge.
        return halves[0] + halves[1]


@contextmanager
def if_it_renders(lost: str) -> Iterator[None]:
    """Rendering has needs of its own, such as a screen, and the rest is of use without it."""
    try:
        yield
    except StoppedError:
        raise
    except Exception as error:
        log.warning("No %s, since the environment cannot render here: %s", lost, error)
