"""Each fast path against the readable code, and the ways in which it steps aside."""

import copy
import inspect
import math
import multiprocessing
import os
import pickle
import threading
from functools import partialmethod
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from helpers import SMALL, advance, learner_of, toy, trainer
from pipeline.algos import ppo_loss, reinforcement
from pipeline.algos.base import MinibatchMetrics
from pipeline.algos.ppo import PPO
from pipeline.algos.ppo_loss import PPOLoss
from pipeline.algos.sac import SAC
from pipeline.fast import ppo, switch, threads
from pipeline.fast.acting import NumpyActor, make_actor
from pipeline.nets.distributions import Distribution
from pipeline.nets.layers import HyperLayer
from pipeline.nets.players import Actor
from pipeline.nets.policy import Policy

CARTPOLE = f"algo=ppo env=gym env.id=CartPole-v1 env.num_envs=4 {SMALL}"
DIAL = toy("Dial").replace("toys.", "sac_toys.")
DIAL += "algo=sac algo.batch_size=64 algo.network.hidden_units=16 algo.buffer_size=2000 "
DIAL += "algo.critic_batch_norm=false algo.policy_q=first "
MEMORY = "{memory_size:6,sequence_length:4}"


def gradients(adam):
    return torch.cat([adam.gradient_of(p).flatten() for p in adam.parameters])


def test_the_fast_paths_were_checked_against_this_source():
    assert switch.fingerprint() == switch.FINGERPRINT.read_text().strip(), "Run `make fingerprint`."


