"""Learning: the trainer holds the run's learners, its curriculum and its league."""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import asdict
from statistics import fmean

import numpy as np
import torch

from pipeline.algos.base import Learner
from pipeline.algos.settings import AlgoSettings
from pipeline.curriculum.curriculum import Curriculum
from pipeline.data.metrics import MetricAccumulator
from pipeline.data.seeds import derived_seed
from pipeline.data.specs import BehaviorSpec
from pipeline.data.state import Stateful
from pipeline.errors import PipelineError, choices
from pipeline.nets.encoders import encoder_that_fits
from pipeline.nets.policy import Policy, check_steering
from pipeline.nets.precision import allowing_bfloat16
from pipeline.nets.teams import policies_of
from pipeline.nets.threads import choose_threads
from pipeline.runs.checkpoints import Checkpoint
from pipeline.runs.sources import SourceReader
from pipeline.runs.tasks import Task
from pipeline.self_play.league import League
from pipeline.settings.nested import Block
from pipeline.training import machine
from pipeline.training.behavior import Behavior
from pipeline.training.build import Builder
from pipeline.training.collector import Experience
from pipeline.training.settings import RunSettings, TeamRule

log = logging.getLogger(__name__)

_RECENT_EPISODES = 100


class Trainer(Stateful):
    """All of a run that exists once, however many collectors play. It knows no environment."""

    saved = ("behaviors", "curriculum", "league", "metrics", "ticks", "seconds")

    def __init__(self, settings: RunSettings, sources: SourceReader) -> None:
        self.settings, self._sources = settings, sources
        machine.configure(settings)
        self.behaviors: dict[str, Behavior] = {}  # A team of several is one entry.
        self.curriculum = Curriculum(settings.curriculum, derived_seed(settings.seed, "curriculum"))
        self.team_of = self.curriculum.team_of  # by behaviour, its entry in `behaviors`
        self.league = League(self.behaviors)
        self.metrics = MetricAccumulator()  # what belongs to no one behaviour
        self.ticks = 0
        self.inherited_steps = 0  # those that `continue_from` has added since this process began
        self.seconds = dict.fromkeys(("Environment", "Inference", "Update"), 0.0)
        self.seen: set[str] = set()  # the behaviours that the environment has declared
        self._restored: dict[str, str] = {}  # the part of `team_of` that a checkpoint gave
        self.same_game = True  # whether the settings of `env` are those of the checkpoint
        self.same_task = True  # whether the checkpoint's was this one
        self.task = Task.of(_without_evaluation(settings))  # that which training leads to
        #: The latest values of `evaluation.metric`, each with the curriculum's phase.
        self.recent_metric: deque[tuple[float, int]] = deque(
            maxlen=settings.evaluation.most_episodes
        )

    def reconfigure(self, settings: RunSettings) -> None:
        """Take settings that differ only in what can be steered."""
        self.settings = settings
        self.follow_schedules()
        before, self.task = self.task, self.task.under(_without_evaluation(settings))
        if self.task != before:
            self.forget_scores()

    def follow_schedules(self) -> None:
        """Give the learners and the curriculum the settings that hold at this point of the run."""
        now = self.settings.as_scheduled(self.progress(None))
        self.curriculum.settings = now.curriculum
        for behavior in self.behaviors.values():
            behavior.learner.reconfigure(now.algo_for(next(iter(behavior.members))).revealed())

    def note_the_task_of(self, checkpoint: Checkpoint) -> None:
        """For one that has just been loaded. Formats 1 and 2 have only their settings."""
        earlier = checkpoint.get("task") or self.task.under(checkpoint["settings"]).key
        self.same_task = earlier == self.task.key
        if not self.same_task:
            self.forget_scores()

    def forget_scores(self) -> None:
        """The task has changed, so no episode that has begun says anything about the new one."""
        self.curriculum.begin_phase()
        self.recent_metric.clear()
        for behavior in self.behaviors.values():
            behavior.forget_scores(before=self.curriculum.phase)

    @property
    def steps(self) -> int:
        return sum(behavior.learner.steps for behavior in self.behaviors.values())

    @property
    def budget(self) -> int:
        """In steps. Under `max_ticks` it is an estimate."""
        if self.settings.max_ticks:
            if not (self.steps and self.ticks):
                return self.steps or self.settings.max_ticks
            return max(round(self.steps / self._tick_progress()), 1)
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
        team = self.team_of.get(behavior)
        return self.behaviors[team].learner.progress if team else 0.0

    def lessons(self) -> list[str]:
        return [each.describe(self.progress) for each in self.curriculum.schedules.values()]

    @property
    def live_policies(self) -> dict[str, Policy]:
        """By behaviour, so a team has several."""
        return {n: policy for b in self.behaviors.values() for n, policy in b.policies.items()}

    def policies(self) -> Checkpoint:
        """A checkpoint that can be played, but not resumed."""
        policies = {name: policy.to_checkpoint() for name, policy in self.live_policies.items()}
        for behavior in self.behaviors.values():
            for name, examples in behavior.examples().items():
                policies[name]["examples"] = examples
        recent = [list(b.recent)[-_RECENT_EPISODES:] for b in self.behaviors.values() if b.recent]
        return {
            "steps": self.steps,
            "policies": policies,
            "endless_groups": self.endless_groups,
            "training_score": fmean(map(fmean, recent)) if recent else None,
            "training_episodes": min(map(len, recent), default=0),
            "phase": self.curriculum.phase,
            "task": self.task.key,
            "build": self.task.build,
            "competitive": len(self.league.members) > 1,
        }

    def critics(self) -> Checkpoint:
        """What it takes, beside `policies`, to explain their play."""
        specs, critics = {}, {}
        for name, behavior in self.behaviors.items():
            specs[name], networks = asdict(behavior.spec), behavior.learner.value_networks()
            critics[name] = {part: network.state_dict() for part, network in networks.items()}
        return {"specs": specs, "critics": critics}

    def take(self, experience: Experience, in_play: Callable[[str], set[int]]) -> tuple[bool, bool]:
        """Apply one tick of one collector, and let the learners update if it is time to.

        `in_play` gives a behaviour's opponents that are in mid-game. Returns whether the
        environment's parameters change, and whether it must be reset.
        """
        curriculum, phase = self.curriculum, self.curriculum.phase
        curriculum.rounded = experience.rounded
        learning = {name: b for name, b in self.behaviors.items() if not b.learner.finished}
        for name, slots in experience.lost.items():
            self.behaviors[name].learner.table.abandon(slots)
        for statistic in experience.statistics:
            self.metrics.add(statistic.name, statistic.values, statistic.aggregation)
            curriculum.record_statistic(statistic)
            if statistic.name == self.settings.evaluation.metric and not curriculum.revisited:
                self.recent_metric.extend((value, phase) for value in statistic.values.tolist())
                for behavior in learning.values():
                    behavior.evidence.note_metric(statistic.values)
        for game in self.league.take(experience.league, in_play):
            if curriculum.counts(game.arena):
                curriculum.record("elo", game.behavior, np.array([game.elo]))
                curriculum.record("win_rate", game.behavior, np.array([float(game.result == 1)]))

        for name, observed in experience.behaviors.items():
            behavior, step, info = self.behaviors[name], observed.step, observed.info
            if name not in learning:
                observed.stored = None
                behavior.learner.table.abandon()
            if (episodes := behavior.receive(observed)) is not None:
                curriculum.record_episodes(name, episodes)
                behavior.evidence.score(episodes, step, info, phase)
            for member, rows in behavior.ended_members(observed).items():
                curriculum.record_member(member, rows, step, info)
            curriculum.begin(step, info, observed.tag)
        self.ticks += experience.ticks
        changes = curriculum.advance(self.progress)
        if curriculum.phase != phase:
            log.info("Step %s: %s.", f"{self.steps:,}", "; ".join(self.lessons()))

        began = time.perf_counter()
        with allowing_bfloat16(self.settings.fast_paths):
            for behavior in learning.values():
                behavior.learn()
        self.seconds["Update"] += time.perf_counter() - began
        self.league.change_team()
        return changes

    def record_actions(self, experience: Experience) -> None:
        """Complete the rows that `take` stored, now that their agents have acted."""
        for name, observed in experience.behaviors.items():
            if observed.stored and (record := observed.decided):
                table = self.behaviors[name].learner.table
                table.decide(record.slot, record.actions, record.version, **record.extra)

    @property
    def may_team(self) -> TeamRule:
        return TeamRule(self.settings, self._restored)

    @property
    def gpu(self) -> torch.device | None:
        devices = (behavior.learner.device for behavior in self.behaviors.values())
        return next((device for device in devices if device.type == "cuda"), None)

    def add_all(self, specs: Mapping[str, BehaviorSpec], teams: Mapping[str, BehaviorSpec]) -> None:
        """Check the environment's behaviours, and make a learner for each new one of `teams`.

        Those are the same behaviours, with each team in place of its members.
        """
        settings = self.settings
        known = {n: spec for each in self.behaviors.values() for n, spec in each.members.items()}
        if known and known.keys().isdisjoint(specs):
            raise PipelineError(
                f"The run trained {', '.join(known)}, but the environment now has "
                f"{', '.join(specs)}. Start a new run, with init_from to keep the weights that fit."
            )
        late = settings.env is not None and settings.env.behaviors_may_come_late
        named = {f"behaviors.{name}": name for name in settings.behaviors}
        for key, name in (named | self.curriculum.named_behaviors()).items():
            if name not in specs and not late:
                raise PipelineError(
                    f"{key}: there is no behaviour '{name}'. {choices(name, specs)}"
                )
        if settings.steady_steering and not self.behaviors:
            check_steering(specs.values())
        for name, spec in specs.items():
            if name not in self.seen:
                log.info("%s", _opening_lines(name, spec, settings.algo_for(name)))
            if name in known and (difference := self._difference(known[name], spec)):
                raise PipelineError(
                    f"'{name}' has changed since its checkpoint ({difference}). Use init_from to "
                    "keep the weights that still fit."
                )
            if name in known and name not in self.seen:
                policy = self.live_policies[name]
                policy.spec = policy.spec.described_as(spec)
            self.seen.add(name)
        for name, spec in teams.items():
            if name not in self.behaviors:
                self.add(name, spec, fresh=True)
        self.curriculum.check(teams, any(b.opponents for b in self.behaviors.values()))

    def add(self, name: str, spec: BehaviorSpec, fresh: bool) -> None:
        """A behaviour or a team. One that is not `fresh` is about to be restored."""
        settings = self.settings
        builder = Builder(settings, self._sources, name, spec)
        learner, members = builder.learner(self._tick_progress, self._names), builder.algos
        if fresh:
            builder.load_weights(learner, but_for=self.team_of)  # `_take_over` has those.
            self.inherited_steps += learner.steps
        if len(members) > 1:
            log.info("%s are one team, with one critic and one score.", " and ".join(members))
            self._take_over(name, learner)

        own_sources = any(algo.init_from for algo in members.values())
        is_trained = bool(settings.continue_from or settings.init_from or own_sources)
        if fresh:
            learner.begin(has_weights=is_trained or not self.team_of.keys().isdisjoint(members))
        behavior = self.behaviors[name] = builder.behavior(learner)
        behavior.evidence.fresh = fresh and not (is_trained or learner.table.pinned)
        self.team_of |= dict.fromkeys(members, name)
        if not fresh:
            self._restored |= dict.fromkeys(members, name)
        policies = self.live_policies.values()
        weights = max(sum(p.numel() for p in policy.parameters()) for policy in policies)
        choose_threads(settings.threads, weights)

    def _names(self) -> set[str]:
        return {*self.seen, *self.team_of}

    def _difference(self, trained: BehaviorSpec, found: BehaviorSpec) -> str | None:
        """A policy keeps the range of its actions, so a setting that changes that is refused."""
        if (difference := trained.difference(found)) or self.settings.env is None:
            return difference
        before, now = (
            np.stack([each.middle - each.reach, each.middle + each.reach], 1)
            for each in (trained.actions, found.actions)
        )
        if np.allclose(before, now):
            return None
        difference = f"the actions' ranges were {before.tolist()}, and are now {now.tolist()}"
        if not self.same_game:
            return difference
        log.warning("In the game, %s. The policy keeps its own; init_from changes it.", difference)
        return None

    def _take_over(self, team: str, learner: Learner) -> None:
        """Members that played before they met keep their policies. Their critics are dropped."""
        policies = policies_of(team, learner.policy)
        for name in {self.team_of[member] for member in policies if member in self.team_of}:
            earlier = self.behaviors.pop(name)
            learner.steps += earlier.learner.steps
            for member, policy in earlier.policies.items():
                policies[member].load_state_dict(policy.state_dict())
            self.league.forget(name)
            for member in earlier.members:
                self._restored.pop(member, None)


def _without_evaluation(settings: RunSettings) -> Block:
    return settings.plain() | {"evaluation": {}}


def _opening_lines(name: str, spec: BehaviorSpec, algo: AlgoSettings) -> str:
    lines, chosen = [f"{name} ({algo.name}): {spec}", *spec.notes], algo.network.vis_encode_type
    for sensor in spec.sensors:
        built_in = sensor.kind == "image" and sensor.name not in algo.network.encoders
        if built_in and (fitting := encoder_that_fits(sensor, chosen)) != chosen:
            lines.append(
                f"{sensor.name} is too small for the encoder {chosen}, and gets {fitting}."
            )
    return "\n  ".join(lines)
