"""Bringing a checkpoint of an earlier format up to the present one."""

from typing import Any

import numpy as np

from pipeline.data.arrays import NONE
from pipeline.training.sides import TEAMS

State = dict[str, Any]


def from_format_1(checkpoint: State) -> State:
    if "trainer" not in checkpoint:  # A model that can be played but not resumed.
        return checkpoint
    trainer = checkpoint["trainer"]
    for behavior in trainer["behaviors"].values():
        _episodes(behavior["ledger"])
        behavior["recent_stages"] = [trainer["curriculum"]["stage"]] * len(behavior["recent"])
    alone = len(trainer["behaviors"]) == 1
    checkpoint["session"]["first_behavior"] = next(iter(trainer["behaviors"])) if alone else None
    if checkpoint["settings"]["env"]:  # A game's state is restored only under equal settings.
        checkpoint["settings"]["env"]["endless_groups"] = None
    trainer["league"] = _self_play(trainer["league"], checkpoint)
    return checkpoint


def _episodes(state: State) -> None:
    slots, groups = state["slots"], state["groups"]
    alive = slots["age"] != NONE
    slots["tag"], slots["counted"] = groups["tag"][slots["group"]], np.zeros(len(alive))
    groups["size"] = groups["living"].copy()
    total, reported = groups["shared"].copy(), slots.pop("shared")
    state["group_rewards"] = {"reported": reported, "trusted": alive, "total": total}
    # A group that has ended keeps its count of members until its number is used again.
    state |= {"lives_in_groups": int(groups["members"].sum()), "found_endless": False}


def _self_play(old: State, checkpoint: State) -> State:
    """Format 1 kept arrays over 32 teams an arena, and numbered Unity's teams as they appeared."""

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
    env = checkpoint["settings"]["env"]
    return {
        "team": old["team"],
        "changed_at": old["changed_at"],
        "members": {} if env and ".unity." in env["_target_"] else old["members"],
        "sides": sides,
        "learning": dict(enumerate(old["learning"].tolist())),
        "assigned": assigned,
        "players": {name: old["players"][name][side] for name, side in old["sides"].items()},
    }
