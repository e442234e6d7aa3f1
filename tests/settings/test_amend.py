"""Changing a stored run's settings. Every way in changes just the keys that are named."""

import shutil
import threading
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

import pipeline
from helpers import QUIET, SMALL, build, command_of, config_of, contents, stage, toy, train
from pipeline.cli import learn
from pipeline.cli.main import run
from pipeline.errors import PipelineError
from pipeline.runs import checkpoints
from pipeline.settings.nested import flattened
from pipeline.system.files import read_json

QUICK = " evaluation.final_episodes=0 evaluation.interval=0 "
#: Many of its values are not the defaults, which is what a wrong resume would bring back.
STORED = (
    SMALL
    + QUICK
    + "algo=ppo env=soccer env.num_envs=2 env.kwargs.ticks=12 max_steps=48 keep_checkpoints=0 "
    + "algo.beta=0.02 algo.self_play={save_steps:100,window:3} algo.reward_signals.extrinsic.gamma=0.9"
)

STEERABLE = {"algo.learning_rate": st.floats(1e-5, 1e-2), "algo.beta": st.floats(0, 0.01)}
OTHERS = {
    "algo.lambd": st.floats(0, 0.9),
    "algo.num_epoch": st.integers(5, 9),
    "algo.beta_schedule": st.just("constant"),
    "algo.reward_signals.extrinsic.strength": st.floats(2, 3),
    "algo.self_play.window": st.integers(4, 9),
    "algo.self_play.swap_steps": st.integers(1, 999),
    "env.kwargs.ticks": st.integers(13, 20),
    "evaluation.max_ticks": st.integers(100, 999),
    "checkpoint_minutes": st.floats(11, 99),
    "tracking.patience": st.floats(1, 99),
}
WRONG = ["algo.typo=1", "algo.lambd=2", "algo.beta=[", "maxsteps=1", "ray.cpus=2", "max_lag=1"]
#: These are valid settings, which a run that has a checkpoint cannot go on with.
TOO_LATE = [
    "algo.network.hidden_units=8",
    "algo.reward_signals.rnd=true",
    "algo.self_play.initial_elo=5",
    "algo=sac",
    "env.agent_id=true",
    "env=baton",
    "env.kwargs.typo=1",
    "init_from=nowhere",
]


@st.composite
def overrides(draw, choices):
    """Some keys with new values, and a way to type each: dotted or as a block, with or without +."""
    keys = draw(st.lists(st.sampled_from(sorted(choices)), min_size=1, max_size=4, unique=True))
    named, words = {key: draw(choices[key]) for key in keys}, []
    for key, value in named.items():
        parts = key.split(".")
        dotted = draw(st.integers(1, len(parts)))
        for part in reversed(parts[dotted:]):
            value = f"{{{part}:{value}}}"
        words.append(f"{draw(st.sampled_from(['', '+', '++']))}{'.'.join(parts[:dotted])}={value}")
    return named, " ".join(words)


def changed(before, after):
    before, after = flattened(before), flattened(after)
    keys = before.keys() | after.keys()
    return {key: after.get(key) for key in keys if before.get(key, ...) != after.get(key, ...)}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return train(f"{STORED} output_dir={tmp_path_factory.mktemp('original')}").folder


def copy_of(original):
    """A fresh one for each example. It is where its settings say, so that `output_dir` stays."""
    shutil.rmtree("outputs", ignore_errors=True)
    folder = Path(shutil.copytree(original, Path("outputs", "run").absolute()))
    moved = config_of(folder) | {"output_dir": str(folder.parent)}
    (folder / "config.yaml").write_text(yaml.safe_dump(moved))
    return folder


@examples(max_examples=12)
@given(overrides(STEERABLE | OTHERS))
def test_a_resume_changes_exactly_the_named_keys(original, drawn):
    named, typed = drawn
    before = config_of(folder := copy_of(original))
    stage(f"resume={folder} {typed}")
    assert changed(before, config_of(folder)) == named


@examples(max_examples=12)
@given(overrides(STEERABLE | OTHERS))
def test_a_fork_changes_exactly_the_named_keys_and_nothing_of_its_parent(original, drawn):
    named, typed = drawn
    files = contents(folder := copy_of(original))
    fork = Path(stage(f"fork={folder}@48 {typed}")["folder"])
    assert changed(config_of(folder), config_of(fork)) == named | {"fork": f"{folder}@48"}
    assert contents(folder) == files


