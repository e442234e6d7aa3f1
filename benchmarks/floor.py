"""How far each update is from the time that its matrix products alone would take, on one thread.

python benchmarks/floor.py
"""

import time

import torch
from torch.utils.flop_counter import FlopCounterMode

from common import PLAIN_SAC, settings_of, trainer_of
from pipeline.envs.protocol import EnvContext
from pipeline.envs.workers import make_environment
from pipeline.training.rollout import Lockstep

PPO = "algo=ppo env=gym env.id=CartPole-v1 env.num_envs=256 algo.buffer_size=16384"
SAC = (
    "algo=sac env=gym env.id=Pendulum-v1 algo.steps_per_update=0.5 algo.buffer_init_steps=256 "
    f"env.num_envs=16 {PLAIN_SAC}"
)
WORK = {
    "ppo, batch 256, 2x64": f"{PPO} algo.batch_size=256",
    "ppo, batch 2048, 2x64": f"{PPO} algo.batch_size=2048",
    "ppo, batch 1024, 2x128": f"{PPO} algo.batch_size=1024 algo.network.hidden_units=128",
    "mappo, dungeon": "algo=mappo",
    "coma, dungeon": "algo=coma",
    "sac, batch 256, 2x128": SAC,
}


def peak_rate() -> float:
    """Operations a second in a large product."""
    matrix, times = torch.randn(1, 512, 512), []
    for _ in range(30):
        began = time.perf_counter()
        torch.bmm(matrix, matrix)
        times.append(time.perf_counter() - began)
    return 2 * 512**3 / min(times)


def start(line: str, fast_paths: bool) -> Lockstep:
    settings = settings_of(f"{line} device=cpu threads=1 fast_paths={fast_paths}")
    context = EnvContext(0, settings.curriculum.names)
    rollout = Lockstep(trainer_of(settings), make_environment(settings.env, context))
    rollout.add_new_behaviors()
    return rollout


def one_update(rollout: Lockstep) -> tuple[float, int]:
    """Play until the learner updates. Returns that update's seconds and gradient steps."""
    trainer = rollout.trainer
    (behavior,) = trainer.behaviors.values()
    adam = getattr(behavior.learner, "adam", None) or behavior.learner.critic_adam
    while True:
        seconds, steps = trainer.seconds["Update"], adam.steps
        rollout.tick()
        if adam.steps > steps:
            return trainer.seconds["Update"] - seconds, adam.steps - steps


def main() -> None:
    torch.set_num_threads(1)
    rate = peak_rate()
    print(f"{rate / 1e9:.0f} GFLOP/s. Microseconds a gradient step, with its share of the rest:")
    for name, line in WORK.items():
        rollout = start(line, fast_paths=True)
        seconds, steps = min(one_update(rollout) for _ in range(4))
        rollout = start(line, fast_paths=False)  # The counter cannot see inside a graph.
        one_update(rollout)
        with FlopCounterMode(display=False) as counter:
            counted = one_update(rollout)[1]
        ours, floor = 1e6 * seconds / steps, 1e6 * counter.get_total_flops() / counted / rate
        print(f"{name:26}{ours:8,.0f}, floor {floor:6,.0f}: {ours / floor:.1f} times", flush=True)


if __name__ == "__main__":
    main()
