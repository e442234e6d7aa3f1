"""Learning: the trainer holds the run's learners, its curriculum and its league."""

import logging
import sys
from collections.abc import Mapping
from functools import partial
from statistics import fmean

import numpy as np
import torch

from pipeline.algos.base import Learner, LearnerContext
from pipeline.algos.settings import AlgoSettings
from pipeline.curriculum.curriculum import Curriculum
from pipeline.data.metrics import MetricAccumulator
from pipeline.data.specs import BehaviorSpec
from pipeline.data.teams import TeamSpec, members_of
from pipeline.errors import PipelineError, choices
from pipeline.fast.learners import accelerate
from pipeline.fast.threads import choose_threads
from pipeline.nets.encoders import encoder_that_fits
from pipeline.nets.export import to_onnx
from pipeline.nets.players import Player
from pipeline.nets.policy import Policy
from pipeline.nets.teams import player_for, policies_of
from pipeline.persistence import mlagents_runs
from pipeline.persistence.checkpoints import Checkpoint
from pipeline.persistence.sources import is_from_mlagents, load_player
from pipeline.seeds import derived_seed
from pipeline.self_play.league import League
from pipeline.self_play.opponents import OpponentPool
from pipeline.settings import locate
from pipeline.state import Stateful
from pipeline.training import machine
from pipeline.training.behavior import Behavior
from pipeline.training.collector import Experience
from pipeline.training.settings import RunSettings, TeamRule
from pipeline.training.warm_start import warm_start

log = logging.getLogger(__name__)
_RECENT_EPISODES = 100


