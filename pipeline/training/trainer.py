"""The loop's body: step the environment, observe, learn, act."""

import logging
import sys
import time
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pipeline.algos.learner import Context, Learner
from pipeline.algos.threads import choose_threads
from pipeline.data.arrays import Array
from pipeline.data.ledger import Entry, Ledger
from pipeline.data.specs import BehaviorSpec
from pipeline.data.step import Actions, Step
from pipeline.envs.protocol import Environment, Tick
from pipeline.errors import PipelineError, choices
from pipeline.nets.export import to_onnx
from pipeline.nets.players import Player
from pipeline.state import Stateful
from pipeline.training import machine
from pipeline.training.behavior import Behavior
from pipeline.training.checkpoints import Checkpoint
from pipeline.training.curriculum import Curriculum
from pipeline.training.opponents import Roster
from pipeline.training.self_play import League
from pipeline.training.settings import RunSettings
from pipeline.training.sources import load_player, warm_start
from pipeline.training.tally import Tally

log = logging.getLogger(__name__)
Reports = dict[str, tuple[Step, Entry]]


def derived_seed(seed: int, *purpose: int | str) -> int:
    words = [zlib.crc32(word.encode()) if isinstance(word, str) else word for word in purpose]
    return int(np.random.SeedSequence([seed, *words]).generate_state(1)[0] >> 1)


