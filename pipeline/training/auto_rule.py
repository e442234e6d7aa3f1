"""The rule by which `algo=auto` chooses. docs/algorithms.md gives it as a table."""

import math
from dataclasses import dataclass, field
from typing import Literal

from pipeline.settings.load import defaults_of
from pipeline.settings.nested import Block, put
from pipeline.training.probe import Probe

Family = Literal["on-policy", "replay"]
#: Seconds a decision. In a faster game, an on-policy learner's many steps cost less than updates.
SLOW = 4e-4
#: Replay needs about this many times fewer steps, so its update may cost as many decisions.
_STEPS_SAVED = 16
_SHORT = 250_000  # steps; with no more, an on-policy learner seldom masters a task
_UPDATES_WANTED = 50_000  # A short budget is given about this many.
_FEW_UPDATES = 4  # steps between two
_LONG_EPISODE = 500  # decisions
_MANY_VALUES = 256  # A board or a screen that comes as one vector has at least this many.
_REPLAY_COPIES = 4
_LONG_HOLD, _LONGEST_WARM_UP = 64, 10_000
_LARGE_RING = 2**28  # bytes


@dataclass(frozen=True)
class Wishes:
    """What the user's settings ask for."""

    steps: int
    optimize: Literal["time", "steps"]
    family: Family | None  # if a key was given that only one family has
    recordings: bool
    self_play: bool
    memory: bool
    may_add_memory: bool
    may_set_gamma: bool


@dataclass
class Choice:
    """A learner, as its differences from that learner's defaults."""

    algo: Block = field(default_factory=dict)
    copies: int | None = None  # the most copies of the game that suit it
    reasons: list[str] = field(default_factory=list)

    def set_gamma(self, gamma: float, reason: str) -> None:
        put(self.algo, ("reward_signals", "extrinsic", "gamma"), round(gamma, 4))
        self.reasons.append(f"The discount is {gamma:.4g}, since {reason}.")


def choose(wishes: Wishes, game: Probe, update: float) -> Choice:
    """`update` is the seconds that one update of a replay learner takes."""
    choice = Choice()
    adds_memory = wishes.may_add_memory and not wishes.memory and game.lag is not None
    family, why = _family(wishes, game, update, wishes.memory or adds_memory)
    if family == "replay":
        choice.reasons.append(f"It learns from a replay buffer, since {why}.")
        _replay(choice, wishes, game, update)
    else:
        choice.reasons.append(f"It learns on-policy, since {why}.")
        _on_policy(choice, wishes, game)
    if game.grouped:
        choice.reasons.append("It has a critic for the team, since agents share a group.")
    if adds_memory and game.lag:
        length = min(max(16, _power_of_two(2 * game.lag)), 64)
        put(choice.algo, ("network", "memory", "sequence_length"), length)
        choice.reasons.append(
            f"It has memory, since the reward depends on what was seen {game.lag} decisions before."
        )
    return choice


def _family(wishes: Wishes, game: Probe, update: float, memory: bool) -> tuple[Family, str]:
    if wishes.recordings:
        return "replay", "only that can use the recordings' rewards"
    if wishes.family:
        return wishes.family, "you gave a key that only such a learner has"
    if wishes.self_play:
        return "on-policy", "in self-play, old games are against opponents that are gone"
    if wishes.optimize == "steps":
        return "replay", "that takes the fewest steps"
    if game.seconds >= max(SLOW, update / _STEPS_SAVED):
        return "replay", "the game's steps are what takes the time"
    is_hard_on_policy = (game.grouped or game.continuous) and not (game.images or memory)
    if wishes.steps <= _SHORT and is_hard_on_policy:
        return "replay", "the budget is too small to learn on-policy"
    return "on-policy", "the game's steps are cheaper than a replay learner's updates"


