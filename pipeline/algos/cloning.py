"""The cloning loss, and its use beside any other learner."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from pipeline.algos.base import MinibatchMetrics
from pipeline.algos.settings import ReinforcementSettings
from pipeline.data.arrays import Array
from pipeline.data.sequences import chunks
from pipeline.data.state import Stateful
from pipeline.data.table import Table
from pipeline.demos.reading import load_demonstrations
from pipeline.nets.adam import Adam, AdamStep
from pipeline.nets.batch import Batch
from pipeline.nets.distributions import Distribution
from pipeline.nets.lstm import Sequences
from pipeline.nets.policy import CLIP, Policy
from pipeline.rewards.signal import Metrics
from pipeline.tracing.traced import Traced

#: For the clone that a replay learner starts from. It needs only to be roughly right.
_FIRST_STEPS, _FIRST_BATCH, _FIRST_RATE = 500, 128, 1e-3


def predict(policy: Policy, batch: Batch, sequences: Sequences) -> Distribution:
    """What the policy would do on these rows. Each sequence starts with a blank memory."""
    memory = torch.zeros(len(sequences.first), policy.settings.memory_size, device=policy.device)
    outputs = policy(policy.inputs(batch.obs), sequences, memory)
    # A teacher may ignore the mask. Whatever the expert did was evidently allowed.
    mask = batch.mask
    if mask is not None:
        mask = mask | policy.actions.one_hot(batch.discrete.float()).bool()
    return Distribution(policy.spec.actions, outputs, mask)


def cloning_loss(
    policy: Policy,
    distribution: Distribution,
    continuous: Tensor,
    discrete: Tensor,
    sample: bool = True,
) -> Tensor:
    """Squared error in -1..1, plus cross-entropy. A sampled action also shrinks the deviation."""
    parts = []
    if distribution.spec.continuous:
        raw = distribution.sample()[0] if sample else distribution.mean
        unit = raw / CLIP if policy.squash == "clip" else policy.squashed(raw)  # Keeps a gradient.
        parts.append((unit - policy.actions.unit(continuous)).square().mean())
    if distribution.branches:
        parts.append(-torch.cat(distribution.chosen(discrete)).mean())
    return sum(parts[1:], parts[0])


class CloningStep(Stateful):
    """One gradient step on the cloning loss."""

    saved = ("traced",)

    def __init__(self, policy: Policy, adam: Adam, metric: str) -> None:
        self._policy, self._adam, self._metric = policy, adam, metric
        self.traced = Traced(self._gradient_step, "The gradient step of cloning")

    def __call__(self, table: Table, sequences: Sequences, rate: float) -> Metrics:
        expert = Batch.of(table, sequences.rows, self._policy.device)
        sequences = self._policy.routed(sequences, table.obs, sequences.rows)
        return self.traced(expert, sequences, self._adam.next_step(rate))

    def _gradient_step(self, expert: Batch, sequences: Sequences, step: AdamStep) -> Metrics:
        distribution, taken = predict(self._policy, expert, sequences), expert.taken
        loss = cloning_loss(self._policy, distribution, *taken)
        self._adam.descend(loss, step)
        return {self._metric: loss.detach()}


def shuffled(matrix: Array, size: int, rng: np.random.Generator) -> Iterator[Sequences]:
    """One pass over the sequences in `matrix`, about `size` at a time."""
    for part in np.array_split(rng.permutation(len(matrix)), max(len(matrix) // size, 1)):
        yield Sequences.of(matrix[part])


def clone(policy: Policy, recordings: Table, rng: np.random.Generator) -> None:
    """Give a new policy the recorded players' habits, as a start for learning from rewards."""
    length, adam = policy.settings.sequence_length, Adam(policy.parameters())
    step, matrix = CloningStep(policy, adam, "loss"), chunks(recordings, length)
    for _ in range(_FIRST_STEPS):
        drawn = rng.integers(len(matrix), size=max(_FIRST_BATCH // length, 1))
        step(recordings, Sequences.of(matrix[drawn]), _FIRST_RATE)
    adam.check("the cloning loss")


class Cloning(Stateful):
    """Behavioural cloning beside RL, as in ML-Agents: its own optimiser, at a decaying rate."""

    saved = ("adam", "rng", "step")

    def __init__(self, algo: ReinforcementSettings, policy: Policy, seed: int) -> None:
        assert algo.behavioral_cloning is not None
        self.settings, self.policy = algo.behavioral_cloning, policy
        self.rate = algo.learning_rate * self.settings.strength
        self.length = algo.network.sequence_length
        self.size = max((self.settings.batch_size or algo.batch_size) // self.length, 1)
        self.expert = load_demonstrations(self.settings.demo_path, policy.spec)
        self.sequences = chunks(self.expert, self.length)
        self.adam = Adam(policy.parameters(), algo.max_grad_norm)
        self.step = CloningStep(policy, self.adam, "Losses/Pretraining Loss")
        self.rng = np.random.default_rng(seed)

    def update(self, steps: int, once: bool = False) -> Metrics:
        """`num_epoch` passes, or with `once` a single minibatch."""
        settings, metrics = self.settings, MinibatchMetrics()
        rate = self.rate * (1 - steps / settings.steps if settings.steps else 1)
        if rate <= 0:
            return {}
        count = wanted = len(self.sequences)
        if once:
            wanted = self.size
        elif settings.samples_per_update:
            wanted = max(settings.samples_per_update // self.length, 1)
        for _ in range(1 if once else settings.num_epoch):
            chosen = self.rng.choice(count, min(wanted, count), replace=False)
            for sequences in shuffled(self.sequences[chosen], self.size, self.rng):
                metrics.add(self.step(self.expert, sequences, rate))
        return metrics.means()