class Trainer(Stateful):
    """Between two calls of `tick`, a checkpoint holds all that decides what happens next."""

    saved = ("behaviors", "curriculum", "league", "tally", "ticks", "seconds")

    def __init__(self, settings: RunSettings, env: Environment) -> None:
        self.settings, self.env = settings, env
        self.device = machine.choose_device(settings.device)
        machine.keep_freed_memory()
        choose_threads(settings.threads)
        self.behaviors: dict[str, Behavior] = {}
        self.curriculum = Curriculum(settings.curriculum, derived_seed(settings.seed, "curriculum"))
        self.league = League(self.behaviors)
        self.tally = Tally()  # what belongs to no one behaviour
        self.ticks = 0
        self.seconds = dict.fromkeys(("Environment", "Inference", "Update"), 0.0)
        #: False from the first report of a tick until its actions, when the state is half made.
        self.whole = True
        self._actions: Mapping[str, Actions] | None = None  # None: the next tick is a reset
        self._seen: set[str] = set()
        if check := getattr(env, "check_parameters", None):
            for key, parameters in self.curriculum.foreseen():
                try:
                    check(parameters)
                except PipelineError as error:
                    raise PipelineError(f"{key}: {error}") from None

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
        return any(behavior.ledger.endless for behavior in self.behaviors.values())

    def _tick_progress(self) -> float:
        return self.ticks / self.settings.max_ticks if self.settings.max_ticks else 0.0

    def progress(self, behavior: str | None) -> float:
        if behavior is None:
            return self._tick_progress() or self.steps / max(self.budget, 1)
        return self.behaviors[behavior].learner.progress if behavior in self.behaviors else 0.0

    def tick(self) -> None:
        began = time.perf_counter()
        tick = self._advance()
        stepped = time.perf_counter()
        self.whole = False
        reports, players = self._observe(tick)
        reset = self._follow_curriculum()
        observed = time.perf_counter()
        for behavior in self.behaviors.values():
            behavior.learn()
        learnt = time.perf_counter()
        if not reset:
            self._actions = {
                name: self.behaviors[name].act(step, entry, players.get(name))
                for name, (step, entry) in reports.items()
                if len(step) > step.ended
            }
        self.whole = True
        self.seconds["Environment"] += stepped - began
        self.seconds["Inference"] += observed - stepped + time.perf_counter() - learnt
        self.seconds["Update"] += learnt - observed

    def _advance(self) -> Tick:
        actions, self._actions = self._actions, None  # If the step fails, its episodes are gone.
        if actions is None:
            for name in self.behaviors:
                self._abandon(name, None)
            self.env.set_parameters(self.curriculum.parameters())
            tick = self.env.reset()
        else:
            tick = self.env.step(actions)
        if not self._seen.issuperset(self.env.specs):
            self.meet_behaviors()
        for name, slots in tick.lost.items():
            self._abandon(name, slots)
        tick.steps = {name: step for name, step in tick.steps.items() if len(step)}
        if not tick.checked:
            for name, step in tick.steps.items():
                step.check(self.env.specs[name], f"Behaviour '{name}'")
        return tick

    def _abandon(self, name: str, slots: Array | None) -> None:
        self.behaviors[name].abandon(slots)
        self.league.abandon(name, slots)

    def _observe(self, tick: Tick) -> tuple[Reports, dict[str, Array]]:
        curriculum, reports = self.curriculum, {}
        for statistic in tick.statistics:
            self.tally.add(statistic.name, statistic.values, statistic.aggregation)
            curriculum.take_statistic(statistic)
        tags = {name: curriculum.tag(step, tick.behind) for name, step in tick.steps.items()}
        for name, step in tick.steps.items():
            reports[name] = step, self.behaviors[name].record(step, tags[name])
        players, games = self.league.cast(reports)
        for game in games:
            if curriculum.counts(game.arena):
                curriculum.take("elo", game.behavior, np.array([game.elo]))
                curriculum.take("win_rate", game.behavior, np.array([float(game.result == 1)]))
        for name, (step, entry) in reports.items():
            episodes = self.behaviors[name].observe(step, entry, players.get(name))
            if episodes is not None:
                curriculum.take_episodes(name, episodes)
            curriculum.begin(step, entry, tags[name])
        self.ticks += tick.ticks  # Only now, so that learners see the budget's last tick.
        return reports, players

    def _follow_curriculum(self) -> bool:
        """Returns whether the environment must be reset."""
        curriculum, stage = self.curriculum, self.curriculum.stage
        changed, reset = curriculum.move(self.progress)
        if changed:
            self.env.set_parameters(curriculum.parameters())
        if curriculum.stage != stage:
            log.info("Step %s: %s.", f"{self.steps:,}", "; ".join(self.lessons()))
        return reset

    def lessons(self) -> list[str]:
        return [course.describe(self.progress) for course in self.curriculum.courses.values()]

    def meet_behaviors(self, checkpoint: Checkpoint | None = None) -> None:
        """Make a learner for each behaviour that is known by now, and check the names used."""
        settings, specs = self.settings, self.env.specs
        for name, described in checkpoint["policies"].items() if checkpoint else ():
            self._add(name, BehaviorSpec.from_plain(described["spec"]), fresh=False)
        if not specs:
            return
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
            if name not in self._seen:
                log.info("%s (%s): %s", name, settings.algo_for(name).name, spec)
            if name not in self.behaviors:
                self._add(name, spec, fresh=True)
            elif difference := self.behaviors[name].spec.difference(spec):
                raise PipelineError(
                    f"'{name}' has changed since its checkpoint ({difference}). Use init_from to "
                    "keep the weights that still fit."
                )
            self._seen.add(name)
        self.curriculum.check(specs, any(b.roster for b in self.behaviors.values()))

    def _add(self, name: str, spec: BehaviorSpec, fresh: bool) -> None:
        settings, algo = self.settings, self.settings.algo_for(name)
        seed = derived_seed(settings.seed, "behavior", name)

        def load(source: str, deterministic: bool = False) -> Player:
            own_seed = derived_seed(seed, "player")
            return load_player(source, name, spec, settings.output_dir, own_seed, deterministic)

        torch.manual_seed(seed)
        max_steps = algo.max_steps or (sys.maxsize if settings.max_ticks else settings.max_steps)
        context = Context(
            spec,
            seed,
            self.device,
            max_steps,
            settings.demos,
            lambda s: load(s, True),
            self._tick_progress,
        )
        learner: Learner = algo.build(context)
        if fresh and (source := algo.init_from or settings.init_from):
            warm_start(learner.networks(), name, source, settings.output_dir)
        to_onnx(learner.policy)  # Better to fail now than after a night of training.

        period, evaluation = algo.summary_freq or settings.summary_freq, settings.evaluation
        behavior = Behavior(
            name,
            learner,
            Ledger(settings.env.endless_groups if settings.env else None),
            period,
            max(evaluation.final_episodes, evaluation.episodes),
        )
        if self_play := getattr(algo, "self_play", None):
            behavior.roster = Roster(self_play, learner.policy, load, derived_seed(seed, "roster"))
        self.behaviors[name] = behavior
        learners = [each.learner for each in self.behaviors.values()]
        weights = max(sum(p.numel() for p in each.policy.parameters()) for each in learners)
        choose_threads(settings.threads, weights, all(each.has_jobs for each in learners))

    def policies(self) -> Checkpoint:
        """A checkpoint that can be played, but not resumed."""
        described = {name: b.learner.policy.described() for name, b in self.behaviors.items()}
        return {"steps": self.steps, "policies": described, "endless_groups": self.endless_groups}

    def checkpoint(self) -> Checkpoint:
        env: Any = self.env
        game = None
        if self._actions is not None and hasattr(env, "state_dict"):
            actions = {name: [a.continuous, a.discrete] for name, a in self._actions.items()}
            game = {"env": env.state_dict(), "actions": actions}
        random = {"cpu": torch.get_rng_state()}
        if self.device.type == "cuda":
            random["cuda"] = torch.cuda.get_rng_state(self.device)
        return self.policies() | {"trainer": self.state_dict(), "game": game, "random": random}

    def restore(self, checkpoint: Checkpoint, same_game: bool) -> None:
        """Without `same_game`, or where the game's state was not saved, episodes begin again.

        `meet_behaviors` must have seen the checkpoint first.
        """
        self.load_state_dict(checkpoint["trainer"])
        env: Any = self.env
        if same_game and (game := checkpoint["game"]):
            env.set_parameters(self.curriculum.parameters())
            env.load_state_dict(game["env"])
            self._actions = {name: Actions(*parts) for name, parts in game["actions"].items()}
        torch.set_rng_state(checkpoint["random"]["cpu"])
        if self.device.type == "cuda" and "cuda" in checkpoint["random"]:
            torch.cuda.set_rng_state(checkpoint["random"]["cuda"], self.device)
