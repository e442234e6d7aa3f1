"""Learning: the trainer holds the run's learners, its curriculum and its league."""

import logging
import sys
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch

from pipeline.algos.base import Learner, LearnerContext
from pipeline.curriculum.curriculum import Curriculum
from pipeline.data.metrics import MetricAccumulator
from pipeline.data.specs import BehaviorSpec
from pipeline.errors import PipelineError, choices
from pipeline.fast.learners import accelerate
from pipeline.fast.threads import choose_threads
from pipeline.nets.export import to_onnx
from pipeline.nets.players import Player
from pipeline.persistence.checkpoints import Checkpoint
from pipeline.persistence.sources import load_player, warm_start
from pipeline.seeds import derived_seed
from pipeline.self_play.league import League
from pipeline.self_play.opponents import OpponentPool
from pipeline.settings import locate
from pipeline.state import Stateful
from pipeline.training import machine
from pipeline.training.behavior import Behavior
from pipeline.training.collector import Experience
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)


class Trainer(Stateful):
    """All of a run that exists once, however many collectors play. It knows no environment."""

    saved = ("behaviors", "curriculum", "league", "metrics", "ticks", "seconds")

    def __init__(self, settings: RunSettings) -> None:
        self.settings, self.device = settings, machine.choose_device(settings.device)
        machine.configure(settings)
        self.behaviors: dict[str, Behavior] = {}
        self.curriculum = Curriculum(settings.curriculum, derived_seed(settings.seed, "curriculum"))
        self.league = League(self.behaviors)
        self.metrics = MetricAccumulator()  # what belongs to no one behaviour
        self.ticks = 0
        self.seconds = dict.fromkeys(("Environment", "Inference", "Update"), 0.0)
        self.seen: set[str] = set()  # the behaviours that the environment has declared
        self._helper_has_work = True

    @property
    def steps(self) -> int:
        return sum(behavior.learner.steps for behavior in self.behaviors.values())

    @property
    def budget(self) -> int:
        """In steps. Under `max_ticks` it is an estimate."""
        if self.settings.max_ticks:
            return round(self.steps / (self._tick_progress() or 1)) or self.settings.max_ticks
        return sum(behavior.learner.max_steps for behavior in self.behaviors.values())

    @property
    def finished(self) -> bool:
        return bool(self.behaviors) and all(b.learner.finished for b in self.behaviors.values())

    @property
    def endless_groups(self) -> bool:
        return any(behavior.endless for behavior in self.behaviors.values())

    def _tick_progress(self) -> float:
        return self.ticks / self.settings.max_ticks if self.settings.max_ticks else 0.0

    def progress(self, behavior: str | None) -> float:
        if behavior is None:
            return self._tick_progress() or self.steps / max(self.budget, 1)
        return self.behaviors[behavior].learner.progress if behavior in self.behaviors else 0.0

    def lessons(self) -> list[str]:
        return [each.describe(self.progress) for each in self.curriculum.schedules.values()]

    def policies(self) -> Checkpoint:
        """A checkpoint that can be played, but not resumed."""
        policies = {name: b.learner.policy.to_checkpoint() for name, b in self.behaviors.items()}
        return {"steps": self.steps, "policies": policies, "endless_groups": self.endless_groups}

    def receive(self, experience: Experience) -> tuple[bool, bool]:
        """Returns whether the environment's parameters change, and whether it must be reset."""
        curriculum, phase = self.curriculum, self.curriculum.phase
        for statistic in experience.statistics:
            self.metrics.add(statistic.name, statistic.values, statistic.aggregation)
            curriculum.record_statistic(statistic)
        for game in experience.games:
            if curriculum.counts(game.arena):
                curriculum.record("elo", game.behavior, np.array([game.elo]))
                curriculum.record("win_rate", game.behavior, np.array([float(game.result == 1)]))
        for name, report in experience.reports.items():
            if (episodes := self.behaviors[name].receive(report)) is not None:
                curriculum.record_episodes(name, episodes)
            curriculum.begin(report.step, report.info, report.tag)
        self.ticks += experience.ticks
        changes = curriculum.advance(self.progress)
        if curriculum.phase != phase:
            log.info("Step %s: %s.", f"{self.steps:,}", "; ".join(self.lessons()))
        return changes

    def add_all(self, specs: Mapping[str, BehaviorSpec]) -> None:
        """Make a learner for each new one of the environment's behaviours, and check the names."""
        settings = self.settings
        if self.behaviors and self.behaviors.keys().isdisjoint(specs):
            raise PipelineError(
                f"The run trained {', '.join(self.behaviors)}, but the environment now has "
                f"{', '.join(specs)}. Start a new run, with init_from to keep the weights that fit."
            )
        late = settings.env is not None and settings.env.behaviors_may_come_late
        named = {f"behaviors.{name}": name for name in settings.behaviors}
        for key, name in (named | self.curriculum.named_behaviors()).items():
            if name not in specs and not late:
                raise PipelineError(
                    f"{key}: there is no behaviour '{name}'. {choices(name, specs)}"
                )
        for name, spec in specs.items():
            if name not in self.seen:
                log.info("%s (%s): %s", name, settings.algo_for(name).name, spec)
            if name not in self.behaviors:
                self.add(name, spec, fresh=True)
            elif difference := self.behaviors[name].spec.difference(spec):
                raise PipelineError(
                    f"'{name}' has changed since its checkpoint ({difference}). Use init_from to "
                    "keep the weights that still fit."
                )
            self.seen.add(name)
        self.curriculum.check(specs, any(b.opponents for b in self.behaviors.values()))

    def add(self, name: str, spec: BehaviorSpec, fresh: bool) -> None:
        """A behaviour that is not `fresh` is about to be restored from a checkpoint."""
        settings, algo = self.settings, self.settings.algo_for(name)
        seed, folder = derived_seed(settings.seed, "behavior", name), settings.output_dir

        def load(source: str, deterministic: bool = False) -> Player:
            own_seed = derived_seed(seed, "player")
            return load_player(source, name, spec.for_policy, folder, own_seed, deterministic)

        torch.manual_seed(seed)
        max_steps = algo.max_steps or (sys.maxsize if settings.max_ticks else settings.max_steps)
        load_teacher = partial(load, deterministic=True)
        context = LearnerContext(
            spec, seed, self.device, max_steps, settings.demos, load_teacher, self._tick_progress
        )
        actor_seed, target = context.new_seed(), locate(algo.target)
        is_learner = isinstance(target, type) and issubclass(target, Learner)
        learner: Learner = (target.build if is_learner else target)(algo, context)
        if fresh and (source := algo.init_from or settings.init_from):
            warm_start(learner.networks(), name, source, folder)
        to_onnx(learner.policy)  # Better to fail now than after a night of training.
        self._helper_has_work &= accelerate(learner)

        behavior = self.behaviors[name] = Behavior(name, spec, learner, settings, actor_seed)
        if self_play := algo.self_play_settings:
            pool_seed = derived_seed(seed, "roster")  # Another word would change every seed's run.
            behavior.opponents = OpponentPool(self_play, learner.policy, load, pool_seed)
        policies = (each.learner.policy for each in self.behaviors.values())
        weights = max(sum(p.numel() for p in policy.parameters()) for policy in policies)
        choose_threads(settings.threads, weights, self._helper_has_work)
