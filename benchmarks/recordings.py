"""What playtesters' recordings buy, on the stand-in player's arena and on a Minari dataset.

    python benchmarks/recordings.py [twelve] [poor] [none] [offline] ... [--seeds 0 1 2]

The arena's rows train with `pipeline-learn`, and `playtest.py` judges the ONNX files.
"""

import argparse
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import pipeline
from common import PLAYER, scratch, spread
from pipeline.nets.export import to_onnx
from pipeline.nets.policy import Policy
from pipeline.training.history import read_history
from races import OURS, raced

sys.path.append(str(PLAYER))
import playtest

Figures = dict[str, float]
#: `auto` plays about this many steps to measure the game, before its learner's first.
PROBE = 600
TRAINER = f"{OURS} evaluation.final_episodes=0"


def recorded(folder: Path, episodes: int, only: str = "") -> str:
    playtest.record(folder / "demos", episodes)
    return str(folder / "demos" / only)


def arena(folder: Path, seed: int, trainer: dict[str, Any]) -> Path:
    """The folder of a finished run."""
    raced({"behaviors": {"Arena": trainer}}, "arena", seed, TRAINER, keep=folder)
    return folder / "race"


def judged(run: Path) -> Figures:
    seen = playtest.judge(run / "Arena.onnx")
    return {"score": seen["Score"], "jitter": seen["Jitter"], "shots": seen["Shots"]}


def history_of(run: Path) -> dict[int, float]:
    """By step, the score of the policies that the run kept."""
    scores = {}
    for saved in read_history(run):
        if saved["steps"] >= 500:
            model = to_onnx(Policy.from_checkpoint(saved["policies"]["Arena"]))
            scores[saved["steps"]] = playtest.judge(model)["Score"]
    return scores


def online(steps: int, only: str | None, folder: Path, seed: int, kind: str = "auto") -> Figures:
    demos = {} if only is None else {"demo_path": recorded(folder, 4, only)}
    run = arena(folder, seed, {"trainer_type": kind, "max_steps": steps - PROBE} | demos)
    figures = judged(run)
    scores = history_of(run) | {steps - PROBE: figures["score"]}
    reached = min((step for step, score in scores.items() if score >= 8), default=np.inf)
    by_then = scores[max(step for step in scores if step + PROBE <= 6000)]
    return figures | {"score by 6,000": by_then, "game steps to 8.0": reached + PROBE}


def without_a_game(algo: str, folder: Path, seed: int) -> Figures:
    demos = recorded(folder, 40)
    run = pipeline.train(
        algo=algo, demos=demos, seed=seed, output_dir=str(folder), tracking={"mode": "offline"}
    ).folder
    figures = judged(run)
    if algo == "offline":
        going_on = {
            "trainer_type": "auto",
            "demo_path": demos,
            "init_path": str(run),
            "max_steps": 4000,
        }
        scores = history_of(arena(folder, seed, going_on)).values()
        figures |= {"least in the game": min(scores), "mean in the game": np.mean([*scores])}
    return figures


def smooth(folder: Path, seed: int) -> Figures:
    bound = {"hyperparameters": {"max_action_change": 0.12}}
    return judged(
        arena(folder, seed, {"trainer_type": "auto", "max_steps": 40_000 - PROBE} | bound)
    )


def swing_up(obs: np.ndarray) -> float:
    """Pump energy into the pendulum, and balance it once it is near the top."""
    cos, sin, speed = obs
    if cos > 0.8:
        return float(-10 * np.arctan2(sin, cos) - 2 * speed)
    return float(np.sign(speed) * (15 * (1 - cos) - speed**2 / 2))


def minari_dataset(folder: Path) -> float:
    """Thirty episodes from each of three players, who act at random for a share of the time."""
    import minari

    os.environ["MINARI_DATASETS_PATH"] = str(folder)
    env, rng = minari.DataCollector(gymnasium.make("Pendulum-v1")), np.random.default_rng(0)
    for number, careless in enumerate([0.05, 0.5, 1.0] * 30):
        obs, _ = env.reset(seed=number)
        for step in range(200):
            if step % 5 == 0:
                held = rng.uniform(-2, 2) if rng.random() < careless else None
            torque = swing_up(obs) + rng.normal(0, 0.3) if held is None else held
            obs, *_ = env.step(np.clip([torque], -2, 2).astype(np.float32))
    dataset = env.create_dataset("mixed-v0", algorithm_name="three players")
    return float(np.mean([episode.rewards.sum() for episode in dataset]))


def pendulum(folder: Path, seed: int) -> Figures:
    figures = {"the data": minari_dataset(folder)}
    line = "env=gym env.id=Pendulum-v1 tracking.mode=offline evaluation={gif:false,interval:0}"
    for algo in ("bc", "offline"):
        more = {"demos": str(folder / "mixed-v0"), "seed": seed, "output_dir": str(folder)}
        figures[algo] = pipeline.train(*line.split(), algo=algo, **more).eval_return
    return figures


ROWS: dict[str, Callable[[Path, int], Figures]] = {
    "twelve": partial(online, 6000, ""),
    "twelve-sac": partial(online, 6000, "", kind="sac"),
    "poor": partial(online, 16_000, "poor.demo"),
    "none": partial(online, 16_000, None),
    "bc": partial(without_a_game, "bc"),
    "offline": partial(without_a_game, "offline"),
    "smooth": smooth,
    "minari": pendulum,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"by default all of: {', '.join(ROWS)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    for name in options.rows or ROWS:
        results = []
        for seed in options.seeds:
            with scratch() as folder:
                results.append(ROWS[name](folder, seed))
        for key in results[0]:
            print(
                f"{name:11} {key:18} {spread([each[key] for each in results], '.4g')}", flush=True
            )


if __name__ == "__main__":
    main()
