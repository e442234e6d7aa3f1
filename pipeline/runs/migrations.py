"""Bringing a checkpoint of an earlier format up to the present one."""

from typing import Any

import numpy as np
import torch

from pipeline.data.arrays import NONE
from pipeline.data.teams import members_of, spec_from_plain
from pipeline.nets.value_scale import ValueScale
from pipeline.self_play.sides import TEAMS
from pipeline.settings.migrate import migrate as migrate_settings

State = dict[str, Any]


#: It gives a value head the least deviation that every one had, 0.01.
_OLD_UNIT = 10.0
#: Layers that were renamed, by the part of a learner that holds them.
_LAYERS = {
    "policy": {"spread": "log_std_head"},
    "critic": {"seeing": "obs_embed", "doing": "obs_action_embed"},
    "signal": {
        "ahead": "forward_model",
        "inverse": "inverse_model",
        "judge": "discriminator",
        "frozen": "target",
    },
}
#: Attributes of the built-in learners that were renamed.
_ATTRIBUTES = {
    "lives": "recent_lives",
    "owed": "pending_updates",
    "unnoticed": "unnormalized_rows",
    "stale": "epochs_since_best",
}


def migrate(checkpoint: State, written_in: int) -> State:
    if written_in < 2:
        checkpoint = _from_format_1(checkpoint)
    if written_in < 3 and "trainer" in checkpoint:
        checkpoint = _from_format_2(checkpoint)
    return checkpoint


def _from_format_2(checkpoint: State) -> State:
    if checkpoint["collector"]:
        for name, actor in checkpoint["collector"]["actors"].items():
            learner = checkpoint["trainer"]["behaviors"][name]["learner"]
            if not actor and "actor" in learner:  # Such a learner acted for itself.
                actor["actor"] = learner["actor"]
    settings = migrate_settings(checkpoint["settings"])
    for name, behavior in checkpoint["trainer"]["behaviors"].items():
        member = next(iter(members_of(name, spec_from_plain(checkpoint["specs"][name]))))
        algo = settings["behaviors"].get(member, settings["algo"])
        behavior |= {"outliers": None, "learner": _on_the_shared_core(behavior["learner"], algo)}
    game = checkpoint["collector"] and checkpoint["collector"]["game"]
    if game and not settings["env"]["share_policy"]:
        _merge_own_actions(game, len(checkpoint["policies"]))
    return checkpoint | {"settings": settings, "callbacks": {}}


def _on_the_shared_core(state: State, algo: State) -> State:
    """Each learner had its own counters, and its own scale of values or none."""
    for part in state.keys() & {"critic", "target"}:
        if isinstance(state[part], dict) and "head.mean" in state[part]:
            head = ValueScale(len(state[part]["head.mean"]))
            head.unit += _OLD_UNIT * state[part]["head.updates"].sign()
            state[part] = head.state_dict(prefix="head.") | state[part]
    state = dict.fromkeys(("traced", "cloning_step", "smoothing")) | state
    if isinstance(state.get("cloning"), dict):
        state["cloning"] = {"step": None} | state["cloning"]
    if "scale_rewards" not in algo:
        return state
    # The critics are in the units of the divisor that they had reached, so it stays as it is.
    scale = ValueScale(len(algo["reward_signals"]), frozen=True)
    if divided := state.pop("reward_scale", None):
        scale.std *= divided["divisor"]
    if "new_rows" in state:  # A team's.
        state["unnormalized_rows"], state["stored"] = state.pop("new_rows"), state["steps"]
        state["pending_updates"] = np.full(2, state["pending_updates"])
    new = {"signals": {}, "cloning": None, "recent_lives": np.zeros(2), "scale": scale.state_dict()}
    return new | {"batches": 0, "recorded": {}, "reward_mismatch": None} | state


def _merge_own_actions(game: State, policies: int) -> None:
    """A built-in game had a behaviour for each agent, where a wrapper now parts its one."""
    numbers = game["env"]["alive"].nonzero()[1] % policies
    by_number = {int(name.rpartition("_")[2]): own for name, own in game["actions"].items()}
    place = numbers.argsort(kind="stable").argsort()
    parts = zip(*(by_number[number] for number in sorted(by_number)), strict=True)
    behavior = next(iter(game["actions"])).rpartition("_")[0]
    game["actions"] = {behavior: [np.concatenate(each)[place] for each in parts]}


