"""BenchMARL's side of `peers.py`: the work of `preset=navigation`, in its own environment."""

import json
import sys
import tempfile
import time

import torch
from benchmarl.algorithms import MappoConfig
from benchmarl.environments import VmasTask
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models import MlpConfig


def navigation(ticks: int, seed: int, folder: str) -> dict[str, float]:
    config = ExperimentConfig.get_from_yaml()
    vars(config).update(
        max_n_frames=ticks,
        lr=3e-4,
        on_policy_n_envs_per_worker=60,
        on_policy_n_minibatch_iters=3,
        evaluation=False,
        loggers=[],
        create_json=False,
        save_folder=folder,
    )
    task, network = VmasTask.NAVIGATION.get_from_yaml(), MlpConfig.get_from_yaml()
    experiment = Experiment(task, MappoConfig.get_from_yaml(), network, seed, config, network)
    began = time.perf_counter()
    experiment.run()
    return {"us": 1e6 * (time.perf_counter() - began) / ticks, "score": experiment.mean_return}


if __name__ == "__main__":
    threads, ticks, seed = map(int, sys.argv[1:])
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(navigation(ticks, seed, folder)))
