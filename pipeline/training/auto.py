"""`algo=auto`: choosing a learner and its settings from the game and the budget."""

import logging
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.algos.ppo import PPOSettings
from pipeline.algos.settings import AlgoSettings
from pipeline.curriculum.curriculum import Curriculum
from pipeline.data.step import Actions
from pipeline.envs.protocol import Environment
from pipeline.envs.teams import Teams
from pipeline.errors import PipelineError
from pipeline.nets.players import RandomPlayer
from pipeline.runs.sources import SourceReader
from pipeline.settings.amend import amend
from pipeline.settings.base import invalid
from pipeline.settings.changes import Change
from pipeline.settings.load import defaults_of
from pipeline.settings.nested import Block, flattened, merged
from pipeline.training.collector import Collector, Observed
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
            PPOSettings.parse(self.over(defaults_of("algo", "ppo")))
        except PipelineError as error:
            raise invalid(*str(error).split(": ", 1)) from None

    def over(self, choice: Block) -> Block:
        """`choice`, with the values that the user gave."""
        given = self.model_dump(exclude={"target", "name", "overlap"})
        block = merged(choice, _without_nulls(given))
        signals = block["reward_signals"]  # One that the user has left out stays out.
        block["reward_signals"] = {name: signals[name] for name in self.reward_signals}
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
class Probe:
    """What a few ticks of random play show."""

    grouped: bool
    continuous: bool  # whether any action is
    images: bool
    agents: float  # that decide in a tick of one copy
    seconds: float  # that a decision takes


def choose(settings: AutoSettings, game: Probe, steps: int) -> Block:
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


def keep_rollout(values: Block) -> None:
    """For settings whose `rollout` was typed. `auto` would take lockstep for the default."""
    for block in (values["algo"], *(values["behaviors"] or {}).values()):
        if isinstance(block, dict) and block.get("name") == "auto":
            block["overlap"] = False


def _autos(settings: RunSettings) -> list[AutoSettings]:
    return [algo for algo in settings.algos if isinstance(algo, AutoSettings)]


def _may_overlap(settings: RunSettings) -> bool:
    return settings.rollout == "lockstep" and all(auto.overlap for auto in _autos(settings))


def settle(settings: RunSettings, env: Environment, sources: SourceReader) -> RunSettings:
    """Play `env` a little, and replace each `auto` by its choice. Teammates get the same one."""
    assert settings.env is not None
    autos, game = _autos(settings), _probe(settings, env)
    steps = max(auto.max_steps or settings.max_steps for auto in autos)
    steps = round(settings.max_ticks * game.agents) if settings.max_ticks else steps
    choice = choose(max(autos, key=lambda auto: auto.has_add_ons), game, steps)
    if settings.sources:  # Weights of another width would not load.
        stored = sources.read(settings.sources[0], *next(iter(env.specs.items())))
        network = next(iter(stored["policies"].values()))["network"]
        choice["network"] = {"hidden_units": network["hidden_units"]}
    defaults = defaults_of("algo", choice["name"])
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
    return with_choice(settings, merged(defaults, choice), rollout)


def with_choice(settings: RunSettings, choice: Block, rollout: str) -> RunSettings:
    """With `choice` in place of each `auto`, under the values that the user gave."""
    learners = {("behaviors", name): algo for name, algo in settings.behaviors.items()}
    changes = [
        Change(place, algo.over(choice), "replace")
        for place, algo in [(("algo",), settings.algo), *learners.items()]
        if isinstance(algo, AutoSettings)
    ]
    return amend(RunSettings, settings.plain(), [*changes, Change(("rollout",), rollout)])


def _probe(settings: RunSettings, env: Environment) -> Probe:
    env.set_parameters(Curriculum(settings.curriculum, 0).parameters())
    collector = Collector(Teams(env))
    shared = bool(settings.env and settings.env.groups_span_behaviors)
    groups: dict[tuple[str, int], tuple[str, int]] = {}  # of the living agents
    grouped, decisions, ticks = False, 0, 0
    seconds: list[float] = []

    def at_random(name: str, observed: Observed) -> Actions:
        asking = observed.step.deciding
        return RandomPlayer(env.specs[name], len(seconds)).act(asking, np.zeros(len(asking), int))

    tick = collector.advance()
    for _ in range(_PROBE_TICKS):
        for name, step in tick.steps.items():
            for slot in step.slot[: step.ended].tolist():
                groups.pop((name, slot), None)
            asking = step.deciding
            for slot, group in zip(asking.slot.tolist(), asking.group.tolist(), strict=True):
                groups[name, slot] = ("" if shared else name, group)
            decisions += len(asking)
        grouped |= len(set(groups.values())) < len(groups)
        collector.act(collector.observe(tick), at_random)
        began = time.perf_counter()
        tick = collector.advance()
        seconds.append(time.perf_counter() - began)
        ticks += tick.ticks

    specs = env.specs.values()
    return Probe(
        grouped,
        any(spec.actions.continuous for spec in specs),
        any(sensor.kind == "image" for spec in specs for sensor in spec.sensors),
        max(decisions, 1) / max(ticks, 1),
        float(np.median(seconds)) * _PROBE_TICKS / max(decisions, 1),  # The first ones are slow.
    )


def _without_nulls(block: Block) -> Block:
    return {
        key: _without_nulls(value) if isinstance(value, dict) else value
        for key, value in block.items()
        if value is not None or key not in _CHOSEN
    }
