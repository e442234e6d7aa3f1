"""`--inference`: playing without learning."""

import contextlib
import logging
import time

import numpy as np

from pipeline.curriculum.curriculum import Curriculum
from pipeline.data.specs import BehaviorSpec
from pipeline.envs.protocol import EnvContext
from pipeline.envs.teams import Teams
from pipeline.envs.workers import make_environment
from pipeline.evaluation.matches import Match
from pipeline.evaluation.players import player_factory
from pipeline.nets.players import Actor, Player
from pipeline.nets.policy import Policy
from pipeline.runs.sources import policy_in
from pipeline.stages.sources import Sources
from pipeline.system.interrupts import Interrupts
from pipeline.training import auto, machine
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)
_PERIOD = 5.0


def play_until_stopped(settings: RunSettings, source: str | None) -> None:
    """At the curriculum's last lessons. With no `source` of weights, the policies are untrained."""
    machine.configure(settings)
    # With no run to take the weights' shape from, any learner's network will do.
    settings = auto.unmeasured(settings)

    def make_player(name: str, spec: BehaviorSpec) -> Player:
        algo = settings.algo_for(name)
        deterministic = algo.network.deterministic
        if weights := source or algo.init_from or settings.init_from:
            checkpoint = Sources.of(settings).read(weights, name, spec)
            score = checkpoint.get("score", checkpoint.get("training_score"))
            scored = "has no recorded score" if score is None else f"scored {score:.4g}"
            steps = f"{checkpoint['steps']:,}"
            log.info(
                "%s plays the checkpoint at step %s of %s, which %s.", name, steps, weights, scored
            )
            policies = {name: policy_in(checkpoint, name)}
            return player_factory(policies, settings.seed, deterministic)(name, spec)
        log.warning("%s is untrained. Add --resume to play a run's weights.", name)
        return Actor(Policy(spec, algo.network, "clip"), settings.seed, deterministic)

    assert settings.env is not None
    env = make_environment(settings.env, EnvContext(settings.seed, settings.curriculum.names))
    with Interrupts(), contextlib.closing(env):
        env.set_parameters(Curriculum(settings.curriculum, 0).target())
        match, due = Match(Teams(env), 2**62, make_player), time.monotonic() + _PERIOD
        for _ in match.ticks():
            if time.monotonic() > due:
                due = time.monotonic() + _PERIOD
                for name, scores in match.scores.items():
                    if count := len(scores.score):
                        mean = np.mean(scores.score)
                        log.info("%s: reward %.4g over %d episodes", name, mean, count)
                match.scores.clear()
                match.statistics.clear()
