"""How playing and learning take turns."""

import contextlib
import copy
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch

from pipeline.data.teams import TeamSpec, spec_from_plain
from pipeline.envs.protocol import ChecksParameters, Environment
from pipeline.envs.wrappers import find
from pipeline.errors import PipelineError
from pipeline.runs.checkpoints import Checkpoint
from pipeline.training.actors import TrainingCollector
from pipeline.training.behavior import Behavior
from pipeline.training.trainer import Trainer

#: With up to this many copies of a game, a trip to the GPU costs more than acting on the CPU.
_FEW_COPIES = 256


class Rollout:
    """Joins collectors to the trainer. Between two calls of `tick`, the run can be saved."""

    def __init__(self, trainer: Trainer, env: Environment) -> None:
        self.trainer, self.env = trainer, env
        #: False while the trainer takes in a tick and learns from it, when the state is half made.
        self.consistent = True
        if checker := find(env, ChecksParameters):
            for key, parameters in trainer.curriculum.lesson_parameters():
                try:
                    checker.check_parameters(parameters)
                except PipelineError as error:
                    raise PipelineError(f"{key}: {error}") from None

    def tick(self) -> None:
        """Give the trainer one tick of one collector, and let the learners update."""
        raise NotImplementedError

    @property
    def starts_afresh(self) -> bool:
        """Whether the first tick is a reset, which adds no step."""
        return True

    def add_new_behaviors(self) -> None:
        """Those that the environment has declared by now, if this process can ask it."""

    def go_to(self, levels: dict[str, int]) -> None:
        """Move to these lessons, if any, and give the environment the parameters in force."""
        self.trainer.curriculum.go_to(levels)

    def wait(self) -> None:
        """Returns once no game is stepping in this process."""

    @contextlib.contextmanager
    def lend(self) -> Iterator[Environment]:
        """Its environment, for an evaluation. The running episodes are dropped."""
        self.wait()
        self._start_afresh()
        yield self.env

    def _start_afresh(self) -> None:
        """Have the next tick in this process's environment be a reset, at the present lesson."""

    def close(self) -> None:
        """Stop the collectors. The environment is its maker's to close."""

    def checkpoint(self) -> Checkpoint:
        trainer, random = self.trainer, {"cpu": torch.get_rng_state()}
        if trainer.gpu:
            random["cuda"] = torch.cuda.get_rng_state(trainer.gpu)
        specs = {name: asdict(b.spec) for name, b in trainer.behaviors.items()}
        states = {"trainer": trainer.state_dict(), "collector": self._collector_state()}
        return trainer.policies() | states | {"specs": specs, "random": random}

    def restore(self, checkpoint: Checkpoint, same_game: bool) -> None:
        """Go on from the checkpoint. Without `same_game`, episodes begin again."""
        trainer = self.trainer
        trainer.same_game = same_game
        for name, plain in checkpoint["specs"].items():
            trainer.add(name, spec_from_plain(plain), fresh=False)
        self.add_new_behaviors()
        trainer.load_state_dict(checkpoint["trainer"])
        trainer.note_the_task_of(checkpoint)
        self._restore_collector(checkpoint["collector"], same_game)
        torch.set_rng_state(checkpoint["random"]["cpu"])
        if trainer.gpu and "cuda" in checkpoint["random"]:
            torch.cuda.set_rng_state(checkpoint["random"]["cuda"], trainer.gpu)

    def _collector_state(self) -> dict[str, Any] | None:
        """None where collectors have played on beyond the checkpoint, and so start afresh."""
        return None

    def _restore_collector(self, state: dict[str, Any] | None, same_game: bool) -> None:
        for behavior in self.trainer.behaviors.values():
            behavior.learner.table.abandon()

    def _first_free_episode(self) -> int:
        """Rows with one episode number are taken for one group's."""
        tables = [behavior.learner.table for behavior in self.trainer.behaviors.values()]
        return max((int(table["episode"].max()) + 1 for table in tables if len(table)), default=0)


