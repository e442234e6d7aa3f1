"""Fast network code against torch's own, or against a loop."""

import math
import multiprocessing
import os
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from helpers import ROOT, SMALL, advance, learner_of, settings, toy, trainer
from lives import SPEC, Lives
from pipeline.algos import clipped, reinforcement, threads
from pipeline.algos.learner import Averages
from pipeline.data.arrays import NONE
from pipeline.data.credit import Together
from pipeline.data.sequences import chunks
from pipeline.data.specs import ActionSpec
from pipeline.nets.adam import Adam
from pipeline.nets.critics import GroupCritic, ValueHead, attend
from pipeline.nets.distributions import Distribution
from pipeline.nets.inputs import Normaliser
from pipeline.nets.layers import HyperLayer
from pipeline.nets.memory import Memory, Runs
from pipeline.nets.policy import Policy
from pipeline.training import checkpoints


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("max_norm", [None, 0.1])
def test_adam_matches_torch(max_norm):
    ours, theirs = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    theirs.load_state_dict(ours.state_dict())
    fast, slow = Adam(ours.parameters(), max_norm), torch.optim.Adam(theirs.parameters(), 0.01)
    for x in torch.randn(20, 5, 3):
        fast.minimise(ours(x).square().sum(), 0.01)
        slow.zero_grad()
        theirs(x).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), max_norm or 1e9)
        slow.step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_the_distribution_matches_torch():
    outputs, raw = torch.randn(7, 9), torch.randn(7, 2)
    mask = torch.tensor([True, True, False, True, True]).repeat(7, 1)
    discrete = torch.stack([torch.randint(2, (7,)), torch.randint(1, 3, (7,))], 1)
    ours = Distribution(ActionSpec(2, (2, 3)), outputs, mask)
    normal = torch.distributions.Normal(outputs[:, :2], outputs[:, 2:4].exp())
    logits = outputs[:, 4:].masked_fill(~mask, -torch.inf).split([2, 3], 1)
    branches = [torch.distributions.Categorical(logits=part) for part in logits]
    chosen = [branch.log_prob(discrete[:, i])[:, None] for i, branch in enumerate(branches)]
    assert_close(ours.log_probs(raw, discrete), torch.cat([normal.log_prob(raw), *chosen], 1))
    assert_close(
        ours.entropy(), normal.entropy().mean() + sum(b.entropy().mean() for b in branches)
    )


def test_the_normaliser_matches_numpy_from_its_first_rows():
    rows = np.random.default_rng(0).normal([100, 0, -3], [0.1, 0.001, 50], (4096, 3))
    normaliser, seen = Normaliser(3), 0
    for part in np.split(rows, [0, 64, 65, 1000])[1:]:
        normaliser.learn(part[:0])
        normaliser.learn(part)
        seen += len(part)
        np.testing.assert_allclose(normaliser.mean, rows[:seen].mean(0), rtol=1e-6)
        np.testing.assert_allclose(normaliser.std, rows[:seen].std(0), rtol=1e-6)
    assert normaliser.std[0] == pytest.approx(0.1, rel=0.03)


def test_the_normaliser_magnifies_neither_a_constant_nor_rounding_error():
    row = np.float32([0, 0.3, 1e6, 0, 5000])
    rounded = np.float32([0, 0.3, 1e6, 1e-9, np.nextafter(row[-1], np.float32(np.inf))])
    normaliser = Normaliser(5)
    for count in (1, 7, 300):
        normaliser.learn(np.tile([row, rounded], (count, 1)))
    assert normaliser(torch.from_numpy(rounded)).abs().max() < 0.1
    assert normaliser(torch.from_numpy(row + 0.5))[:3].tolist() == pytest.approx([0.5] * 3)


def test_a_stored_normaliser_keeps_its_values_and_goes_on_from_them():
    path = ROOT / "tests" / "format_1" / "sac" / "model.safetensors"
    (described,) = checkpoints.read(path)["policies"].values()
    normaliser = Policy.from_description(described).inputs.parts[0]
    mean, std = (described["weights"][f"inputs.parts.0.{name}"] for name in ("mean", "std"))
    x = mean + std * torch.randn(9, len(mean)).clamp(-4, 4)
    assert normaliser(x).equal((x - mean) / std)
    normaliser.learn(torch.stack([mean - std, mean + std]).numpy())  # These have the same moments.
    assert_close((normaliser.mean, normaliser.std), (mean, std))


def test_rescaling_keeps_every_prediction():
    head, x, returns = ValueHead(4, 2), torch.randn(50, 4), 100 + 30 * torch.randn(50, 2)
    before = (head.layer(x) * head.std + head.mean).detach()
    head.rescale(returns)
    assert_close(head.layer(x) * head.std + head.mean, before, atol=1e-4, rtol=0)
    assert_close(head.mean, returns.mean(0))


def test_one_hot_goals_take_a_shortcut_to_the_same_result():
    layer, x, goal = HyperLayer(5, 6, 3), torch.randn(9, 5), torch.eye(3)[torch.randint(3, (9,))]
    assert_close(layer(x, goal), torch.cat([layer(x[[i]], goal[[i]]) for i in range(9)]))


