"""Behavioural cloning: offline from demonstrations, or online from a teacher."""

import copy
import logging
import math

import numpy as np
import torch

from pipeline.algos.base import Learner, LearnerContext, MinibatchMetrics, check_fits_in_memory
from pipeline.algos.cloning import CloningStep, cloning_loss, predict, shuffled
from pipeline.algos.recording import DecisionRecord, RecordingActor
from pipeline.algos.settings import AlgoSettings
from pipeline.data.arrays import NONE, Array
from pipeline.data.sequences import chunks
from pipeline.data.step import Actions, Step
from pipeline.data.table import Table
from pipeline.demos.reading import figures_of
from pipeline.errors import PipelineError
from pipeline.nets.adam import Adam
from pipeline.nets.batch import Batch
from pipeline.nets.lstm import Sequences
from pipeline.nets.players import Actor, Player
from pipeline.nets.policy import Policy
from pipeline.settings.base import Count, Fixed, Share

log = logging.getLogger(__name__)

_HELD_OUT_LOSS = "Cloning/Held-out Loss"
#: How often the likeliest actions make a choice, over how often the players did, for the worst one.
_LEAST_KEPT = "Cloning/Least Kept Choice"
_ENOUGH_PRESSES = 10


class BCSettings(AlgoSettings):
    off_policy = True

    held_out: Share
    patience: Count
    teacher: Fixed[str | None]
    buffer_size: Count
    steps_per_round: Count
    batches_per_round: Count

    @property
    def takes_demos(self) -> bool:
        return self.teacher is None

    @property
    def is_offline(self) -> bool:
        return self.teacher is None


def make(settings: BCSettings, context: LearnerContext) -> Learner:
    if settings.teacher is None:
        return OfflineCloning.build(settings, context)
    policy = Policy(context.spec, settings.network, "clip").to(context.device)
    check_fits_in_memory(context.spec, settings.buffer_size)
    return DAgger(settings, context, policy, Table(context.spec, settings.buffer_size))


class _CloningLearner(Learner):
    saved = (*Learner.saved, "adam", "cloning_step")

    def __init__(
        self, settings: BCSettings, context: LearnerContext, policy: Policy, table: Table
    ) -> None:
        super().__init__(settings, context, policy, table)
        self.settings = settings
        self.adam = Adam(self.policy.parameters(), settings.max_grad_norm)
        self.cloning_step = CloningStep(policy, self.adam, "Losses/Cloning Loss")
        self.size = settings.batch_size // settings.network.sequence_length

    def fit(self, table: Table, matrix: Array) -> dict[str, float]:
        """One pass over these sequences."""
        metrics, rate = MinibatchMetrics(), self.learning_rate
        for sequences in shuffled(matrix, self.size, self.rng):
            metrics.add(self.cloning_step(table, sequences, rate))
        self.adam.check("the cloning loss")
        return metrics.read() | {"Policy/Learning Rate": rate}


