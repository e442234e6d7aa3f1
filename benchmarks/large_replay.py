"""The memory and time that saving, exporting and resuming take with a large replay of images.

python benchmarks/large_replay.py [GIGABYTES]

It reads the peak of resident memory from Linux's /proc.
"""

import gc
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import gymnasium
import numpy as np

from common import scratch, settings_of, trainer_of
from pipeline.envs.protocol import EnvContext
from pipeline.envs.workers import make_environment
from pipeline.runs import checkpoints
from pipeline.runs.exports import export_all
from pipeline.training.rollout import Lockstep

SHAPE = (84, 84, 3)


class Camera(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, SHAPE, np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


@contextmanager
def measuring(name: str, training: int) -> Iterator[None]:
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from what is in use.
    began = time.perf_counter()
    yield
    seconds, peak = time.perf_counter() - began, peak_bytes()
    print(f"{name:8}{seconds:6.1f} s, peak {peak / 1e9:.2f} GB ({peak / training - 1:+.1%})")


def new_rollout(rows: int) -> Lockstep:
    settings = settings_of(
        f"algo=sac env=gym env.id=Camera-v0 env.num_envs=4 algo.buffer_size={rows} device=cpu"
    )
    rollout = Lockstep(trainer_of(settings), make_environment(settings.env, EnvContext(0, ())))
    rollout.add_new_behaviors()
    return rollout


def fill(rollout: Lockstep) -> None:
    """Playing to a full ring would take minutes, so a few ticks' rows are repeated."""
    for _ in range(4):
        rollout.tick()
    (behavior,) = rollout.trainer.behaviors.values()
    table = behavior.learner.table
    state = table.state_dict()
    state["columns"] = {
        name: np.broadcast_to(column[-1], (table.capacity, *column.shape[1:]))
        for name, column in state["columns"].items()
    }
    table.load_state_dict(state)


def main(gigabytes: float) -> None:
    gymnasium.register("Camera-v0", Camera)
    rows = int(gigabytes * 1e9 / np.prod(SHAPE))
    fill(rollout := new_rollout(rows))
    training = peak_bytes()
    print(f"{rows:,} rows. With the ring full, the process has {training / 1e9:.2f} GB.")
    with scratch() as folder:
        with measuring("save", training):
            checkpoints.write(checkpoints.path_at(folder, 1), rollout.checkpoint())
        with measuring("export", training):
            export_all(checkpoints.read_latest(folder), folder, folder)
        del rollout
        gc.collect()
        rollout = new_rollout(rows)
        with measuring("resume", training):
            rollout.restore(checkpoints.read_latest(folder), same_game=False)


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 2.0)
