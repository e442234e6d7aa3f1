"""Stable-Baselines3's side of `peers.py`. It runs in the peer's own environment."""

import json
import sys
import time
from typing import Any

import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy


def ppo(steps: int, seed: int) -> dict[str, float]:
    env = make_vec_env("CartPole-v1", 256, seed=seed)
    model = PPO(
        "MlpPolicy", env, 1e-3, n_steps=64, batch_size=2048, n_epochs=3, seed=seed, device="cpu"
    )
    began = time.perf_counter()
    model.learn(steps)
    seconds, episodes = time.perf_counter() - began, model.ep_info_buffer
    score = sum(episode["r"] for episode in episodes) / len(episodes)
    return {"us": 1e6 * seconds / model.num_timesteps, "score": score}


def sac(width: int, updates: int, seed: int) -> dict[str, float]:
    network = {"net_arch": [width, width]}
    model = SAC(
        "MlpPolicy",
        "Pendulum-v1",
        learning_starts=1000,
        policy_kwargs=network,
        seed=seed,
        device="cpu",
    )
    train, seconds = model.train, []

    def timed(**arguments: int) -> None:
        began = time.perf_counter()
        train(**arguments)
        seconds.append(time.perf_counter() - began)

    model.train = timed  # As on our side, each update comes between two steps of the game.
    model.learn(1020 + updates)
    return {"us": 1e6 * sum(seconds[-updates:]) / updates}


def until_solved(task: str, settings: dict[str, Any], seed: int) -> dict[str, float]:
    """Training seconds until a deterministic evaluation, which is not timed, reaches the target."""
    target, copies = settings.pop("target"), settings.pop("copies")
    model = PPO("MlpPolicy", make_vec_env(task, copies, seed), seed=seed, device="cpu", **settings)
    judge, clock = make_vec_env(task, 32, 1000 + seed), {"judging": 0.0, "score": 0.0}

    def unsolved(*_: Any) -> bool:
        if model.num_timesteps % 2048 != copies:  # The first step after an update.
            return True
        began = time.perf_counter()
        clock["score"] = float(evaluate_policy(model, judge, 32)[0])
        clock["judging"] += time.perf_counter() - began
        return clock["score"] < target

    began = time.perf_counter()
    model.learn(100_000, unsolved)
    seconds = time.perf_counter() - began - clock["judging"]
    return {"us": 1e6 * seconds, "steps": model.num_timesteps, "score": clock["score"]}


def zoo_cartpole(seed: int) -> dict[str, float]:
    settings = dict(target=475, copies=8, n_steps=32, batch_size=256, n_epochs=20, gamma=0.98)
    fading = dict(learning_rate=lambda left: 1e-3 * left, clip_range=lambda left: 0.2 * left)
    return until_solved("CartPole-v1", settings | fading | {"gae_lambda": 0.8}, seed)


def zoo_pendulum(seed: int) -> dict[str, float]:
    settings = dict(target=-200, copies=4, n_steps=1024, gamma=0.9, learning_rate=1e-3)
    return until_solved("Pendulum-v1", settings | {"use_sde": True, "sde_sample_freq": 4}, seed)


if __name__ == "__main__":
    threads, name, *numbers = sys.argv[1:]
    torch.set_num_threads(int(threads))
    print(json.dumps(globals()[name](*map(int, numbers))))