@given(overrides(STEERABLE | OTHERS), st.sampled_from(["evaluate", "export", "bots", "record"]))
def test_a_stage_changes_exactly_the_named_keys(original, drawn, name):
    named, typed = drawn
    used = command_of(f"stage={name} run={original} {typed}").settings
    assert changed(config_of(original), used.plain()) == named


@pytest.fixture
def training():
    """The folder of a run that trains in a thread, and logs nothing unless it is steered."""
    started, ended = threading.Event(), threading.Event()

    class Idle(pipeline.Callback):
        def on_tick(self, training):
            started.set()
            if ended.wait(0.02):
                training.stop()

    line = f"{QUIET} {STORED} max_steps=1e9 summary_freq=1e9 algo.buffer_size=1e5 algo.self_play.save_steps=1e8"
    thread = threading.Thread(target=lambda: pipeline.train(*line.split(), callbacks=[Idle()]))
    thread.start()
    try:
        assert started.wait(60)
        yield next(Path("outputs").absolute().iterdir())
    finally:
        ended.set()
        thread.join()


@examples(max_examples=6)
@given(overrides(STEERABLE), st.sampled_from([*WRONG, *TOO_LATE, "algo.lambd=0.5", "lesson.x=1"]))
def test_steering_changes_exactly_the_named_keys_or_nothing(training, drawn, refused):
    named, typed = drawn
    before, files = config_of(training), contents(training)
    with pytest.raises(PipelineError):
        stage(f"stage=steer run={training} {typed} {refused}")
    log = {training / "run.log": None}  # The run goes on writing its progress there.
    assert contents(training) | log == files | log
    stage(f"stage=steer run={training} {typed}")
    assert flattened(config_of(training)) == flattened(before) | named


@given(
    overrides(STEERABLE | OTHERS),
    st.sampled_from(WRONG + TOO_LATE),
    st.sampled_from(["resume={}", "fork={}@48", "resume={} rollout=overlap"]),
)
def test_a_refusal_leaves_every_file_as_it_was(original, drawn, refused, way):
    if refused == "max_lag=1":
        way = way.removesuffix(" rollout=overlap")  # Which would read it.
    folder = copy_of(original)
    files = contents("outputs")
    with pytest.raises(PipelineError):
        stage(f"{way.format(folder)} {drawn[1]} {refused}")
    assert contents("outputs") == files and list(Path("outputs").iterdir()) == [Path("outputs/run")]


@given(overrides(STEERABLE | OTHERS), st.sampled_from(WRONG))
def test_so_does_a_stage_that_is_refused(original, drawn, refused):
    files = contents(original.parent)
    with pytest.raises(PipelineError):
        stage(f"stage=evaluate run={original} {drawn[1]} {refused}")
    assert contents(original.parent) == files


#: Each of our keys, with its values and where a trainer file has it.
IN_A_FILE = {
    "learning_rate": (st.floats(1e-5, 2e-4), ["hyperparameters"]),
    "lambd": (st.floats(0, 0.9), ["hyperparameters"]),
    "num_epoch": (st.integers(5, 9), ["hyperparameters"]),
    "time_horizon": (st.integers(1, 60), []),
    "reward_signals.extrinsic.gamma": (st.floats(0.5, 0.9), []),
}


def write_trainer_file(edits):
    trainer = {"max_steps": 40, "hyperparameters": {"batch_size": 64, "buffer_size": 256}}
    for key, value in edits.items():
        *blocks, last = [*IN_A_FILE[key][1], *key.split(".")]
        block = trainer
        for name in blocks:
            block = block.setdefault(name, {})
        block[last] = value
    Path("game.yaml").write_text(yaml.safe_dump({"behaviors": {"Reach": trainer}}))


@pytest.fixture
def resume_unity():
    """A run of pipeline-learn that has a setting which its file cannot say, and its resume."""
    write_trainer_file({})
    arguments = ["game.yaml", f"--env={build()}", "--offline"]
    learn.run([*arguments, "behaviors.Reach.max_grad_norm=7"])
    shutil.copytree("results/ppo", "first")
    return lambda *more: learn.run([*arguments, "--resume", *more])


