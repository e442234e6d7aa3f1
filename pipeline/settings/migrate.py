"""Settings that an earlier release stored or wrote out, brought up to date with the same meaning.

When a key is added, give it here the value that says what runs did without it. When a default
changes, or is unlike that value, add it to `_CHANGED` too, for the jobs that an earlier release's
sweep has yet to start.
"""

import copy
from collections.abc import Collection, Iterator
from typing import Any

from pipeline.settings.nested import Block, Place, put, value_at
from pipeline.system.texts import map_texts

#: The format of stored settings and of checkpoints. Every later release must open it.
FORMAT = 3

#: Formats 1 and 2 named built-in parts by their paths at that time.
RENAMED = {
    "pipeline.algos.ppo.PPO": "ppo",
    "pipeline.algos.sac.SAC": "sac",
    "pipeline.algos.masac.MASAC": "masac",
    "pipeline.algos.qmix.QMIX": "qmix",
    "pipeline.algos.coma_2018.COMA": "coma_2018",
    "pipeline.algos.bc.make": "bc",
    "pipeline.training.auto.choose": "auto",
    "pipeline.rewards.signal.Extrinsic": "extrinsic",
    "pipeline.rewards.gail.GAIL": "gail",
    "pipeline.rewards.curiosity.Curiosity": "curiosity",
    "pipeline.rewards.rnd.RND": "rnd",
    "pipeline.envs.games.dungeon.Dungeon": "dungeon",
    "pipeline.envs.games.baton.Baton": "baton",
    "pipeline.envs.games.soccer.Soccer": "soccer",
    "pipeline.envs.gym.make": "gym",
    "pipeline.envs.pettingzoo.make": "pettingzoo",
    "pipeline.envs.vmas.Vmas": "vmas",
    "pipeline.envs.unity.worker.make": "unity",
    "pipeline.envs.atari.preprocess": "pipeline.envs.gym.atari.preprocess",
}

_PLAIN_SOFT = {
    "noise_hold": 1,
    "critic_batch_norm": False,
    "critic_units": None,
    "critic_layers": None,
    "max_action_change": None,
    "demo_path": None,
    "recorded_share": 0.25,
}

#: By the format that added them, and by the kind of block: keys, with what their absence meant.
_ADDED: dict[int, dict[str, Block]] = {
    2: {
        "run": {
            "max_ticks": None,
            "continue_from": None,
            "fast_paths": True,
            "rollout": "lockstep",
            "max_lag": 0.5,
            "ray": {"address": None, "collectors": None, "cpus": 1.0},
        },
        "ppo": {"critic_kwargs": None, "loss": None, "loss_kwargs": None, "joint_ratio": False},
        "sac": {"policy_delay": 1, "target_entropy": -1.0, "scale_rewards": False},
        "env": {
            "endless_groups": None,
            "global_state": False,
            "agent_id": False,
            "share_policy": True,
        },
        "gym": {
            "wrappers": None,
            "images": [],
            "vectors": [],
            "ignore": [],
            "most_entities": 20,
            "action_limit": None,
            "detect": False,
        },
        "unity": {"critic_sensors": []},
    },
    3: {
        "run": {
            "fork": None,
            "callbacks": None,
            "init_changes": {},
            "steady_steering": False,
            "schedules": {},
        },
        "gym": {
            "extra_copies": False,  # They opened more, which a game that exists once cannot bear.
            "normalize_in_model": False,
            "options": {},
            "lessons_remake": False,
            "seed_every_episode": True,
            "seed_limit": 2**31,
        },
        "unity": {"extra_copies": False},
        "evaluation": {"metric": None, "kwargs": {}, "pass_mark": None, "stop_seconds": 10.0},
        "sac": {**_PLAIN_SOFT, "policy_q": "first", "entropy_share": 0.2},
        "masac": {
            **_PLAIN_SOFT,
            "policy_q": "mean",
            "policy_delay": 1,
            "target_entropy": -1.0,
            "scale_rewards": False,
        },
        "ppo": dict.fromkeys(("initial_std", "max_action_change", "advantage", "advantage_kwargs")),
        "q_learner": {"scale_rewards": False},
        "qmix": {"mixer_kwargs": None},
        "auto": {"optimize": "time", "detect_memory": False, "choose_copies": False},
        "vmas": {"shared_reward": "none"},
        "env": {"extra_copies": True},
    },
}

