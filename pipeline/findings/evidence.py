"""What is gathered of one behaviour for the rules. It starts afresh when a run resumes."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.algos.base import Learner
from pipeline.algos.settings import AlgoSettings
from pipeline.data.arrays import NONE, Array
from pipeline.data.episodes import Episodes, StepInfo
from pipeline.data.outliers import Outliers
from pipeline.data.specs import BehaviorSpec, Sensor
from pipeline.data.step import Step
from pipeline.data.teams import TeamSpec, rows_by_member

_SAMPLE_EVERY = 61  # ticks; a prime, so that it does not keep to one moment of every episode
_EPISODES_IN_A_BLOCK, _BLOCKS_IN_A_RUN = 50, 100


@dataclass
class SensorRange:
    sensor: Sensor
    first: Array | None = None
    varied: bool = False
    low: float = np.inf
    high: float = -np.inf


class ScoreBlock(NamedTuple):
    """The scores of some consecutive episodes."""

    step: int
    mean: float
    error: float  # the standard error of the mean
    std: float  # of one episode's

    def exceeds(self, other: "ScoreBlock", errors: float) -> bool:
        return bool(self.mean - other.mean > errors * np.hypot(self.error, other.error))


class Evidence:
    """A check that every tick must make is dropped once it is settled. The rest take samples."""

    def __init__(
        self, spec: BehaviorSpec, learner: Learner, algo: AlgoSettings, outliers: Outliers
    ) -> None:
        self.spec, self.learner, self.algo, self.outliers = spec, learner, algo, outliers
        self.fresh = True  # False if the policy had been trained before
        self.has_lessons = self.has_rivals = self.credits_groups = False
        self.steps = self.ticks = self.episodes = self.lives = self.oldest = 0
        self.sensors = [SensorRange(sensor) for sensor in spec.sensors]
        self._unvaried = True
        self.rewarded = self.reshaped = False  # The second says that wrappers change the reward.
        self.shortest, self.longest = np.inf, 0  # of single episodes
        self.worst, self.best = np.inf, -np.inf  # of single episodes
        self.paid_groups = self.paid_without_a_member = 0
        self.blocks: list[ScoreBlock] = []  # since the lesson last changed
        self.metric: str | None = None  # the game's statistic that the user scores it by
        #: Those of `blocks` in which the game reported that, each with its values then.
        self.metric_blocks: list[tuple[ScoreBlock, ScoreBlock]] = []
        self.best_metric = -np.inf  # of its single values
        self._metric_sums = np.zeros(3)  # since the latest block: the count, the sum, the squares
        self._scores: list[Array] = []
        self._counted = self._phase = 0
        self.actions: deque[Array] = deque(maxlen=64)  # samples [N, continuous], in -1..1
        self.updates: deque[dict[str, float]] = deque(maxlen=10)  # the latest ones' metrics
        self._noted = 0

    @property
    def budget(self) -> float:
        """In steps. Under `max_ticks` it is an estimate."""
        return max(self.learner.steps, 1) / max(self.learner.progress, 1e-9)

    @property
    def patience(self) -> float:
        """The steps that a run is given to show something: 15% of it, within reason."""
        return min(max(0.15 * self.budget, 5_000), 1_000_000)

    @property
    def stalled(self) -> bool:
        """Whether a new policy has had its time, and still scores no better than at first."""
        blocks = self.blocks
        judged = self.fresh and not (self.has_rivals or self._phase) and len(blocks) > 3
        gained = any(block.exceeds(blocks[0], 2) for block in blocks[-3:])
        only_speed_counts = self.best == self.worst != 0 and self.longest > self.shortest
        return judged and self.steps >= self.patience and not (gained or only_speed_counts)

    def recent(self, metric: str, count: int) -> list[float]:
        """Its values in the latest `count` updates, or none if there have been fewer."""
        values = [each[metric] for each in self.updates if metric in each][-count:]
        return values if len(values) == count else []

    def see(self, step: Step, info: StepInfo, rows: slice | None) -> None:
        self.steps, self.lives = self.steps + len(step) - step.ended, self.lives + step.ended
        if not self.rewarded:
            self.rewarded = bool(step.reward.any() or step.group_reward.any())
        if step.shaped is not None and not self.reshaped:
            self.reshaped = not np.array_equal(step.shaped.T, (step.reward, step.group_reward))
        if self._unvaried:
            for seen, values in self._by_sensor(step.obs):
                seen.first = values[0].copy() if seen.first is None else seen.first
                seen.varied = seen.varied or bool((values != seen.first).any())
            self._unvaried = not all(seen.varied for seen in self.sensors)
        self.ticks += 1
        if self.ticks % _SAMPLE_EVERY == 0:
            self._sample(step, info, rows)

    def score(self, episodes: Episodes, step: Step, info: StepInfo, phase: int) -> None:
        """Episodes that have just ended. Only those that began in this `phase` are compared."""
        self.episodes += len(episodes)
        if self.longest <= self.shortest:
            self.shortest = min(self.shortest, episodes.length.min(initial=2**31))
            self.longest = max(self.longest, episodes.length.max(initial=0))
        if not self.credits_groups and step.group_reward.any():
            paid = episodes.last[step.group_reward[episodes.last] != 0]
            present = (info.episode[: step.ended, None] == info.episode[paid]).sum(0)
            self.paid_groups += len(paid)
            members = episodes.members[step.group_reward[episodes.last] != 0]
            self.paid_without_a_member += int(np.count_nonzero(members > present))
        if phase != self._phase:
            self.blocks, self._scores, self._counted, self._phase = [], [], 0, phase
            self.metric_blocks, self._metric_sums = [], np.zeros(3)
        self._scores.append(episodes.score[episodes.tag == phase] if phase else episodes.score)
        self._counted += len(self._scores[-1])

    def note_metric(self, values: Array) -> None:
        values = values[np.isfinite(values)].astype(np.float64)
        self.best_metric = values.max(initial=self.best_metric)
        self._metric_sums += np.array([len(values), values.sum(), values @ values])

    def summarise(self) -> None:
        """Bring the figures of the scores up to date."""
        if not self._counted:
            return
        self._scores = [scores := np.concatenate(self._scores)]
        self.worst, self.best = min(self.worst, scores.min()), max(self.best, scores.max())
        since = self.steps - (self.blocks[-1].step if self.blocks else 0)
        is_long_enough = since * _BLOCKS_IN_A_RUN >= min(self.budget, 1e7)
        if len(scores) >= _EPISODES_IN_A_BLOCK and is_long_enough:
            std = scores.std()
            self.blocks.append(ScoreBlock(self.steps, scores.mean(), std / len(scores) ** 0.5, std))
            count, total, squares = self._metric_sums
            if count:  # Values from one episode are not independent, so at most those count.
                variance = max(squares / count - (total / count) ** 2, 0)
                error = (variance / min(count, len(scores))) ** 0.5
                metric = ScoreBlock(self.steps, total / count, error, variance**0.5)
                self.metric_blocks.append((self.blocks[-1], metric))
            self._scores, self._counted, self._metric_sums = [], 0, np.zeros(3)

    def note_update(self, metrics: dict[str, float]) -> None:
        """An off-policy learner updates on every tick, so of its updates only some are kept."""
        if "Policy/KL" in metrics or self.steps - self._noted >= 512:
            self.updates.append(metrics)
            self._noted = self.steps

    def _sample(self, step: Step, info: StepInfo, rows: slice | None) -> None:
        self.oldest = max(self.oldest, int(info.age.max()))
        for seen, values in self._by_sensor(step.obs):
            if seen.sensor.dtype == "float32" and values.size:
                seen.low, seen.high = min(seen.low, values.min()), max(seen.high, values.max())
        table, actions = self.learner.table, self.spec.actions
        if actions.continuous and rows is not None:
            before = table["previous"][rows][:64]
            taken = table["continuous"][before[before != NONE]]
            self.actions.append((taken - actions.middle) / np.maximum(actions.reach, 1e-9))

    def _by_sensor(self, obs: Sequence[Array]) -> Iterator[tuple[SensorRange, Array]]:
        """In a team, each member's own rows of its own sensors, without the padding."""
        if not isinstance(self.spec, TeamSpec):
            yield from zip(self.sensors, obs, strict=True)
            return
        self.sensors[0].varied = True  # It only says which member an agent is.
        for member, rows in rows_by_member(obs):
            yield from ((self.sensors[i], obs[i][rows]) for i in self.spec.places[member])