@pytest.mark.parametrize("network", ["{num_layers:1}", "{num_layers:3}", f"{{memory:{MEMORY}}}"])
@pytest.mark.parametrize(
    "task",
    [
        *(toy("Hybrid") + f"algo=ppo algo.joint_ratio={joint}" for joint in (False, True)),
        *(toy("Aim") + "algo=ppo", CARTPOLE, "algo=coma env.num_envs=4"),
        *(
            "algo=mappo env.num_envs=4",
            "algo=coma env=baton env.num_envs=4",
            toy("Hybrid") + "algo=coma",
        ),
    ],
)
def test_ppos_gradients_match_autograd(task, network):
    line = f"{task} {SMALL} algo.network={network} algo.reward_signals.rnd=true"
    learner = learner_of(advance(trainer(line), 480))
    with torch.no_grad():  # So that some ratios are clipped.
        for parameter in learner.policy.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    batch = learner.compute_advantages(MinibatchMetrics())
    arguments = batch, next(learner.minibatches(batch.credit)), 0.2, 0.05
    assert learner.compute_gradients.__self__.fused_policy is not None
    fast_metrics, fast = learner.compute_gradients(*arguments), gradients(learner.adam)
    slow_metrics = PPO.compute_gradients(learner, *arguments)
    assert_close(fast, gradients(learner.adam))
    assert slow_metrics["Policy/KL"] > 0.005 and slow_metrics.keys() == fast_metrics.keys()
    for name, value in slow_metrics.items():
        assert float(fast_metrics[name]) == pytest.approx(float(value), rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("line", ["algo=coma", "algo=mappo", "algo=coma env=baton"])
def test_the_group_critics_features_match_torch_for_the_dead_too(line):
    learner = learner_of(advance(trainer(f"{line} env.num_envs=4 algo.buffer_size=1e4"), 700))
    batch, rows = learner.compute_advantages(MinibatchMetrics()), np.arange(len(learner.table))
    arguments = batch.critic_inputs, batch.actions, batch.credit, rows
    with torch.no_grad():
        fast = vars(learner.critic).pop("features")(*arguments)
        assert_close(fast, learner.critic.features(*arguments))


def test_sacs_gradients_match_autograd():
    line = f"{DIAL} algo.reward_signals.rnd=true algo.buffer_init_steps=350"
    fast, slow = (learner_of(advance(trainer(line), 400)) for _ in range(2))
    del slow.critic_gradients, slow.policy_gradients
    results = []
    for learner in (fast, slow):
        learner.critics.inputs.parts[0].mean += 0.3  # The critics' normaliser is their own.
        torch.manual_seed(1)
        metrics = [learner.update(learner.sample()) for _ in range(3)][-1]
        moments = [learner.actor_adam.moments[0], learner.critic_adam.moments[0]]
        results.append(({name: float(value) for name, value in metrics.items()}, moments))
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-3)
    assert_close(results[0][1], results[1][1], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("memory", ["null", MEMORY])
@pytest.mark.parametrize("task", [toy("Hybrid") + SMALL, DIAL])
def test_acting_in_numpy_matches_torch(task, memory):
    policy = learner_of(advance(trainer(f"{task} algo.network.memory={memory}"), 300)).policy
    rng, fast = np.random.default_rng(0), make_actor(policy, 0)
    obs = [rng.standard_normal((5, *sensor.shape), np.float32) for sensor in policy.spec.sensors]
    state = rng.standard_normal((5, policy.settings.memory_size), np.float32)
    assert isinstance(fast, NumpyActor)
    assert_close(fast._step(obs, state), Actor(policy, 0)._step(obs, state))


@pytest.mark.parametrize("memory", ["null", MEMORY])
@pytest.mark.parametrize("algo", ["ppo", "mappo", "coma"])
@pytest.mark.slow
def test_two_threads_learn_what_one_does(algo, memory, monkeypatch):
    monkeypatch.setattr(reinforcement, "CHUNK", 100)
    results = []
    for count, worth_sharing in ((1, math.inf), (1, 0), (2, 0)):
        monkeypatch.setattr(ppo, "_WORTH_SHARING", worth_sharing)
        line = f"algo={algo} {SMALL} env.num_envs=4 algo.network.memory={memory} threads={count}"
        learner = learner_of(advance(trainer(line), 200))
        batch = learner.compute_advantages(MinibatchMetrics())
        minibatch = next(learner.minibatches(batch.credit))
        assert len(threads._helpers) == count - 1
        metrics = learner.compute_gradients(batch, minibatch, 0.2, 0.05)
        metrics = {name: torch.tensor(float(value)) for name, value in metrics.items()}
        results.append((batch.target, gradients(learner.adam), metrics))
    assert_close(results[0], results[2])
    assert_close(results[1], results[2], rtol=0, atol=0)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_gets_a_helper_of_its_own():
    def work():
        threads.choose_threads(2, helper_has_work=True)
        first, second = threads.run([threading.get_ident] * 2, sharing=True)
        assert first != second

    work()
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def negated(method):
    def loss(*arguments):
        value, rest = method(*arguments)
        return -value, rest

    return loss


class FlippedLoss(PPOLoss):
    policy_loss = negated(PPOLoss.policy_loss)


class SameLoss(PPOLoss):
    pass


class FlippedSAC(SAC):
    policy_loss = negated(SAC.policy_loss)


def change_in_weights(line):
    made = trainer(f"{line} algo.learning_rate=1e-4")
    before = torch.cat([p.detach().flatten() for p in learner_of(made).policy.parameters()])
    after = torch.cat(
        [p.detach().flatten() for p in learner_of(advance(made, 300)).policy.parameters()]
    )
    return (after - before) / (after - before).norm()


@pytest.mark.parametrize(
    ("line", "change"),
    [
        (CARTPOLE, f"algo.loss={__name__}.FlippedLoss"),
        (f"algo=coma env.num_envs=4 {SMALL}", f"algo.loss={__name__}.FlippedLoss"),
        (f"{DIAL} algo.buffer_init_steps=280", f"algo._target_={__name__}.FlippedSAC"),
    ],
)
@pytest.mark.slow
def test_a_subclass_that_flips_the_loss_learns_the_opposite(line, change):
    usual = change_in_weights(line)
    assert usual @ change_in_weights(f"{line} fast_paths=false") > 0.99
    assert usual @ change_in_weights(f"{line} {change}") < -0.8


def test_so_does_a_replaced_method(monkeypatch):
    usual = change_in_weights(CARTPOLE)
    monkeypatch.setattr(PPOLoss, "policy_loss", negated(PPOLoss.policy_loss))
    assert usual @ change_in_weights(CARTPOLE) < -0.8


def is_fast(made):
    (actor,) = made.collector.actors.values()
    return "compute_gradients" in vars(learner_of(made)), isinstance(actor.actor, NumpyActor)


def test_the_setting_and_an_edit_of_the_source_turn_every_path_off(monkeypatch, said):
    assert (
        is_fast(trainer(CARTPOLE + "fast_paths=false")) == (False, False) and not threads._helpers
    )
    assert is_fast(trainer(CARTPOLE)) == (True, True)
    read = inspect.getsource
    monkeypatch.setattr(inspect, "getsource", lambda m: read(m) + "# edited" * (m is ppo_loss))
    monkeypatch.setattr(switch, "_is_unedited", switch._is_unedited.__wrapped__)
    assert is_fast(trainer(CARTPOLE)) == (False, False) and "were edited" in said.text


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (PPOLoss, "surrogate", staticmethod(lambda ratio, advantage, epsilon: ratio)),
        (PPOLoss, "surrogate", partialmethod(PPOLoss.surrogate)),
        (PPOLoss, "surrogate", mock.Mock()),
        (Distribution, "entropy", torch.no_grad()(Distribution.entropy)),
        (ppo_loss, "Distribution", type("Own", (Distribution,), {})),
        (ppo_loss, "select_rows", mock.Mock()),
        (Actor, "_step", lambda *arguments: None),
    ],
)
def test_so_does_any_kind_of_patch(owner, name, replacement, monkeypatch):
    monkeypatch.setattr(owner, name, replacement)
    assert is_fast(trainer(CARTPOLE)) == (False, False)


