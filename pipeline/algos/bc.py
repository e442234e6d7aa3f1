"""Behavioural cloning: offline from demonstrations, or online from a teacher."""

import copy
import math

import numpy as np
import torch

from pipeline.algos.cloning import cloning_loss, imitate, shuffled
from pipeline.algos.learner import Averages, Context, Learner, check_fits_in_memory
from pipeline.algos.settings import AlgoSettings
from pipeline.data.arrays import NONE, Array
from pipeline.data.ledger import Entry
from pipeline.data.sequences import chunks
from pipeline.data.step import Actions, Step
from pipeline.data.table import Table
from pipeline.demos.reading import load_demonstrations
from pipeline.nets.adam import Adam
from pipeline.nets.memory import Runs
from pipeline.settings import Count, Share


class BCSettings(AlgoSettings):
    held_out: Share
    patience: Count
    teacher: str | None
    buffer_size: Count
    steps_per_round: Count
    batches_per_round: Count

    @property
    def takes_demos(self) -> bool:
        return self.teacher is None


def make(settings: BCSettings, context: Context) -> Learner:
    return Online(settings, context) if settings.teacher else Offline(settings, context)


class _Student(Learner):
    saved = (*Learner.saved, "adam")

    def __init__(self, settings: BCSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.settings = settings
        self.adam = Adam(self.policy.parameters(), settings.max_grad_norm)
        self.size = settings.batch_size // settings.network.sequence_length

    def study(self, table: Table, matrix: Array) -> dict[str, float]:
        """One pass over these runs."""
        averages, rate = Averages(), self.learning_rate
        for runs in shuffled(matrix, self.size, self.rng):
            loss = cloning_loss(self.policy, *imitate(self.policy, table, runs))
            self.adam.minimise(loss, rate)
            averages.add({"Losses/Cloning Loss": loss.detach()})
        self.adam.check("the cloning loss")
        return averages.read() | {"Policy/Learning Rate": rate}


class Offline(_Student):
    """A step is one demonstrated decision learnt from. It ends on the best held-out weights."""

    saved = (*_Student.saved, "best", "best_scores", "stale")

    def __init__(self, settings: BCSettings, context: Context) -> None:
        super().__init__(settings, context)
        assert context.demos is not None
        self.table = Table(context.spec)
        self.demos = load_demonstrations(context.demos, context.spec)
        matrix = chunks(self.demos, settings.network.sequence_length)
        held = self._held_out(self.demos["episode"][matrix[:, 0]])
        self.lessons, self.exam = matrix[~held], matrix[held]
        self.policy.inputs.learn(self.demos.obs, self.lessons[self.lessons != NONE])
        self.best = copy.deepcopy(self.policy)
        self.best_scores: dict[str, float] = {}
        self.stale = 0

    def _held_out(self, episode: Array) -> Array:
        """Whole episodes, since neighbouring rows are near copies. Of a single one, its end."""
        share, episodes = self.settings.held_out, np.unique(episode)
        if len(episodes) == 1:
            return np.arange(len(episode)) >= max(1, math.ceil((1 - share) * len(episode)))
        count = min(math.ceil(share * len(episodes)), len(episodes) - 1)
        return np.isin(episode, self.rng.choice(episodes, count, replace=False))

    @property
    def finished(self) -> bool:
        return super().finished or self.stale >= self.settings.patience

    def learn(self) -> dict[str, float]:
        metrics = self.study(self.demos, self.lessons)
        self.steps += int(np.count_nonzero(self.lessons != NONE))
        if not len(self.exam):
            return metrics
        scores, self.stale = self.examine(), self.stale + 1
        if scores["Cloning/Held-out Loss"] < self.best_scores.get(
            "Cloning/Held-out Loss", math.inf
        ):
            self.best.load_state_dict(self.policy.state_dict())
            self.best_scores, self.stale = scores, 0
        if self.finished:
            self.policy.load_state_dict(self.best.state_dict())
        return metrics | scores

    def results(self) -> dict[str, float]:
        return self.best_scores

    @torch.no_grad()
    def examine(self) -> dict[str, float]:
        loss = right = 0.0
        rows = self.exam[self.exam != NONE]
        for start in range(0, len(self.exam), self.size):
            runs = Runs.of(self.exam[start : start + self.size])
            choice, expert = imitate(self.policy, self.demos, runs)
            loss += float(cloning_loss(self.policy, choice, expert, sample=False)) * len(runs.rows)
            for index, branch in enumerate(choice.branches):
                right += float((branch.argmax(0) == expert.discrete[:, index]).sum())
        scores = {"Cloning/Held-out Loss": loss / len(rows)}
        if self.demos.spec.actions.branches:
            chosen, taught = self.demos["discrete"][rows], self.lessons[self.lessons != NONE]
            usual = [np.bincount(branch).argmax() for branch in self.demos["discrete"][taught].T]
            scores["Cloning/Held-out Accuracy"] = right / chosen.size
            scores["Cloning/Majority Accuracy"] = float((chosen == usual).mean())
        return scores


class Online(_Student):
    """DAgger (Ross et al. 2011). The teacher plays the odd arenas, and labels all of them."""

    saved = (*_Student.saved, "teacher", "collected")

    def __init__(self, settings: BCSettings, context: Context) -> None:
        super().__init__(settings, context)
        assert settings.teacher is not None
        self.teacher = context.load_player(settings.teacher)
        check_fits_in_memory(context.spec, settings.buffer_size)
        self.table = Table(context.spec, settings.buffer_size)
        self.collected = 0

    def demonstrated(self, arena: Array) -> Array:
        return np.asarray(arena % 2 == 1)

    def observe(self, step: Step, entry: Entry) -> int:
        completed = super().observe(step, entry)
        self.collected += completed
        return completed

    def act(self, step: Step, age: Array) -> Actions:
        actions, advice = self.actor.act(step, age), self.teacher.act(step, age)
        self.table.decide(step.slot, advice)
        shown = self.demonstrated(step.arena)
        actions[shown] = advice[shown]
        return actions

    def learn(self) -> dict[str, float]:
        if self.collected < self.settings.steps_per_round:
            return {}
        self.policy.inputs.learn(self.table.obs, self.table.latest(self.collected))
        self.collected = 0
        matrix = chunks(self.table, self.settings.network.sequence_length)
        drawn = self.rng.integers(len(matrix), size=self.size * self.settings.batches_per_round)
        return self.study(self.table, matrix[drawn])
