"""Making the learner of one behaviour or team, from the run's settings."""

import logging
import sys
from collections.abc import Callable, Collection
from functools import partial

import torch

from pipeline.algos.base import Learner, LearnerContext
from pipeline.algos.settings import AlgoSettings
from pipeline.data.outliers import limit_recordings
from pipeline.data.seeds import derived_seed
from pipeline.data.specs import BehaviorSpec
from pipeline.data.table import Table
from pipeline.data.teams import TeamSpec, members_of
from pipeline.demos.reading import add_demonstrations, returns_in
from pipeline.errors import PipelineError
from pipeline.nets.export import checked_model, to_onnx
from pipeline.nets.players import Player
from pipeline.nets.teams import player_for, policies_of
from pipeline.runs.sources import SourceReader
from pipeline.self_play.opponents import OpponentPool
from pipeline.settings.components import locate_target
from pipeline.training import machine
from pipeline.training.behavior import Behavior
from pipeline.training.settings import RunSettings
from pipeline.training.warm_start import warm_start

log = logging.getLogger(__name__)


class Builder:
    """Call `learner`, then `load_weights` unless a checkpoint will follow, and then `behavior`."""

    def __init__(
        self, settings: RunSettings, sources: SourceReader, name: str, spec: BehaviorSpec
    ) -> None:
        self._settings, self._sources, self._name, self._spec = settings, sources, name, spec
        self.algos = {member: settings.algo_for(member) for member in members_of(name, spec)}
        self._algo = self._for_a_team(spec) if isinstance(spec, TeamSpec) else self.algos[name]
        self._seed = derived_seed(settings.seed, "behavior", name)
        self._own_demos = {name for name, algo in settings.behaviors.items() if algo.own_demos}
        self._actor_seed = 0
        self._elo: float | None = None  # of the run that it continues

    def learner(
        self, tick_progress: Callable[[], float], behaviors: Callable[[], Collection[str]]
    ) -> Learner:
        """`behaviors` gives the names of all that the game has shown so far."""
        settings, algos, first = self._settings, self.algos, next(iter(self.algos))
        its_spec = members_of(self._name, self._spec)[first]
        device = machine.choose_device(settings.device, its_spec, algos[first])
        torch.manual_seed(self._seed)
        budget = sys.maxsize if settings.max_ticks else settings.max_steps
        context = LearnerContext(
            self._spec,
            self._seed,
            device,
            sum(each.max_steps or budget for each in algos.values()),
            partial(self._recordings, behaviors),
            partial(self._load_player, deterministic=True),
            tick_progress,
            {behavior: each.network for behavior, each in algos.items()},
        )
        self._actor_seed, target = context.new_seed(), locate_target(self._algo.target)
        is_learner = isinstance(target, type) and issubclass(target, Learner)
        own = self._algo.revealed().model_copy()  # `Learner.reconfigure` writes to it.
        learner: Learner = (target.build if is_learner else target)(own, context)
        is_steady = settings.steady_steering or bool(self._algo.bound_on_action_change)
        learner.policy.steady = is_steady
        for member, policy in policies_of(self._name, learner.policy).items():
            policy.steady = is_steady
            if member not in algos:
                raise PipelineError(
                    f"{self._algo.target} must use context.new_policy to train a team."
                )
            # Better to fail now than after a night of training.
            (checked_model if policy.settings.encoders else to_onnx)(policy)
        return learner

    def load_weights(self, learner: Learner, but_for: Collection[str]) -> None:
        """Those that `init_from` or `continue_from` name."""
        going_on = self._settings.continue_from
        for member, policy in policies_of(self._name, learner.policy).items():
            own = self.algos[member].init_from
            source = going_on or own or self._settings.init_from
            if not source or member in but_for:
                continue
            if going_on and own:
                log.warning("%s goes on from its own weights, not from %s.", member, own)
            checkpoint = self._sources.read(source, member, policy.spec)
            changes = self._settings.init_changes
            warm_start(learner, self._name, member, checkpoint, source, bool(going_on), changes)
            if going_on:
                self._elo = checkpoint["trainer"]["behaviors"].get(self._name, {}).get("elo")

    def behavior(self, learner: Learner) -> Behavior:
        behavior = Behavior(self._name, self._spec, learner, self._settings, self._actor_seed)
        behavior.reported = learner.steps
        if self_play := self._algo.self_play_settings:
            if self._elo is not None:
                self_play = self_play.model_copy(update={"initial_elo": self._elo})
            seed = derived_seed(self._seed, "roster")  # Another word would change every seed's run.
            behavior.opponents = OpponentPool(self_play, learner.policy, self._load_player, seed)
        return behavior

    def _recordings(self, behaviors: Callable[[], Collection[str]]) -> Table | None:
        """The run's `demos` may hold several behaviours' files, and each takes its own."""
        table = Table(self._spec.for_policy)
        for number, (member, algo) in enumerate(self.algos.items()):
            if path := self._settings.demos_of(algo):
                others = set() if member in self._own_demos else {*behaviors()} - {member}
                add_demonstrations(table, path, number, others)
        if not len(table):
            return None
        count, returns = len(table.transitions()), returns_in(table)
        ended = (
            f", whose {len(returns)} episodes return {returns.mean():.4g}" if len(returns) else ""
        )
        log.info("%s has %s recorded decisions%s.", self._name, f"{count:,}", ended)
        for what in limit_recordings(table, self._algo.scales_values, self._algo.network.normalize):
            log.warning("The recordings have an outlier in %s, which is learnt from as cut.", what)
        return table

    def _load_player(self, source: str, deterministic: bool = False) -> Player:
        def make(member: str, spec: BehaviorSpec) -> Player:
            purpose = ["player"] if member == self._name else ["player", member]
            seed = derived_seed(self._seed, *purpose)
            return self._sources.player(source, member, spec, seed, deterministic)

        return player_for(self._name, self._spec, make)

    def _for_a_team(self, spec: TeamSpec) -> AlgoSettings:
        """The first member's settings, with every member's own encoders for the critic."""
        if obstacle := self._settings.obstacle_to_team(spec.names):
            raise PipelineError(
                f"{' and '.join(spec.names)} were trained as one team, and now {obstacle}. Give "
                "them the same settings, or start a new run with init_from."
            )
        encoders = {
            spec.sensor_name(member, sensor): target
            for member, algo in self.algos.items()
            for sensor, target in algo.network.encoders.items()
        }
        first = self.algos[spec.names[0]]
        network = first.network.model_copy(update={"encoders": encoders})
        return first.model_copy(update={"network": network})
