"""Bringing a checkpoint's critics back, inside learners that will never learn."""

import logging
from typing import Any

import numpy as np

from pipeline.algos.base import Learner, Values
from pipeline.algos.settings import AlgoSettings, ReinforcementSettings
from pipeline.data.teams import members_of, spec_from_plain
from pipeline.nets.teams import policies_of
from pipeline.runs.checkpoints import Checkpoint
from pipeline.runs.sources import SourceReader
from pipeline.training.build import Builder
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)


def learners_in(
    checkpoint: Checkpoint, settings: RunSettings, sources: SourceReader
) -> dict[str, Learner]:
    """By behaviour or team, those whose critics the checkpoint has."""
    saved: dict[str, Any] = checkpoint.get("critics", {})  # Of a best model.
    if "trainer" in checkpoint:
        saved = {name: each["learner"] for name, each in checkpoint["trainer"]["behaviors"].items()}
    if not saved:
        log.warning("These weights hold no critic, so there are no values. A checkpoint has one.")
    behaviors = {name: _for_values(algo) for name, algo in settings.behaviors.items()}
    algo = settings.algo and _for_values(settings.algo)
    settings = settings.model_copy(update={"device": "cpu", "algo": algo, "behaviors": behaviors})

    learners = {}
    for name, state in saved.items():
        spec = spec_from_plain(checkpoint["specs"][name])
        if not _values_the_game(settings.algo_for(next(iter(members_of(name, spec))))):
            log.warning("'%s' has no critic of the game's reward, so it has no values.", name)
            continue
        builder = Builder(settings, sources, name, spec)
        learner = learners[name] = builder.learner(tick_progress=lambda: 0.0, behaviors=lambda: ())
        for member, policy in policies_of(name, learner.policy).items():
            policy.load_state_dict(checkpoint["policies"][member]["weights"])
        for part, network in learner.value_networks().items():
            network.load_state_dict(state[part])
    return learners


def values_of(learner: Any) -> Values:
    """Of its table's transitions, for the game's own reward at a strength of 1."""
    values: Values = learner.estimate_values(list(learner.signals).index("extrinsic"))
    strength = np.float32(learner.signals["extrinsic"].strength)
    baseline = None if values.baseline is None else values.baseline / strength
    return Values(values.value / strength, values.advantage / strength, baseline)


def _values_the_game(algo: AlgoSettings) -> bool:
    if not isinstance(algo, ReinforcementSettings):
        return False
    extrinsic = algo.reward_signals.get("extrinsic")
    return bool(extrinsic and extrinsic.strength)


def _for_values(algo: AlgoSettings) -> AlgoSettings:
    """With networks of the same shapes, but with no buffer, and no need of demonstrations."""
    if not (isinstance(algo, ReinforcementSettings) and _values_the_game(algo)):
        return algo
    signals = dict.fromkeys(algo.reward_signals, algo.reward_signals["extrinsic"])
    changes = {
        "reward_signals": signals,
        "behavioral_cloning": None,
        "buffer_size": algo.batch_size,
    }
    return algo.model_copy(update=changes)
