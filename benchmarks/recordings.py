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
import yaml

import pipeline
from common import PLAYER, measured, scratch, spread
from pipeline.nets.export import to_onnx
from pipeline.nets.policy import Policy
from pipeline.training.history import read_history
from races import OURS

sys.path.append(str(PLAYER))
import playtest
from race import free_port

Figures = dict[str, float]
#: The most steps that `auto` plays to measure this game, with recordings and without. They count.
SHORT_PROBE, PROBE = 528, 2064


def recorded(folder: Path, episodes: int, only: str = "") -> str:
    playtest.record(folder / "demos", episodes)
    return str(folder / "demos" / only)


def arena(folder: Path, seed: int, trainer: dict[str, Any]) -> Path:
    """The folder of a finished run."""
    (config := folder / "config.yaml").write_text(yaml.safe_dump({"behaviors": {"Arena": trainer}}))
    flags = f"--run-id=bot --seed={seed} --base-port={free_port()} evaluation.final_episodes=0"
    game = [f"--env={PLAYER / 'Player.x86_64'}", "--env-args", "--scene", "arena"]
    variables = os.environ | {"PLAYER_PYTHON": sys.executable}
    measured([*OURS.split(), config, *flags.split(), *game], cwd=folder, env=variables)
    return folder / "results" / "bot"


def judged(run: Path) -> Figures:
    seen = playtest.judge(run / "Arena.onnx")
    return {"score": seen["Score"], "jitter": seen["Jitter"], "shots": seen["Shots"]}


def history_of(run: Path) -> dict[int, float]:
    """By step, the score of the policies that the run kept."""
    scores = {}
    for saved in read_history(run):
        if saved["steps"] >= 500:
            model = to_onnx(Policy.from_checkpoint(saved["policies"]["Arena"]))
            scores[saved["steps"]] = playtest.judge(model.SerializeToString())["Score"]
    return scores


def online(steps: int, only: str | None, folder: Path, seed: int, kind: str = "auto") -> Figures:
    demos = {} if only is None else {"demo_path": recorded(folder, 4, only)}
    probe = 0 if kind != "auto" else SHORT_PROBE if demos else PROBE
    run = arena(folder, seed, {"trainer_type": kind, "max_steps": steps - probe} | demos)
    figures = judged(run)
    scores = history_of(run) | {steps - probe: figures["score"]}
    reached = min((step for step, score in scores.items() if score >= 8), default=np.inf)
    by_then = scores[max(step for step in scores if step + probe <= 6000)]
    return figures | {"score by 6,000": by_then, "game steps to 8.0": reached + probe}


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


def with_ppo(gail: bool, folder: Path, seed: int) -> Figures:
    trainer: dict[str, Any] = {"trainer_type": "ppo", "max_steps": 50_000}
    trainer["hyperparameters"] = {"learning_rate": 1e-3, "batch_size": 128, "buffer_size": 1024}
    if gail:
        imitating = {"demo_path": recorded(folder, 4), "strength": 0.01}
        trainer["reward_signals"] = {"extrinsic": {}, "gail": imitating}
    return judged(arena(folder, seed, trainer))


def swing_up(obs: np.ndarray) -> float:
    """Pump energy into the pendulum, and balance it once it is near the top."""
    cos, sin, speed = obs
    if cos > 0.8:
        return float(-10 * np.arctan2(sin, cos) - 2 * speed)
    return float(np.sign(speed) * (15 * (1 - cos) - speed**2 / 2))


def minari_dataset(folder: Path) -> float:
    """Thirty episodes from each of three players, who act at random for a share of the time."""
    import minari
    from minari.data_collector import EpisodeBuffer

    os.environ["MINARI_DATASETS_PATH"] = str(folder)
    env, rng, buffers = gymnasium.make("Pendulum-v1"), np.random.default_rng(0), []
    for number, careless in enumerate([0.05, 0.5, 1.0] * 30):
        seen, torques, rewards = [env.reset(seed=number)[0]], [], []
        for step in range(200):
            if step % 5 == 0:
                held = rng.uniform(-2, 2) if rng.random() < careless else None
            torque = swing_up(seen[-1]) + rng.normal(0, 0.3) if held is None else held
            torques.append(np.clip([torque], -2, 2).astype(np.float32))
            obs, reward, *_ = env.step(torques[-1])
            seen.append(obs)
            rewards.append(reward)
        ends = {"terminations": [False] * 200, "truncations": [False] * 199 + [True]}
        arrays = {"observations": np.array(seen), "actions": np.array(torques), "rewards": rewards}
        buffers.append(EpisodeBuffer(id=number, **arrays, **ends))
    dataset = minari.create_dataset_from_buffers("mixed-v0", buffers, env)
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
    "ppo": partial(with_ppo, False),
    "gail": partial(with_ppo, True),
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
