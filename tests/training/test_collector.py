"""What passes between playing and learning."""

import numpy as np
import onnxruntime
import pytest

import pipeline
from helpers import SMALL, advance, learner_of, stage, toy, train, trainer, values
from pipeline.data.specs import ActionSpec, BehaviorSpec, Sensor
from pipeline.errors import PipelineError
from pipeline.runs.journal import curves

SAC = "algo=sac algo.batch_size=64 algo.network.hidden_units=16 algo.buffer_init_steps=100 algo.steps_per_update=8"


@pytest.mark.parametrize(
    ("algo", "loss"), [(f"algo=ppo {SMALL}", "Value"), (f"algo=coma {SMALL}", "Value"), (SAC, "Q1")]
)
@pytest.mark.slow
def test_a_critic_only_sensor_reaches_the_critic_and_nothing_else(algo, loss):
    line = f"{toy('Privileged')} {algo} algo.learning_rate=0.01"
    result = train(f"{line} max_steps=2048 summary_freq=512")
    assert values(result, f"Losses/{loss} Loss")[-1] < 0.05  # Blind, it is 0.125 or more.
    model = onnxruntime.InferenceSession(result.folder / "Toy.onnx")
    assert [each.name for each in model.get_inputs()] == ["obs_0"]
    assert pipeline.load_policy(result.folder).act([[1.0]]).continuous.shape == (1, 1)
    stage(f"resume={result.folder} max_steps=2560")
    step, resumed = curves(result.folder)[f"Losses/{loss} Loss"][-1]
    assert step == 2560 and resumed < 0.1  # The schedule's learning rate has risen again.
    stage(f"stage=record run={result.folder} episodes=4")
    (demo,) = result.folder.rglob("*.demo")
    clone = train(f"algo=bc {toy('Privileged')} demos={demo} max_steps=4")
    assert [sensor.name for sensor in pipeline.load_policy(clone.folder).spec.sensors] == [
        "nothing"
    ]


def test_what_would_show_a_policy_the_critics_sensor_is_refused():
    with pytest.raises(PipelineError, match="shared_critic: a critic-only sensor"):
        trainer(f"{toy('Privileged')} algo=ppo algo.shared_critic=true")
    spec = BehaviorSpec((Sensor("state", (1,), role="critic"), Sensor("eye", (1,))), ActionSpec(1))
    with pytest.raises(PipelineError, match="critic-only sensors after the others"):
        _ = spec.for_policy


def test_each_row_knows_the_weights_that_chose_its_action():
    made = advance(trainer(f"{toy('Echo')} {SMALL}"), 3 * 256 + 32)
    learner = learner_of(made)
    assert learner.version == 3 and set(learner.table["version"][learner.table.transitions()]) == {
        3
    }
    assert made.behaviors["Toy"].metrics.report()["Policy/Lag"] == 0
    table = learner_of(advance(trainer(f"{toy('Echo')} {SAC}"), 400)).table
    versions = table["version"][table.transitions()]
    assert (np.diff(versions) >= 0).all() and versions[0] == 0 and versions[-1] > 10


@pytest.mark.parametrize(("groups", "learners"), [("auto", 2), ("[[speaker_0,listener_0]]", 1)])
def test_a_group_that_spans_behaviours_is_known_as_one(groups, learners):
    line = (
        f"env=pettingzoo env.id=mpe2.simple_speaker_listener_v4 env.num_envs=2 env.groups={groups}"
    )
    assert len(advance(trainer(line), 200).behaviors) == learners