class Lockstep(Rollout):
    """One collector and the trainer take turns on one thread.

    They share each policy, so nothing is copied, and a seed repeats. A checkpoint
    holds all that decides what happens next.
    """

    def __init__(self, trainer: Trainer, env: Environment) -> None:
        super().__init__(trainer, env)
        self.collector = TrainingCollector(env, trainer.may_team)
        self._on_the_cpu: dict[str, int] = {}  # policies that act as a copy, with its version

    @property
    def starts_afresh(self) -> bool:
        return self.collector.actions is None

    def tick(self) -> None:
        trainer, collector, curriculum = self.trainer, self.collector, self.trainer.curriculum
        matchmaker, seconds = collector.matchmaker, trainer.seconds
        began = time.perf_counter()
        if collector.actions is None:
            self.env.set_parameters(curriculum.parameters())
        tick = collector.advance()
        if (
            not trainer.seen.issuperset(self.env.specs)
            or collector.teams.specs.keys() - trainer.behaviors
        ):
            self.add_new_behaviors()
        stepped, updating = time.perf_counter(), seconds["Update"]

        self.consistent = False
        collector.finished = {name for name, b in trainer.behaviors.items() if b.learner.finished}
        matchmaker.follow(trainer.league.team, trainer.league.members)
        experience = collector.observe(tick, curriculum.tag)
        changed, must_reset = trainer.take(experience, matchmaker.opponents_in_play)
        if changed:
            self.env.set_parameters(curriculum.parameters())
        self._update_actors()
        matchmaker.draw()
        if not must_reset:
            collector.act(experience, collector.decide)
            trainer.record_actions(experience)
        self.consistent = True

        seconds["Environment"] += stepped - began
        seconds["Inference"] += time.perf_counter() - stepped - (seconds["Update"] - updating)

    def add_new_behaviors(self) -> None:
        trainer, collector, teams = self.trainer, self.collector, self.collector.teams
        for name, behavior in trainer.behaviors.items():
            if isinstance(behavior.spec, TeamSpec) and name not in collector.actors:
                teams.add(behavior.spec)  # A checkpoint had it.
        teams.form_declared()
        if self.env.specs:
            trainer.add_all(self.env.specs, teams.specs)
        for name in collector.actors.keys() - trainer.behaviors.keys():
            collector.remove(name)
            self._on_the_cpu.pop(name, None)
        for name, behavior in trainer.behaviors.items():
            if name not in collector.actors:
                policy = behavior.learner.policy
                if self._acts_on_the_cpu(behavior):
                    policy, self._on_the_cpu[name] = copy.deepcopy(policy).cpu(), -1
                collector.add(name, behavior.recording_actor(policy))
                if behavior.opponents:
                    collector.matchmaker.opponents[name] = behavior.opponents

    def _update_actors(self) -> None:
        actors, behaviors = self.collector.actors, self.trainer.behaviors
        for name, behavior in behaviors.items():
            vars(actors[name]).update(behavior.learner.published())
        for name, version in self._on_the_cpu.items():
            if version != (learner := behaviors[name].learner).version:
                actors[name].actor.policy.load_state_dict(learner.policy.state_dict())
                self._on_the_cpu[name] = learner.version

    def _acts_on_the_cpu(self, behavior: Behavior) -> bool:
        """As a copy of a policy that learns on a GPU."""
        env, policy = self.trainer.settings.env, behavior.learner.policy
        light = all(sensor.kind != "image" for sensor in policy.spec.sensors)
        return policy.device.type == "cuda" and light and bool(env and env.num_envs <= _FEW_COPIES)

    def go_to(self, levels: dict[str, int]) -> None:
        super().go_to(levels)
        self.env.set_parameters(self.trainer.curriculum.parameters())

    def _start_afresh(self) -> None:
        self.collector.actions, self.collector.was_lent = None, True

    def _collector_state(self) -> dict[str, Any]:
        return self.collector.state_dict()

    def _restore_collector(self, state: dict[str, Any] | None, same_game: bool) -> None:
        if state is None:  # Another rollout wrote it. The first tick is a reset.
            for tracker in self.collector.trackers.values():
                tracker.begun = self._first_free_episode()
            return
        game = state["game"] if same_game else None
        if game:
            self.env.set_parameters(self.trainer.curriculum.parameters())
        self.collector.load_state_dict(state | {"game": game})
