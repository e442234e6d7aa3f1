"""The on-policy learner. `ppo`, `mappo` and `coma` differ only in their critic."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from pydantic import field_validator, model_validator
from torch import Tensor, nn

from pipeline.algos.advantages import AdvantageEstimator, Estimates, standardised
from pipeline.algos.base import LearnerContext, MinibatchMetrics, Values
from pipeline.algos.on_policy import OnPolicy, rollout_table
from pipeline.algos.ppo_loss import PPOLoss, RolloutBatch
from pipeline.algos.recording import GroupRecordingActor, RecordingActor
from pipeline.algos.reinforcement import build_signals
from pipeline.algos.settings import Schedule, SmoothingSettings, TeamSettings, scheduled
from pipeline.algos.smoothing import Stretches
from pipeline.data.arrays import NONE, Array
from pipeline.data.credit import Credit, GroupCredit
from pipeline.data.returns import lambda_returns
from pipeline.data.sequences import chunks
from pipeline.data.table import Table
from pipeline.errors import PipelineError
from pipeline.nets.adam import Adam, AdamStep
from pipeline.nets.batch import Batch, tensor
from pipeline.nets.critics import AgentCritic, CounterfactualCritic, Critic, GroupCritic
from pipeline.nets.distributions import Distribution
from pipeline.nets.lstm import Sequences
from pipeline.nets.players import Actor
from pipeline.nets.policy import Policy
from pipeline.nets.teams import policies_of
from pipeline.rewards.signal import Metrics, RewardSignal
from pipeline.settings.base import (
    Count,
    Fixed,
    Initial,
    NonNegative,
    Positive,
    Share,
    Steerable,
    invalid,
)
from pipeline.settings.components import built_in_or_subclass, check_keywords, subclass_of
from pipeline.settings.names import locate
from pipeline.settings.nested import Block

CRITICS = {"agent": AgentCritic, "group": GroupCritic, "counterfactual": CounterfactualCritic}


class PPOSettings(TeamSettings, SmoothingSettings):
    critic: Fixed[str]
    shared_critic: Fixed[bool]
    critic_kwargs: Fixed[Block | None]
    loss: str | None
    loss_kwargs: Block | None
    advantage: str | None
    advantage_kwargs: Block | None
    joint_ratio: bool
    num_epoch: Count
    lambd: Share
    time_horizon: Count | None
    epsilon: Positive
    epsilon_schedule: Schedule
    beta: Steerable[NonNegative]
    beta_schedule: Schedule
    normalize_values: bool
    optimistic_critic: Initial[bool]
    initial_std: Initial[Positive | None]

    @property
    def scales_values(self) -> bool:
        return self.normalize_values

    @property
    def single_behavior_keys(self) -> set[str]:
        keys = super().single_behavior_keys
        return keys | {"shared_critic"} if self.shared_critic else keys

    @property
    def critic_class(self) -> Any:
        return CRITICS.get(self.critic) or locate(self.critic)

    @property
    def loss_class(self) -> Any:
        return locate(self.loss) if self.loss else PPOLoss

    @property
    def advantage_class(self) -> Any:
        return locate(self.advantage) if self.advantage else AdvantageEstimator

    @field_validator("critic")
    @classmethod
    def _a_critic(cls, name: str) -> str:
        return built_in_or_subclass(CRITICS, Critic, name)

    @field_validator("loss")
    @classmethod
    def _a_loss(cls, name: str | None) -> str | None:
        return name and subclass_of(PPOLoss, name)

    @field_validator("advantage")
    @classmethod
    def _an_estimator(cls, name: str | None) -> str | None:
        return name and subclass_of(AdvantageEstimator, name)

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.shared_critic and self.critic != "agent":
            raise invalid("shared_critic", "only ppo's critic can share the policy's body.")
        check_keywords("critic_kwargs", self.critic_class, 3, self.critic_kwargs)
        check_keywords("loss_kwargs", self.loss_class, 2, self.loss_kwargs)
        check_keywords("advantage_kwargs", self.advantage_class, 0, self.advantage_kwargs)
        return self


class PPO(OnPolicy):
    """Proximal policy optimisation (Schulman et al. 2017), with any `Critic`.

    With an `AgentCritic` it is PPO, or for several agents independent PPO (IPPO). With a
    `GroupCritic` it is MAPPO (Yu et al. 2022), and with a `CounterfactualCritic` it is MA-POCA
    (Cohen et al. 2021). Unlike in those papers, a rollout is the next `buffer_size` transitions
    of whichever agents report, and each reward signal has its own value and discount.
    """

    saved = (*OnPolicy.saved, "critic", "loss", "loss_parameters", "adam")
    settings: PPOSettings

    def __init__(
        self,
        settings: PPOSettings,
        context: LearnerContext,
        policy: Policy,
        table: Table,
        signals: dict[str, RewardSignal],
        critic: Critic,
    ) -> None:
        super().__init__(settings, context, policy, table, signals)
        self.critic = critic
        self.loss: PPOLoss = settings.loss_class(policy, critic, **settings.loss_kwargs or {})
        self.loss.joint_ratio |= settings.joint_ratio  # A subclass may have set it.
        self.loss_parameters = nn.ParameterList(self.loss.trained_parameters()).to(self.device)
        trained = [*policy.parameters(), *critic.parameters(), *self.loss_parameters]
        self.adam = Adam(trained, settings.max_grad_norm)
        self.estimator: AdvantageEstimator = settings.advantage_class(
            **settings.advantage_kwargs or {}
        )

    @classmethod
    def build(cls, settings: PPOSettings, context: LearnerContext) -> Self:
        spec, network = context.spec, settings.network
        policy = context.new_policy(network, "clip")
        if settings.initial_std:
            for each in policies_of("", policy).values():
                each.start_with_std(settings.initial_std)
        signals = build_signals(settings, context)
        if settings.shared_critic and len(spec.sensors) > len(policy.spec.sensors):
            raise PipelineError("shared_critic: a critic-only sensor needs a critic of its own.")
        arguments: list[Any] = [spec, network, len(signals)]
        if settings.shared_critic:
            arguments.append(policy)
        critic = settings.critic_class(*arguments, **settings.critic_kwargs or {})
        critic.to(context.device).head.initialize(settings.optimistic_critic)
        columns = {
            "raw": spec.actions.continuous,
            "outputs": 2 * spec.actions.continuous + spec.actions.choices,
            "memory": network.memory_size,
            "critic_memory": network.memory_size * critic.outputs,
        }
        table = rollout_table(spec, settings.buffer_size, policy, critic, **columns)
        return cls(settings, context, policy, table, signals, critic)

    def networks(self) -> dict[str, nn.Module]:
        return {"policy": self.policy, "critic": self.critic}

    def value_networks(self) -> dict[str, nn.Module]:
        return {"critic": self.critic}

    def recording_actor(self, actor: Actor) -> RecordingActor:
        grouped = issubclass(self.critic.credit, GroupCredit)
        return (GroupRecordingActor if grouped else RecordingActor)(actor, self.table)

    def optimizers(self) -> dict[str, Adam]:
        return {"the policy or its critic": self.adam}

    def gradient_steps_in(self, steps: int) -> int:
        size = self.settings.buffer_size
        return steps // size * self.settings.num_epoch * (size // self.settings.batch_size)

    def update(self, rows: Array, metrics: MinibatchMetrics) -> None:
        settings, rate = self.settings, self.learning_rate
        epsilon = scheduled(settings.epsilon_schedule, settings.epsilon, 0.1, self.progress)
        beta = scheduled(settings.beta_schedule, settings.beta, 1e-5, self.progress)
        metrics.add({"Policy/Epsilon": epsilon, "Policy/Beta": beta})
        metrics.add({"Policy/Lag": self.version - self.table["version"][rows].mean()})

        batch = self.compute_advantages(metrics)
        for minibatch in self.minibatches(batch.credit):
            prepared = replace(batch, credit=batch.credit.prepared_for(minibatch.rows))
            step, stretches = self.adam.next_step(rate), self.stretches(rows)
            metrics.add(self.traced(prepared, minibatch, epsilon, beta, step, stretches))
            metrics.add(self.update_signals(minibatch.rows))
        self.traced.release()

    def gradient_step(
        self,
        batch: RolloutBatch,
        minibatch: Sequences,
        epsilon: float,
        beta: float,
        step: AdamStep,
        stretches: Stretches | None,
    ) -> Metrics:
        policy_loss, metrics = self.loss.policy_loss(batch, minibatch, epsilon, beta)
        value_loss, more = self.loss.value_loss(batch, minibatch)
        loss, of_smoothing = self.smoothed(policy_loss + value_loss, stretches)
        self.adam.descend(loss, step)
        return metrics | more | of_smoothing

    @torch.no_grad()
    def compute_advantages(self, metrics: MinibatchMetrics) -> RolloutBatch:
        """Value every row, and give each transition its lambda-return and its advantage (GAE)."""
        table, settings, device, head = self.table, self.settings, self.device, self.critic.head
        batch, credit = Batch.of(table, slice(None), device), self.critic.credit(table)
        critic_inputs = self.critic.inputs(batch.obs)
        actions = self.critic.actions(batch.continuous, batch.discrete)
        own, shared = self.rollout_rewards()
        rows, reward = table.transitions(), credit.pooled(own, shared)
        is_starting = settings.normalize_values and not head.unit
        if is_starting:
            head.start(tensor(reward[rows], device), self.discounts(credit)[tensor(rows, device)])

        estimates, critic_memory = self.estimate(critic_inputs, actions, credit)
        value = estimates[:, 0]
        returns = self.returns(credit, reward, value)
        if is_starting:
            # The critic's own guesses have a level too. Left to the weights, an error that all
            # states share would be learnt unevenly, and the policy would chase the unevenness.
            carried = self.returns(credit, 0 * reward, np.ones_like(reward))[rows].mean(axis=0)
            level = (returns - value)[rows].mean(axis=0) / np.maximum(1 - carried, 0.01)
            head.mean += tensor(level, device)
            estimates += level
            returns = self.returns(credit, reward, value)
        if settings.normalize_values and head.unit:
            head.rescale(tensor(returns[rows], device))

        if variance := returns[rows, 0].var():
            error = (returns - value)[rows, 0].var()
            metrics.add({"Policy/Explained Variance": 1 - error / variance})
        metrics.add(self.reward_metrics(torch.from_numpy((own + shared)[rows])))
        for name, mean in zip(("Value", "Baseline"), estimates[rows].mean(axis=0), strict=False):
            metrics.add(self.by_stream(f"{name} Estimate", mean.tolist()))
        advantages = self.advantages(credit, reward, estimates, returns)
        raw, outputs = tensor(table["raw"], device), tensor(table["outputs"], device)
        return RolloutBatch(
            credit,
            self.policy.inputs.beside(self.critic.inputs, critic_inputs, batch.obs),
            critic_inputs,
            batch.mask,
            raw,
            batch.discrete,
            actions,
            Distribution(table.spec.actions, outputs, batch.mask).log_probs(raw, batch.discrete),
            tensor(table["memory"], device),
            critic_memory,
            head.standard(tensor(estimates, device)),
            tensor(standardised(advantages.mean(axis=1), rows)[:, None], device),
            head.standard(tensor(returns, device)),
            tensor(np.array(self.steps, np.float32), device),
            tensor(np.array(self.progress, np.float32), device),
        )

    def advantages(self, credit: Credit, reward: Array, estimates: Array, returns: Array) -> Array:
        """[R, streams] in the game's units, by the estimator that the settings name."""
        value, baseline = estimates[:, 0], estimates[:, -1]
        discount = self.discounts(credit).cpu().numpy()
        seen = Estimates(reward, value, baseline, returns, discount, credit.next, credit.linked)
        advantages = np.asarray(self.estimator(seen), np.float32)
        if advantages.shape != reward.shape:
            raise PipelineError(
                f"{type(self.estimator).__name__} must return [rows, streams], which is "
                f"{list(reward.shape)} here, but it returned {list(advantages.shape)}."
            )
        return advantages

    @torch.no_grad()
    def estimate_values(self, stream: int) -> Values:
        batch = Batch.of(self.table, slice(None), self.device)
        credit = self.critic.credit(self.table)
        actions = self.critic.actions(batch.continuous, batch.discrete)
        estimates, _ = self.estimate(self.critic.inputs(batch.obs), actions, credit)
        reward = credit.pooled(*self.rollout_rewards())
        returns = self.returns(credit, reward, estimates[:, 0])
        advantage = self.advantages(credit, reward, estimates, returns)[:, stream]
        baseline = estimates[:, -1, stream] if self.critic.outputs > 1 else None
        return Values(estimates[:, 0, stream], advantage, baseline)

    def returns(self, credit: Credit, reward: Array, value: Array) -> Array:
        """Lambda-returns. All three are [R, streams]."""
        returns = np.empty_like(reward)
        for stream, signal in enumerate(self.signals.values()):
            returns[:, stream] = lambda_returns(
                self.table,
                credit,
                reward[:, stream],
                value[:, stream],
                gamma=signal.gamma,
                lambd=self.settings.lambd,
                horizon=self.settings.time_horizon,
                episodic=signal.episodic,
            )
        return returns

    def estimate(
        self, inputs: tuple[Tensor, ...], actions: Tensor, credit: Credit
    ) -> tuple[Array, Tensor]:
        """The critic's estimates [R, outputs, streams], and its memory before each row."""
        table, critic, head = self.table, self.critic, self.critic.head
        order = np.argsort(credit.moment, kind="stable")  # So that a chunk holds whole groups.
        place = tensor(np.argsort(order), self.device)

        def evaluate(rows: Array) -> Tensor:
            features = critic.features(inputs, actions, credit, rows)
            wanted = [len(rows), critic.outputs, self.settings.network.hidden_units]
            if list(features.shape) != wanted:
                raise PipelineError(
                    f"{type(critic).__name__}.features must return [rows, outputs, hidden_units], "
                    f"which is {wanted} here, but it returned {list(features.shape)}."
                )
            return features if critic.memory else head.layer(features)

        results = torch.cat([evaluate(rows) for rows in table.in_chunks(order)])[place]
        table["critic_memory"][table["age"] == 0] = 0.0
        memory = tensor(table["critic_memory"], self.device)
        if critic.memory is not None:
            heads = np.flatnonzero(table["previous"] == NONE)
            memory = memory.view(len(table), critic.outputs, -1)
            results = head.layer(critic.memory.unroll(results, table["next"], heads, memory))
            table["critic_memory"][:] = memory.flatten(1).cpu().numpy()  # For rows carried over.
        return head.in_game_units(results).cpu().numpy(), memory

    def minibatches(self, credit: Credit) -> Iterator[Sequences]:
        """Shuffled, but with a group's moment kept together so that its value is computed once."""
        length = self.settings.network.sequence_length
        matrix = chunks(self.table, length)
        size = min(self.settings.batch_size // length, len(matrix))
        moments = credit.moment[matrix[:, 0]]
        for _ in range(self.settings.num_epoch):
            places = self.rng.permutation(moments.max() + 1)[moments]
            order = np.argsort(places * len(matrix) + np.arange(len(matrix)))
            for start in range(0, len(matrix) - size + 1, size):
                sequences = Sequences.rounded(matrix[order[start : start + size]])
                yield self.policy.routed(sequences, self.table.obs, sequences.rows)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A resume may have changed the loss. Parameters of another loss's shapes start fresh."""
        ours, theirs = self.loss_parameters.state_dict(), state.get("loss_parameters", {})
        if [each.shape for each in ours.values()] != [each.shape for each in theirs.values()]:
            moments, added = state["adam"]["moments"], sum(each.numel() for each in ours.values())
            kept = moments[:, : self.adam.moments.shape[1] - added]
            adam = state["adam"] | {"moments": nn.functional.pad(kept, (0, added))}
            state, theirs = state | {"adam": adam}, ours
        super().load_state_dict(state | {"loss_parameters": theirs})
