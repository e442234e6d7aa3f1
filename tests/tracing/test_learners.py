"""Each learner's traced step against its plain one, and what users write against both."""

import weakref

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import pipeline
import toys
from helpers import SMALL, SteerAt, advance, learner_of, slow_but, toy, train, trainer, weights
from pipeline.algos.ppo_loss import PPOLoss
from pipeline.algos.sac import SAC
from pipeline.nets import players
from pipeline.nets.batch import tensor
from pipeline.nets.layers import MLP
from pipeline.nets.players import Actor
from pipeline.tracing import traced
from team_games import game

MEMORY = " algo.network.memory={memory_size:6,sequence_length:4} "
CARTPOLE = f" algo=ppo env=gym env.id=CartPole-v1 env.num_envs=4 {SMALL} "
REPLAY = f" {SMALL} algo.buffer_size=2000 algo.buffer_init_steps=400 algo.steps_per_update=16 "
TEAM = game("Toll") + " env.groups=[[porter_0,runner_0]] "
SOFT = f"{toy('Hybrid')} algo=sac {REPLAY}"
CASES = {
    "ppo": toy("Hybrid") + f"algo=ppo {SMALL} algo.reward_signals.rnd=true",
    "shared critic": f"{CARTPOLE} algo.shared_critic=true algo.joint_ratio=false",
    "memory": CARTPOLE + MEMORY,
    "mappo": f"algo=mappo env=baton env.num_envs=4 {SMALL}",
    "coma": f"algo=coma env.num_envs=4 {SMALL}",
    "coma with memory": f"algo=coma env.num_envs=4 {SMALL} {MEMORY}",
    "team": f"{TEAM} algo=coma {SMALL}",
    "own loss": f"algo=coma env.num_envs=4 {SMALL} algo.loss=my_project.loss.PenaltyLoss",
    "coma_2018": f"algo=coma_2018 env.num_envs=4 {SMALL}",
    "sac": SOFT,
    "plain twins": f"{SOFT} algo.critic_batch_norm=false algo.policy_q=first algo.n_step=3",
    "sac with memory": SOFT + MEMORY,
    "own sac": f"{SOFT} algo._target_=my_project.sac.HuberSAC",
    "masac": f"algo=masac env.num_envs=4 {REPLAY}",
    "masac for a team": f"{TEAM} algo=masac {REPLAY}",
    "qmix": f"algo=qmix env.num_envs=4 {REPLAY}",
    "vdn": f"algo=vdn env.num_envs=4 {REPLAY}",
}


@pytest.fixture(autouse=True)
def from_the_first_step(monkeypatch):
    monkeypatch.setattr(traced, "PATIENCE", 0)
    monkeypatch.setattr(players, "_PATIENCE", 0)


def trained(line, steps=600):
    """The learner, and how far each of its weights moved. A small rate keeps two runs alike."""
    made = trainer(f"{line} algo.learning_rate=1e-4")
    networks = torch.nn.ModuleList(learner_of(made).networks().values())
    before = torch.nn.utils.parameters_to_vector(networks.parameters()).detach()
    advance(made, steps)
    after = torch.nn.utils.parameters_to_vector(networks.parameters()).detach()
    return learner_of(made), after - before


def error(change, plain):
    return float((change - plain).norm() / plain.norm())


@pytest.mark.parametrize("case", slow_but(CASES, "ppo", "memory", "team", "sac", "masac", "qmix"))
def test_a_traced_learner_ends_where_a_plain_one_does(case, said):
    learner, change = trained(CASES[case])
    assert learner.traced._sessions and "plain torch" not in said.text
    plain, expected = trained(f"{CASES[case]} fast_paths=false")
    assert not plain.traced._sessions and error(change, expected) < 0.02


def test_cloning_is_traced_too():
    pipeline.record(toys.aim, "demos", *toy("Aim").split(), episodes=200)
    line = f"{toy('Aim')} algo=bc demos=demos algo.batch_size=32"
    learner, change = trained(line)
    assert learner.cloning_step.traced._sessions
    assert error(change, trained(f"{line} fast_paths=false")[1]) < 0.02


def negated(method):
    def loss(*arguments):
        value, rest = method(*arguments)
        return -value, rest

    return loss


class FlippedLoss(PPOLoss):
    policy_loss = negated(PPOLoss.policy_loss)
    value_loss = negated(PPOLoss.value_loss)


class FlippedSAC(SAC):
    policy_loss = negated(SAC.policy_loss)
    critic_loss = negated(SAC.critic_loss)


class Weighted(PPOLoss):
    """Reads the minibatch's rows as the manual shows."""

    def value_loss(self, batch, minibatch):
        loss, metrics = super().value_loss(batch, minibatch)
        weight = batch.advantage[tensor(minibatch.rows, self.policy.device)].abs().mean()
        return -loss * weight * batch.target[minibatch.rows].std(), metrics | {"Mine": weight}