class OfflineCloning(_CloningLearner):
    """Behavioural cloning (Pomerleau 1991), with early stopping on held-out episodes.

    A step is one demonstrated decision learnt from. It ends on the best held-out weights.
    """

    saved = (*_CloningLearner.saved, "best", "best_scores", "epochs_since_best")

    def __init__(
        self, settings: BCSettings, context: LearnerContext, policy: Policy, table: Table
    ) -> None:
        super().__init__(settings, context, policy, table)
        if (demos := context.recordings()) is None:
            raise PipelineError("demos: they are all of the game's other behaviours.")
        self.demos, self.recorded = demos, figures_of(demos)
        matrix = chunks(self.demos, settings.network.sequence_length)
        held = self._held_out(self.demos["episode"][matrix[:, 0]])
        self.training, self.validation = matrix[~held], matrix[held]
        self.policy.inputs.update(self.demos.obs, self.training[self.training != NONE])
        self.best = copy.deepcopy(self.policy)
        self.best_scores: dict[str, float] = {}
        self.epochs_since_best = 0

    def _held_out(self, episode: Array) -> Array:
        """Whole episodes, since neighbouring rows are near copies. Of a single one, its end."""
        share, episodes = self.settings.held_out, np.unique(episode)
        if len(episodes) == 1:
            return np.arange(len(episode)) >= max(1, math.ceil((1 - share) * len(episode)))
        count = min(math.ceil(share * len(episodes)), len(episodes) - 1)
        return np.isin(episode, self.rng.choice(episodes, count, replace=False))

    @property
    def finished(self) -> bool:
        return super().finished or self.epochs_since_best >= self.settings.patience

    def learn(self) -> dict[str, float]:
        metrics = self.fit(self.demos, self.training)
        self.steps += int(np.count_nonzero(self.training != NONE))
        if not len(self.validation):
            return metrics
        scores, self.epochs_since_best = self.validate(), self.epochs_since_best + 1
        if scores[_HELD_OUT_LOSS] < self.best_scores.get(_HELD_OUT_LOSS, math.inf):
            self.best.load_state_dict(self.policy.state_dict())
            self.best_scores, self.epochs_since_best = scores, 0
        if self.finished:
            self.policy.load_state_dict(self.best.state_dict())
            self._warn_about_lost_choices()
        return metrics | scores

    def results(self) -> dict[str, float]:
        return self.best_scores

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        total, likeliest = 0.0, []
        rows = self.validation[self.validation != NONE]
        for start in range(0, len(self.validation), self.size):
            sequences = Sequences.of(self.validation[start : start + self.size])
            expert = Batch.of(self.demos, sequences.rows, self.device)
            distribution = predict(self.policy, expert, sequences)
            mean = cloning_loss(self.policy, distribution, *expert.taken, sample=False)
            total += float(mean) * len(sequences.rows)
            likeliest.append([branch.argmax(0).cpu().numpy() for branch in distribution.branches])
        scores = {_HELD_OUT_LOSS: total / len(rows)}
        if self.demos.spec.actions.branches:
            scores |= self._accuracies(self.demos["discrete"][rows], np.hstack(likeliest).T)
        return scores

    def _accuracies(self, chosen: Array, likeliest: Array) -> dict[str, float]:
        """Both are [held-out rows, branches]."""
        trained_on = self.demos["discrete"][self.training[self.training != NONE]]
        majority = [np.bincount(branch).argmax() for branch in trained_on.T]
        scores = {
            "Cloning/Held-out Accuracy": float((chosen == likeliest).mean()),
            "Cloning/Majority Accuracy": float((chosen == majority).mean()),
        }
        kept = [
            np.count_nonzero(likeliest[:, branch] == choice) / count
            for branch, choices in enumerate(chosen.T)
            for choice, count in enumerate(np.bincount(choices))
            if count >= _ENOUGH_PRESSES
        ]
        return scores | ({_LEAST_KEPT: min(kept)} if kept else {})

    def _warn_about_lost_choices(self) -> None:
        if (kept := self.best_scores.get(_LEAST_KEPT, 1.0)) < 0.5:
            log.warning(
                "With its likeliest actions, the clone presses its most neglected button %.0f%% as "
                "often as its players did. Sampled actions keep a rare button, so leave "
                "Deterministic Inference off in Unity. If the clone then twitches, export it with "
                "stage=export steady_steering=true.",
                100 * kept,
            )


class TeacherActor(RecordingActor):
    """The teacher plays the odd arenas, and labels all of them."""

    saved = (*RecordingActor.saved, "teacher")

    def __init__(self, actor: Actor, table: Table, teacher: Player) -> None:
        super().__init__(actor, table)
        self.teacher = teacher

    def demonstrated(self, arena: Array) -> Array:
        return np.asarray(arena % 2 == 1)

    def act(self, step: Step, age: Array) -> tuple[Actions, DecisionRecord]:
        actions, labels = self.actor.act(step, age), self.teacher.act(step, age)
        demonstrated = self.demonstrated(step.arena)
        actions[demonstrated] = labels[demonstrated]
        return actions, DecisionRecord(step.slot, labels, self.version)


class DAgger(_CloningLearner):
    """DAgger (Ross et al. 2011). Unlike in the paper, the teacher's share of play stays at half."""

    saved = (*_CloningLearner.saved, "collected")

    def __init__(
        self, settings: BCSettings, context: LearnerContext, policy: Policy, table: Table
    ) -> None:
        super().__init__(settings, context, policy, table)
        self._load_player, self.collected = context.load_player, 0

    def recording_actor(self, actor: Actor) -> RecordingActor:
        assert self.settings.teacher is not None
        return TeacherActor(actor, self.table, self._load_player(self.settings.teacher))

    def receive(self, rows: slice) -> int:
        completed = super().receive(rows)
        self.collected += completed
        return completed

    def learn(self) -> dict[str, float]:
        if self.collected < self.settings.steps_per_round:
            return {}
        self.policy.inputs.update(self.table.obs, self.table.latest(self.collected))
        self.collected = 0
        matrix = chunks(self.table, self.settings.network.sequence_length)
        drawn = self.rng.integers(len(matrix), size=self.size * self.settings.batches_per_round)
        return self.fit(self.table, matrix[drawn])
