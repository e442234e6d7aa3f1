"""What each hand-written piece buys: the same work with and without it. Keep the machine idle.

python benchmarks/by_hand.py [http2] [flat-adam] ... [--repeats N]
"""

import argparse
import json
import shlex
import sys

from common import BARE, FEW_UPDATES, HERE, PLAYER, measured, scratch, spread
from slow_twins import WITHOUT

sys.path.append(str(PLAYER))
from race import race

CARTPOLE = f"algo=ppo env=gym env.id=CartPole-v1 {FEW_UPDATES} max_steps=1e5"
#: For each piece, the rows on which it should matter most: overrides, or a Unity player's config.
WORK = {"one-hot-goals": ["sensors-wide"], "flat-adam": [CARTPOLE], "http2": ["recall-lstm"]}


def microseconds(work: str, without: str, seed: int) -> float:
    """Of training for each step, or that the Unity player waited for each decision."""
    python = [sys.executable, str(HERE / "slow_twins.py"), without]
    if "=" not in work:
        trainer = shlex.join([*python, "pipeline.learn", "--offline"])
        (config,) = (*HERE.glob(f"conf/{work}.yaml"), *PLAYER.glob(f"configs/{work}.yaml"))
        return race(trainer, config, work.split("-")[0], seed=seed)["trainer_us_per_decision"]
    with scratch() as folder:
        measured(
            [*python, "pipeline", *f"{BARE} {work} seed={seed}".split(), f"output_dir={folder}"]
        )
        summary = json.loads(next(folder.glob("*/summary.json")).read_text())
    return 1e6 * summary["train_seconds"] / summary["steps"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", help=f"by default all of: {', '.join(WITHOUT)}")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    paths = options.paths or list(WORK)
    for work in dict.fromkeys(work for path in paths for work in WORK[path]):
        ratios: dict[str, list[float]] = {path: [] for path in paths if work in WORK[path]}
        for seed in range(options.repeats):
            usual = microseconds(work, "nothing", seed)
            for path, values in ratios.items():
                values.append(microseconds(work, path, seed) / usual)
        for path, values in ratios.items():
            print(f"{path:16} {spread(values, '.2f')} times as long without it: {work}", flush=True)


if __name__ == "__main__":
    main()
