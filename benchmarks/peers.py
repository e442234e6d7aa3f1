"""Our speed against other trainers', one after the other on the same work. Keep the machine idle.

    python benchmarks/peers.py [cartpole] [sac-128] [reach-ppo] [rescue-poca] ... [--repeats N]

Each peer is installed into an environment of its own. ML-Agents needs Python 3.10, and so
micromamba on the PATH.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from common import HERE, OFFLINE, PLAYER, measured, scratch, spread, trained
from pipeline.tracking.journal import curves

Result = dict[str, float]
CARTPOLE_STEPS, SAC_UPDATES = 30 * 16384, 600


def sb3(home: Path) -> Path:
    python = home / "sb3" / ("Scripts" if os.name == "nt" else "bin") / "python"
    if not python.parent.exists():
        subprocess.run([sys.executable, "-m", "venv", home / "sb3"], check=True)
        subprocess.run(
            [python, "-m", "pip", "install", "torch==2.13.0", "stable-baselines3"], check=True
        )
    return python


def mlagents(home: Path) -> Path:
    folder = home / "mlagents"
    if not (folder / "bin" / "mlagents-learn").exists():
        packages = ["python=3.10.12", "pytorch-cpu<2.6", "numpy=1.23.5", "pip"]
        subprocess.run(
            ["micromamba", "create", "-y", "-p", folder, "-c", "conda-forge", *packages], check=True
        )
        subprocess.run(
            [folder / "bin" / "pip", "install", "mlagents==1.1.0", "setuptools<70"], check=True
        )
    return folder / "bin" / "mlagents-learn"


def sb3_at_its_best(home: Path, name: str, *numbers: int) -> Result:
    results = []
    for threads in (1, 2):
        text, _, peak = measured([sb3(home), HERE / "sb3_peer.py", name, threads, *numbers])
        results.append(json.loads(text.splitlines()[-1]) | {"mb": peak})
    return min(results, key=lambda result: result["us"])


def cartpole(home: Path) -> tuple[Result, Result]:
    """Microseconds a step, end to end, with our tracking, evaluation and checkpoints on."""
    line = (
        "algo=ppo env=gym env.id=CartPole-v1 env.num_envs=256 algo.buffer_size=16384 "
        "algo.batch_size=2048 algo.num_epoch=3 algo.learning_rate_schedule=constant "
        f"max_steps={CARTPOLE_STEPS} evaluation.gif=false device=cpu"
    )
    with scratch() as folder:
        run = trained(line, folder)
        score = curves(run["folder"])["Environment/Return"][-1][1]
    ours = {"us": 1e6 * run["train_seconds"] / run["steps"], "mb": run["peak_mb"], "score": score}
    return ours, sb3_at_its_best(home, "ppo", CARTPOLE_STEPS)


def sac(width: int, home: Path) -> tuple[Result, Result]:
    """Microseconds an update, sampling included, at batch 256 with two layers of this width."""
    line = (
        f"{OFFLINE} algo=sac env=gym env.id=Pendulum-v1 env.num_envs=1 algo.n_step=1 device=cpu "
        f"algo.network.hidden_units={width} max_steps={1000 + SAC_UPDATES} "
        "evaluation.final_episodes=0"
    )
    with scratch() as folder:
        run = trained(line, folder)
    ours = {"us": 1e6 * run["seconds"]["Update"] / SAC_UPDATES, "mb": run["peak_mb"]}
    return ours, sb3_at_its_best(home, "sac", width, SAC_UPDATES)


def race(config: str, home: Path) -> tuple[Result, Result]:
    """Microseconds that the stand-in Unity build waited for each decision."""

    def one(trainer: str, **variables: str) -> Result:
        command = [sys.executable, PLAYER / "race.py", config, "--trainer", trainer]
        text, _, peak = measured(command, env=os.environ | variables)
        seen = json.loads(text.splitlines()[-1])
        figures = {"score": seen["final_score"], "decisions/s": seen["decisions_per_second"]}
        return {"us": seen["trainer_us_per_decision"], "mb": peak, **figures}

    return one(f"{sys.executable} -m pipeline.learn"), one(str(mlagents(home)), OMP_NUM_THREADS="1")


WORK: dict[str, Callable[[Path], tuple[Result, Result]]] = {
    "cartpole": cartpole,
    **{f"sac-{width}": partial(sac, width) for width in (64, 128, 256)},
    **{path.stem: partial(race, path.stem) for path in sorted(PLAYER.glob("configs/*.yaml"))},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", help=f"by default all of: {', '.join(WORK)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--home", type=Path, default=HERE / ".peers", help="where peers are installed"
    )
    options = parser.parse_args()
    for name in options.work or WORK:
        pairs = [WORK[name](options.home.absolute()) for _ in range(options.repeats)]
        print(
            f"{name}: {spread([theirs['us'] / ours['us'] for ours, theirs in pairs])} times faster"
        )
        for side, results in zip(("ours", "peer"), zip(*pairs, strict=True), strict=True):
            figures = (f"{key} {spread([r[key] for r in results], '.4g')}" for key in results[0])
            print(f"  {side}: {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
