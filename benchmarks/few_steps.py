"""How good a policy gets in few steps of the game: `sac`, `masac` and `algo=auto`.

    python benchmarks/few_steps.py [masac-between] [auto-cartpole] ... [--seeds 0 1 2]

Only `slow-reach` is timed, so keep the machine idle for it. It installs ML-Agents.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import yaml

from common import HERE, OFFLINE, PLAYER, scratch, settings_of, spread, trained
from peers import Peers

Figures = dict[str, float]
OURS = f"{sys.executable} -m pipeline.learn --offline"
SCENES = {path.stem: path for path in sorted(PLAYER.glob("configs/*.yaml"))}
MPE = {
    "spread": "env.id=mpe2.simple_spread_v4",
    "speaker-listener": (
        "env.id=mpe2.simple_speaker_listener_v4 env.groups=[[speaker_0,listener_0]]"
    ),
}


def score(line: str, seed: int) -> float:
    with scratch() as folder:
        return trained(f"{OFFLINE} {line} evaluation.interval=0 seed={seed}", folder)["eval_return"]


def raced(file: dict[str, Any], scene: str, seed: int, trainer: str = OURS, **more: float) -> dict:
    sys.path.append(str(PLAYER))
    from race import race

    with scratch() as folder:
        (config := folder / "config.yaml").write_text(yaml.safe_dump(file))
        return race(trainer, config, scene, seed=seed, **more)


def tuned_file(name: str) -> dict[str, Any]:
    return yaml.safe_load(SCENES[name].read_bytes())


def sac(game: str, seed: int) -> Figures:
    line = f"algo=sac env=gym env.id={game} env.num_envs=1 max_steps=5e4"
    return {"return": score(f"{line} evaluation={{deterministic:true,final_episodes:16}}", seed)}


def slow_reach(seed: int) -> Figures:
    file = {"behaviors": {"Reach": {"trainer_type": "auto", "max_steps": 50_000}}}
    peer = str(Peers(HERE / ".peers", []).mlagents())
    ours = raced(file, "reach", seed, decision_ms=1)["seconds_to_target"]
    theirs = raced(tuned_file("reach-ppo"), "reach", seed, peer, decision_ms=1)["seconds_to_target"]
    return {"our seconds": ours, "its seconds": theirs, "times sooner": theirs / ours}


def masac_between(seed: int) -> Figures:
    file = {"behaviors": {"Rescue": {"trainer_type": "masac", "max_steps": 200_000}}}
    seen = raced(file, "between", seed)
    return {"score": seen["final_score"], "steps to 0.9": seen["decisions_to_target"]}


def masac_mpe(game: str, seed: int) -> Figures:
    line = f"env=pettingzoo {MPE[game]}"
    return {
        "masac at 40k ticks": score(f"{line} algo=masac max_ticks=4e4", seed),
        "mappo at 200k": score(f"{line} algo=mappo max_ticks=2e5", seed),
    }


def auto_scene(name: str, seed: int) -> Figures:
    """It keeps the file's budget and lessons, and its word that the game needs memory or rivals."""
    file = tuned_file(name)
    ((behavior, tuned),) = file["behaviors"].items()
    auto = {key: tuned[key] for key in tuned.keys() & {"max_steps", "self_play"}}
    auto["network_settings"] = {"memory": tuned["network_settings"].get("memory")}
    file["behaviors"] = {behavior: auto | {"trainer_type": "auto"}}
    return {"score": raced(file, name.split("-")[0], seed)["final_score"]}


def auto_preset(name: str, seed: int) -> Figures:
    preset = settings_of(f"preset={name}")
    line = f"env=gym env.id={preset.env.id} max_steps={preset.max_steps}"
    return {"score": score(f"algo=auto {line} evaluation.deterministic=true", seed)}


TASKS: dict[str, Callable[[int], Figures]] = {
    "sac-hopper": partial(sac, "Hopper-v4"),
    "sac-half-cheetah": partial(sac, "HalfCheetah-v4"),
    "slow-reach": slow_reach,
    "masac-between": masac_between,
    **{f"masac-{game}": partial(masac_mpe, game) for game in MPE},
    **{f"auto-{name}": partial(auto_scene, name) for name in SCENES},
    **{f"auto-{n}": partial(auto_preset, n) for n in ("cartpole", "pendulum", "lunar_lander")},
    "auto-dungeon": lambda seed: {"score": score("algo=auto", seed)},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"by default all of: {', '.join(TASKS)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    for name in options.tasks or TASKS:
        results = [TASKS[name](seed) for seed in options.seeds]
        figures = (f"{key} {spread([r[key] for r in results], '.5g')}" for key in results[0])
        print(f"{name}: {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
