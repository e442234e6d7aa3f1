"""Known answers for the on-policy formulas, so that none can be broken unnoticed."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from helpers import SMALL, advance, learner_of, toy, trainer
from pipeline.algos.base import MinibatchMetrics
from pipeline.nets.lstm import Sequences


def learner_with_a_rollout(task, line=""):
    line = f"{toy(task, 4)} {SMALL} algo.normalize_values=false {line}"
    return learner_of(advance(trainer(line), 60))


def assessed(learner, estimates):
    """The rollout, had the critic given these [R, outputs] estimates."""
    memory = torch.from_numpy(learner.table["critic_memory"])
    learner.estimate = lambda *_: (np.float32(estimates)[..., None], memory)
    return learner.compute_advantages(MinibatchMetrics())


@pytest.mark.parametrize("algo", ["ppo", "coma"])
def test_the_advantage_is_the_lambda_return_minus_the_baseline(algo):
    learner = learner_with_a_rollout(
        "Endless", f"algo={algo} algo.lambd=0.7 algo.time_horizon=null"
    )
    table, rows = learner.table, learner.table.transitions()
    estimates = np.random.default_rng(0).normal(size=(len(table), learner.critic.outputs))

    def lambda_return(row):
        after = table["next"][row]
        future = lambda_return(after) if table["next"][after] >= 0 else estimates[after, 0]
        return 1 + 0.99 * (0.3 * estimates[after, 0] + 0.7 * future)

    rollout, returns = assessed(learner, estimates), np.array([lambda_return(r) for r in rows])
    advantage = returns - estimates[rows, {"ppo": 0, "coma": 1}[algo]]
    assert_allclose(rollout.target[rows, 0], returns, atol=1e-5)
    wanted = (advantage - advantage.mean()) / advantage.std()
    assert_allclose(rollout.advantage[rows, 0], wanted, atol=1e-4)


@pytest.mark.parametrize(("joint", "gain"), [(False, 1.1), (True, 1.2)])
def test_a_joint_ratio_is_the_product_of_the_parts_and_is_clipped_once(joint, gain):
    learner = learner_with_a_rollout("Hybrid", f"algo.joint_ratio={joint}")
    rollout, rows = learner.compute_advantages(MinibatchMetrics()), learner.table.transitions()
    rollout.log_probs -= np.log(1.1)
    rollout.advantage[:] = 1
    loss, _ = learner.loss.policy_loss(rollout, Sequences.of(rows[:, None]), 0.2, 0.0)
    assert loss.item() == pytest.approx(-gain, abs=1e-4)


@pytest.mark.parametrize(
    ("ratio", "advantage", "gain"),
    [(1.5, 2, 2.4), (1.1, 2, 2.2), (0.5, 2, 1.0), (1.5, -2, -3.0), (0.5, -2, -1.6)],
)
def test_the_policy_loss_is_the_clipped_surrogate_with_an_entropy_bonus(ratio, advantage, gain):
    learner = learner_with_a_rollout("Echo")
    rollout, minibatch = (
        learner.compute_advantages(MinibatchMetrics()),
        Sequences.of(learner.table.transitions()[:, None]),
    )
    rollout.log_probs -= np.log(ratio)
    rollout.advantage[:] = advantage
    loss, metrics = learner.loss.policy_loss(rollout, minibatch, 0.2, 0.1)
    assert metrics["Policy/Entropy"] == pytest.approx(np.log(2), abs=0.02)
    assert loss.item() == pytest.approx(-gain - 0.1 * metrics["Policy/Entropy"].item(), abs=1e-5)


def test_a_masked_choice_has_no_probability_in_the_update():
    learner = learner_with_a_rollout("Hybrid")
    rollout, minibatch = (
        learner.compute_advantages(MinibatchMetrics()),
        Sequences.of(learner.table.transitions()[:, None]),
    )
    assert_allclose(rollout.log_probs[minibatch.rows, 2].exp(), 1 / 2, atol=0.1)
    loss, metrics = learner.loss.policy_loss(rollout, minibatch, 0.2, 0.1)
    (gradient,) = torch.autograd.grad(loss, learner.policy.logits.bias)
    assert metrics["Policy/KL"] < 1e-9 and gradient[4] == 0 and gradient[:4].all()


def test_the_value_and_the_baseline_are_both_fitted_to_the_return():
    learner = learner_with_a_rollout("Sacrifice", "algo=coma")
    rollout, minibatch = (
        learner.compute_advantages(MinibatchMetrics()),
        Sequences.of(learner.table.transitions()[:, None]),
    )
    rollout.target[:] = 3.0
    learner.critic.forward = lambda features, *_: torch.tensor([[[1.0], [2.0]]] * len(features))
    loss, metrics = learner.loss.value_loss(rollout, minibatch)
    assert (metrics["Losses/Value Loss"], metrics["Losses/Baseline Loss"]) == (4, 1)
    assert loss == 0.5 * (4 + 0.5 * 1)
