"""Steps a second, and the microseconds a step in each phase. Arguments choose other work.

python benchmarks/phases.py [algo=sac env=gym env.id=Pendulum-v1 max_steps=5000]
"""

import os
import sys

from common import BARE, FEW_UPDATES, HERE, scratch, trained

CARTPOLE = "algo=ppo env=gym env.id=CartPole-v1 algo.batch_size=2048 algo.num_epoch=3"
WORK = {
    "coma, dungeon": "algo=coma max_steps=1e5",
    "ppo, dungeon": f"algo=ppo {FEW_UPDATES} max_steps=1e5",
    **{
        f"ppo, CartPole x {copies}": f"{CARTPOLE} algo.buffer_size=16384 env.num_envs={copies}"
        for copies in (16, 256, 4096)
    },
    "256, buffer x 10": f"{CARTPOLE} algo.buffer_size=163840 env.num_envs=256",
    "256, run x 10": f"{CARTPOLE} algo.buffer_size=16384 env.num_envs=256 max_steps=5e6",
    **{
        f"coma, groups of {members}": f"--config-dir={HERE / 'conf'} env=crowd max_steps=4e4 "
        f"env.members={members}"
        for members in (2, 4, 8, 16, 32)
    },
    **{
        f"coma, 1,000, period {period}": f"--config-dir={HERE / 'conf'} env=crowd max_steps=2e4 "
        f"env.members=1000 env.num_envs=1000 env.period={period}"
        for period in (1, 50)
    },
}


def main() -> None:
    os.environ["PYTHONPATH"] = str(HERE)  # For crowd.py.
    work = {"yours": " ".join(sys.argv[1:])} if sys.argv[1:] else WORK
    print(f"{'':34}{'steps/s':>9}{'environment':>13}{'inference':>11}{'update':>8}{'MB':>6}")
    for name, line in work.items():
        with scratch() as folder:
            run = trained(f"{BARE} {line}", folder)
        env, act, learn = (
            1e6 * run["seconds"][p] / run["steps"] for p in ("Environment", "Inference", "Update")
        )
        rate = run["steps"] / run["train_seconds"]
        print(
            f"{name:34}{rate:9,.0f}{env:13.1f}{act:11.1f}{learn:8.1f}{run['peak_mb']:6.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
