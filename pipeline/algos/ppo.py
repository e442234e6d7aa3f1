"""The on-policy learner. PPO, MAPPO and COMA differ only in their critic."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Literal, Self

import numpy as np
import torch
from pydantic import model_validator
from torch import Tensor, nn

from pipeline.algos import threads
from pipeline.algos.clipped import Objective, Rollout
from pipeline.algos.learner import Averages, Context, check_fits_in_memory
from pipeline.algos.reinforcement import ReinforcementLearner, passes
from pipeline.algos.settings import ReinforcementSettings, Schedule, scheduled
from pipeline.data.arrays import NONE, Array
from pipeline.data.credit import Credit
from pipeline.data.ledger import Entry
from pipeline.data.returns import lambda_returns
from pipeline.data.sequences import chunks
from pipeline.data.step import Actions, Step
from pipeline.data.table import Table
from pipeline.nets.adam import Adam
from pipeline.nets.batch import Batch, tensor
from pipeline.nets.critics import AgentCritic, Critic, GroupCritic
from pipeline.nets.distributions import Distribution
from pipeline.nets.memory import Runs
from pipeline.settings import Count, NonNegative, Positive, Share, wrong


class PPOSettings(ReinforcementSettings):
    critic: Literal["agent", "group", "counterfactual"]
    shared_critic: bool
    num_epoch: Count
    lambd: Share
    time_horizon: Count | None
    epsilon: Positive
    epsilon_schedule: Schedule
    beta: NonNegative
    beta_schedule: Schedule
    normalize_values: bool
    optimistic_critic: bool

    @model_validator(mode="after")
    def _only_an_agent_shares(self) -> Self:
        if self.shared_critic and self.critic != "agent":
            raise wrong("shared_critic", "a group's critic cannot share the actor's body. Use ppo.")
        return self


class PPO(ReinforcementLearner):
    saved = (*ReinforcementLearner.saved, "critic", "adam", "collected")

    def __init__(self, settings: PPOSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.settings, streams = settings, len(self.signals)
        self.critic: Critic = (
            AgentCritic(self.policy, streams, settings.shared_critic)
            if settings.critic == "agent"
            else GroupCritic(self.policy, streams, baseline=settings.critic == "counterfactual")
        ).to(self.device)
        self.critic.head.set_first_guess(settings.optimistic_critic)
        self.adam = Adam(
            [*self.policy.parameters(), *self.critic.parameters()], settings.max_grad_norm
        )
        self.objective = Objective(self.policy, self.critic, self.adam)
        self.has_jobs = self.objective.has_jobs
        actions, memory = context.spec.actions, settings.network.memory_size
        extra = {
            "raw": actions.continuous,
            "outputs": 2 * actions.continuous + actions.choices,
            "memory": memory,
            "critic_memory": memory * self.critic.outputs,
        }
        check_fits_in_memory(context.spec, settings.buffer_size, **extra)
        self.table = Table(context.spec, None, **extra)
        self.collected = 0

    def networks(self) -> dict[str, nn.Module]:
        return {"policy": self.policy, "critic": self.critic}

    def observe(self, step: Step, entry: Entry) -> int:
        if self.settings.critic != "agent":  # Pooling the members' copies would count it again.
            step = replace(step, group_reward=entry.group_gain)
        completed = super().observe(step, entry)
        self.collected += completed
        return completed

    def act(self, step: Step, age: Array) -> Actions:
        made = self.actor.decide(step, age)
        self.table.decide(
            step.slot, made.actions, raw=made.raw, outputs=made.outputs, memory=made.memory
        )
        return made.actions

    def learn(self) -> dict[str, float]:
        settings, averages = self.settings, Averages()
        if self.collected < settings.buffer_size:
            return {}
        rate = self.learning_rate
        epsilon = scheduled(settings.epsilon_schedule, settings.epsilon, 0.1, self.progress)
        beta = scheduled(settings.beta_schedule, settings.beta, 1e-5, self.progress)
        averages.add({"Policy/Learning Rate": rate, "Policy/Epsilon": epsilon, "Policy/Beta": beta})

        rollout = self.assess(averages)
        for runs in self.minibatches(rollout.credit):
            metrics = self.objective.differentiate(rollout, runs, epsilon, beta)
            self.adam.step(rate)
            averages.add(metrics | self.update_signals(runs.rows))
        if self.cloning:
            averages.add(self.cloning.update(self.steps))
        self.adam.check("the policy or its critic")
        self.check_add_ons()

        # Only now: a normaliser that moved between acting and updating would shift the ratio.
        self.notice(self.table.transitions())
        self.table.carry_over()
        self.collected = 0
        return averages.read()

    @torch.no_grad()
    def assess(self, averages: Averages) -> Rollout:
        """Value every row, and give each transition its return and its advantage."""
        table, settings, device, head = self.table, self.settings, self.device, self.critic.head
        batch, credit = Batch.of(table, slice(None), device), self.critic.credit(table)
        inputs = self.policy.inputs(batch.obs)
        actions = self.policy.actions(batch.continuous, batch.discrete)
        estimates, critic_memory = self.estimate(inputs, actions, credit)

        known = np.flatnonzero(table["next"] != NONE)
        own, shared = np.zeros((2, len(table), len(self.signals)), np.float32)
        own[known], shared[known] = (part.cpu().numpy() for part in self.rewards(known))
        credited = credit.pooled(own, shared)
        rows, returns = table.transitions(), self.returns(credit, credited, estimates[:, 0])
        if settings.normalize_values and not head.updates:
            # Start at the level that agrees with the rewards. Left to the weights, an error that
            # all states share would be learnt unevenly, and the policy would chase the unevenness.
            carried = self.returns(credit, 0 * credited, np.ones_like(credited))[rows].mean(axis=0)
            level = (returns - estimates[:, 0])[rows].mean(axis=0) / np.maximum(1 - carried, 0.01)
            head.mean += tensor(level, device)
            estimates += level
            returns = self.returns(credit, credited, estimates[:, 0])
        if settings.normalize_values:
            head.rescale(tensor(returns[rows], device))

        # The last estimate is the baseline where there is one, and otherwise the value.
        advantage = (returns - estimates[:, -1]).mean(axis=1)
        advantage = (advantage - advantage[rows].mean()) / (advantage[rows].std() + 1e-10)

        averages.add(self.reward_metrics(torch.from_numpy((own + shared)[rows])))
        for name, mean in zip(("Value", "Baseline"), estimates[rows].mean(axis=0), strict=False):
            averages.add(self.by_stream(f"{name} Estimate", mean.tolist()))
        raw, outputs = tensor(table["raw"], device), tensor(table["outputs"], device)
        return Rollout(
            credit,
            inputs,
            batch.mask,
            raw,
            batch.discrete,
            actions,
            Distribution(table.spec.actions, outputs, batch.mask).log_probs(raw, batch.discrete),
            tensor(table["memory"], device),
            critic_memory,
            tensor(advantage[:, None], device),
            (tensor(returns, device) - head.mean) / head.std,
        )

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
        order = np.argsort(credit.moment, kind="stable")  # So that a pass holds whole groups.
        place = tensor(np.argsort(order), self.device)

        def through(rows: Array) -> Tensor:
            features = critic.features(inputs, actions, credit, rows)
            return features if critic.memory else head.layer.forward(features)

        jobs = [partial(through, rows) for rows in passes(order)]
        results = torch.cat(threads.run(jobs, self.objective.worth_sharing(len(order))))[place]
        table["critic_memory"][table["age"] == 0] = 0.0
        memory = tensor(table["critic_memory"], self.device)
        if critic.memory is not None:
            heads = np.flatnonzero(table["previous"] == NONE)
            memory = memory.view(len(table), critic.outputs, -1)
            results = head.layer(critic.memory.along(results, table["next"], heads, memory))
            table["critic_memory"][:] = memory.flatten(1).cpu().numpy()  # For rows carried over.
        return (results * head.std + head.mean).cpu().numpy(), memory

    def minibatches(self, credit: Credit) -> Iterator[Runs]:
        """Shuffled, but with a group's moment kept together so that its value is computed once."""
        length = self.settings.network.sequence_length
        matrix = chunks(self.table, length)
        size = min(self.settings.batch_size // length, len(matrix))
        moments = credit.moment[matrix[:, 0]]
        for _ in range(self.settings.num_epoch):
            order = np.argsort(
                self.rng.permutation(moments.max() + 1)[moments] * len(matrix)
                + np.arange(len(matrix))
            )
            for start in range(0, len(matrix) - size + 1, size):
                yield Runs.of(matrix[order[start : start + size]])
