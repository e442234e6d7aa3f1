"""Environments for evaluation, apart from the one that trains."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.envs.parameters import Parameters
from pipeline.envs.protocol import EnvContext, Environment, EnvSettings
from pipeline.envs.teams import Teams
from pipeline.envs.workers import make_environment
from pipeline.evaluation.matches import Match, PlayerFactory, Rival, Scores


@dataclass(frozen=True)
class EvalEnvFactory:
    """Makes separate copies of an environment, at fixed parameters."""

    settings: EnvSettings
    parameters: Parameters
    max_ticks: int
    log_dir: Path | None = None

    @contextmanager
    def open(self, seed: int, episodes: int, render: bool = False) -> Iterator[Environment]:
        # Copies in this process are cheap, and more of them make fewer, larger batches.
        apart = self.settings.num_workers or self.settings.copies_are_processes
        copies = min(episodes, self.settings.num_envs if apart else max(self.settings.num_envs, 32))
        changes = {"num_envs": 1, "num_workers": 0} if render else {"num_envs": copies}
        context = EnvContext(seed, tuple(self.parameters), self.log_dir, render, scoring=True)
        with closing(make_environment(self.settings.model_copy(update=changes), context)) as env:
            env.set_parameters(self.parameters)
            yield env

    def with_endless_groups(self) -> "EvalEnvFactory":
        return replace(self, settings=self.settings.model_copy(update={"endless_groups": True}))

    def play(self, ours: PlayerFactory, seed: int, episodes: int) -> dict[str, Scores]:
        with self.open(seed, episodes) as env:
            teams, endless = Teams(env, self.settings), self.settings.endless_groups
            return Match(env, episodes, ours, None, teams, endless).play(self.max_ticks)

    def play_against(
        self, ours: PlayerFactory, theirs: PlayerFactory, seed: int, games: int
    ) -> dict[str, Scores]:
        """Our scores against theirs. We play the first team in half the games, then the second."""
        ranks: dict[int, int] = {}
        scores: dict[str, Scores] = defaultdict(Scores)
        with self.open(seed, games) as env:
            teams = Teams(env, self.settings)
            for parity, count in enumerate([games - games // 2, games // 2]):
                rival = Rival(theirs, parity, ranks)
                match = Match(env, count, ours, rival, teams, self.settings.endless_groups)
                for name, part in match.play(self.max_ticks).items():
                    scores[name] += part
        return dict(scores)
