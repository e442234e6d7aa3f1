"""The manual's figures of speed and memory, in one run of about an hour. Keep the machine idle.

    python benchmarks/speed.py [updates] [main] [images] ... [--repeats N]

`regressions.py` and `peers.py` run single rows of theirs. The peers need micromamba on the PATH.
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import peers
import regressions
from common import (
    BARE,
    HERE,
    checked_out,
    measured,
    pipeline_command,
    scratch,
    settings_of,
    spread,
    trained,
    trainer_of,
)
from pipeline.envs.protocol import EnvContext
from pipeline.envs.workers import make_environment
from pipeline.tracing import traced
from pipeline.training.rollout import Lockstep
from regressions import compare, microseconds, variables_for

RELEASE = "0094362"
UPDATES = {
    "masac": "algo=masac max_steps=40000",
    "qmix": "algo=qmix max_steps=100000",
    "unlike team": "algo=coma env=pettingzoo env.id=mpe2.simple_speaker_listener_v4 "
    "env.groups=[[speaker_0,listener_0]] max_steps=50000",
    "own loss": "algo=coma algo.loss=my_project.loss.PenaltyLoss max_steps=200000",
}
IMAGES = (
    "algo=ppo env=gym env.id=wide_games.Pictures env.num_envs=16 max_steps=4096 "
    "algo.buffer_size=1024 algo.batch_size=256 algo.num_epoch=4 algo.learning_rate=2.5e-4 "
    "algo.network.vis_encode_type=nature_cnn algo.network.hidden_units=512 "
    "algo.network.num_layers=1"
)
FLOATS = "algo=ppo env=gym env.id=wide_games.Floats algo.buffer_size=1024 max_steps=2100"
_TURN = 0.2  # seconds


def update_speedup(line: str) -> float:
    """Of a whole run's updates, tracing included. The runs take turns, to share any noise."""
    rollouts = {}
    for fast in (True, False):
        settings = settings_of(f"{line} device=cpu fast_paths={fast}")
        env = make_environment(settings.env, EnvContext(0, settings.curriculum.names))
        rollouts[fast] = Lockstep(trainer_of(settings), env)
        rollouts[fast].add_new_behaviors()
    ours, plain = (rollout.trainer for rollout in rollouts.values())
    while not plain.finished:
        traced.enabled, began = False, time.perf_counter()
        while not plain.finished and time.perf_counter() - began < _TURN:
            rollouts[False].tick()
        traced.enabled = True
        while not ours.finished and ours.steps < plain.steps:
            rollouts[True].tick()
    return plain.seconds["Update"] / ours.seconds["Update"]


def updates(release: Path, repeats: int) -> None:
    sys.path.append(str(HERE.parent / "examples"))
    for name, line in UPDATES.items():
        print(f"{name:17} {update_speedup(line):.2f} times as fast as with fast_paths=false")


def command(name: str, line: str, release: Path, repeats: int) -> None:
    """Seconds from the command to its exit, with MLflow, on a store that exists."""

    def seconds(source: Path, seed: int, line: str = line) -> float:
        words = pipeline_command(line, f"output_dir={folder / source.name}")
        return measured(words, env=variables_for(source), cwd=source)[1]

    with scratch() as folder:
        for source in (release, HERE.parent):
            seconds(source, 0, "max_steps=100")
        compare(name, release, repeats, seconds)


def images(release: Path, repeats: int) -> None:
    """`fast_paths=false` keeps to float32. The release is as fast as it can be in both rows."""

    def measure(more: str, source: Path, seed: int) -> float:
        return microseconds(IMAGES + more * (source != release), source, seed)

    compare("images", release, repeats, partial(measure, ""))
    compare("images, float32", release, repeats, partial(measure, " fast_paths=false"))


def image_scores(release: Path, repeats: int) -> None:
    line = f"{IMAGES} max_steps=8192 tracking.mode=offline evaluation={{gif:false,interval:0}}"
    for name, more in (("bfloat16", ""), ("float32", "fast_paths=false")):
        with scratch() as folder:
            run = partial(trained, output_dir=folder, env=variables_for(HERE.parent))
            scores = [run(f"{line} {more} seed={seed}")["eval_return"] for seed in range(repeats)]
        print(f"{name:17} scores {spread(scores)} of 10")


def memory(release: Path, repeats: int) -> None:
    for name, source in (("release", release), ("now", HERE.parent)):
        with scratch() as folder:
            run = trained(f"{FLOATS} {BARE}", folder, env=variables_for(source), cwd=source)
        print(f"100,000 floats, {name}: a peak of {run['peak_mb']:,.0f} MB")


def other_work(release: Path, repeats: int) -> None:
    for row, work in regressions.WORK.items():
        compare(row, release, repeats, partial(microseconds, work))


def against_peers(release: Path, repeats: int) -> None:
    for row, least in (("cartpole", 3), ("reach-ppo", 1), ("rescue-poca", 1)):
        peers.compare(row, peers.Peers(HERE / ".peers", [1, 2]), max(repeats, least))


ROWS: dict[str, Callable[[Path, int], None]] = {
    "updates": updates,
    "main": partial(command, "main job", "+algo=coma"),
    "regressions": other_work,
    "images": images,
    "image-scores": image_scores,
    "peers": against_peers,
    "memory": memory,
    "short": partial(command, "short command", "max_steps=1000"),
    "sweep": partial(command, "short sweep", "-m max_steps=1000 seed=0,1,2,3,4,5,6,7"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"by default all of: {', '.join(ROWS)}")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with checked_out(RELEASE) as release:
        for name in options.rows or ROWS:
            ROWS[name](release, options.repeats)


if __name__ == "__main__":
    main()
