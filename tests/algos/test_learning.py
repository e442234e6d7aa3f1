"""Each feature on a tiny task that fails without it."""

import numpy as np
import pytest
import torch

from helpers import SMALL, advance, learner_of, recent_score, slow_but, toy, trainer
from pipeline.algos.base import MinibatchMetrics

QUICK = SMALL + "algo.learning_rate=0.01 "
SAC = "algo=sac algo.batch_size=64 algo.network.hidden_units=32 algo.buffer_init_steps=128 "
SAC += "algo.learning_rate=0.005 algo.steps_per_update=8 algo.init_entcoef=0.03 algo.tau=0.1 "
LEARNERS = {name: f"algo={name} {QUICK}" for name in ("ppo", "mappo", "coma")} | {"sac": SAC}
MEMORY = " algo.network.memory={memory_size:16,sequence_length:4} "


@pytest.mark.parametrize("algo", slow_but(LEARNERS, "coma"))
def test_a_time_limit_is_not_the_end_of_the_task(algo):
    def value(task):
        line = (
            f"{toy(task)} {LEARNERS[algo]} algo.reward_signals.extrinsic.gamma=0.9 max_steps=5000"
        )
        made = advance(trainer(line + " algo.init_entcoef=1e-4" * (algo == "sac")), 4400)
        made.behaviors["Toy"].metrics.report()
        metrics = advance(made).behaviors["Toy"].metrics.report()
        return metrics["Policy/Extrinsic Value" + " Estimate" * (algo != "sac")]

    assert value("Endless") == pytest.approx(10, abs=0.5)
    assert value("Mortal") < 4


def test_the_critic_starts_at_the_level_of_the_rewards():
    made = advance(trainer(f"{toy('Endless')} algo=ppo {SMALL}"), 300)
    metrics = made.behaviors["Toy"].metrics.report()
    assert metrics["Policy/Extrinsic Value Estimate"] == pytest.approx(100, abs=1)


@pytest.mark.parametrize("algo", ["ppo", "coma", "sac"])  # mappo's critic sees no action.
def test_hybrid_actions_with_masks_and_bounds(algo):
    assert recent_score(f"{toy('Hybrid')} {LEARNERS[algo]} max_steps=5000") > 0.88


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_continuous_actions(algo):
    assert recent_score(f"{toy('Aim')} {LEARNERS[algo]} max_steps=5000") > 0.8


@pytest.mark.parametrize("seed", slow_but(range(3), 0))
@pytest.mark.parametrize("algo", ["ppo", "mappo", "coma"])
def test_only_a_group_critic_credits_a_sacrifice(algo, seed):
    score = recent_score(f"{toy('Sacrifice')} {LEARNERS[algo]} max_steps=4000 seed={seed}")
    assert score < 0.1 if algo == "ppo" else score > 0.85


@pytest.mark.parametrize("task", ["SacrificeBetweenDecisions", "SacrificeByLatecomers"])
def test_a_sacrifice_is_credited_with_the_timing_that_unity_has(task):
    assert recent_score(f"{toy(task)} {LEARNERS['coma']} max_steps=4000") > 0.85


@pytest.mark.parametrize("algo", slow_but(["ppo", "coma", "sac", "shared"], "ppo"))
def test_memory_recalls_a_cue(algo):
    learner = LEARNERS.get(algo, LEARNERS["ppo"] + "algo.shared_critic=true")
    assert recent_score(f"{toy('Recall')} {learner} {MEMORY} max_steps=6000") > 0.9


def test_without_memory_the_cue_is_lost():
    assert recent_score(f"{toy('Recall')} {LEARNERS['ppo']} max_steps=6000") < 0.65


@pytest.mark.slow
def test_normalisation_finds_a_signal_far_from_zero():
    line = (
        f"{toy('Offset')} {LEARNERS['ppo']} max_steps=20000 algo.beta=0.05 algo.learning_rate=0.003"
    )
    assert recent_score(line) > 0.9
    assert recent_score(line + " algo.network.normalize=false") < 0.65


@pytest.mark.parametrize("algo", slow_but(["ppo", "coma", "sac"], "ppo"))
@pytest.mark.parametrize("task", ["Picture", "Crowd", "Goal"])
def test_every_kind_of_sensor(task, algo):
    line = (
        f"{toy(task)} {LEARNERS[algo]} algo.network.vis_encode_type=match3 algo.learning_rate=0.003"
    )
    assert recent_score(line + " max_steps=2500") > 0.85


@pytest.mark.parametrize("signal", [None, "curiosity", "rnd"])
@pytest.mark.slow
def test_novelty_leads_down_a_corridor(signal):
    line = f"{toy('LuringCorridor')} {SMALL} algo=ppo max_steps=8000 algo.network.normalize=false "
    line += "algo.learning_rate=0.003 algo.beta=0.02 "
    if signal:
        own = f"algo.reward_signals.{signal}"
        line += f"{own}.strength=3 {own}.network.hidden_units=32 {own}.network.normalize=false"
    made, furthest = trainer(line), 0
    while not made.finished:
        made.tick()
        furthest = max(furthest, made.env.secret.mean())
    assert furthest > 5 if signal else furthest < 4