class Trainer(Stateful):
    """All of a run that exists once, however many collectors play. It knows no environment."""

    saved = ("behaviors", "curriculum", "league", "metrics", "ticks", "seconds")

    def __init__(self, settings: RunSettings) -> None:
        self.settings = settings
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
        recent = [list(b.recent)[-_RECENT_EPISODES:] for b in self.behaviors.values() if b.recent]
        return {
            "steps": self.steps,
            "policies": policies,
            "endless_groups": self.endless_groups,
            "training_score": fmean(map(fmean, recent)) if recent else None,
            "phase": self.curriculum.phase,
        }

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
                self.behaviors[name].evidence.score(episodes, report.step, report.info, phase)
            for member, rows in self.behaviors[name].ended_members(report).items():
                curriculum.record_member(member, rows, report.step, report.info)
            curriculum.begin(report.step, report.info, report.tag)
        self.ticks += experience.ticks
        changes = curriculum.advance(self.progress)
        if curriculum.phase != phase:
            log.info("Step %s: %s.", f"{self.steps:,}", "; ".join(self.lessons()))
        return changes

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
        for name, spec in specs.items():
            if name not in self.seen:
                log.info("%s", _opening_lines(name, spec, settings.algo_for(name)))
            if name in known and (difference := known[name].difference(spec)):
                raise PipelineError(
                    f"'{name}' has changed since its checkpoint ({difference}). Use init_from to "
                    "keep the weights that still fit."
                )
            self.seen.add(name)
        for name, spec in teams.items():
            if name not in self.behaviors:
                self.add(name, spec, fresh=True)
        self.curriculum.check(teams, any(b.opponents for b in self.behaviors.values()))

    def add(self, name: str, spec: BehaviorSpec, fresh: bool) -> None:
        """A behaviour or a team. One that is not `fresh` is about to be restored."""
        settings = self.settings
        algos = {member: settings.algo_for(member) for member in members_of(name, spec)}
        seed, folder = derived_seed(settings.seed, "behavior", name), settings.output_dir

        def load(source: str, deterministic: bool = False) -> Player:
            def make(behavior: str, own: BehaviorSpec) -> Player:
                own_seed = derived_seed(seed, "player", *[behavior] * (behavior != name))
                return load_player(source, behavior, own, folder, own_seed, deterministic)

            return player_for(name, spec, make)

        first = next(iter(algos))
        device = machine.choose_device(settings.device, members_of(name, spec)[first], algos[first])
        torch.manual_seed(seed)
        budget = sys.maxsize if settings.max_ticks else settings.max_steps
        context = LearnerContext(
            spec,
            seed,
            device,
            sum(each.max_steps or budget for each in algos.values()),
            settings.demos,
            partial(load, deterministic=True),
            self._tick_progress,
            {behavior: each.network for behavior, each in algos.items()},
        )
        algo = self._for_a_team(spec) if isinstance(spec, TeamSpec) else algos[name]
        actor_seed, target = context.new_seed(), locate(algo.target)
        is_learner = isinstance(target, type) and issubclass(target, Learner)
        learner: Learner = (target.build if is_learner else target)(algo, context)
        for member, policy in policies_of(name, learner.policy).items():
            if member not in algos:
                raise PipelineError(f"{algo.target} must use context.new_policy to train a team.")
            source = settings.continue_from or algos[member].init_from or settings.init_from
            if fresh and source and member not in self.team_of:  # Or `_take_over` has it.
                if settings.env and is_from_mlagents(source):
                    mlagents_runs.check_images(policy.spec, settings.env.image_order)
                if settings.continue_from and (unused := algos[member].init_from):
                    log.warning("%s goes on from its own weights, not from %s.", member, unused)
                before = learner.steps
                warm_start(learner, name, member, source, folder, bool(settings.continue_from))
                self.inherited_steps += learner.steps - before
            to_onnx(policy)  # Better to fail now than after a night of training.
        if len(algos) > 1:
            log.info("%s are one team, with one critic and one score.", " and ".join(algos))
            self._take_over(name, learner)
        self._helper_has_work &= accelerate(learner)

        behavior = self.behaviors[name] = Behavior(name, spec, learner, settings, actor_seed)
        behavior.reported = learner.steps
        trained = (
            settings.continue_from,
            settings.init_from,
            *(a.init_from for a in algos.values()),
        )
        behavior.evidence.fresh = fresh and not any(trained)
        self.team_of |= dict.fromkeys(algos, name)
        self._restored |= {} if fresh else dict.fromkeys(algos, name)
        if self_play := algo.self_play_settings:
            pool_seed = derived_seed(seed, "roster")  # Another word would change every seed's run.
            if fresh and settings.continue_from:
                elo = mlagents_runs.status_of(settings.continue_from).get(name, {}).get("elo")
                self_play = self_play.model_copy(
                    update={"initial_elo": elo or self_play.initial_elo}
                )
            behavior.opponents = OpponentPool(self_play, learner.policy, load, pool_seed)
        policies = self.live_policies.values()
        weights = max(sum(p.numel() for p in policy.parameters()) for policy in policies)
        choose_threads(settings.threads, weights, self._helper_has_work)

    def _for_a_team(self, spec: TeamSpec) -> AlgoSettings:
        """The first member's settings, with every member's own encoders for the critic."""
        if obstacle := self.settings.obstacle_to_team(spec.names):
            raise PipelineError(
                f"{' and '.join(spec.names)} were trained as one team, and now {obstacle}. Give "
                "them the same settings, or start a new run with init_from."
            )
        algos = {member: self.settings.algo_for(member) for member in spec.names}
        encoders = {
            spec.sensor_name(member, sensor): target
            for member, algo in algos.items()
            for sensor, target in algo.network.encoders.items()
        }
        first = algos[spec.names[0]]
        return first.model_copy(
            update={"network": first.network.model_copy(update={"encoders": encoders})}
        )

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


def _opening_lines(name: str, spec: BehaviorSpec, algo: AlgoSettings) -> str:
    lines, chosen = [f"{name} ({algo.name}): {spec}", *spec.notes], algo.network.vis_encode_type
    for sensor in spec.sensors:
        built_in = sensor.kind == "image" and sensor.name not in algo.network.encoders
        if built_in and (fitting := encoder_that_fits(sensor, chosen)) != chosen:
            lines.append(
                f"{sensor.name} is too small for the encoder {chosen}, and gets {fitting}."
            )
    return "\n  ".join(lines)
