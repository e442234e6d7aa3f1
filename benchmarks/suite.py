"""How well the learners do with nothing tuned: in any units, and on games that others wrote.

    python benchmarks/suite.py [suite] [units] [hopper] ... [--seeds 0 1 2] [--folder FOLDER]

It needs pip install ".[envs,joblib,minigrid]" and these:
    mujoco imageio box2d dm_control shimmy minatar popgym
Each row is a sweep, whose report is in FOLDER/ROW/report. The same command goes on after a stop,
and more seeds add only their own runs. Use a new FOLDER after a change to the code.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

import races
from common import HERE, pipeline_command, random_score, spread
from pipeline.settings.nested import put

Scores = dict[str, list[float]]  # by job, one for each seed
TESTS = HERE.parent / "tests"


class Published(NamedTuple):
    game: str  # its overrides
    score: float


def gym(name: str, steps: float) -> str:
    return f"env=gym env.id={name} max_steps={steps:.0f}"


def dm_control(task: str) -> str:
    return f"{gym('outside_games.dm_control', 5e4)} env.kwargs.task={task}"


def minatar(game: str) -> str:
    return f"{gym('outside_games.minatar', 1e6)} env.kwargs.game={game}"


SPREAD = "env=pettingzoo env.id=mpe2.simple_spread_v4 max_ticks=40000"
#: docs/benchmarks.md gives the source of each score.
SUITE = {
    "acrobot": Published(gym("Acrobot-v1", 1e5), -76.6),
    "mountain_car": Published(gym("MountainCar-v0", 1.2e5), -100.8),
    "lunar_lander": Published(gym("LunarLander-v3", 1e5), 154),
    "pendulum": Published(gym("Pendulum-v1", 2e4), -157),
    "mountain_car_continuous": Published(gym("MountainCarContinuous-v0", 5e4), 94.7),
    "hopper": Published(gym("Hopper-v4", 1e6), 2383),
    "swimmer": Published(gym("Swimmer-v4", 1e6), 282),
    "half_cheetah": Published(gym("HalfCheetah-v4", 5e4), 6345),
    "walker_walk": Published(dm_control("walker-walk"), 955),
    "pendulum_swingup": Published(dm_control("pendulum-swingup"), 818),
    "breakout": Published(minatar("breakout"), 10),
    "freeway": Published(minatar("freeway"), 48),
    "unlock": Published(gym("minigrid:MiniGrid-Unlock-v0", 1e5), 0.963),
    "repeat_previous": Published(gym("popgym:popgym-RepeatPreviousEasy-v0", 2e6), 1.0),
    "foraging": Published(
        "env=gym env.id=lbforaging:Foraging-8x8-2p-2f-coop-v3 max_ticks=1000000", 0.96
    ),
    "spread": Published(SPREAD, -55.4),
}
#: Their episodes are long, and vary little.
_FEW_EPISODES = ("Hopper", "Swimmer", "HalfCheetah", "dm_control", "freeway")

LEARNERS = {
    **{name: f"algo={name} max_steps=40000" for name in ("ppo", "coma", "coma_2018")},
    **{name: f"algo={name} max_steps=30000" for name in ("qmix", "vdn")},
    "masac": "algo=masac max_steps=20000",
    "sac": "algo=sac max_steps=6000 env.kwargs.continuous=true",
}
UNITS = {
    "as_written": {},
    "tiny": {"unit": 1e-5},
    "huge": {"unit": 1e5},
    "less_10": {"level": -10},
    "plus_10": {"level": 10},
    "large_observations": {"size": 1000},
}
_LAMPS = "env=gym env.id=unit_games.Lamps"
GLITCHES = {
    f"{name}-{glitch or 'control'}": line + f" env.kwargs.glitch={glitch}" * bool(glitch)
    for name, line in (
        ("ppo", f"algo=ppo {_LAMPS} max_steps=100000"),
        ("sac", f"algo=sac {_LAMPS} max_steps=4000 env.kwargs.dial=true"),
    )
    for glitch in (None, "sensor", "reward")
}


def swept(folder: Path, jobs: dict[str, str], seeds: list[int]) -> Scores:
    """The jobs become presets, so that one sweep can hold games with unlike settings."""
    conf = folder.with_name(f"{folder.name}-conf")
    (conf / "preset").mkdir(parents=True, exist_ok=True)
    for name, line in jobs.items():
        preset = yaml.safe_dump(as_preset(line) | {"run_name": name})
        (conf / "preset" / f"job_{name}.yaml").write_text(f"# @package _global_\n{preset}")
    command = pipeline_command(
        "-m launcher=joblib evaluation.gif=false evaluation.interval=0",
        f"--config-dir={conf}",
        f"seed={','.join(map(str, seeds))}",
        f"preset={','.join(f'job_{name}' for name in jobs)}",
        f"output_dir={folder.parent}",
        f"hydra.sweep.dir={folder}",
    )
    paths = [HERE, TESTS, *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    subprocess.run(command, env=environment | {"MUJOCO_GL": "disable"}, check=True, stdout=2)
    found = {}
    for config in folder.glob("*/config.yaml"):
        settings = yaml.safe_load(config.read_bytes())
        summary = json.loads(config.with_name("summary.json").read_bytes())
        found[settings["run_name"], settings["seed"]] = summary.get("eval_return")
    return {name: [found[name, seed] for seed in seeds] for name in jobs}


def as_preset(line: str) -> dict[str, Any]:
    preset: dict[str, Any] = {"defaults": []}
    for key, _, value in (word.partition("=") for word in line.split()):
        if key in ("env", "algo"):
            preset["defaults"].append({f"override /{key}": value})
        else:
            put(preset, tuple(key.split(".")), yaml.safe_load(value))
    return preset


def as_published(line: str) -> str:
    """Published scores are mostly of the likeliest actions."""
    episodes = 16 if any(name in line for name in _FEW_EPISODES) else 100
    return f"{line} evaluation.deterministic=true evaluation.final_episodes={episodes}"


def suite(folder: Path, seeds: list[int]) -> None:
    jobs = {name: as_published(f"algo=auto {task.game}") for name, task in SUITE.items()}
    shares = []
    for name, scores in swept(folder, jobs, seeds).items():
        task = SUITE[name]
        random = kept(folder / f"random-{name}.json", partial(random_score, task.game, 16))
        shares.append((statistics.median(scores) - random) / (task.score - random))
        print(f"  {name}: {spread(scores, '.4g')}, random {random:.4g}, share {shares[-1]:.2f}")
    quarter = len(shares) // 4
    middle = np.mean(sorted(shares)[quarter:-quarter])
    print(f"  Interquartile mean {middle:.2f}, least {min(shares):.2f}")


def units(folder: Path, seeds: list[int]) -> None:
    jobs = {
        f"{learner}-{name}": f"env=pettingzoo env.id=unit_games.Marks {line} "
        + " ".join(f"env.kwargs.{key}={value:f}" for key, value in change.items())
        for learner, line in LEARNERS.items()
        for name, change in UNITS.items()
    }
    scores = swept(folder, jobs, seeds)
    for learner in LEARNERS:
        cells = []
        for name, change in UNITS.items():
            score = statistics.median(scores[f"{learner}-{name}"])
            cells.append(
                f"{name} {score / change.get('unit', 1) / 40 - change.get('level', 0):.3f}"
            )
        print(f"  {learner}: {', '.join(cells)}")


def listed(jobs: dict[str, str], folder: Path, seeds: list[int]) -> None:
    for name, scores in swept(folder, jobs, seeds).items():
        print(f"  {name}: {spread(scores, '.4g')}")


def hopper(folder: Path, seeds: list[int]) -> None:
    """A run either finds a gait or stalls, so this counts ten seeds."""
    job = as_published(f"algo=ppo {SUITE['hopper'].game}")
    (scores,) = swept(folder, {"ppo": job}, [seeds[0] + n for n in range(10)]).values()
    print(f"  {sum(each > 2000 for each in scores)} of 10 above 2,000: {list(map(round, scores))}")


def raced(jobs: dict[str, Callable[[int], races.Figures]], folder: Path, seeds: list[int]) -> None:
    for name, job in jobs.items():
        results = [kept(folder / f"{name}-{seed}.json", partial(job, seed)) for seed in seeds]
        for key in results[0]:
            values = [result[key] for result in results]
            print(f"  {name}, {key}: {values if None in values else spread(values, '.5g')}")


def kept(path: Path, measure: Callable[[], Any]) -> Any:
    """Measured once, so that it outlasts a stop."""
    if not path.exists():
        result = json.dumps(measure())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(result)
    return json.loads(path.read_bytes())


ROWS: dict[str, Callable[[Path, list[int]], None]] = {
    "units": units,
    "glitches": partial(listed, GLITCHES),
    "suite": suite,
    "sac": partial(listed, {"sac": as_published(f"algo=sac {SUITE['half_cheetah'].game}")}),
    "hopper": hopper,
    "qmix": partial(listed, {name: f"algo={name} {SPREAD}" for name in ("qmix", "vdn")}),
    "main": partial(listed, {"coma": "algo=coma"}),
    "reach": partial(raced, {"reach": races.slow_reach}),
    "arena": partial(raced, {"arena": races.slow_arena}),
    "scenes": partial(raced, {name: partial(races.auto_scene, name) for name in races.SCENES}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"by default all of: {', '.join(ROWS)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--folder", type=Path, default=Path("outputs/suite"))
    options = parser.parse_args()
    os.environ.setdefault("MUJOCO_GL", "disable")
    sys.stdout.reconfigure(line_buffering=True)
    for name in options.rows or ROWS:
        print(f"{name}:")
        ROWS[name](options.folder.absolute() / name, options.seeds)


if __name__ == "__main__":
    main()
