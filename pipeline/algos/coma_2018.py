"""Counterfactual multi-agent policy gradients, as first published."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.algos.base import LearnerContext, MinibatchMetrics, Values, target_network
from pipeline.algos.on_policy import OnPolicy, rollout_table
from pipeline.algos.recording import GroupRecordingActor, RecordingActor
from pipeline.algos.reinforcement import build_signals
from pipeline.algos.settings import BaselineSettings, Schedule, scheduled
from pipeline.data.arrays import NONE, Array, in_chunks
from pipeline.data.credit import GroupCredit
from pipeline.data.returns import lambda_returns
from pipeline.data.sequences import chunks
from pipeline.data.specs import BehaviorSpec
from pipeline.data.step import ACTIVE
from pipeline.data.table import Table
from pipeline.nets.adam import Adam, AdamStep
from pipeline.nets.batch import Batch, read, select_rows, tensor
from pipeline.nets.critics import CounterfactualCritic
from pipeline.nets.distributions import Distribution
from pipeline.nets.layers import linear
from pipeline.nets.lstm import Sequences
from pipeline.nets.players import Actor, best_allowed
from pipeline.nets.policy import Policy
from pipeline.nets.settings import NetworkSettings
from pipeline.nets.value_scale import ValueScale
from pipeline.rewards.signal import Metrics, RewardSignal
from pipeline.settings.base import Count, Fixed, NonNegative, Share, Steerable


class COMASettings(BaselineSettings):
    scale_rewards: Fixed[bool]
    num_epoch: Count
    lambd: Share
    target_update_interval: Count
    beta: Steerable[NonNegative]
    beta_schedule: Schedule

    @property
    def scales_values(self) -> bool:
        return self.scale_rewards


def counterfactual_advantage(q: Tensor, probs: Tensor, taken: Tensor) -> Tensor:
    """Foerster et al. 2018, eq. 4: the Q of the choice taken, minus the policy's mean Q.

    `q` and `probs` are [N, choices], with the groupmates' actions held fixed. `taken` is [N, 1].
    """
    return q.gather(1, taken) - (probs * q).sum(1, keepdim=True)


@dataclass(slots=True)
class CriticInputs:
    """For all R rows of the table."""

    any_length: ClassVar[bool] = True  # For tracing: a loss reads only a minibatch's rows.

    obs: Sequence[Tensor]  # preprocessed
    actions: Tensor  # [R, choices] one-hot
    memory: Tensor  # [R, size] the policy's, before the decision
    credit: GroupCredit


class JointQCritic(CounterfactualCritic):
    """Q(s, u) for each of an agent's choices, given what its groupmates chose (fig. 1c)."""

    def __init__(self, spec: BehaviorSpec, network: NetworkSettings) -> None:
        super().__init__(spec, network.model_copy(update={"memory": None}), spec.actions.choices)
        self.head.initialize(optimistic=False)
        self.history = linear(network.memory_size, network.hidden_units) if network.memory else None

    def q_values(self, seen: CriticInputs, rows: Array) -> Tensor:
        """[rows, choices]."""
        group = self.members(seen.obs, seen.credit, rows)
        features = self.counterfactual_baseline(group, seen.actions)
        if self.history is not None:
            memory = seen.memory[tensor(rows, features.device)]
            features = functional.silu(features + self.history(memory))
        q: Tensor = self.head.layer(features)
        return q

    @torch.no_grad()
    def all_q_values(self, seen: CriticInputs) -> Tensor:
        """[R, choices]."""
        order = np.argsort(seen.credit.moment, kind="stable")  # So that a chunk holds whole groups.
        row_bytes = sum(x[0].nbytes for x in seen.obs)
        q = torch.cat([self.q_values(seen, rows) for rows in in_chunks(order, row_bytes)])
        return q[tensor(np.argsort(order), q.device)]


