"""`--inference`: playing without learning."""

import contextlib
import logging
import time

import numpy as np

from pipeline.algos.threads import choose_threads
from pipeline.data.specs import BehaviorSpec
from pipeline.envs.protocol import Launch
from pipeline.envs.workers import make_environment
from pipeline.interrupts import Interrupts
from pipeline.nets.players import Actor, Player
from pipeline.nets.policy import Policy
from pipeline.training.curriculum import Curriculum
from pipeline.training.play import Match
from pipeline.training.settings import RunSettings
from pipeline.training.sources import load_player

log = logging.getLogger(__name__)
_PERIOD = 5.0


def play_until_stopped(settings: RunSettings, source: str | None) -> None:
    """At the curriculum's last lessons. With no `source` of weights, the policies are untrained."""
    assert settings.env is not None
    choose_threads(settings.threads)

    def cast(name: str, spec: BehaviorSpec) -> Player:
        algo = settings.algo_for(name)
        deterministic = algo.network.deterministic
        if weights := source or algo.init_from or settings.init_from:
            return load_player(
                weights, name, spec, settings.output_dir, settings.seed, deterministic
            )
        log.warning("%s is untrained. Add --resume to play a run's weights.", name)
        return Actor(Policy(spec, algo.network, "clip"), settings.seed, deterministic)

    env = make_environment(settings.env, Launch(settings.seed))
    with Interrupts(), contextlib.closing(env):
        env.set_parameters(Curriculum(settings.curriculum, 0).target())
        match, due = Match(env, 2**62, cast), time.monotonic() + _PERIOD
        for _ in match.ticks():
            if time.monotonic() > due:
                due = time.monotonic() + _PERIOD
                for name, scores in match.scores.items():
                    if scores.score:
                        log.info(
                            "%s: reward %.4g over %d episodes",
                            name,
                            np.mean(scores.score),
                            len(scores.score),
                        )
                match.scores.clear()