def _replay(choice: Choice, wishes: Wishes, game: Probe, update: float) -> None:
    name = "masac" if game.grouped else "sac"
    defaults = defaults_of("algo", name)
    # An update learns from whole moments, each of which is a step of every member.
    most_often = _power_of_two(game.members)
    if wishes.optimize == "steps":
        period = most_often
    else:  # About as long learning as playing, which `overlap` then does at once.
        for_the_budget = _power_of_two(wishes.steps / _UPDATES_WANTED)
        rarest = max(for_the_budget, defaults["steps_per_update"])
        period = max(min(_power_of_two(update / game.seconds), rarest), most_often)
    choice.algo |= {"name": name, "steps_per_update": float(period)}
    if period >= _FEW_UPDATES and name == "sac":
        # Each must carry a reward further back, and a high temperature would take long to fall.
        choice.algo |= {"n_step": 3, "policy_delay": 2, "init_entcoef": 0.01}
    if wishes.recordings:
        # The clone is worth keeping: less noise, and a critic and a policy that catch up sooner.
        choice.algo |= {"n_step": 3, "policy_delay": 1, "init_entcoef": 0.01}
    choice.copies = None if game.grouped else _REPLAY_COPIES
    if game.is_blind and not wishes.recordings:
        warm_up = max(min(wishes.steps // 5, _LONGEST_WARM_UP), defaults["buffer_init_steps"])
        choice.algo |= {"noise_hold": _LONG_HOLD, "buffer_init_steps": warm_up}
        choice.reasons.append("It explores for longer, since random play found nothing to aim for.")
    if defaults["buffer_size"] * game.row_bytes > _LARGE_RING:
        rows = min(defaults["buffer_size"], wishes.steps, 8 * _LARGE_RING // game.row_bytes)
        choice.algo["buffer_size"] = max(rows, 2048)
    if (limit := game.time_limit) and wishes.may_set_gamma:
        # The rule of Hansen et al. 2024 (TD-MPC2).
        choice.set_gamma(min(max(1 - 5 / limit, 0.95), 0.99), f"episodes last {limit} decisions")


def _on_policy(choice: Choice, wishes: Wishes, game: Probe) -> None:
    """A larger budget gets larger rollouts and fewer passes, since its steps are cheap."""
    rollout = min(max(_power_of_two(wishes.steps / 128), 1024), 8192)
    algo = choice.algo
    algo["name"] = "coma" if game.grouped else "ppo"
    algo |= _updates(rollout, max(rollout // 16, 256), 8 if wishes.steps <= _SHORT else 4)
    algo |= {"learning_rate": 1e-3 if game.images else 2e-3, "beta": 0.01}
    limit = game.time_limit or 0
    if game.grouped:  # Members must try things together, which takes more chance.
        algo |= {"beta": 0.03, "lambd": 0.9}
    elif game.images or wishes.self_play:
        return
    elif game.values >= _MANY_VALUES and not game.continuous and wishes.steps > _SHORT:
        algo |= _updates(2048, 256, 3) | {"learning_rate": 2.5e-3, "lambd": 0.8}
        algo["network"] = {"hidden_units": 256}
    elif game.continuous and limit >= _LONG_EPISODE and not game.can_end_early:
        if wishes.may_set_gamma:
            choice.set_gamma(min(1 - 1 / limit, 0.999), f"episodes always last {limit:,} decisions")
        # Nothing that it tries can end an episode, so it can explore widely.
        algo |= _updates(4096, 256, 8) | {"lambd": 0.99, "initial_std": 0.8, "beta": 0.0}
    elif game.continuous:
        rollout = min(max(_power_of_two(wishes.steps / 512), 1024), 8192)
        algo |= _updates(rollout, max(rollout // 16, 128), 10)
        algo |= {"learning_rate": 5e-4, "beta": 0.005}
    elif wishes.steps <= _SHORT and not (wishes.memory or game.lag):
        algo |= _updates(1024, 128, 16) | {"learning_rate": 1e-3, "lambd": 0.98}


def _updates(buffer_size: int, batch_size: int, num_epoch: int) -> Block:
    return {"buffer_size": buffer_size, "batch_size": batch_size, "num_epoch": num_epoch}


def _power_of_two(number: float) -> int:
    """The nearest one. It is coarse so that the noise in a timing seldom changes the choice."""
    return int(2 ** max(round(math.log2(number)), 0))
