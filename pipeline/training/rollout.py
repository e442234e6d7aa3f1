"""How playing and learning take turns."""

import time
from dataclasses import asdict

import torch

from pipeline.data.teams import TeamSpec, spec_from_plain
from pipeline.envs.protocol import ChecksParameters, Environment
from pipeline.errors import PipelineError
from pipeline.persistence.checkpoints import Checkpoint
from pipeline.training.collector import Collector
from pipeline.training.trainer import Trainer


class Lockstep:
    """One collector and the trainer take turns on one thread.

    They share each table and each policy, so nothing is copied, and a seed repeats. Between two
    calls of `tick`, a checkpoint holds all that decides what happens next.
    """

    def __init__(self, trainer: Trainer, env: Environment) -> None:
        self.trainer, self.env = trainer, env
        self.collector = Collector(env, trainer.settings.env, trainer.league, trainer.may_team)
        #: False from the first report of a tick until its actions, when the state is half made.
        self.consistent = True
        if isinstance(env, ChecksParameters):
            for key, parameters in trainer.curriculum.lesson_parameters():
                try:
                    env.check_parameters(parameters)
                except PipelineError as error:
                    raise PipelineError(f"{key}: {error}") from None

    def tick(self) -> None:
        trainer, collector, curriculum = self.trainer, self.collector, self.trainer.curriculum
        began = time.perf_counter()
        tick = None if collector.actions is None else collector.step()
        tick = tick or collector.reset(curriculum.parameters())
        if (
            not trainer.seen.issuperset(self.env.specs)
            or collector.teams.specs.keys() - trainer.behaviors
        ):
            self.add_new_behaviors()
        collector.check(tick)
        stepped = time.perf_counter()

        self.consistent = False
        learning = {name: b for name, b in trainer.behaviors.items() if not b.learner.finished}
        collector.finished = trainer.behaviors.keys() - learning
        experience = collector.observe(tick, curriculum.tag)
        changed, must_reset = trainer.receive(experience)
        if changed:
            self.env.set_parameters(curriculum.parameters())
        observed = time.perf_counter()

        for name, behavior in learning.items():
            behavior.learn()
            collector.actors[name].version = behavior.learner.version
        learnt = time.perf_counter()

        if not must_reset:
            collector.act(experience.reports)
        self.consistent = True
        trainer.seconds["Environment"] += stepped - began
        trainer.seconds["Inference"] += observed - stepped + time.perf_counter() - learnt
        trainer.seconds["Update"] += learnt - observed

    def add_new_behaviors(self, checkpoint: Checkpoint | None = None) -> None:
        """Those of the checkpoint, and those that the environment has declared by now."""
        teams = self.collector.teams
        for name, plain in checkpoint["specs"].items() if checkpoint else ():
            self.trainer.add(name, spec := spec_from_plain(plain), fresh=False)
            if isinstance(spec, TeamSpec):
                teams.add(spec)
        teams.form_declared()
        if self.env.specs:
            self.trainer.add_all(self.env.specs, teams.specs)
        for name in self.collector.actors.keys() - self.trainer.behaviors.keys():
            self.collector.remove(name)
        for name, behavior in self.trainer.behaviors.items():
            if name not in self.collector.actors:
                self.collector.add(name, behavior.recording_actor())

    def go_to(self, levels: dict[str, int]) -> None:
        """Move to these lessons, if any, and give the environment the parameters in force."""
        self.trainer.curriculum.go_to(levels)
        self.env.set_parameters(self.trainer.curriculum.parameters())

    def checkpoint(self) -> Checkpoint:
        trainer, random = self.trainer, {"cpu": torch.get_rng_state()}
        if trainer.device.type == "cuda":
            random["cuda"] = torch.cuda.get_rng_state(trainer.device)
        specs = {name: asdict(b.spec) for name, b in trainer.behaviors.items()}
        states = {"trainer": trainer.state_dict(), "collector": self.collector.state_dict()}
        return trainer.policies() | states | {"specs": specs, "random": random}

    def restore(self, checkpoint: Checkpoint, same_game: bool) -> None:
        """After `add_new_behaviors(checkpoint)`. Without `same_game`, episodes begin again."""
        trainer, collector = self.trainer, checkpoint["collector"]
        trainer.load_state_dict(checkpoint["trainer"])
        if game := collector["game"] if same_game else None:
            self.env.set_parameters(trainer.curriculum.parameters())
        self.collector.load_state_dict(collector | {"game": game})
        torch.set_rng_state(checkpoint["random"]["cpu"])
        if trainer.device.type == "cuda" and "cuda" in checkpoint["random"]:
            torch.cuda.set_rng_state(checkpoint["random"]["cuda"], trainer.device)


ROLLOUTS = {"lockstep": Lockstep}