def test_newcomers_start_blank_as_the_population_comes_and_goes():
    line = f"{toy('Tide')} {LEARNERS['coma']} {MEMORY} algo.reward_signals.curiosity=true"
    made = advance(trainer(line), 700)
    table = learner_of(made).table
    assert not table["memory"][table["age"] == 0].any()
    assert table["memory"][table["age"] == 1].any(axis=1).all()
    assert set(made.behaviors["Toy"].recent) == {6.0, 10.0}


def test_the_ratio_is_one_before_any_learning():
    """So acting and training agree on the normaliser, the memory and the masks."""
    made = advance(trainer(f"algo=coma env.num_envs=4 {QUICK} {MEMORY}"), 700)
    learner = learner_of(made)
    fresh = learner.table.transitions()
    rollout = learner.compute_advantages(MinibatchMetrics())
    assert len(fresh) > 100
    for minibatch in learner.minibatches(rollout.credit):
        assert learner.loss.policy_loss(rollout, minibatch, 0.2, 0.0)[1]["Policy/KL"] < 1e-9


def test_schedules_end_where_ml_agents_ends_them():
    made = trainer(f"{toy('Echo')} algo=ppo {SMALL} max_steps=1024 algo.epsilon_schedule=linear")
    advance(made, 512).behaviors["Toy"].metrics.report()
    metrics = advance(made, 768).behaviors["Toy"].metrics.report()
    assert metrics["Policy/Learning Rate"] == pytest.approx(0.25 * 5e-4)
    assert metrics["Policy/Epsilon"] == pytest.approx(0.125)
    assert metrics["Policy/Beta"] == pytest.approx(1e-5 + 0.25 * (0.005 - 1e-5))


def test_each_behaviour_can_have_its_own_algorithm_and_settings():
    made = trainer(
        "algo=coma env=pettingzoo env.id=mpe2.simple_adversary_v3 env.num_envs=2 max_steps=300 "
        f"{SMALL} behaviors.agent.learning_rate=0.02 +algo@behaviors.adversary=sac "
        "behaviors.adversary.max_steps=100"
    )
    agent, adversary = (advance(made).behaviors[name].learner for name in ("agent", "adversary"))
    assert (agent.settings.critic, agent.settings.learning_rate) == ("counterfactual", 0.02)
    assert (adversary.settings.name, adversary.steps, agent.steps) == ("sac", 100, 300)


def test_the_same_seed_gives_the_same_weights():
    def final(seed):
        policy = learner_of(advance(trainer(f"{SMALL} env.num_envs=4 seed={seed}"), 600)).policy
        return torch.cat([parameter.flatten() for parameter in policy.parameters()])

    assert final(1).equal(final(1))
    assert not final(1).equal(final(2))


@pytest.mark.parametrize("n_step", [1, 3])
def test_replay_gives_the_true_next_observation_and_n_step_sums(n_step):
    line = f"{toy('Corridor')} {SAC} algo.n_step={n_step} algo.network.normalize=false algo.scale_rewards=false "
    learner = learner_of(advance(trainer(line + "algo.buffer_size=500"), 900))
    table = learner.table
    table["reward"][:] = table["age"]
    sample = learner.sample()
    reward, discount, _ = learner.n_step_rewards(sample)
    for index, row in enumerate(sample.path[:, 0]):
        total, steps = 0.0, 0
        while steps < n_step and table["next"][row] >= 0:
            row = table["next"][row]
            total, steps = total + 0.99**steps * table["reward"][row], steps + 1
        assert (reward[index, 0], discount[-1, index, 0]) == pytest.approx((total, 0.99**steps))
        np.testing.assert_array_equal(sample.last.inputs[0][index], table.obs[0][row])


def test_burn_in_warms_the_memory_on_the_steps_before_a_sequence():
    line = f"{toy('Corridor')} {SAC} {MEMORY} algo.burn_in=2 algo.buffer_init_steps=1e4"
    learner = learner_of(advance(trainer(line), 960))
    sample, age = learner.sample(), learner.table["age"]
    assert set(age[sample.first.sequences.first]) == {0, 2, 6}
    np.testing.assert_array_equal(
        sample.first.sequences.rows[sample.first.wanted], sample.path[:, 0]
    )
    np.testing.assert_array_equal(
        sample.first.sequences.rows[sample.last.wanted], sample.path[:, -1]
    )
    assert (age[sample.path[:, 0]].reshape(-1, 4) % 4 == np.arange(4)).all()


def test_the_first_deviation_can_be_set_in_the_actions_own_range():
    made = advance(trainer(toy("Aim", 500) + "algo=ppo algo.initial_std=0.1"), 1000)
    table = learner_of(made).table
    assert table["continuous"][table.transitions()].std() == pytest.approx(0.1, rel=0.15)
