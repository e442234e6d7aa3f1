"""`stage=tournament`: every player against every other, and ratings fitted to the results."""

import itertools
import logging
from pathlib import Path

import numpy as np

from pipeline.data.arrays import Array
from pipeline.data.seeds import derived_seed
from pipeline.data.specs import BehaviorSpec
from pipeline.errors import PipelineError
from pipeline.evaluation.matches import PlayerFactory
from pipeline.nets.players import Actor, OnnxPlayer, Player
from pipeline.report.pictures import new_figure
from pipeline.runs import checkpoints
from pipeline.runs.run import Run
from pipeline.stages.sources import Sources
from pipeline.stages.trained import eval_envs_of
from pipeline.system.files import write_json
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)
_MEAN_RATING, _RESAMPLES, _MOST_CHECKPOINTS = 1200.0, 200, 8
#: For each pair of players, what the first took from each game: 1, 0.5 or 0.
Results = dict[tuple[int, int], Array]


def players_of(folder: Path) -> dict[str, str]:
    """A random player, and a run's checkpoints, evenly spaced if there are many."""
    saved = list(checkpoints.listed(folder).items())
    players = {"random": "random"}
    for index in np.linspace(0, len(saved) - 1, min(len(saved), _MOST_CHECKPOINTS)):
        steps, path = saved[round(index)]
        players[f"step {steps:,}"] = str(path)
    return players


def fit_ratings(points: Array, games: Array) -> Array:
    """Bradley-Terry strengths on Elo's scale, by Hunter's (2004) iteration.

    `points[i, j]` is what i took from its `games[i, j]` against j. Each pair also gets one
    virtual draw, so that a player who never loses has a finite rating.
    """
    others = 1 - np.eye(len(points))
    won, played, strength = (points + others / 2).sum(axis=1), games + others, np.ones(len(points))
    for _ in range(500):
        strength = won / (played / np.add.outer(strength, strength)).sum(axis=1)
        strength /= np.exp(np.log(strength).mean())
    return np.asarray(_MEAN_RATING + 400 * np.log10(strength))


def play_round_robin(
    settings: RunSettings, players: dict[str, str], games: int, folder: Path
) -> Results:
    """`players` are sources by name. `folder` takes the game's logs."""
    if len(players) < 2:
        raise PipelineError("A tournament needs two players or more, as in players=[RUN,random].")
    names, eval_envs = list(players), eval_envs_of(settings, folder)

    greedy: set[int] = set()

    def player_factory(index: int) -> PlayerFactory:
        def make(behavior: str, spec: BehaviorSpec) -> Player:
            # Sampled, or a pair may play the same game every time.
            seed = derived_seed(settings.seed, index, behavior)
            player = Sources.of(settings).player(players[names[index]], behavior, spec, seed)
            if isinstance(player, OnnxPlayer) or (
                isinstance(player, Actor) and player.deterministic
            ):
                greedy.add(index)
            return player

        return make

    results: Results = {}
    for pair in itertools.combinations(range(len(names)), 2):
        seed = derived_seed(settings.seed, *pair)
        ours, theirs = map(player_factory, pair)
        scores = eval_envs.play_against(ours, theirs, seed, games).scores
        results[pair] = np.array([result for part in scores.values() for result in part.result])
    if len(greedy) > 1:
        log.warning(
            "%s always take their best action. Unless the game itself is random, two of them "
            "repeat the same games, and the ratings' intervals are too narrow.",
            ", ".join(names[index] for index in sorted(greedy)),
        )
    return results


def publish_ratings(names: list[str], results: Results, seed: int, run: Run) -> None:
    """Log each player's rating with its 95% bootstrap interval, and the cross-table."""
    rng = np.random.default_rng(seed)
    points, played = _cross_table(results, len(names))
    again = (
        {pair: rng.choice(r, len(r)) for pair, r in results.items()} for _ in range(_RESAMPLES)
    )
    resampled = [fit_ratings(*_cross_table(sample, len(names))) for sample in again]
    table = np.column_stack(
        [fit_ratings(points, played), *np.percentile(resampled, [2.5, 97.5], 0)]
    )
    ratings = {
        name: dict(zip(("rating", "low", "high"), row.round(1).tolist(), strict=True))
        for name, row in zip(names, table, strict=True)
    }
    for name in sorted(names, key=lambda name: -ratings[name]["rating"]):
        log.info("%6.0f  (95%%: %.0f to %.0f)  %s", *ratings[name].values(), name)
        run.metrics({f"Tournament/{key}/{name}": v for key, v in ratings[name].items()}, 0)
    result = {"ratings": ratings, "points": points.tolist(), "games": played.tolist()}
    write_json(run.folder / "tournament.json", result)
    _draw(names, points, played, table, run.folder / "tournament.png")
    for name in ("tournament.json", "tournament.png"):
        run.artifact(run.folder / name)
    log.info("Cross-table: %s", run.folder / "tournament.png")


def _cross_table(results: Results, size: int) -> tuple[Array, Array]:
    points, games = np.zeros((2, size, size))
    for (first, second), result in results.items():
        points[first, second], points[second, first] = result.sum(), (1 - result).sum()
        games[first, second] = games[second, first] = len(result)
    return points, games


def _draw(names: list[str], points: Array, games: Array, ratings: Array, path: Path) -> None:
    share = points / np.where(games, games, np.nan)
    short = [name[-28:] for name in names]
    rated = [
        f"{n}: {r:.0f} ({lo:.0f}-{hi:.0f})" for n, (r, lo, hi) in zip(short, ratings, strict=True)
    ]
    with new_figure(4.5 + 0.5 * len(names), 2.2 + 0.45 * len(names), path) as figure:
        axes = figure.add_subplot(title="Points that each row took from each column")
        axes.imshow(share, cmap="RdBu", vmin=-0.15, vmax=1.15, aspect="auto")
        for row, column in np.argwhere(games):
            axes.text(column, row, f"{share[row, column]:.0%}", ha="center", va="center", size=9)
        axes.set_xticks(range(len(names)), short, rotation=35, ha="right")
        axes.set_yticks(range(len(names)), rated)
        axes.grid(False)
