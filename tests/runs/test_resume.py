"""Checkpoints, resuming, warm starts, and faults that must not cost a run."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import pipeline
import toys
from helpers import (
    QUIET,
    SMALL,
    command,
    command_of,
    config_of,
    contents,
    slow_but,
    stage,
    start,
    toy,
    train,
    untimed,
    values,
    wait_until,
    weights,
)
from pipeline.errors import NotFiniteError, PipelineError
from pipeline.runs import checkpoints, migrations
from pipeline.runs.journal import curves
from pipeline.system.files import read_json
from pipeline.tracking.store import connect, store_uri

EVERY = " max_steps=1500 checkpoint_interval=400 summary_freq=100 keep_checkpoints=0 evaluation.interval=500 evaluation.episodes=2 evaluation.final_episodes=2 "
MEMORY = " algo.network.memory={memory_size:8,sequence_length:4} "
SAC = "algo=sac algo.buffer_init_steps=200 algo.steps_per_update=30 " + SMALL
SELF_PLAY = (
    " algo.self_play={save_steps:200,swap_steps:150,team_change:300,window:2,sampling:prioritized} "
)
SOCCER = " env=soccer env.num_envs=4 env.kwargs.ticks=12 "
IMITATION = " algo.behavioral_cloning.demo_path=demos algo.reward_signals.gail={demo_path:demos,use_vail:true} "
EASY = " env.num_envs=8 curriculum.lessons.dungeon.0.completion_criteria={threshold:0,min_lesson_length:8} "
CASES = {
    "lessons": SMALL + EASY + "curriculum.revisit=0.3" + MEMORY,
    "auto": SMALL + "env.num_envs=8 curriculum=auto curriculum.auto={window:4,aim:0.01}",
    "self-play": SMALL + SOCCER + SELF_PLAY + MEMORY,
    "asymmetric": SMALL + toy("Uneven") + SELF_PLAY,
    "novelty": SMALL
    + "algo=ppo env=baton env.num_envs=8 algo.reward_signals={rnd:true,curiosity:true}",
    "sac": SAC + toy("Hybrid") + MEMORY,
    "imitation": SAC + toy("Aim") + IMITATION,
    "team": SMALL + EASY + "algo=coma env.share_policy=false" + MEMORY,
    "qmix": SMALL + EASY + "algo=qmix algo.buffer_init_steps=200 algo.n_step=2" + MEMORY,
    "masac": SMALL
    + EASY
    + "algo=masac algo.buffer_init_steps=200 algo.steps_per_update=64"
    + MEMORY,
    "vdn": SMALL + SOCCER + SELF_PLAY + "algo=vdn algo.buffer_init_steps=200",
    "coma_2018": SMALL + EASY + "algo=coma_2018 algo.target_update_interval=3" + MEMORY,
    "offline": toy("Aim") + "algo=bc demos=demos",
    "online": toy("Aim")
    + "algo=bc algo.teacher=toys:aim algo.steps_per_round=300 algo.batches_per_round=2",
}


def cut_back(folder, keep):
    """Leave a copy of the run as if it had been killed after its `keep`th checkpoint."""
    copy = Path(shutil.copytree(folder, "moved/elsewhere"))
    for path in list(checkpoints.listed(copy).values())[keep:]:
        path.unlink()
    return copy


@pytest.mark.parametrize("case", slow_but(CASES, "lessons", "self-play", "sac"))
def test_a_resumed_or_forked_run_ends_bit_for_bit_the_same(case):
    if "demos" in CASES[case]:
        pipeline.record(toys.aim, "demos", *toy("Aim").split(), episodes=200)
    whole = train(EVERY + CASES[case])
    copy = cut_back(whole.folder, 2)
    (copy / "journal.jsonl").unlink()
    stage(f"resume={copy}")
    assert weights(copy).equal(weights(whole.folder))
    logged = untimed(whole.folder)
    assert all(points == logged[key][-len(points) :] for key, points in untimed(copy).items())
    fork = Path(stage(f"fork={whole.folder}@{list(checkpoints.listed(whole.folder))[2]}")["folder"])
    assert weights(fork).equal(weights(whole.folder)) and untimed(fork) == logged


@pytest.mark.skipif(sys.platform == "win32", reason="kills with a signal")
@pytest.mark.slow
def test_sigkill_then_resume_gives_the_same_weights_and_the_same_points():
    line = SMALL + EASY + EVERY + "max_steps=6000"
    process = start(*(QUIET + line).split(), "output_dir=killed")
    wait_until(lambda: len(list(Path().glob("killed/*/checkpoints/step*s"))) > 2)
    process.kill()
    process.communicate()
    (folder,) = Path("killed").iterdir()
    assert read_json(folder / "summary.json")["status"] == "RUNNING"
    stage(f"resume={folder}")
    whole = train(line).folder
    assert weights(folder).equal(weights(whole)) and untimed(folder) == untimed(whole)


def test_evaluation_does_not_disturb_training():
    line = SAC + toy("Aim") + EVERY
    assert weights(train(line).folder).equal(weights(train(line + "evaluation.interval=0").folder))


@pytest.mark.slow
def test_a_resume_applies_and_records_its_overrides_even_from_mlflow_alone():
    first = train(
        SMALL + toy("Echo") + "max_steps=512 summary_freq=128 algo.learning_rate_schedule=constant"
    )
    stage("stage=sync")
    run_id = read_json(first.folder / "summary.json")["run_id"]
    shutil.rmtree(first.folder)
    folder = Path(stage(f"resume={run_id} max_steps=1024 algo.learning_rate=0.005")["folder"])
    stage("stage=sync")
    client = connect(store_uri(Path("outputs").absolute()), Path("outputs"))
    (run,) = client.search_runs(["1"])
    assert (run.info.run_id, run.info.status) == (run_id, "FINISHED")
    assert (run.data.tags["resume.1.max_steps"], run.data.tags["resume.1.algo.learning_rate"]) == (
        "1024",
        "0.005",
    )
    history = sorted(
        (m.step, m.value) for m in client.get_metric_history(run_id, "Policy/Learning Rate")
    )
    assert history == [(256, 0.002), (512, 0.002), (768, 0.005), (1024, 0.005)]
    assert Path(stage(f"resume={run_id}")["folder"]) == folder


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ("algo.network.hidden_units=32", "algo.network.hidden_units was 16 and is now 32"),
        ("algo.network.memory=true", "algo.network.memory was None"),
        ("algo=ppo", "algo.critic"),
        ("algo.reward_signals.rnd=true", "algo.reward_signals.rnd"),
        ("env._target_=toys.Hybrid", "'Toy' has changed since its checkpoint"),
    ],
)
def test_a_change_of_shape_is_refused_by_name(change, key):
    folder = train(SMALL + toy("Echo") + "max_steps=32").folder
    before = (folder / "config.yaml").read_text()
    with pytest.raises(PipelineError, match=key):
        stage(f"resume={folder} {change}")
    assert (folder / "config.yaml").read_text() == before


def test_a_resumed_environment_gets_the_present_lesson_first(monkeypatch):
    told, original = [], toys.Graded.set_parameters
    lessons = ",".join(
        f"{{name:n,parameters:{{level:{n}}},completion_criteria:{{threshold:{n // 3},min_lesson_length:1}}}}"
        for n in (1, 2, 3, 4)
    )
    folder = train(toy("Graded") + f"max_steps=400 curriculum.lessons.l=[{lessons}]").folder
    monkeypatch.setattr(
        toys.Graded,
        "set_parameters",
        lambda env, p: (told.append(p["level"].value), original(env, p)),
    )
    stage(f"resume={folder} max_steps=500 evaluation.final_episodes=0")
    assert set(told) == {3}


def test_episodes_restart_where_the_game_cannot_be_saved():
    """Each episode has ten steps, so one that was joined across the resume would have more."""
    line = "algo=ppo env=gym env.id=ordinary:Match env.num_envs=1 max_steps=25 summary_freq=5"
    folder = train(SMALL + line).folder
    stage(f"resume={folder} max_steps=60")
    lengths = curves(folder)["Environment/Episode Length"]
    assert lengths == [(10, 10), (20, 10), (35, 10), (45, 10), (55, 10)]


def test_a_resume_changes_what_it_names_and_whatever_followed_that():
    line = f"{SMALL} env.num_envs=4 max_steps=100 algo.num_epoch=1 behaviors.Dungeon.beta=0.02"
    folder = train(line).folder

    def saved(change):
        stage(f"resume={folder} {change}")
        return yaml.safe_load((folder / "config.yaml").read_bytes())

    now = saved("+algo=coma env=dungeon algo.lambd=0.5 algo.beta=0.3 env.kwargs.size=5")
    own = now["behaviors"]["Dungeon"]
    assert (now["algo"]["num_epoch"], now["env"]["num_envs"]) == (1, 4)
    assert (own["lambd"], own["beta"], now["algo"]["beta"]) == (0.5, 0.02, 0.3)
    assert now["curriculum"]["lessons"]["dungeon"][-1]["parameters"]["size"]["value"] == 5
    assert saved("curriculum=none max_steps=200")["curriculum"]["lessons"] == {}
    with pytest.raises(PipelineError, match="trained Dungeon, but the environment now has Baton"):
        saved("env=baton")
    assert saved("")["env"]["name"] == "dungeon"


def test_a_run_that_reached_its_target_stays_finished():
    result = train(f"{SMALL} env.num_envs=4 evaluation={{interval:100,episodes:1,target:0}}")
    assert stage(f"resume={result.folder}")["steps"] == result.steps < 200


def test_no_burst_of_updates_follows_a_resume_without_replay():
    folder = train(SAC + toy("Aim") + "max_steps=800 algo.save_replay_buffer=false").folder
    stage(f"resume={folder} max_steps=1120 algo.steps_per_update=16")
    first, second = (
        checkpoints.read(path)["trainer"]["behaviors"]["Toy"]["learner"]
        for path in checkpoints.listed(folder).values()
    )
    # Of 20 ticks, the first completes no stored transition, and 12 more fall short of 200.
    assert first["table"] is None
    assert second["critic_adam"]["steps"] - first["critic_adam"]["steps"] == 7


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-50], lambda data: data[:-1] + bytes([data[-1] ^ 1])]
)
def test_a_damaged_checkpoint_gives_an_announced_fall_back(damage, said):
    folder = train(SMALL + toy("Echo") + EVERY + "keep_checkpoints=2").folder
    wanted, (before, last) = weights(folder), checkpoints.listed(folder).values()
    last.write_bytes(damage(last.read_bytes()))
    stage(f"resume={folder}")
    assert f"Falling back to {before.name}" in said.text and weights(folder).equal(wanted)


def test_a_checkpoint_that_may_be_sound_is_never_deleted(monkeypatch):
    folder = train(SMALL + toy("Echo") + EVERY + "keep_checkpoints=2").folder
    files, (_, last) = contents(folder), checkpoints.listed(folder).values()

    def busy(path, *arguments, original=checkpoints.safe_open):
        if Path(path) == last:
            raise OSError("the share is busy")
        return original(path, *arguments)

    def faulty(checkpoint, written_in):
        return checkpoint["a key that a migration expects"]

    for module, name, patched, error in [
        (checkpoints, "safe_open", busy, "Cannot read .*the share is busy"),
        (migrations, "migrate", faulty, "a key that a migration expects"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(module, name, patched)
            with pytest.raises((PipelineError, KeyError), match=error):
                stage(f"resume={folder} max_steps=1300")
        assert contents(folder) == files

    last.write_bytes(damaged := files[last][:-50])
    stage(f"resume={folder} max_steps=1300")
    assert last.with_suffix(".damaged").read_bytes() == damaged


@pytest.mark.parametrize("lost", [None, "journal.jsonl"])
def test_settings_that_were_cut_at_the_end_of_any_line_come_from_a_copy(lost):
    folder = train(SMALL + toy("Echo") + "max_steps=32 curriculum.parameters.level=2").folder
    whole, lines = config_of(folder), (folder / "config.yaml").read_text().splitlines(True)
    if lost:
        (folder / lost).unlink()
    for kept in (1, 10, len(lines) // 2, len(lines) - 1):
        (folder / "config.yaml").write_text("".join(lines[:kept]))
        assert command_of(f"resume={folder}").settings.plain() == whole


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("observation", "sensor 'vector' sent a NaN"),
        ("reward", "a reward is a NaN"),
        ("huge", "A gradient of"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_is_named_and_never_saved(fault, message):
    with pytest.raises(NotFiniteError, match=message):
        train(
            SMALL
            + toy("Faulty")
            + EVERY
            + f"evaluation.interval=0 env.kwargs={{tick:40,fault:{fault}}}"
        )
    (folder,) = Path("outputs").iterdir()
    assert weights(folder).isfinite().all() and (folder / "Toy.onnx").exists()
    assert stage(f"resume={folder} env.kwargs.tick=0")["status"] == "FINISHED"


@pytest.mark.skipif(sys.platform == "win32", reason="limits file sizes with setrlimit")
@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_whole():
    import resource

    line = (
        SAC
        + toy("Aim")
        + "algo.buffer_size=1e5 algo.buffer_init_steps=1e5 checkpoint_interval=1000 max_steps=2e4"
    )
    limit = (400_000, 400_000)
    code, output = command(
        *(QUIET + line).split(), preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    )
    assert code == 1 and "If the disk is full" in output and "Traceback" not in output
    (folder,) = Path("outputs").iterdir()
    assert all(checkpoints.read(path) for path in (folder / "checkpoints").iterdir())
    stage(f"resume={folder}")
    ours, unbroken = (
        checkpoints.read_latest(each)["trainer"]["behaviors"]["Toy"]["learner"]["table"]["columns"]
        for each in (folder, train(line).folder)
    )
    assert len(ours["reward"]) >= 20_000
    assert all(np.array_equal(ours[name], unbroken[name]) for name in unbroken)


def test_checkpoints_also_come_by_the_clock_and_a_target_stops_the_run():
    line = "algo.learning_rate=0.01 checkpoint_minutes=1e-9 evaluation.interval=256 evaluation.target=0.9"
    result = train(SMALL + toy("Echo") + line)
    assert result.steps < 5000 and values(result, "Evaluation/Return")[-1] >= 0.9
    assert list(checkpoints.listed(result.folder)) == list(
        range(result.steps - 64, result.steps + 1, 16)
    )


def test_export_is_tried_before_training():
    with pytest.raises(PipelineError, match="cannot be exported to ONNX"):
        train(toy("Echo") + "algo.network.encoders.vector=test_resume.Unexportable")


class Unexportable(torch.nn.Module):
    def __init__(self, sensor, hidden_units):
        super().__init__()
        self.width = sensor.shape[0]

    def forward(self, x):
        return x.cummax(1)[0]


def test_init_from_loads_what_fits_and_lists_it(said):
    source = train(SMALL + toy("Echo") + "algo=ppo algo.learning_rate=0.01 max_steps=2000").folder
    result = train(SMALL + toy("Echo") + f"algo=coma max_steps=64 init_from={source}@best")
    assert result.eval_return > 0.9 and result.steps == 64
    train(SMALL + toy("Hybrid") + f"algo=ppo max_steps=16 init_from={source}")
    assert (
        "loaded: policy\n  fresh: critic, the optimiser\n" in said.text
    )  # The best model has no critic.
    assert (
        "fresh: the optimiser" in said.text
        and "assumed: the actions were discrete [2]" in said.text
    )
    assert "Make them agree" not in said.text
    train(SMALL + toy("Echo") + f"algo.network.normalize=false max_steps=16 init_from={source}")
    assert "normalize is False, but True" in said.text


def test_evaluate_and_export_take_any_checkpoint():
    folder = train(SMALL + toy("Echo") + EVERY + "algo.learning_rate=0.01").folder
    early, late = (
        stage(f"stage=evaluate run={folder}{at} episodes=200")["eval_return"] for at in ("@400", "")
    )
    assert early < late and late > 0.9
    stage(f"stage=export run={checkpoints.listed(folder)[800]}")
    assert (folder / "exports" / "Toy-800.onnx").exists()
    with pytest.raises(PipelineError, match="no checkpoint '5'. .*400, 800, best"):
        stage(f"stage=export run={folder}@5")


def test_a_later_format_and_a_pickle_are_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT", 99)
        checkpoints.write(Path("new.safetensors"), {"steps": torch.ones(1)})
    torch.save({"Policy": Path("not a tensor")}, "old.pt")
    for name, message in [("new.safetensors", "has format 99"), ("old.pt", "Only plain tensors")]:
        with pytest.raises(PipelineError, match=message):
            pipeline.load_policy(name)
