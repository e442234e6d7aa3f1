"""SAC for a team."""

import numpy as np
import pytest
import torch

from helpers import ROOT, advance, learner_of, recent_score, toy, trainer
from pipeline.algos import soft
from pipeline.data.arrays import NONE
from pipeline.data.step import ACTIVE
from team_games import game

QUICK = " algo=masac algo.buffer_init_steps=300 algo.steps_per_update=8 algo.batch_size=32 algo.network.hidden_units=32 algo.learning_rate=0.005 algo.entropy_share=0.1 "


@pytest.mark.parametrize(
    ("task", "least"),
    [  # Each is beyond what a learner without the feature can reach.
        (toy("Sacrifice") + "max_steps=2500", 0.8),
        (toy("Hybrid") + "max_steps=2000", 0.85),
        (game("Toll") + " env.groups=[[porter_0,runner_0]] max_steps=1500", 0.55),
        (
            toy("Recall") + "algo.network.memory={memory_size:8,sequence_length:4} max_steps=3000",
            0.9,
        ),
    ],
    ids=["a sacrifice", "hybrid and masked actions", "unlike members", "memory"],
)
@pytest.mark.slow
def test_it_learns(task, least):
    assert recent_score(task + QUICK) > least


def test_the_critics_loss_is_that_of_a_loop_over_moments_and_members(monkeypatch):
    line = f"env.num_envs=8 {QUICK} algo.init_entcoef=0.3 algo.scale_rewards=false"
    learner = learner_of(advance(trainer(f"{line} algo.critic_batch_norm=false"), 700))
    table, alpha = learner.table, float(learner.temperature["log_alpha"].detach().exp()[1])
    batch = table.sample(np.random.default_rng(0), 64, 1, 3)
    rows = learner.rows_of(batch)
    data = (seen := learner.read_rows(rows)).data
    sample = soft.sample_policy(learner.policy, seen.outputs(learner.policy), data.mask)
    fresh = learner.whole_action(sample)
    monkeypatch.setattr(learner, "whole_action", lambda _: fresh)
    taken = learner.policy.actions(data.continuous, data.discrete)

    def q_values(critics, members, actions):
        """[2, members, choices] of one moment, with no padding."""
        own = rows.searchsorted(members[members != NONE])
        obs, none = [each[own] for each in data.obs], torch.empty(len(own), 0)
        state = critics.state(obs, none, actions[own], torch.ones(len(own), 1))
        return own, critics(state, None)[..., 0]

    errors = []
    with torch.no_grad():
        for m, rewards in enumerate(batch.rewards):
            reward = sum(0.95**step * each for step, each in enumerate(rewards.tolist()))
            discount = 0 if batch.ended[m] else 0.95 ** int(batch.moved[m].sum())
            own, q = q_values(learner.targets, batch.next_members[m], fresh)
            values = (q * sample.probs[own, :, 0]).sum(2).amin(0) + alpha * sample.entropy[own, 0]
            own, q = q_values(learner.critics, batch.members[m], taken)
            errors.append(
                ((q[0] * taken[own]).sum(1) - reward - discount * values.mean()).square().mean()
            )
    assert len({np.count_nonzero(each != NONE) for each in batch.members}) > 1  # Some have died.
    assert float(learner.update(batch)["Losses/Q1 Loss"]) == pytest.approx(
        0.5 * np.mean(errors), rel=1e-4
    )


def test_the_critic_has_a_memory_at_the_last_row_of_a_life():
    memory = "algo.network.memory={memory_size:8,sequence_length:4} algo.buffer_init_steps=1e6"
    learner = learner_of(advance(trainer(toy("Recall") + QUICK + memory), 300))
    table = learner.table
    last = np.flatnonzero(table["status"] != ACTIVE)
    found = learner.memory_at(last).numpy()
    assert found.any() and np.array_equal(found, table["memory"][table["previous"][last]])


def test_a_signals_reward_is_pooled_over_the_members_that_decide():
    line = f"env.num_envs=8 {QUICK} algo.scale_rewards=false algo.n_step=2"
    learner = learner_of(advance(trainer(f"{line} algo.reward_signals.rnd.gamma=0.5"), 700))
    table, batch, rnd = learner.table, learner.sample(), learner.signals["rnd"]
    assert rnd.adam.steps == learner.critic_adam.steps > 0
    rnd.reward = lambda _, rows: torch.ones(len(rows))
    deciders = (batch.deciders != NONE).sum(2)
    living = (batch.members != NONE) & (table["next"][batch.members] != NONE)
    assert np.array_equal(deciders[:, 0], living.sum(1)) and len(set(deciders[:, 0])) > 1
    batch.ended[:] = True
    reward, discount = learner.team_reward(batch)
    assert reward[:, 1].tolist() == (deciders @ [1, 0.5]).tolist()
    assert not discount[:, 0].any() and discount[:, 1].all()  # Novelty goes on after a termination.


def test_it_clones_beside_its_own_updates():
    demos = f"algo.behavioral_cloning.demo_path={ROOT / 'tests/format_1/demos'}"
    learner = learner_of(advance(trainer(f"env=gym env.id=CartPole-v1 {QUICK} {demos}"), 500))
    assert learner.cloning.adam.steps == learner.actor_adam.steps > 0
