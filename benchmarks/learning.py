"""The learning results in `docs/benchmarks.md`.

python benchmarks/learning.py [dungeon] [acrobot] ... [--seeds 0 1 2] [--keep FOLDER]
"""

import argparse
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime

from common import (
    OFFLINE,
    PLAYER,
    measured,
    pipeline_command,
    random_score,
    scratch,
    trained,
)
from pipeline.runs.journal import curves

GYM = f"{OFFLINE} evaluation.interval=0 env=gym env.id="
TWO_STEP = (
    "env=pettingzoo env.id=team_games.TwoStep env.agent_id=true algo.exploration_final=1 "
    "max_ticks=1e4 algo.steps_per_update=8"
)
SPEAKER = "algo=mappo env=pettingzoo env.id=mpe2.simple_speaker_listener_v4 max_ticks=2e5"
Figures = dict[str, float]


def dungeon(seed: int, folder: Path) -> Figures:
    run = trained(f"+algo=coma seed={seed}", folder)
    lesson = run["curriculum"]["Environment/Lesson Number/dungeon"]
    return {"escapes": run["eval_return"], "lesson": lesson, "wall seconds": run["wall_seconds"]}


def from_onnx(name: str, seed: int, folder: Path) -> Figures:
    """Default settings. Then 100 episodes of the exported model, with none of our code."""
    run = trained(f"{GYM}{name} seed={seed} evaluation.final_episodes=0", folder)
    session, env = (
        onnxruntime.InferenceSession(next(run["folder"].glob("*.onnx"))),
        gymnasium.make(name),
    )
    allowed, figures = np.ones((1, env.action_space.n), np.float32), {}
    for output in ("deterministic_discrete_actions", "discrete_actions"):
        total = 0.0
        for episode in range(100):
            observation, over = env.reset(seed=episode)[0], False
            while not over:
                action = session.run(
                    [output], {"obs_0": observation[None], "action_masks": allowed}
                )
                observation, reward, terminated, truncated, _ = env.step(action[0].item())
                total, over = total + reward, terminated or truncated
        figures[output] = total / 100
    return figures


def against_random(line: str, seed: int, folder: Path) -> Figures:
    run = trained(f"{OFFLINE} evaluation.interval=0 {line} seed={seed}", folder)
    return {
        "score": run["eval_return"],
        "random": random_score(line),
        "seconds": run["train_seconds"],
    }


def self_play(line: str, seed: int, folder: Path) -> Figures:
    run = trained(f"{OFFLINE} {line} seed={seed}", folder)
    wins = {
        f"{name} beats random": each["Evaluation/Wins"] for name, each in run["evaluation"].items()
    }
    return wins | {"wall seconds": run["wall_seconds"]}


def asymmetric(seed: int, folder: Path) -> Figures:
    """Each side's return against a random player, at the first evaluation and at the last."""
    run = trained(f"{OFFLINE} preset=push seed={seed}", folder)
    points = curves(run["folder"])
    return {
        f"{side}, {when}": points[f"{side}/Evaluation/Return"][index][1]
        for side in run["evaluation"]
        for when, index in (("first", 0), ("last", -1))
    }


def demonstrations(line: str, episodes: int, folder: Path) -> tuple[Path, float]:
    expert = trained(f"{line} evaluation.deterministic=true", folder)
    measured(pipeline_command(f"stage=record episodes={episodes}", f"run={expert['folder']}"))
    return expert["folder"] / "demos", expert["eval_return"]


def clone(seed: int, folder: Path) -> Figures:
    demos, expert = demonstrations(
        f"{GYM}CartPole-v1 algo=ppo max_steps=1.5e5 seed={seed}", 10, folder
    )
    run = trained(f"{GYM}CartPole-v1 algo=bc demos={demos} seed={seed}", folder)
    return {"expert": expert, "clone": run["eval_return"]}