#: The same for defaults: each key, with its value before that format and its default in it.
_CHANGED: dict[int, dict[str, dict[str, tuple[Any, Any]]]] = {
    2: {
        "sac": {
            "init_entcoef": (0.2, 0.01),
            "policy_delay": (1, 2),
            "target_entropy": (-1.0, -0.5),
            "scale_rewards": (False, True),
        },
        "gym": {"action_limit": (None, 5.0), "detect": (False, True)},
        "difficulty": {"aim": (0.6, 0.4), "window": (100, 25)},
    },
    3: {
        "gym": {
            "normalize_in_model": (False, True),
            "lessons_remake": (False, True),
            "seed_every_episode": (True, False),
        },
        "sac": {
            "batch_size": (256, 128),
            "tau": (0.01, 0.03),
            "n_step": (3, 1),
            "init_entcoef": (0.01, 0.05),
            "critic_batch_norm": (False, True),
            "policy_q": ("first", "smaller"),
            "policy_delay": (2, 3),
            "critic_layers": (None, 3),
        },
        "masac": {
            "critic_batch_norm": (False, True),
            "policy_q": ("mean", "smaller"),
            "policy_delay": (1, 2),
            "target_entropy": (-1.0, -0.5),
            "scale_rewards": (False, True),
        },
        "ppo": {
            "learning_rate": (1e-3, 5e-4),
            "batch_size": (512, 128),
            "buffer_size": (4096, 2048),
            "num_epoch": (4, 10),
            "joint_ratio": (False, True),
        },
        "group_ppo": {"learning_rate": (1e-3, 2e-3)},
        "q_learner": {
            "scale_rewards": (False, True),
            "mixer": ("monotonic", "bounded"),
            "target_update_interval": (100, 25),
        },
        "q_learner_reward": {"gamma": (0.99, 0.95)},
        "sac_in_gym": {"num_envs": (16, 4)},
        "auto": {"detect_memory": (False, True), "choose_copies": (False, True)},
        "vmas": {"shared_reward": ("none", "auto")},
        "evaluation": {"max_ticks": (10_000, 100_000)},
    },
}

#: By format and by preset, the keys that it set until then.
_LEFT_PRESETS: dict[int, dict[str, Block]] = {
    3: {
        "hopper": {
            "algo.num_epoch": 8,
            "algo.beta": 0.0,
            "algo.reward_signals.extrinsic.gamma": 0.995,
        },
        "atari": {"evaluation.max_ticks": 27_000},
    },
}

#: A kind of block is known by a key that only it has, since a user's subclass has its own target.
#: A learner is of the first kind that fits. Where two kinds add one key, the first has its way.
_KNOWN_BY = {
    "algo": {
        "ppo": "optimistic_critic",
        "sac": "reward_signal_steps_per_update",
        "masac": "entropy_share",
        "q_learner": "target_update_interval",
    },
    "env": {"gym": "entities", "unity": "engine", "env": "restarts"},
}
_EXTRINSIC = ("reward_signals", "extrinsic")


def migrate(stored: Block) -> Block:
    """The settings of a run or a sweep. Present ones come back as they are."""
    values: Block = map_texts(lambda text: RENAMED.get(text, text), stored)
    if "sweep" in values:
        return values | {"sweep": _sweep(values["sweep"])}
    for kind, _, block in _blocks(values):
        for added in _ADDED.values():
            for key, value in added.get(kind, {}).items():
                block.setdefault(key, copy.deepcopy(value))
    return values


def with_defaults_of(
    began_in: int, composed: Block, given: Collection[str], preset: str | None
) -> Block:
    """Settings that were composed today, as a release of that format would have composed them.

    The `given` keys were typed, or set by a preset or by the user's files, and stay.
    """
    values = copy.deepcopy(composed)
    for kind, place, block in _blocks(values):
        for number in range(FORMAT, began_in, -1):
            for key, (before, after) in _CHANGED.get(number, {}).get(kind, {}).items():
                is_default = key in block and block[key] == after  # Not so in a sibling's file.
                if is_default and ".".join((*place, key)) not in given:
                    block[key] = before
    for number in range(FORMAT, began_in, -1):
        for key, before in _LEFT_PRESETS.get(number, {}).get(preset or "", {}).items():
            if key not in given:
                put(values, tuple(key.split(".")), before)
    return values


def _blocks(values: Block) -> Iterator[tuple[str, Place, Block]]:
    """Each block that has a history, with its kind and its place."""
    if "seed" not in values:  # A tournament's record.
        return
    yield "run", (), values
    parts: list[tuple[str, Place]] = [("algo", ("algo",)), ("env", ("env",))]
    if isinstance(values.get("behaviors"), dict):
        parts += [("algo", ("behaviors", name)) for name in values["behaviors"]]
    for group, place in parts:
        block = value_at(values, place)
        # A behaviour's block with no target holds only its differences from `algo`.
        if isinstance(block, dict) and block.get("_target_") == "auto":  # It takes any one's keys.
            yield "auto", place, block
        elif isinstance(block, dict) and "_target_" in block:
            kinds = [kind for kind, key in _KNOWN_BY[group].items() if key in block]
            yield from ((kind, place, block) for kind in kinds[: 1 if group == "algo" else None])
            if "ppo" in kinds and block.get("critic") != "agent":
                yield "group_ppo", place, block
            if "q_learner" in kinds and "mixer" in block:
                yield "qmix", place, block
            reward = value_at(block, _EXTRINSIC)
            if "q_learner" in kinds and isinstance(reward, dict):
                yield "q_learner_reward", (*place, *_EXTRINSIC), reward
    if [value_at(values, (part, "_target_")) for part in ("algo", "env")] == ["sac", "gym"]:
        yield "sac_in_gym", ("env",), values["env"]
    if value_at(values, ("env", "_target_")) == "vmas":
        yield "vmas", ("env",), values["env"]
    for kind, place in (("difficulty", ("curriculum", "auto")), ("evaluation", ("evaluation",))):
        if isinstance(block := value_at(values, place), dict):
            yield kind, place, block


def _sweep(record: Block) -> Block:
    """Format 1 did not say which it was, and listed no jobs for a search."""
    record = {"format": 1, "search": not record.get("jobs")} | record
    kept = [each for each in record["overrides"] if not each.startswith("hydra.sweeper.direction")]
    return record | {"overrides": kept}