@pytest.mark.parametrize("seats", [1, 3, 12])
def test_attention_matches_a_loop(seats):
    queries, tokens = torch.randn(2, seats, 5, 8)
    visible = (torch.rand(seats, seats, 5) < 0.6).float()
    fast = attend(queries, tokens, visible)
    for query, moment, head in np.ndindex(seats, 5, 4):
        part = slice(2 * head, 2 * head + 2)
        seen = tokens[visible[:, query, moment].bool(), moment, part]
        weights = (seen @ queries[query, moment, part] / 8**0.5).softmax(0)
        assert_close(fast[query, moment, part], weights @ seen)


@pytest.mark.parametrize("seed", range(8))
def test_a_baseline_sees_every_groupmates_action_but_its_own(seed):
    table = Lives(seed, ticks=6).table()
    critic = GroupCritic(Policy(SPEC, settings().algo.network, "clip"), 1, baseline=True)
    credit, rows = Together(table), np.flatnonzero(table["status"] == 0)
    inputs, actions = [torch.randn(len(table), 1)], torch.randn(len(table), 3, requires_grad=True)
    together = critic.features(inputs, actions, credit, rows)
    for place, row in list(enumerate(rows))[::4]:
        assert_close(critic.features(inputs, actions, credit, rows[[place]])[0], together[place])
        slopes = (
            torch.autograd.grad(output.sum(), actions, retain_graph=True)[0]
            for output in together[place]
        )
        by_value, by_baseline = (set(np.flatnonzero(slope.abs().sum(1))) for slope in slopes)
        assert not by_value
        assert by_baseline == set(credit.members[credit.moment[row]]) - {NONE, row}


@given(st.integers(0, 10**6))
def test_the_three_ways_to_run_the_lstm_agree(seed):
    table, lstm = Lives(seed).table(), Memory(3, 8).requires_grad_(False)
    x, memory = torch.randn(len(table), 3), torch.zeros(len(table), 1, 8)
    whole = lstm.along(x[:, None], table["next"], np.flatnonzero(table["age"] == 0), memory)[:, 0]
    runs = Runs.of(chunks(table, 4))
    assert_close(lstm(x[runs.rows], runs, memory[runs.first, 0]), whole[runs.rows])
    assert_close(lstm.step(x, memory[:, 0])[0], whole)


def gradients(adam, parameters=None):
    return torch.cat([adam.gradient_of(p).flatten() for p in parameters or adam.parameters])


@pytest.mark.parametrize(
    "network", ["{num_layers:1}", "{num_layers:3}", "{memory:{memory_size:6,sequence_length:4}}"]
)
@pytest.mark.parametrize(
    "task",
    [
        toy("Hybrid") + "algo=ppo",
        toy("Aim") + "algo=ppo",
        "algo=ppo env=gym env.id=CartPole-v1 env.num_envs=4",
        "algo=coma env.num_envs=4",
    ],
)
def test_fused_clipped_gradients_match_autograd(task, network):
    line = f"{task} {SMALL} algo.network={network} algo.reward_signals.rnd=true"
    learner = learner_of(advance(trainer(line), 480))
    with torch.no_grad():  # So that some ratios are clipped.
        for parameter in learner.policy.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    rollout, objective = learner.assess(Averages()), learner.objective
    runs = next(learner.minibatches(rollout.credit))
    assert objective.fused_actor is not None
    fast_metrics, fast = objective.differentiate(rollout, runs, 0.2, 0.05), gradients(learner.adam)
    objective.fused_actor = objective.fused_critic = None
    slow_metrics = objective.differentiate(rollout, runs, 0.2, 0.05)
    assert_close(fast, gradients(learner.adam))
    assert slow_metrics["Policy/KL"] > 0.005
    for name, value in slow_metrics.items():
        assert float(fast_metrics[name]) == pytest.approx(float(value), rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("memory", ["null", "{memory_size:6,sequence_length:4}"])
@pytest.mark.parametrize("algo", ["ppo", "mappo", "coma"])
def test_two_threads_learn_what_one_does(algo, memory, monkeypatch):
    monkeypatch.setattr(reinforcement, "PASS", 100)
    results = []
    for count, worth_sharing in ((1, math.inf), (1, 0), (2, 0)):
        monkeypatch.setattr(clipped, "_WORTH_SHARING", worth_sharing)
        line = f"algo={algo} {SMALL} env.num_envs=4 algo.network.memory={memory} threads={count}"
        learner = learner_of(advance(trainer(line), 200))
        rollout = learner.assess(Averages())
        runs = next(learner.minibatches(rollout.credit))
        assert len(threads._helpers) == count - 1
        metrics = learner.objective.differentiate(rollout, runs, 0.2, 0.05)
        metrics = {name: torch.tensor(float(value)) for name, value in metrics.items()}
        results.append((rollout.target, gradients(learner.adam), metrics))
    assert_close(results[0], results[2])
    assert_close(results[1], results[2], rtol=0, atol=0)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_gets_a_helper_of_its_own():
    def work():
        threads.choose_threads(2, has_jobs=True)
        first, second = threads.run([threading.get_ident] * 2, sharing=True)
        assert first != second

    work()
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