@examples(max_examples=6)
@given(
    st.fixed_dictionaries({}, optional={key: values for key, (values, _) in IN_A_FILE.items()}),
    overrides({"behaviors.Reach.beta": st.floats(0.1, 1), "tracking.patience": st.floats(1, 99)}),
    st.sampled_from(
        [
            "behaviors.Reach.typo=1",
            "algo.network.hidden_units=8",
            "run_name=q",
            "--experiment=q",
            "callbacks=[no.Such]",
            "--env-args --scene recall",
        ]
    ),
)
def test_pipeline_learn_changes_exactly_the_keys_that_are_edited_or_typed(
    resume_unity, edits, drawn, refused
):
    folder, (named, typed) = Path("results/ppo"), drawn
    shutil.rmtree(folder)  # Each example starts from the same run.
    shutil.copytree("first", folder)
    before, files = config_of(folder), contents("results")
    write_trainer_file(edits)
    with pytest.raises(PipelineError):
        resume_unity(*typed.split(), *refused.split())
    assert contents("results") == files

    resume_unity(*typed.split())
    edited = {f"behaviors.Reach.{key}": value for key, value in edits.items()}
    assert changed(before, config_of(folder)) == edited | named


def test_a_block_is_merged_into_the_runs_own_and_not_into_the_defaults(original):
    stage(f"resume={(folder := copy_of(original))} algo.self_play={{window:7}}")
    assert (
        config_of(folder)["algo"]["self_play"].items() >= {"window": 7, "save_steps": 100}.items()
    )

    pendulum = train(f"{SMALL} {QUICK} algo=ppo env=gym env.id=Pendulum-v1 max_steps=16").folder
    stage(f"resume={pendulum} env.kwargs={{g:5}}")
    assert config_of(pendulum)["env"]["kwargs"] == {"g": 5}


@pytest.mark.parametrize(
    ("line", "refused"),
    [
        ("env=gym env.id=CartPole-v1 rollout=overlap", "env.id=Pendulum-v1"),
        ("env=baton env.num_envs=2 rollout=overlap", "env.agent_id=true"),
        ("env=unity env.path=Game", "env.args=[--scene,recall]"),
    ],
)
def test_a_resume_that_the_game_refuses_does_not_spoil_the_run(line, refused):
    build()
    folder = train(f"{SMALL} {QUICK} algo=ppo max_steps=64 {line}").folder
    files = contents(folder)
    with pytest.raises(PipelineError):
        stage(f"resume={folder} max_steps=128 {refused}")
    assert read_json(folder / "summary.json")["status"] == "FINISHED"
    assert contents(folder) == files
    stage(f"resume={folder} max_steps=128")
    assert max(checkpoints.listed(folder)) >= 128


def test_a_limit_that_the_policy_was_built_with_cannot_change():
    line = f"{SMALL} {QUICK} algo=ppo env=gym env.id=ordinary:Match env.kwargs.act=far max_steps=16"
    with pytest.raises(PipelineError, match="env.action_limit was 5.0 and is now 50.0.*init_from"):
        stage(f"resume={train(line).folder} env.action_limit=50")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("init_from=nowhere", "init_from was None and is now nowhere. Only the start of a run"),
        ("continue_from=nowhere", "continue_from: the run has weights of its own"),
        ("experiment=other", "experiment: what is resumed keeps its name"),
        ("max_lag=2", "max_lag: lockstep has no lag"),
    ],
)
def test_a_resume_refuses_what_it_could_only_ignore(original, change, message):
    with pytest.raises(PipelineError, match=message):
        stage(f"resume={copy_of(original)} {change}")


def test_text_that_looks_like_an_interpolation_stays_text_in_a_stored_run():
    line = [*(QUIET + QUICK + toy("Echo")).split(), "max_steps=16", r"env.kwargs.note='\${seed}'"]
    folder = pipeline.train(*line).folder
    now = command_of(f"resume={folder} algo.beta=${{algo.learning_rate}}").settings
    assert (now.env.kwargs["note"], now.algo.beta) == ("${seed}", now.algo.learning_rate)


def test_a_file_that_builds_on_the_runs_own_changes_what_it_sets(original):
    Path("conf/env").mkdir(parents=True)
    Path("conf/env/long.yaml").write_text("defaults: [soccer, _self_]\nkwargs: {ticks: 99}")
    used = command_of(f"stage=evaluate run={original} env=long", "conf").settings
    assert changed(config_of(original), used.plain()) == {"env.kwargs.ticks": 99}


def test_a_new_difficulty_reaches_the_curriculum_that_took_it():
    folder = train(f"{SMALL} {QUICK} curriculum=auto env.num_envs=2 max_steps=16").folder
    now = command_of(f"resume={folder} env.difficulty.size.easy=7").settings
    assert now.curriculum.auto.parameters["size"].easy == 7


def test_a_sweep_of_forks_checks_every_job_first(original):
    with pytest.raises(PipelineError, match="(?s)No job was started.*hidden_units was 16"):
        run(["-m", f"fork={original}", "algo.network.hidden_units=16,8"])