class COMA(OnPolicy):
    """COMA (Foerster et al. 2018): its counterfactual baseline sums over the agent's choices.

    The critic learns TD(lambda) targets from a target network, and then the policy takes one
    gradient step. Unlike in the paper, the critic attends over the living members, and sees the
    agent's LSTM state if there is one. An entropy bonus takes the place of the bounded softmax.
    """

    saved = (*OnPolicy.saved, "critic", "target", "scale", "actor_adam", "critic_adam")
    settings: COMASettings

    def __init__(
        self,
        settings: COMASettings,
        context: LearnerContext,
        policy: Policy,
        table: Table,
        signals: dict[str, RewardSignal],
        critic: JointQCritic,
    ) -> None:
        super().__init__(settings, context, policy, table, signals)
        self.critic, self.target = critic, target_network(critic)
        self.actor_adam = Adam(policy.parameters(), settings.max_grad_norm)
        self.critic_adam = Adam(critic.parameters(), settings.max_grad_norm)
        self.scale = ValueScale(1, frozen=not settings.scale_rewards).to(self.device)

    @classmethod
    def build(cls, settings: COMASettings, context: LearnerContext) -> Self:
        spec, network = context.spec, settings.network
        settings.check_actions(spec.actions, one_branch=True)
        policy = context.new_policy(network, "clip")
        critic = JointQCritic(spec, network).to(context.device)
        table = rollout_table(
            spec, settings.buffer_size, policy, critic, memory=network.memory_size
        )
        signals = build_signals(settings, context)
        return cls(settings, context, policy, table, signals, critic)

    def networks(self) -> dict[str, nn.Module]:
        return {"policy": self.policy, "critic": self.critic, "target": self.target}

    def value_networks(self) -> dict[str, nn.Module]:
        return {"critic": self.critic, "scale": self.scale}

    def recording_actor(self, actor: Actor) -> RecordingActor:
        return GroupRecordingActor(actor, self.table)

    def optimizers(self) -> dict[str, Adam]:
        return {"the critic": self.critic_adam, "the policy": self.actor_adam}

    def update(self, rows: Array, metrics: MinibatchMetrics) -> None:
        table = self.table
        batch, credit = Batch.of(table, slice(None), self.device), GroupCredit(table)
        discrete, memory = self.complete_decisions(batch)
        actions = self.critic.actions(batch.continuous, discrete)
        seen = CriticInputs(self.critic.inputs(batch.obs), actions, memory, credit)
        returns = self.td_targets(seen, discrete)

        for part in self.minibatches(rows, credit):
            index, step = tensor(part, self.device), self.critic_adam.next_step(self.learning_rate)
            prepared = replace(seen, credit=credit.prepared_for(part))
            metrics.add(self.traced(prepared, part, discrete[index], returns[index], step))
            if self.critic_adam.steps % self.settings.target_update_interval == 0:
                self.target.load_state_dict(self.critic.state_dict())
        self.traced.release()
        self.update_policy(batch, self.critic.all_q_values(seen), memory, metrics)

    def gradient_step(
        self, seen: CriticInputs, rows: Array, taken: Tensor, returns: Tensor, step: AdamStep
    ) -> Metrics:
        """Of the critic."""
        q = self.critic.q_values(seen, rows).gather(1, taken)[:, 0]
        loss = functional.mse_loss(q, returns)
        self.critic_adam.descend(loss, step)
        value = self.scale.in_game_units(q.detach()).mean()
        return {"Losses/Q Loss": loss.detach(), "Policy/Extrinsic Value": value}

    @torch.no_grad()
    def complete_decisions(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Every row's action [R, 1] and memory [R, size].

        A target needs an action at the newest and the final rows too, so the policy draws one.
        """
        table, device = self.table, self.device
        discrete, memory = table["discrete"].copy(), tensor(table["memory"].copy(), device)
        rows = np.flatnonzero((table["status"] != ACTIVE) | (table["tick"] == table["tick"].max()))

        def step(rows: Array) -> tuple[Tensor, Tensor]:
            index = tensor(rows, device)
            return self.policy.step(select_rows(batch.obs, index), memory[index])

        if self.settings.network.memory:
            previous = table["previous"][rows]
            remembers = tensor(previous[:, None] != NONE, device)
            memory[tensor(rows, device)] = step(previous.clip(0))[1] * remembers
        logits = step(rows)[0].cpu().numpy()
        scores = logits + self.rng.gumbel(size=logits.shape)
        discrete[rows] = best_allowed(scores, table["mask"][rows], table.spec.actions)
        return tensor(discrete, device), memory

    def td_targets(self, seen: CriticInputs, discrete: Tensor) -> Tensor:
        """[R] the group's standard TD(lambda) returns, from the target's Q of the joint action."""
        table, settings, credit = self.table, self.settings, seen.credit
        # A row that ends while its group lives on is no member, and another's action stands in.
        own = tensor(credit.members[credit.moment, credit.position], self.device)
        value = self.target.all_q_values(seen).gather(1, discrete[own])[:, 0].cpu().numpy()
        earned = tensor(credit.pooled(*self.rollout_rewards()), self.device)
        discount, rows = self.discounts(credit), tensor(table.transitions(), self.device)
        self.scale.observe(earned[rows], discount[rows])
        reward = self.scale.standard_reward(earned, discount)[:, 0].cpu().numpy()
        returns = lambda_returns(
            table, credit, reward, value, gamma=settings.gamma, lambd=settings.lambd
        )
        return tensor(returns, self.device)

    def minibatches(self, rows: Array, credit: GroupCredit) -> Iterator[Array]:
        """Shuffled, but with a group's moment kept together so that it is embedded once."""
        size = min(self.settings.batch_size, len(rows))
        for _ in range(self.settings.num_epoch):
            places = self.rng.permutation(len(credit.members))[credit.moment[rows]]
            shuffled = rows[places.argsort(kind="stable")]
            yield from shuffled[: len(rows) // size * size].reshape(-1, size)

    def update_policy(
        self, batch: Batch, q: Tensor, memory: Tensor, metrics: MinibatchMetrics
    ) -> None:
        """One step along the policy gradient (eq. 5). `q` is [R, choices]."""
        settings = self.settings
        sequences = Sequences.of(chunks(self.table, settings.network.sequence_length))
        index = tensor(sequences.rows, self.device)
        inputs = self.policy.inputs(select_rows(batch.obs, index))
        start = sequences.starts(memory) if settings.network.memory else None
        mask, taken = None if batch.mask is None else batch.mask[index], batch.discrete[index]
        distribution = Distribution(
            self.table.spec.actions, self.policy(inputs, sequences, start), mask
        )
        advantage = counterfactual_advantage(q[index], distribution.branches[0].exp().T, taken)
        loss = -(advantage.detach() * distribution.chosen(taken)[0]).mean()
        entropy = distribution.entropy()
        beta = scheduled(settings.beta_schedule, settings.beta, 1e-5, self.progress)
        self.actor_adam.minimise(loss - beta * entropy, self.learning_rate)
        metrics.add({"Losses/Policy Loss": loss.detach(), "Policy/Entropy": entropy.detach()})
        metrics.add({"Policy/Beta": beta})

    @torch.no_grad()
    def estimate_values(self, stream: int) -> Values:
        """An agent's value is given what its groupmates did, so it is the paper's baseline."""
        table, batch = self.table, Batch.of(self.table, slice(None), self.device)
        outputs, memory = read(table, ["outputs", "memory"], slice(None), self.device)
        actions = self.critic.actions(*batch.taken)
        seen = CriticInputs(self.critic.inputs(batch.obs), actions, memory, GroupCredit(table))
        q = self.scale.in_game_units(self.critic.all_q_values(seen))
        probs = Distribution(table.spec.actions, outputs, batch.mask).branches[0].exp().T
        advantage = counterfactual_advantage(q, probs, batch.discrete)[:, 0]
        return Values((probs * q).sum(1).numpy(), advantage.numpy())
