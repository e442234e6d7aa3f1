"""Users' hooks into a run."""

import itertools
from pathlib import Path

import pytest

import pipeline
from helpers import QUIET, SMALL, config_of, stage, toy, train, values, weights
from pipeline.errors import PipelineError
from pipeline.runs import checkpoints
from pipeline.runs.journal import curves

LINE = (
    SMALL
    + toy("Echo")
    + "algo=ppo max_steps=512 summary_freq=256 algo.learning_rate_schedule=constant "
)


def train_with(callback, more=""):
    return pipeline.train(*(QUIET + LINE + more).split(), callbacks=[callback])


class Diary(pipeline.Callback):
    def __init__(self):
        self.calls, self.error = [], "not ended"

    def on_start(self, training):
        self.calls.append(("start", training.steps))

    def on_tick(self, training):
        self.calls.append(("tick", None))

    def on_metrics(self, training, behavior, values, step):
        if "Environment/Return" in values:
            self.calls.append((behavior, step))

    def on_checkpoint(self, training):
        self.calls.append(("checkpoint", max(checkpoints.listed(training.folder))))

    def on_end(self, training, error):
        self.calls.append(("end", training.steps))
        self.error = error


class Counter(pipeline.Callback):
    saved = ("periods",)
    periods = 0

    def on_tick(self, training):
        if training.due(128):
            self.periods += 1
            training.log({"Mine/Periods": self.periods})


@pytest.mark.parametrize("rollout", ["lockstep", "overlap"])
def test_the_hooks_come_in_order_under_every_rollout(rollout):
    result = train_with(diary := Diary(), f"rollout={rollout}")
    names = [name for name, _ in itertools.groupby(name for name, _ in diary.calls)]
    assert names[:4] == ["start", "tick", "Toy", "tick"] and diary.error is None
    assert diary.calls[-2:] == [("end", result.steps), ("checkpoint", result.steps)]
    logged = [step for step, _ in curves(result.folder)["Environment/Return"]]
    assert [step for name, step in diary.calls if name == "Toy"] == logged


def test_a_callback_that_only_watches_changes_nothing():
    assert weights(train_with(Diary()).folder).equal(weights(train(LINE).folder))


def test_one_that_is_named_is_stored_with_its_state_and_goes_on_after_a_resume():
    folder = train(LINE + "callbacks=[test_callbacks.Counter]").folder
    stage(f"resume={folder} max_steps=768")
    assert curves(folder)["Mine/Periods"] == [(128 * n, n) for n in range(1, 7)]


def test_it_can_steer_save_and_stop():
    class Pilot(pipeline.Callback):
        def on_tick(self, training):
            if training.steps == 256:
                training.steer("algo.learning_rate=0.02")
                training.save()
                with pytest.raises(PipelineError, match="stage=steer changes only"):
                    training.steer("algo.beta=0.5", "algo.lambd=0.5")
            if training.steps == 528:
                training.stop()

    result = train_with(Pilot(), "max_steps=1e6 algo.learning_rate=1e-3")
    assert list(checkpoints.listed(result.folder)) == [256, 528] and result.eval_return is not None
    assert values(result, "Policy/Learning Rate") == pytest.approx([0.001, 0.02])
    algo = config_of(result.folder)["algo"]
    assert (algo["learning_rate"], algo["beta"]) == (0.02, 0.005)


def test_a_callback_that_fails_is_told_and_costs_no_training():
    class Broken(Diary):
        def on_tick(self, training):
            assert training.steps < 320, "a bug of the user's"

    with pytest.raises(AssertionError, match="a bug of the user's"):
        train_with(broken := Broken())
    (folder,) = Path("outputs").iterdir()
    assert isinstance(broken.error, AssertionError) and list(checkpoints.listed(folder)) == [320]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("my.Hook", "callbacks: cannot import 'my.Hook'"),
        ("toys.Echo", "should be a subclass of pipeline.Callback"),
        (print, "each should be a pipeline.Callback"),
    ],
)
def test_anything_else_is_refused_before_a_run_is_made(given, message):
    with pytest.raises(PipelineError, match=message):
        train_with(given)
    assert not Path("outputs").exists()


def test_the_example_halves_the_learning_rate_on_a_plateau():
    line = f"{LINE} {toy('Mortal')} summary_freq=80 max_steps=600 algo.learning_rate=0.01"
    result = train(f"{line} callbacks=[my_project.callback.HalveOnPlateau]")
    assert set(values(result, "Environment/Return")) == {5}  # Seven summaries, so two plateaus.
    assert config_of(result.folder)["algo"]["learning_rate"] == 0.0025


def test_state_that_cannot_be_stored_is_named_at_once_or_else_left_out(said):
    class Spoilt(Counter):
        def on_tick(self, training):
            self.periods = {1}

    result = train_with(spoilt := Spoilt())
    assert "Spoilt.saved cannot be stored" in said.text
    assert checkpoints.read_latest(result.folder)["steps"] == 512
    with pytest.raises(PipelineError, match="Spoilt.saved cannot be stored .*type set"):
        train_with(spoilt)