def _from_format_1(checkpoint: State) -> State:
    _add_resnet_slopes(checkpoint)
    for policy in checkpoint["policies"].values():
        policy["weights"] = _renamed(policy["weights"], _LAYERS["policy"])
    if "trainer" not in checkpoint:  # A model that can be played but not resumed.
        return checkpoint
    trainer, settings = checkpoint["trainer"], checkpoint["settings"]
    names = {
        "courses": "schedules",
        "stage": "phase",
        "visiting": "revisited",
        "credit": "revisits_due",
    }
    trainer["curriculum"] = _renamed(trainer["curriculum"], names)
    trainer["metrics"] = _metrics(trainer.pop("tally"))
    trackers, actors = {}, {}
    for name, behavior in trainer["behaviors"].items():
        algo = settings["behaviors"].get(name, settings["algo"])
        trackers[name] = _episodes(behavior.pop("ledger"))
        actors[name] = {key: behavior["learner"].get(key) for key in ("actor", "teacher")}
        behavior |= {
            "learner": _learner(behavior["learner"], algo),
            "metrics": _metrics(behavior.pop("tally")),
            "opponents": _opponents(behavior.pop("roster")),
            "recent_phases": [trainer["curriculum"]["phase"]] * len(behavior["recent"]),
            "endless": False,
        }
    if settings["env"] and ".unity." in settings["env"]["_target_"]:
        trainer["league"]["members"] = {}  # Its teams were numbered as they appeared.
    collector = {"trackers": trackers, "actors": actors, "game": checkpoint.pop("game")}
    first = next(iter(actors)) if len(actors) == 1 else None
    return checkpoint | {
        "collector": collector | {"matchmaker": _matchmaker(trainer["league"])},
        "reporter": checkpoint.pop("session") | {"first_behavior": first},
        "specs": {name: policy["spec"] for name, policy in checkpoint["policies"].items()},
    }


def _renamed(state: State, names: dict[str, str]) -> State:
    """With new names for the keys, or for the first part of dotted keys."""
    parts = ((key.partition("."), value) for key, value in state.items())
    return {names.get(first, first) + dot + rest: value for (first, dot, rest), value in parts}


def _metrics(state: State) -> State:
    gathered = state["gathered"]
    return {"gathered": [[n, how.replace("spread", "distribution"), v] for n, how, v in gathered]}


def _learner(state: State, algo: State) -> State:
    state = {"loss": None} | state
    state |= {"version": 0, "policy": _renamed(state["policy"], _LAYERS["policy"])}
    if not algo["_target_"].startswith("pipeline."):  # A user's own attributes keep their names.
        return state
    # Critics shared the policy's normaliser, and now have their own.
    normalizer = {key: value for key, value in state["policy"].items() if key.startswith("inputs.")}
    for part in state.keys() & {"critic", "critics", "targets"}:
        state[part] = _renamed(state[part], _LAYERS["critic"]) | normalizer
    for name, signal in state.get("signals", {}).items():
        if signal and algo["reward_signals"][name]["_target_"].startswith("pipeline."):
            signal["networks"] = _renamed(signal["networks"], _LAYERS["signal"])
    return _renamed(state, _ATTRIBUTES) | {"stored": state["steps"]}


def _opponents(pool: State | None) -> State | None:
    if pool is None:
        return None
    for opponent in pool["opponents"].values():
        opponent["learner_score"] = opponent.pop("conceded")
        opponent["weights"] = opponent["weights"] and _renamed(
            opponent["weights"], _LAYERS["policy"]
        )
    return _renamed(pool, {"guests": "fixed"})


def _episodes(state: State) -> State:
    slots, groups = state["slots"], state["groups"]
    alive = slots["age"] != NONE
    slots["tag"], slots["counted"] = groups["tag"][slots["group"]], np.zeros(len(alive))
    groups["size"] = groups["living"].copy()
    total, reported = groups["shared"].copy(), slots.pop("shared")
    state["group_rewards"] = {"reported": reported, "trusted": alive, "total": total}
    # A group that has ended keeps its count of members until its number is used again.
    return state | {"lives_in_groups": int(groups["members"].sum()), "found_endless": False}


def _matchmaker(old: State) -> State:
    """Format 1 kept arrays over 32 teams an arena."""

    def renumbered(side: Any) -> Any:
        return side // 32 * TEAMS + side % 32

    playing = np.flatnonzero(old["living"]).tolist()
    sides = {
        "side": {b: np.where(s == NONE, NONE, renumbered(s)) for b, s in old["sides"].items()},
        "living": {renumbered(side): int(old["living"][side]) for side in playing},
        "earlier": {},
    }
    assigned = {
        renumbered(side): {
            name: int(players[side])
            for name, players in old["players"].items()
            if side < len(players) and players[side] != NONE
        }
        for side in playing
    }
    return {
        "sides": sides,
        "learning": dict(enumerate(old["learning"].tolist())),
        "assigned": assigned,
        "players": {name: old["players"][name][side] for name, side in old["sides"].items()},
    }


def _add_resnet_slopes(state: Any) -> None:
    """Wherever there are weights: a policy's, a critic's, an opponent's or a reward model's."""
    if isinstance(state, dict):
        for key in list(state):
            encoder, found, _ = str(key).partition("convolutions.2.first.weight")
            if found:
                state[f"{encoder}slope"] = torch.tensor(0.01)
        state = list(state.values())
    if isinstance(state, list):
        for part in state:
            _add_resnet_slopes(part)
