"""Steps to open the vault of `vault.py`, under `curriculum=auto` and under written lessons.

python benchmarks/curricula.py [auto] [written] [rooms-first] [none] [--seeds 0 1 2]
"""

import argparse
import math
import os
import shutil
from collections.abc import Sequence

import yaml

from common import HERE, OFFLINE, scratch, trained
from vault import LOCKS, PRESSES, ROOMS

LINE = (
    f"{OFFLINE} algo=ppo env=vault max_steps=2.5e5 algo.network.normalize=false "
    "algo.buffer_size=1024 algo.batch_size=256 algo.learning_rate=2e-3 algo.beta=0.02 "
    "algo.num_epoch=4 algo.learning_rate_schedule=constant "
    "evaluation={interval:5000,episodes:100,deterministic:true,target:0.9}"
)
TARGETS = {"locks": LOCKS, "presses": PRESSES, "rooms": ROOMS}
ORDERS = {"written": ("locks", "presses", "rooms"), "rooms-first": ("rooms", "locks", "presses")}


def lessons(order: Sequence[str]) -> list[dict]:
    """Each parameter in turn rises to its target, by one a lesson."""
    changes = [{name: value} for name in order for value in range(2, TARGETS[name] + 1)]
    criteria = {"measure": "reward", "threshold": 0.4, "min_lesson_length": 25}
    return [
        {"name": str(number), "parameters": parameters, "completion_criteria": dict(criteria)}
        for number, parameters in enumerate([dict.fromkeys(order, 1), *changes])
    ]


def steps_to_open(curriculum: str, seed: int) -> float:
    with scratch() as folder:
        conf = shutil.copytree(HERE / "conf", folder / "conf")
        (conf / "curriculum").mkdir()
        for name, order in ORDERS.items():
            text = yaml.safe_dump({"lessons": {"vault": lessons(order)}})
            (conf / "curriculum" / f"{name}.yaml").write_text(text)
        run = trained(f"--config-dir {conf} {LINE} curriculum={curriculum} seed={seed}", folder)
    return run["steps"] if run["steps"] < 2.5e5 else math.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("curricula", nargs="*", default=["none", *ORDERS, "auto"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3, 4])
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = str(HERE)  # The runs import the game.
    for name in options.curricula:
        print(name, *(f"{steps_to_open(name, seed):,.0f}" for seed in options.seeds), flush=True)


if __name__ == "__main__":
    main()
