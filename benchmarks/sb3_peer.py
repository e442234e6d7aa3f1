"""Stable-Baselines3's side of `peers.py`. It runs in the peer's own environment."""

import json
import sys
import time

import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env


def ppo(steps: int) -> dict[str, float]:
    env = make_vec_env("CartPole-v1", 256, seed=0)
    model = PPO(
        "MlpPolicy", env, 1e-3, n_steps=64, batch_size=2048, n_epochs=3, seed=0, device="cpu"
    )
    began = time.perf_counter()
    model.learn(steps)
    seconds, episodes = time.perf_counter() - began, model.ep_info_buffer
    score = sum(episode["r"] for episode in episodes) / len(episodes)
    return {"us": 1e6 * seconds / model.num_timesteps, "score": score}


def sac(width: int, updates: int) -> dict[str, float]:
    network = {"net_arch": [width, width]}
    model = SAC(
        "MlpPolicy",
        "Pendulum-v1",
        learning_starts=1000,
        policy_kwargs=network,
        seed=0,
        device="cpu",
    )
    model.learn(1020)
    began = time.perf_counter()
    model.train(updates, batch_size=256)
    return {"us": 1e6 * (time.perf_counter() - began) / updates}


if __name__ == "__main__":
    name, threads, *numbers = sys.argv[1:]
    torch.set_num_threads(int(threads))
    print(json.dumps({"ppo": ppo, "sac": sac}[name](*map(int, numbers))))
