"""A researcher's own critic and loss."""

import ast
import re

import pytest
import torch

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
from pipeline.errors import PipelineError
from pipeline.nets.critics import CounterfactualCritic

OWN = ["algo.critic=my_project.critic.MeanCritic", "algo.loss=my_project.loss.PenaltyLoss"]


@pytest.mark.parametrize("own", OWN)
def test_an_example_changes_the_result_and_still_credits_a_sacrifice(own):
    def trained(line):
        made = trainer(f"algo=coma {SMALL} env.num_envs=4 fast_paths=false {line}")
        return torch.cat([p.flatten() for p in learner_of(advance(made, 300)).policy.parameters()])

    assert (trained(own) - trained("")).abs().max() > 1e-3
    line = f"{toy('Sacrifice')} algo=coma {SMALL} algo.learning_rate=0.01 max_steps=6000 {own}"
    assert recent_score(line) > 0.8


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("algo.critic=countrfactual", "algo.critic: .*Did you mean 'counterfactual'"),
        ("algo.critic=my_project.loss.PenaltyLoss", "algo.critic: .*subclass of pipeline.nets"),
        ("algo.loss=my_project.los.PenaltyLoss", "algo.loss: cannot import"),
    ],
)
def test_a_wrong_class_is_refused_by_its_key(line, message):
    with pytest.raises(PipelineError, match=message):
        settings(line)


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
    rows = re.findall(r"(?m)^\| `(pipeline[\w.]*)` \|(.*)", (ROOT / "docs/python.md").read_text())
    public = {(module, name) for module, names in rows for name in re.findall(r"`(\w+)`", names)}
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
