"""`algo=auto`: choosing a learner and its settings from the game and the budget."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from pipeline.algos.ppo import PPOSettings
from pipeline.algos.settings import AlgoSettings
from pipeline.curriculum.curriculum import Curriculum
from pipeline.envs.protocol import Environment
from pipeline.errors import PipelineError
from pipeline.nested import Block, flattened, merged
from pipeline.nets.players import RandomPlayer
from pipeline.persistence.sources import read_source
from pipeline.settings import conf_file, invalid
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)
_PROBE_TICKS = 32
_SLOW = 2e-4  # seconds a decision, from which overlap pays
_SHORT = 250_000  # steps; up to here, replay is worth its time
#: Where these are null they are chosen. Any other null means what it always does.
_CHOSEN = (
    *("learning_rate", "learning_rate_schedule", "max_grad_norm", "batch_size"),
    *("hidden_units", "gamma"),
)


class AutoSettings(AlgoSettings):
    """Its values are checked as those of the learner that it becomes."""

    learning_rate: Any
    learning_rate_schedule: Any
    batch_size: Any
    network: Any
    reward_signals: Any
    behavioral_cloning: Any
    self_play: Any
    overlap: bool

    def _check(self) -> None:
        try:
            PPOSettings.parse(self.over(_defaults("ppo")))
        except PipelineError as error:
            raise invalid(*str(error).split(": ", 1)) from None

    def over(self, choice: Block) -> Block:
        """`choice`, with the values that the user gave."""
        given = self.model_dump(exclude={"target", "name", "overlap"})
        block = merged(choice, _without_nulls(given))
        if isinstance(block["batch_size"], int | float):
            block["buffer_size"] = max(block["buffer_size"], block["batch_size"])
        return block

    @property
    def has_add_ons(self) -> bool:
        signals = {name for name, block in self.reward_signals.items() if block is not None}
        others = (self.behavioral_cloning, self.self_play, self.network["memory"])
        added = any(block is not None for block in others)
        return signals != {"extrinsic"} or added or bool(self.network["deterministic"])


@dataclass(frozen=True)
class Game:
    """What a few ticks of random play show."""

    grouped: bool
    continuous: bool  # whether any action is
    images: bool
    agents: float  # that decide in a tick of one copy
    seconds: float  # that a decision takes


def choose(settings: AutoSettings, game: Game, steps: int) -> Block:
    """The rule, as a learner's name and its differences from that learner's defaults."""
    replay = steps <= _SHORT and not (game.images or settings.has_add_ons)
    if replay and game.grouped:
        return {"name": "masac"}
    if replay and game.continuous:
        return {"name": "sac", "steps_per_update": float(np.clip(round(steps / 20_000), 1, 8))}
    rollout = 2 ** int(np.clip(round(np.log2(steps / 128)), 10, 13))
    return {
        "name": "coma" if game.grouped else "ppo",
        "buffer_size": rollout,
        "batch_size": max(rollout // 16, 256),
        "num_epoch": 8 if steps <= _SHORT else 4,
        "learning_rate": 1e-3 if game.images else 2e-3,
        "beta": 0.01,
    }


def is_pending(settings: RunSettings) -> bool:
    return bool(_autos(settings))


def _autos(settings: RunSettings) -> list[AutoSettings]:
    return [algo for algo in settings.algos if isinstance(algo, AutoSettings)]


def _may_overlap(settings: RunSettings) -> bool:
    return settings.rollout == "lockstep" and all(auto.overlap for auto in _autos(settings))


def settle(settings: RunSettings, env: Environment) -> RunSettings:
    """Play `env` a little, and replace each `auto` by its choice. Teammates get the same one."""
    assert settings.env is not None
    autos, game = _autos(settings), _probe(settings, env)
    steps = max(auto.max_steps or settings.max_steps for auto in autos)
    steps = round(settings.max_ticks * game.agents) if settings.max_ticks else steps
    choice = choose(max(autos, key=lambda auto: auto.has_add_ons), game, steps)
    for source in settings.sources[:1]:  # Weights of another width would not load.
        stored = read_source(source, settings.output_dir, *next(iter(env.specs.items())))
        network = next(iter(stored["policies"].values()))["network"]
        choice["network"] = {"hidden_units": network["hidden_units"]}
    defaults = _defaults(choice["name"])
    elsewhere = settings.env.copies_are_processes or settings.env.num_workers > 0
    overlap = elsewhere and game.seconds >= _SLOW and _may_overlap(settings)
    rollout = "overlap" if overlap else settings.rollout
    kept = flattened(autos[0].over(merged(defaults, choice)))
    words = [
        f"algo.{key}={kept[key]}" for key in flattened(choice) if key != "name" and key in kept
    ]
    log.info(
        "In place of algo=auto, for %s steps of a game that takes %.2g ms a decision: %s",
        *(f"{steps:,}", 1e3 * game.seconds),
        " ".join([f"algo={choice['name']}", *words, f"rollout={rollout}"]),
    )
    return _replaced(settings, lambda _: merged(defaults, choice), rollout)


def as_chosen(settings: RunSettings, stored: Mapping[str, Any] | None) -> RunSettings:
    """With the choices in an earlier run's settings. With none, they are PPO's defaults."""
    if not is_pending(settings):
        return settings
    if stored is None:
        return _replaced(settings, lambda _: _defaults("ppo"), settings.rollout)
    blocks = [stored["algo"], *stored["behaviors"].values()]
    fallback = next(block for block in blocks if block)
    rollout = stored.get("rollout") if _may_overlap(settings) else None
    return _replaced(
        settings, lambda name: stored["behaviors"].get(name, fallback), rollout or settings.rollout
    )


def _replaced(
    settings: RunSettings, choice_for: Callable[[str | None], Block], rollout: str
) -> RunSettings:
    def block(name: str | None, algo: AlgoSettings | None) -> Block | None:
        if isinstance(algo, AutoSettings):
            return algo.over(choice_for(name))
        return algo.plain() if algo else None

    behaviors = {name: block(name, algo) for name, algo in settings.behaviors.items()}
    changes = {"algo": block(None, settings.algo), "behaviors": behaviors, "rollout": rollout}
    return RunSettings.parse(settings.plain() | changes)


def _probe(settings: RunSettings, env: Environment) -> Game:
    env.set_parameters(Curriculum(settings.curriculum, 0).parameters())
    tick, shared = env.reset(), bool(settings.env and settings.env.groups_span_behaviors)
    groups: dict[tuple[str, int], tuple[str, int]] = {}  # of the living agents
    grouped, decisions, ticks, seconds = False, 0, 0, []
    for number in range(_PROBE_TICKS):
        actions = {}
        for name, step in tick.steps.items():
            for slot in step.slot[: step.ended].tolist():
                groups.pop((name, slot), None)
            if len(asking := step.deciding):
                for slot, group in zip(asking.slot.tolist(), asking.group.tolist(), strict=True):
                    groups[name, slot] = ("" if shared else name, group)
                player = RandomPlayer(env.specs[name], number)
                actions[name] = player.act(asking, np.zeros(len(asking), np.int64))
        grouped |= len(set(groups.values())) < len(groups)
        decisions += sum(len(each.discrete) for each in actions.values())
        began = time.perf_counter()
        tick = env.step(actions)
        seconds.append(time.perf_counter() - began)
        ticks += tick.ticks
    specs = env.specs.values()
    return Game(
        grouped,
        any(spec.actions.continuous for spec in specs),
        any(sensor.kind == "image" for spec in specs for sensor in spec.sensors),
        max(decisions, 1) / max(ticks, 1),
        float(np.median(seconds)) * _PROBE_TICKS / max(decisions, 1),  # The first ones are slow.
    )


def _defaults(name: str) -> Block:
    """Those of `conf/algo/NAME.yaml`, laid over those of the files that it names."""
    own = dict(conf_file(f"algo/{name}"))
    parents = [each.partition("@")[0] for each in own.pop("defaults", ()) if each != "_self_"]
    return merged(reduce(merged, map(_defaults, parents), dict[str, Any]()), own)


def _without_nulls(block: Block) -> Block:
    return {
        key: _without_nulls(value) if isinstance(value, dict) else value
        for key, value in block.items()
        if value is not None or key not in _CHOSEN
    }
