"""The time that this tree takes, over an earlier commit's, on the same work. Keep the machine idle.

    python benchmarks/regressions.py COMMIT [reach-ppo] [sac-128] ... [--repeats N]

Each repeat has its own seed. In it the two sides take turns of 50 ms, so that they share any noise.
A short row is repeated more often than it is asked to be.
"""

import argparse
import json
import os
import shlex
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from common import (
    BARE,
    FEW_UPDATES,
    HERE,
    PLAIN_SAC,
    PLAYER,
    checked_out,
    measured,
    scratch,
    spread,
    taking_turns,
    trained,
)

CARTPOLE = "algo=ppo env=gym env.id=CartPole-v1 algo.batch_size=2048 algo.num_epoch=3"
SAC = "algo=sac env=gym env.id=Pendulum-v1 env.num_envs=1 algo.n_step=1 max_steps=1600"
UNITY = ("reach-ppo", "rescue-poca", "recall-lstm", "noughts-selfplay", "sensors-ppo", "reach-sac")
#: A run's overrides, or else the name of a Unity player's config.
WORK = {
    **{config: config for config in UNITY},
    **{
        f"cartpole-{copies}": f"{CARTPOLE} algo.buffer_size=16384 env.num_envs={copies}"
        for copies in (16, 256, 4096)
    },
    "preset-cartpole": "preset=cartpole",
    "preset-pendulum": "preset=pendulum",
    **{f"sac-{width}": f"{SAC} algo.network.hidden_units={width}" for width in (64, 128, 256)},
    "navigation": "preset=navigation max_steps=2e5",
    **{f"dungeon-{algo}": f"algo={algo} {FEW_UPDATES} max_steps=1e5" for algo in ("coma", "ppo")},
    **{
        f"groups-{members}": f"--config-dir=benchmarks/conf env=crowd env.members={members} "
        "max_steps=4e4"
        for members in (2, 8, 32)
    },
}

_LEAST_SECONDS = 30  # that a row is repeated for

Measure = Callable[[Path, int], float]  # from a folder of source code and a seed


def variables_for(source: Path) -> dict[str, str]:
    """A game that an earlier commit lacks is this tree's. Both sides may keep their bytecode."""
    paths = (source, source / "benchmarks", HERE)
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PYTHONDONTWRITEBYTECODE": "",
    }


def microseconds(work: str, source: Path, seed: int) -> float:
    """Of training for each step, or that the Unity player waited for each decision."""
    env = variables_for(source)
    if "=" not in work:
        trainer = shlex.join([sys.executable, "-m", "pipeline.learn"])
        race = [sys.executable, PLAYER / "race.py", work, "--trainer", trainer, f"--seed={seed}"]
        return json.loads(measured(race, env=env)[0].splitlines()[-1])["trainer_us_per_decision"]
    if "algo=sac" in work:  # The same work as a commit that lacks some of these settings.
        known = (source / "conf/algo/sac.yaml").read_text()
        pairs = (word.removeprefix("algo.").partition("=") for word in PLAIN_SAC.split())
        work += "".join(f" algo.{key}={value}" for key, _, value in pairs if key in known)
    with scratch() as folder:
        summary = trained(f"{work} {BARE} seed={seed}", folder, env=env, cwd=source)
    return 1e6 * summary["train_seconds"] / summary["steps"]


def compare(row: str, earlier: Path, repeats: int, measure: Measure) -> None:
    pairs, began = [], time.monotonic()
    while len(pairs) < repeats or time.monotonic() - began < _LEAST_SECONDS:
        sides = (partial(measure, source, len(pairs)) for source in (earlier, HERE.parent))
        pairs.append(taking_turns(*sides))
    before, now = zip(*pairs, strict=True)
    print(
        f"{row:17} {spread([now / before for before, now in pairs], '.2f')} times as long: "
        f"{spread(before, '.4g')}, and now {spread(now, '.4g')}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("rows", nargs="*", help=f"by default all of: {', '.join(WORK)}")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with checked_out(options.commit) as earlier:
        for row in options.rows or WORK:
            compare(row, earlier, options.repeats, partial(microseconds, WORK[row]))


if __name__ == "__main__":
    main()