class Annealed(PPOLoss):
    saved, calls = ("calls",), 0

    def surrogate(self, ratio, advantage, epsilon):
        self.calls += 1
        return super().surrogate(ratio, advantage, epsilon) * (1 if self.calls < 20 else -1)


@pytest.mark.parametrize(
    ("line", "own", "is_traced"),
    [
        (CARTPOLE, f"algo.loss={__name__}.FlippedLoss", True),
        (CARTPOLE, f"algo.loss={__name__}.Weighted", True),
        (SOFT, f"algo._target_={__name__}.FlippedSAC", True),
        (CARTPOLE, f"algo.loss={__name__}.Annealed", False),
        (CASES["coma"], "algo.critic=my_project.critic.MeanCritic", False),
    ],
)
def test_a_users_own_code_is_what_runs(line, own, is_traced, said):
    learner, change = trained(f"{line} {own}")
    assert bool(learner.traced._sessions) == is_traced
    assert said.text.count("runs as plain torch") == (not is_traced)
    assert error(change, trained(f"{line} {own} fast_paths=false")[1]) < 0.02
    if "critic=" not in own:
        assert error(change, trained(line)[1]) > 0.05


def test_an_edited_layer_is_used_in_acting_and_in_learning_alike(monkeypatch):
    usual = trained(CARTPOLE)[1]
    monkeypatch.setattr(MLP, "forward", lambda mlp, x: mlp.layers[1](mlp.layers[0](x).cos()))
    learner, change = trained(CARTPOLE)
    assert learner.traced._sessions and error(change, usual) > 0.5
    assert error(change, trained(f"{CARTPOLE} fast_paths=false")[1]) < 0.02


def test_one_learner_that_cannot_be_traced_leaves_the_others_traced():
    line = f"{toy('Uneven')} algo=ppo {SMALL}"
    made = trainer(line)
    first, second = (behavior.learner for behavior in made.behaviors.values())
    first.loss = Annealed(first.policy, first.critic)
    advance(made, 1500)
    assert first.traced.obstacle and second.traced._sessions


def test_a_steered_setting_reaches_the_graph(said):
    def after(*steering, more=""):
        line = f"{SOFT} max_steps=900 {more}".split()
        quiet = ["tracking.mode=offline", "evaluation={gif:false,final_episodes:0}"]
        return weights(pipeline.train(*line, *quiet, callbacks=[SteerAt(600, *steering)]).folder)

    usual, steered = after(), after("algo.learning_rate=1e-5")
    plain = after("algo.learning_rate=1e-5", more="fast_paths=false")
    assert (steered - plain).norm() < 0.1 * (steered - usual).norm()
    assert "plain torch" not in said.text


@pytest.mark.parametrize("patience", [3, 1000])
def test_a_resume_is_exact_whenever_the_graph_was_built(patience, monkeypatch):
    monkeypatch.setattr(traced, "PATIENCE", patience)
    monkeypatch.setattr(players, "_PATIENCE", 10 * patience)
    line = f"algo=coma env.num_envs=4 {SMALL} algo.num_epoch=1 algo.learning_rate_schedule=constant algo.beta_schedule=constant "
    whole, half = train(line + "max_steps=3000"), train(line + "max_steps=600")
    assert weights(train(f"resume={half.folder} max_steps=3000").folder).equal(
        weights(whole.folder)
    )


@pytest.mark.parametrize("agents", [1, 5, 32, 70])
@pytest.mark.parametrize("memory", ["", MEMORY])
def test_traced_acting_is_the_policys_own_step_and_follows_its_weights(memory, agents):
    policy = learner_of(advance(trainer(toy("Hybrid") + SMALL + memory), 300)).policy
    rng, actor = np.random.default_rng(0), Actor(policy, 0)
    for _ in range(4):
        obs = [rng.standard_normal((agents, *s.shape), np.float32) for s in policy.spec.sensors]
        state = rng.standard_normal((agents, policy.settings.memory_size), np.float32)
        policy.body.mlp.layers[0].bias.data += 0.1
        expected = policy.step([*map(torch.from_numpy, obs)], torch.from_numpy(state))
        assert_close(actor._step(obs, state), [each.detach().numpy() for each in expected])
    assert len(actor.traced._sessions) == 1


def test_a_dropped_actor_frees_its_graphs_at_once():
    policy = learner_of(trainer(CARTPOLE)).policy
    actor = Actor(policy, 0)
    for _ in range(3):
        actor._step([np.zeros((2, 4), np.float32)], np.zeros((2, 0), np.float32))
    (session,) = map(weakref.ref, actor.traced._sessions.values())
    del actor
    assert session() is None
