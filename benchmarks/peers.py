"""Our speed against other trainers', one after the other on the same work. Keep the machine idle.

    python benchmarks/peers.py [cartpole] [sac-128] [reach-ppo] ... [--repeats N] [--threads 1 2]

Each peer is installed into an environment of its own. ML-Agents needs Python 3.10, and so
micromamba on the PATH. Each repeat has its own seed. The first tries a peer at each count of
threads, and the others keep its best. Ours has its default, and for `sac-*` the better of two.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from common import BARE, HERE, OFFLINE, PLAIN_SAC, PLAYER, measured, scratch, spread, trained
from pipeline.runs.journal import curves

Result = dict[str, float]
Pair = tuple[Result, Result]
CARTPOLE_STEPS, SAC_UPDATES, NAVIGATION_TICKS = 30 * 16384, 600, 180_000
PACKAGES = {"sb3": ["stable-baselines3"], "benchmarl": ["benchmarl", "vmas"]}


@dataclass
class Peers:
    home: Path
    threads: list[int]

    def best(self, run: Callable[[int], Result]) -> Result:
        results = [run(threads) | {"threads": threads} for threads in self.threads]
        best = min(results, key=lambda result: result["us"])
        self.threads = [int(best["threads"])]
        return best

    def script(self, peer: str, *arguments: Any) -> Result:
        python = self.home / peer / ("Scripts" if os.name == "nt" else "bin") / "python"
        if not python.parent.exists():
            subprocess.run([sys.executable, "-m", "venv", self.home / peer], check=True)
            install = [python, "-m", "pip", "install", "torch==2.13.0", *PACKAGES[peer]]
            subprocess.run(install, check=True)

        def run(threads: int) -> Result:
            text, _, peak = measured([python, HERE / f"{peer}_peer.py", threads, *arguments])
            return last_json(text) | {"mb": peak}

        return self.best(run)

    def mlagents(self) -> Path:
        folder = self.home / "mlagents"
        if not (folder / "bin" / "mlagents-learn").exists():
            create = ["micromamba", "create", "-y", "-p", folder, "-c", "conda-forge"]
            packages = ["python=3.10.12", "pytorch-cpu<2.6", "numpy=1.23.5", "pip"]
            subprocess.run(create + packages, check=True)
            install = [folder / "bin" / "pip", "install", "mlagents==1.1.0", "setuptools<70"]
            subprocess.run(install, check=True)
        return folder / "bin" / "mlagents-learn"


def last_json(text: str) -> Any:
    return json.loads([line for line in text.splitlines() if line.startswith("{")][-1])


def ours(line: str, metric: str | None = None) -> dict[str, Any]:
    """A run's summary, with the last value of `metric` as its score."""
    with scratch() as folder:
        run = trained(f"{line} device=cpu", folder)
        return run | {"score": metric and curves(run["folder"])[metric][-1][1]}


def cartpole(peers: Peers, seed: int) -> Pair:
    """Microseconds a step, end to end. Neither side evaluates."""
    run = ours(
        "algo=ppo env=gym env.id=CartPole-v1 env.num_envs=256 algo.buffer_size=16384 "
        "algo.batch_size=2048 algo.num_epoch=3 algo.learning_rate_schedule=constant "
        f"{BARE} max_steps={CARTPOLE_STEPS} seed={seed}",
        "Environment/Return",
    )
    us = 1e6 * run["train_seconds"] / run["steps"]
    mine = {"us": us, "mb": run["peak_mb"], "score": run["score"]}
    return mine, peers.script("sb3", "ppo", CARTPOLE_STEPS, seed)


def until_solved(task: str, target: float, peers: Peers, seed: int) -> Pair:
    """Microseconds of training until an evaluation, which is not timed, reaches the target."""
    judging = f"evaluation={{interval:2048,target:{target},final_episodes:0}}"
    run = ours(f"{OFFLINE} preset={task} {judging} seed={seed}", "Evaluation/Return")
    us = 1e6 * (run["train_seconds"] - run["seconds"]["Evaluation"])
    mine = {"us": us, "mb": run["peak_mb"], "steps": run["steps"], "score": run["score"]}
    return mine, peers.script("sb3", f"zoo_{task}", seed)


def sac(width: int, peers: Peers, seed: int) -> Pair:
    """Microseconds an update, sampling included, at batch 256 with two layers of this width."""

    def mine(threads: int) -> Result:
        run = ours(
            f"{BARE} algo=sac env=gym env.id=Pendulum-v1 env.num_envs=1 algo.n_step=1 "
            f"algo.network.hidden_units={width} max_steps={1000 + SAC_UPDATES} "
            f"{PLAIN_SAC} threads={threads} seed={seed}"
        )
        return {"us": 1e6 * run["seconds"]["Update"] / SAC_UPDATES, "mb": run["peak_mb"]}

    best = replace(peers, threads=[1, 2]).best(mine)
    return best, peers.script("sb3", "sac", width, SAC_UPDATES, seed)


def navigation(peers: Peers, seed: int) -> Pair:
    """Microseconds a tick of one copy, end to end. The score is one agent's return."""
    run = ours(
        f"{BARE} preset=navigation max_steps={3 * NAVIGATION_TICKS} seed={seed}",
        "Environment/Cumulative Reward",
    )
    us = 1e6 * run["train_seconds"] / run["ticks"]
    mine = {"us": us, "mb": run["peak_mb"], "score": run["score"]}
    return mine, peers.script("benchmarl", NAVIGATION_TICKS, seed)


def race(config: str, peers: Peers, seed: int) -> Pair:
    """Microseconds that the stand-in Unity build waited for each decision."""

    def one(trainer: str, **variables: str) -> Result:
        command = [sys.executable, PLAYER / "race.py", config, "--trainer", trainer]
        text, _, peak = measured([*command, f"--seed={seed}"], env=os.environ | variables)
        seen = last_json(text)
        figures = {"score": seen["final_score"], "decisions/s": seen["decisions_per_second"]}
        return {"us": seen["trainer_us_per_decision"], "mb": peak, **figures}

    mine = one(f"{sys.executable} -m pipeline.learn")
    return mine, peers.best(lambda n: one(str(peers.mlagents()), OMP_NUM_THREADS=str(n)))


WORK: dict[str, Callable[[Peers, int], Pair]] = {
    "cartpole": cartpole,
    "solve-cartpole": partial(until_solved, "cartpole", 475),
    "solve-pendulum": partial(until_solved, "pendulum", -200),
    **{f"sac-{width}": partial(sac, width) for width in (64, 128, 256)},
    "navigation": navigation,
    **{path.stem: partial(race, path.stem) for path in sorted(PLAYER.glob("configs/*.yaml"))},
}


def compare(name: str, peers: Peers, repeats: int) -> None:
    pairs = [WORK[name](peers, seed) for seed in range(repeats)]
    ratios = [theirs["us"] / mine["us"] for mine, theirs in pairs]
    print(f"{name}: {spread(ratios)} times faster")
    for side, results in zip(("ours", "peer"), zip(*pairs, strict=True), strict=True):
        figures = (f"{key} {spread([r[key] for r in results], '.4g')}" for key in results[0])
        print(f"  {side}: {', '.join(figures)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", help=f"by default all of: {', '.join(WORK)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2], help="a peer's, to try")
    parser.add_argument("--home", type=Path, default=HERE / ".peers", help="where peers go")
    options = parser.parse_args()
    for name in options.work or WORK:
        compare(name, Peers(options.home.absolute(), options.threads), options.repeats)


if __name__ == "__main__":
    main()
