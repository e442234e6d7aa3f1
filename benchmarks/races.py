"""`algo=auto` in the stand-in Unity player, which keeps its own score. `suite.py` runs these."""

import sys
from typing import Any

import yaml

from common import HERE, PLAYER, scratch
from peers import Peers

Figures = dict[str, float | None]
OURS = f"{sys.executable} -m pipeline.learn --offline"
SCENES = {path.stem: path for path in sorted(PLAYER.glob("configs/*.yaml"))}
_LARGE_BUDGET = 2_000_000


def raced(file: dict[str, Any], scene: str, seed: int, trainer: str = OURS, **more: Any) -> dict:
    sys.path.append(str(PLAYER))
    from race import race

    with scratch() as folder:
        (config := folder / "config.yaml").write_text(yaml.safe_dump(file))
        return race(trainer, config, scene, seed=seed, **more)


def tuned_file(name: str) -> dict[str, Any]:
    return yaml.safe_load(SCENES[name].read_bytes())


def auto_file(behavior: str) -> dict[str, Any]:
    return {"behaviors": {behavior: {"trainer_type": "auto", "max_steps": _LARGE_BUDGET}}}


def slow_reach(seed: int) -> Figures:
    """It is timed, so keep the machine idle. It installs ML-Agents."""
    peer = str(Peers(HERE / ".peers", []).mlagents())
    ours, theirs = (
        raced(file, "reach", seed, trainer, decision_ms=1, until=300_000)["seconds_to_target"]
        for file, trainer in ((auto_file("Reach"), OURS), (tuned_file("reach-ppo"), peer))
    )
    sooner = theirs / ours if ours and theirs else None
    return {"our seconds": ours, "its seconds": theirs, "times sooner": sooner}


def slow_arena(seed: int) -> Figures:
    seen = raced(auto_file("Arena"), "arena", seed, decision_ms=3, target=8.0, until=40_000)
    return {"steps to 8.0": seen["decisions_to_target"]}


def auto_scene(name: str, seed: int) -> Figures:
    """It keeps the file's budget and lessons, and its word that the game has rivals."""
    file = tuned_file(name)
    ((behavior, tuned),) = file["behaviors"].items()
    auto = {key: tuned[key] for key in tuned.keys() & {"max_steps", "self_play"}}
    file["behaviors"] = {behavior: auto | {"trainer_type": "auto"}}
    # The player's score is of its last decisions, which must be training's and not an evaluation's.
    trainer = f"{OURS} evaluation.final_episodes=0"
    return {"score": raced(file, name.split("-")[0], seed, trainer)["final_score"]}