def test_a_hook_on_a_layer_is_used_in_acting_and_in_learning_alike():
    def double(module, inputs, output):
        fired.add(module)
        return 2 * output if isinstance(module, torch.nn.Linear) else output

    fired = set()
    with torch.nn.modules.module.register_module_forward_hook(double):
        made = advance(
            trainer(f"{CARTPOLE} algo.learning_rate=1e-12 algo.network.normalize=false"), 300
        )
    policy, critic = learner_of(made).networks().values()
    assert fired >= {policy, policy.body, policy.body.mlp, policy.logits, critic, critic.head.layer}
    assert made.behaviors["CartPole"].metrics.report()["Policy/KL"] < 1e-6

    for register in (policy.logits.register_forward_hook, policy.logits.weight.register_hook):
        switch.enabled = True
        assert switch.applies_to(policy)
        with register(double):
            assert not switch.applies_to(policy)


def test_a_subclass_that_changes_nothing_ends_where_the_plain_code_does():
    line = f"algo=coma env.num_envs=4 {SMALL}"
    own = change_in_weights(f"{line} algo.loss={__name__}.SameLoss")
    assert torch.equal(own, change_in_weights(f"{line} fast_paths=false"))


def test_a_subclass_of_the_policy_acts_for_itself():
    policy = learner_of(trainer(CARTPOLE)).policy
    own = type("Own", (Policy,), {})(policy.spec, policy.settings, "clip")
    assert type(make_actor(own, 0)) is Actor


@pytest.mark.parametrize("algo", ["ppo", "sac"])
@pytest.mark.parametrize("kind", ["one-hot", "soft", "blank", "learnt"])
def test_one_hot_goals_give_the_general_layers_outputs_and_gradients(algo, kind, monkeypatch):
    layer = learner_of(trainer(f"{toy('Goal')} algo={algo} {SMALL}")).policy.body.hyper
    layer = pickle.loads(pickle.dumps(copy.deepcopy(layer)))  # As a collector gets it.
    goals = layer.code.layers[0].in_features
    goal, x = torch.eye(goals)[torch.randint(goals, (40,))], torch.randn(40, layer.inputs)
    goal[7] = {"soft": 1 / goals, "blank": 0}.get(kind, goal[7])
    wrt = [x.requires_grad_(), *layer.parameters()]
    wrt += [goal.requires_grad_()] if kind == "learnt" else []
    made, weights_for = [], layer.weights_for
    monkeypatch.setattr(layer, "weights_for", lambda g: made.append(len(g)) or weights_for(g))
    fast, plain = layer(x, goal), HyperLayer.forward(layer, x, goal)
    assert made == [goals if kind == "one-hot" else 40, 40]
    assert_close(fast, plain)
    ours, theirs = (torch.autograd.grad(y.square().mean(), wrt) for y in (fast, plain))
    assert_close(ours, theirs)
