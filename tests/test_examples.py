"""A researcher's own critic and loss."""

import ast

import pytest
import torch

import make_api
from helpers import (
    ROOT,
    SMALL,
    advance,
    learner_of,
    recent_score,
    settings,
    stage,
    toy,
    train,
    trainer,
    weights,
)
from pipeline.algos.ppo_loss import PPOLoss
from pipeline.algos.sac import SAC
from pipeline.errors import PipelineError
from pipeline.nets.critics import CounterfactualCritic

OWN = ["algo.critic=my_project.critic.MeanCritic", "algo.loss=my_project.loss.PenaltyLoss"]


@pytest.mark.parametrize("own", OWN)
@pytest.mark.slow
def test_an_example_changes_the_result_and_still_credits_a_sacrifice(own):
    line = f"algo=coma {SMALL} env.num_envs=4 fast_paths=false "
    assert (policy_after(line + own) - policy_after(line)).abs().max() > 1e-3
    line = f"{toy('Sacrifice')} algo=coma {SMALL} algo.learning_rate=0.01 max_steps=6000 {own}"
    assert recent_score(line) > 0.8


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("algo.critic=countrfactual", "algo.critic: .*Did you mean 'counterfactual'"),
        ("algo.critic=my_project.loss.PenaltyLoss", "algo.critic: .*subclass of pipeline.nets"),
        ("algo.loss=my_project.los.PenaltyLoss", "algo.loss: cannot import"),
        (f"{OWN[1]} algo.loss_kwargs.wieght=2", "algo.loss_kwargs: .*PenaltyLoss.*'wieght'"),
        ("algo.critic_kwargs.heads=2", "algo.critic_kwargs: .*'heads'"),
    ],
)
def test_a_wrong_class_is_refused_by_its_key(line, message):
    with pytest.raises(PipelineError, match=message):
        settings(line)


class Wider(CounterfactualCritic):
    def __init__(self, spec, network, streams, layers):
        super().__init__(spec, network.model_copy(update={"num_layers": layers}), streams)


class Joint(PPOLoss):
    joint_ratio = True


def policy_after(line, steps=300):
    learner = learner_of(advance(trainer(line), steps))
    return torch.cat([p.flatten() for p in learner.policy.parameters()])


def test_a_loss_and_a_critic_take_settings_of_their_own():
    line = f"algo=coma {SMALL} env.num_envs=4 "
    usual, heavier = (policy_after(f"{line}{OWN[1]} algo.loss_kwargs.weight={w}") for w in (1, 9))
    assert (usual - heavier).abs().max() > 1e-4
    line += f"algo.critic={__name__}.Wider max_steps=300 "
    assert len(learner_of(trainer(line + "algo.critic_kwargs.layers=3")).critic.mlp.layers) == 3
    folder = train(line + "algo.critic_kwargs.layers=3").folder
    with pytest.raises(PipelineError, match="algo.critic_kwargs.layers was 3 and is now 2"):
        stage(f"resume={folder} algo.critic_kwargs.layers=2")


@pytest.mark.slow
def test_a_loss_can_ask_for_a_joint_ratio_itself():
    line = f"algo=ppo {SMALL} env=vmas env.id=navigation env.num_envs=4 fast_paths=false "
    line += "algo.joint_ratio=false "
    own = policy_after(f"{line} algo.loss={__name__}.Joint", 600)
    assert torch.equal(own, policy_after(f"{line} algo.joint_ratio=true", 600))
    assert not torch.equal(own, policy_after(line, 600))


PENDULUM = "algo=sac env=gym env.id=Pendulum-v1 algo.buffer_init_steps=256 fast_paths=false "


@pytest.mark.slow
def test_the_sac_example_changes_the_result_unless_its_delta_is_huge():
    own = f"{PENDULUM} algo._target_=my_project.sac.HuberSAC"
    usual = policy_after(PENDULUM, 320)
    assert (policy_after(f"{own} algo.delta=0.01", 320) - usual).abs().max() > 1e-4
    torch.testing.assert_close(policy_after(f"{own} algo.delta=1e6", 320), usual)


class WithMetrics(SAC):
    def policy_loss(self, batch, alpha):
        return super().policy_loss(batch, alpha)[0], {}


class Summed(SAC):
    def critic_loss(self, *arguments):
        errors, values = super().critic_loss(*arguments)
        return errors.sum(), values


@pytest.mark.parametrize("name", ["WithMetrics", "Summed"])
def test_a_sac_loss_that_returns_something_else_is_told_what_is_wanted(name):
    with pytest.raises(PipelineError, match=f"{name}.*_loss must return two tensors"):
        policy_after(f"{PENDULUM} algo._target_={__name__}.{name}", 320)


class Broadcasting(PPOLoss):
    def surrogate(self, ratio, advantage, epsilon):
        return ratio[:, 0] * advantage


class NoBaseline(CounterfactualCritic):
    def features(self, *arguments):
        return super().features(*arguments)[:, :1]


@pytest.mark.parametrize(
    ("own", "message"),
    [
        (f"loss={__name__}.Broadcasting", r"Broadcasting.surrogate .* \[64, 64\] .* \[64, 1\]"),
        (
            f"critic={__name__}.NoBaseline",
            r"NoBaseline.features .* \[\d+, 2, 16\] .* \[\d+, 1, 16\]",
        ),
    ],
)
def test_a_wrong_shape_is_refused_and_not_broadcast(own, message):
    with pytest.raises(PipelineError, match=message):
        advance(trainer(f"algo=coma {SMALL} env.num_envs=4 algo.{own}"), 300)


class Annealed(PPOLoss):
    saved = ("scale",)
    scale = 1.0

    def surrogate(self, ratio, advantage, epsilon):
        self.scale *= 0.9
        return self.scale * super().surrogate(ratio, advantage, epsilon)

    def value_loss(self, batch, minibatch):
        if self.scale == 0.9:  # Nothing has been learnt yet, so the critic still agrees.
            rows = minibatch.rows
            features = self.critic.features(batch.critic_inputs, batch.actions, batch.credit, rows)
            now = self.critic(features, minibatch, batch.critic_memory)
            torch.testing.assert_close(now, batch.estimates[rows], atol=1e-3, rtol=1e-3)
        return super().value_loss(batch, minibatch)


def test_a_loss_keeps_its_state_across_a_resume():
    line = f"algo=coma {SMALL} env.num_envs=4 max_steps=900 checkpoint_interval=400 "
    folder = train(f"{line} algo.loss={__name__}.Annealed").folder
    whole = weights(folder)
    for late in sorted(folder.glob("checkpoints/step-*"))[1:]:
        late.unlink()
    stage(f"resume={folder}")
    assert torch.equal(weights(folder), whole)


def test_the_examples_import_only_public_names():
    public = {(module, name) for module, names in make_api.PUBLIC.items() for name in names}
    imported = {
        (node.module, alias.name)
        for path in ROOT.glob("examples/my_project/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("pipeline")
        for alias in node.names
    }
    assert len(imported) > 20 and not imported - public
    for module, name in public:
        exec(f"from {module} import {name}")
