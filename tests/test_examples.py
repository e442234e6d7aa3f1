"""A researcher's own critic and loss."""

import ast
import re

import pytest
import torch

from helpers import ROOT, SMALL, advance, learner_of, recent_score, settings, toy, trainer
from pipeline.errors import PipelineError

OWN = ["algo.critic=my_project.critic.MeanCritic", "algo.loss=my_project.loss.PenaltyLoss"]


@pytest.mark.parametrize("own", OWN)
def test_an_example_changes_the_result_and_still_credits_a_sacrifice(own):
    def weights(line):
        made = trainer(f"algo=coma {SMALL} env.num_envs=4 fast_paths=false {line}")
        return torch.cat([p.flatten() for p in learner_of(advance(made, 300)).policy.parameters()])

    assert (weights(own) - weights("")).abs().max() > 1e-3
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