def gail(seed: int, folder: Path) -> Figures:
    """Pendulum's episodes all have one length, so surviving pays nothing."""
    task = f"{GYM}Pendulum-v1 algo=sac algo.network.hidden_units=64 seed={seed}"
    demos, expert = demonstrations(f"{task} max_steps=8000", 20, folder)
    signals = f"algo.reward_signals={{extrinsic:null,gail:{{demo_path:'{demos}'}}}}"
    run = trained(
        f"{task} {signals} max_steps=4e4 algo.steps_per_update=4 evaluation.deterministic=true",
        folder,
    )
    chance = random_score(task)
    recovered = (run["eval_return"] - chance) / (expert - chance)
    return {"expert": expert, "gail": run["eval_return"], "random": chance, "recovered": recovered}


def mountain_car(seed: int, folder: Path) -> Figures:
    """The flag pays 100, and pushing costs a little."""
    line, figures = f"{OFFLINE} preset=mountain_car evaluation.interval=0 seed={seed}", {}
    for name in ("none", "curiosity", "rnd"):
        off = [f"algo.reward_signals.{other}=null" for other in {"curiosity", "rnd"} - {name}]
        figures[name] = trained(f"{line} {' '.join(off)}", folder)["eval_return"]
    return figures


def published(line: str, seed: int, folder: Path) -> Figures:
    run = trained(f"{OFFLINE} {line} seed={seed}", folder)
    return {"score": run["eval_return"], "ticks": run["ticks"], "seconds": run["train_seconds"]}


def learning_curve(line: str, seed: int, folder: Path) -> Figures:
    """The listener's own return in training, for each fifth of the run."""
    run = trained(f"{OFFLINE} evaluation.interval=0 {line} seed={seed}", folder)
    points = curves(run["folder"])["listener/Environment/Cumulative Reward"]
    fifths = np.array_split([value for _, value in points], 5)
    return {f"fifth {number}": part.mean() for number, part in enumerate(fifths, 1)}


TASKS: dict[str, Callable[[int, Path], Figures]] = {
    "dungeon": dungeon,
    "cartpole": partial(from_onnx, "CartPole-v1"),
    "acrobot": partial(from_onnx, "Acrobot-v1"),
    "spread": partial(against_random, "env=pettingzoo env.id=mpe2.simple_spread_v4 max_steps=2e5"),
    "foraging": partial(
        against_random, "env=gym env.id=lbforaging:Foraging-8x8-2p-2f-v3 max_steps=2.5e5"
    ),
    "baton": partial(against_random, "env=baton max_steps=3e5"),
    "clone": clone,
    "gail": gail,
    "mountain-car": mountain_car,
    "connect-four": partial(self_play, "preset=connect_four"),
    "asymmetric": asymmetric,
    "soccer": partial(self_play, "preset=soccer"),
    **{
        f"published-{name}": partial(published, f"preset={name}")
        for name in ("cartpole", "acrobot", "pendulum", "lunar_lander")
    },
    **{
        f"published-foraging-{algo}": partial(published, f"preset=foraging algo={algo}")
        for algo in ("coma", "mappo")
    },
    "published-foraging-qmix": partial(published, "preset=foraging_qmix"),
    "published-wide-foraging": partial(published, "preset=wide_foraging"),
    **{
        f"published-warehouse-{size}": partial(
            published, f"preset=warehouse env.id=rware:rware-{size}-4ag-v2"
        )
        for size in ("tiny", "small")
    },
    **{
        f"two-step-{algo}": partial(published, f"{TWO_STEP} algo={algo}")
        for algo in ("qmix", "vdn")
    },
    "speaker-listener-team": partial(
        learning_curve, f"{SPEAKER} env.groups=[[speaker_0,listener_0]]"
    ),
    "speaker-listener-apart": partial(learning_curve, SPEAKER),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"by default all of: {', '.join(TASKS)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, help="a folder to keep the runs in")
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = str(PLAYER.parent)  # For team_games.py.
    for name in options.tasks or TASKS:
        for seed in options.seeds:
            with scratch() as folder:
                figures = TASKS[name](seed, (options.keep or folder).absolute())
            rounded = {key: round(float(value), 3) for key, value in figures.items()}
            print(f"{name}, seed {seed}: {json.dumps(rounded)}", flush=True)


if __name__ == "__main__":
    main()
