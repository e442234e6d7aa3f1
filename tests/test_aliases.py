"""Programs that were written against the first release."""

import sys

import numpy as np
import pytest
import torch

import pipeline
from helpers import QUIET, SMALL, advance, learner_of, toy, trainer
from lives import SPEC, blank
from pipeline.algos.learner import Context, Learner
from pipeline.algos.ppo import PPOSettings
from pipeline.data.credit import Alone
from pipeline.data.episodes import EpisodeTracker
from pipeline.data.table import Table
from pipeline.rewards.signal import RewardSignal, Surroundings


def test_the_released_examples_train_and_resume(released_examples):
    result = pipeline.train(
        *QUIET.split(), algo="reinforce", env="line", config_dir=released_examples, max_steps=1e4
    )
    assert "released" in sys.modules["my_project.reinforce"].__file__
    assert result.eval_return > 0.9
    assert pipeline.train(resume=result.folder, max_steps=11_000).steps >= 11_000


class Acting(Learner):
    """It acts and observes for itself."""

    def __init__(self, settings: PPOSettings, context: Context):
        super().__init__(settings, context)
        self.table, self.observed = Table(context.spec), 0

    def observe(self, step, entry):
        self.observed += (completed := super().observe(step, entry))
        return completed

    def act(self, step, age):
        actions = super().act(step, age)
        actions.discrete[:, 0] = step.obs[0].argmax(1)
        return actions

    def learn(self):
        return {}


def test_a_learners_own_act_and_observe_are_called():
    made = advance(trainer(f"{toy('Echo')} algo._target_={__name__}.Acting max_steps=64"))
    assert learner_of(made).observed == made.steps == 64
    assert set(made.behaviors["Toy"].recent) == {1.0}


class Counting(RewardSignal):
    def __init__(self, settings, surroundings: Surroundings):
        super().__init__(settings, surroundings=surroundings)
        self.noticed = 0

    def reward(self, table, rows):
        return torch.zeros(len(rows))

    def notice(self, table, rows):
        super().notice(table, rows)
        self.noticed += len(rows)


def test_a_reward_signals_notice_is_called():
    signal = f"algo.reward_signals.own={{_target_:{__name__}.Counting,gamma:0.9,strength:1}}"
    made = advance(trainer(f"{toy('Echo')} {SMALL} {signal} max_steps=512"))
    assert learner_of(made).signals["own"].noticed == 512


def test_a_name_that_never_was_is_still_an_error():
    with pytest.raises(ImportError):
        from pipeline.data.credit import Lonely  # noqa: F401


def test_renamed_arguments_can_be_passed_by_their_old_names():
    table, step = Table(SPEC), blank([0, 1])
    assert table.add(step=step, entry=EpisodeTracker().record(step)) == slice(0, 2)
    assert Alone(table).pooled(reward=np.ones(2)).tolist() == [1, 1]
