"""Multiruns, launchers, searches and reports."""

import importlib.util
import itertools
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import pipeline
from helpers import (
    QUIET,
    ROOT,
    SMALL,
    command,
    config_of,
    contents,
    stage,
    start,
    toy,
    train,
    values,
    wait_until,
    weights,
)
from pipeline.cli.main import run
from pipeline.errors import PipelineError
from pipeline.runs import checkpoints
from pipeline.runs.folder import saved_config
from pipeline.settings.groups import Groups
from pipeline.settings.overrides import Override
from pipeline.system.files import read_json, write_yaml
from pipeline.tracking.store import connect, store_uri

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
TINY = f"{QUIET} {SMALL} max_steps=300 "
ECHO = f"{QUIET} {SMALL} {toy('Echo')} algo=ppo max_steps=256 summary_freq=256 "


def sweep_folder():
    (folder,) = Path().glob("outputs/*_s*")
    return folder.absolute()


def statuses(folder):
    return [read_json(job / "summary.json").get("status") for job in sorted(folder.glob("[0-9]*"))]


def family():
    """The parent run and its children, from the one store."""
    client = connect(store_uri(Path("outputs").absolute()), Path("outputs"))
    runs = client.search_runs(["1"], order_by=["attributes.start_time"])
    (parent,) = [each for each in runs if "mlflow.parentRunId" not in each.data.tags]
    children = [each for each in runs if each is not parent]
    assert {each.data.tags["mlflow.parentRunId"] for each in children} == {parent.info.run_id}
    return client, parent, children


@pytest.mark.slow
def test_a_multirun_is_one_parent_with_named_children_and_a_report():
    line = f"{TINY} tracking.mode=live hydra.job.chdir=true +algo=ppo,coma -m seed=0,1"
    code, output = command(*line.split())
    assert code == 0 and "No winner" in output, output
    client, parent, children = family()
    assert [each.info.run_name for each in children] == [
        f"{algo} seed={seed}" for algo in ("ppo", "coma") for seed in (0, 1)
    ]
    assert {each.info.status for each in (parent, *children)} == {"FINISHED"}
    attached = {each.path for each in client.list_artifacts(parent.info.run_id, "report")}
    assert attached >= {"report/report.html", "report/table.csv", "report/steps.png"}
    assert len(list(Path().rglob("mlflow.db"))) == 1

    assert "| algo=coma | 2 |" in parent.data.tags["mlflow.note.content"].replace("&emsp;", "")

    client.delete_run(children[0].info.run_id)
    stage(f"stage=report run={sweep_folder()} report.x=ticks port=5123")
    page = Path(client.download_artifacts(parent.info.run_id, "report/report.html")).read_text(
        "utf-8"
    )
    assert "algo=ppo seed=0: FINISHED, and not in MLflow" in page
    assert all(f"runs/{each.info.run_id}" in page for each in children[1:])
    assert client.download_artifacts(parent.info.run_id, "report/ticks.pdf")


@pytest.mark.slow
def test_failures_are_reported_at_once_and_the_rest_finish(said):
    line = f"-m {TINY} {toy('Faulty')} env.kwargs.fault=raise env.kwargs.tick=0,2,999,4,998"
    with pytest.raises(PipelineError, match="2 of 5 jobs failed: env.kwargs.tick=2; .*tick=4"):
        run(line.split())
    assert statuses(sweep_folder()) == ["FINISHED", "FAILED", "FINISHED", "FAILED", "FINISHED"]
    assert said.text.index("the game broke") < said.text.index("Job 2 (")
    assert said.text.count("Traceback") == 2

    with pytest.raises(PipelineError, match="2 of 5"):
        run([f"resume={sweep_folder()}", "max_steps=400"])
    assert read_json(sweep_folder() / "0" / "summary.json")["steps"] >= 400


@posix_only
@pytest.mark.slow
def test_an_interrupted_sweep_skips_resumes_and_starts():
    process = start(
        "-m", *f"{TINY} {toy('Slow', 1)} algo=ppo summary_freq=20 seed=0,1,2,3,4,5".split()
    )
    journal = wait_until(lambda: next(Path().glob("outputs/*/3/journal.jsonl"), None))
    wait_until(lambda: "Environment/Return" in journal.read_text())
    process.send_signal(signal.SIGINT)
    assert "resume=" in process.communicate()[0] and process.returncode == 130
    folder = sweep_folder()
    assert statuses(folder) == ["FINISHED"] * 3 + ["KILLED"]

    code, output = command(f"resume={folder}")
    assert code == 0 and statuses(folder) == ["FINISHED"] * 6
    assert (output.count("has finished already"), output.count("Resuming from step")) == (3, 1)
    for model in folder.rglob("*.onnx"):  # They only make this slow.
        model.unlink()
    stage("stage=sync")
    _, parent, children = family()
    assert parent.info.status == "FINISHED" and len(children) == 6


def test_a_game_that_exits_ends_only_its_own_job():
    line = f"-m {TINY} {toy('Faulty')} env.kwargs.fault=exit env.kwargs.tick=2,0"
    with pytest.raises(PipelineError, match="1 of 2 jobs failed: env.kwargs.tick=2"):
        run(line.split())
    assert statuses(sweep_folder()) == ["FAILED", "FINISHED"]


@pytest.mark.slow
def test_a_sweep_grows_by_a_seed_or_an_algorithm_and_runs_only_the_new_jobs():
    run(["-m", *ECHO.split(), "seed=0,1"])
    folder = sweep_folder()
    files = contents(folder / "0") | contents(folder / "1")
    run([f"resume={folder}", "seed=0,1,2"])
    run([f"resume={folder}", "algo=mappo"])
    jobs = [config_of(folder / str(number)) for number in range(6)]
    assert [(job["algo"]["name"], job["seed"]) for job in jobs] == [
        (name, seed) for name in ("ppo", "mappo") for seed in (0, 1, 2)
    ]
    assert statuses(folder) == ["FINISHED"] * 6
    assert contents(folder / "0") | contents(folder / "1") == files
    assert weights(folder / "5").equal(weights(train(f"{ECHO} algo=mappo seed=2").folder))
    run(["stage=report", f"run={folder}"])
    assert "algo=mappo" in (folder / "report" / "report.html").read_text("utf-8")


class Editor(pipeline.Callback):
    def on_start(self, training):
        Path("conf/preset/mine.yaml").write_text("# @package _global_\nalgo: {beta: 0.75}")


def test_a_file_that_is_edited_after_a_sweep_starts_reaches_none_of_its_jobs():
    Path("conf/preset").mkdir(parents=True)
    Path("conf/preset/mine.yaml").write_text("# @package _global_\nalgo: {beta: 0.25}")
    line = f"-m --config-dir=conf {ECHO} preset=mine callbacks=[test_sweeps.Editor] seed=0,1"
    run(line.split())
    run([f"resume={sweep_folder()}", "seed=2"])
    assert [config_of(sweep_folder() / job)["algo"]["beta"] for job in "012"] == [0.25] * 3


@posix_only
@pytest.mark.slow
def test_a_job_that_was_steered_and_killed_stays_steered():
    line = f"{ECHO} {toy('Slow', 1)} max_steps=1e9 algo.learning_rate_schedule=constant seed=0,1"
    process = start("-m", *line.split(), stdout=subprocess.DEVNULL)
    try:
        job = wait_until(lambda: next(Path().glob("outputs/*/0/journal.jsonl"), None)).parent
        stage(f"stage=steer run={job} algo.learning_rate=0.02")
    finally:
        process.kill()
        process.wait()
    run([f"resume={sweep_folder()}", f"max_steps={max(checkpoints.listed(job)) + 300}"])
    rates = [values(sweep_folder() / job, "Policy/Learning Rate")[-1] for job in "01"]
    assert rates == pytest.approx([0.02, 0.0005])


def test_finished_jobs_go_on_for_any_larger_budget_and_keep_other_settings(said):
    run(["-m", *ECHO.split(), "seed=0,1"])
    folder = sweep_folder()
    files = contents(folder)
    with pytest.raises(PipelineError, match="No job would take this change"):
        run([f"resume={folder}", "algo.beta=0.5"])
    assert contents(folder) == files
    run([f"resume={folder}", "algo.beta=0.5", "seed=2"])
    assert "have finished keep their settings" in said.text
    assert [config_of(folder / job)["algo"]["beta"] for job in "012"] == [0.005, 0.005, 0.5]
    run([f"resume={folder}", "algo.beta=0.5", "algo.max_steps=512"])
    assert [max(checkpoints.listed(folder / job)) for job in "012"] == [512] * 3
    assert [config_of(folder / job)["algo"]["beta"] for job in "012"] == [0.5] * 3

    files = contents(folder)
    for refused in ("algo.typo=1", "algo.network.num_layers=1", "algo=pp0", "repeats=2"):
        with pytest.raises(PipelineError, match=refused.partition("=")[0]):
            run([f"resume={folder}", "max_steps=1024", refused])
    assert contents(folder) == files


@pytest.mark.slow
def test_a_sweep_that_grows_keeps_a_value_that_it_had_by_default():
    line = f"{QUIET} {SMALL} {toy('Echo')} max_steps=16 evaluation.final_episodes=0"
    run(["-m", *line.split(), "algo.beta=0.5,0.25"])
    for more in ("seed=1", "algo=ppo", "seed=0"):
        run([f"resume={sweep_folder()}", more])
    jobs = [config_of(job) for job in sweep_folder().glob("[0-9]*")]
    found = [(job["algo"]["name"], job["algo"]["beta"], job["seed"]) for job in jobs]
    assert sorted(found) == list(itertools.product(["coma", "ppo"], [0.25, 0.5], [0, 1]))


@pytest.mark.slow
def test_a_sac_sweep_of_format_1_goes_on_with_the_defaults_that_it_had():
    line = f"{QUIET} {toy('Aim')} algo=sac algo.network.hidden_units=4 algo.policy_delay=3"
    run(["-m", *line.split(), "max_steps=50", "seed=0,1"])
    folder = sweep_folder()
    assert saved_config(folder / "1")["algo"]["scale_rewards"]
    stored = saved_config(folder)
    del stored["sweep"]["format"]
    write_yaml(folder / "config.yaml", stored)
    shutil.rmtree(folder / "jobs")
    shutil.rmtree(folder / "0")
    shutil.rmtree(folder / "1")
    for steps in (50, 100):  # The jobs start, and then resume.
        run([f"resume={folder}", f"max_steps={steps}"])
        algo = saved_config(folder / "1")["algo"]
        assert (algo["init_entcoef"], algo["scale_rewards"], algo["policy_delay"]) == (
            0.2,
            False,
            3,
        )
        assert statuses(folder) == ["FINISHED"] * 2


@pytest.mark.parametrize(
    "launcher",
    [
        "launcher=joblib hydra.launcher.n_jobs=2",
        pytest.param("hydra/launcher=submitit_local", marks=posix_only),
    ],
)
@pytest.mark.slow
def test_parallel_jobs_with_workers_match_their_stand_alone_results(launcher):
    line = f"{TINY} env.num_envs=4 env.num_workers=2"
    code, output = command("-m", *f"{line} {launcher} seed=0,1".split())
    assert code == 0, output
    folder = sweep_folder()
    for seed in (0, 1):
        assert weights(folder / str(seed)).equal(weights(train(f"{line} seed={seed}").folder))


@posix_only
def test_a_job_that_is_warned_of_pre_emption_saves_before_its_launcher_acts():
    def requeue(number, frame):
        raise SystemExit(len(list(Path().glob("outputs/*/checkpoints/step-*"))))

    earlier = signal.signal(signal.SIGUSR2, requeue)
    try:
        with pytest.raises(SystemExit) as exit:
            train(toy("Faulty") + "env.kwargs={tick:5,fault:preempt}")
    finally:
        signal.signal(signal.SIGUSR2, earlier)
    assert exit.value.code == 1
    assert read_json(next(Path().glob("outputs/*/summary.json")))["status"] == "KILLED"
    assert list(checkpoints.listed(next(Path("outputs").iterdir()))) == [80]
    assert "Slurm" in Groups().compose([Override("launcher", "slurm")]).hydra.launcher._target_


@pytest.mark.slow
def test_under_ray_in_a_namespace_with_only_loopback():
    """Ray asks cloud metadata addresses about itself when it starts, so it is never run outside."""
    if not importlib.util.find_spec("ray"):
        pytest.skip('needs pip install ".[ray]"')
    namespace = ["unshare", "--net", "--map-root-user"]
    if (
        not (shutil.which("unshare") and shutil.which("ip"))
        or subprocess.run([*namespace, "true"]).returncode
    ):
        pytest.skip("no network namespace can be made here")
    line = f"{TINY} env.num_envs=4"
    script = [sys.executable, ROOT / "benchmarks" / "ray_cluster.py"]
    done = subprocess.run(
        [*namespace, *script, "-m", "launcher=ray", *line.split(), "seed=0,1"], timeout=400
    )
    assert done.returncode == 0
    folder = sweep_folder()
    for seed in (0, 1):
        assert weights(folder / str(seed)).equal(weights(train(f"{line} seed={seed}").folder))


@pytest.mark.skipif(bool(shutil.which("srun")), reason="there is one")
@pytest.mark.slow
def test_slurm_is_refused_where_there_is_none():
    pytest.importorskip("submitit")
    code, output = command("-m", "launcher=slurm", "seed=0,1")
    assert code == 1 and "srun is not on the PATH" in output and "Traceback" not in output


def test_a_change_that_the_game_refuses_leaves_a_sweep_as_it_was():
    run(["-m", *f"{QUIET} {SMALL} env=baton env.num_envs=2 max_steps=16 seed=0,1".split()])
    files = contents(folder := sweep_folder())
    for change, message in [("env.kwargs.typo=1", "typo"), ("max_steps=8", "No job would take")]:
        with pytest.raises(PipelineError, match=message):
            run([f"resume={folder}", "max_steps=64", change])
        assert contents(folder) == files


def test_a_wrong_key_that_failed_every_job_can_be_taken_back():
    line = f"-m {QUIET} {SMALL} env=baton env.num_envs=2 max_steps=16 env.kwargs.typo=1 seed=0,1"
    with pytest.raises(PipelineError, match="2 of 2 jobs failed"):
        run(line.split())
    run([f"resume={sweep_folder()}", "~env.kwargs.typo"])
    assert statuses(sweep_folder()) == ["FINISHED"] * 2


@pytest.mark.slow
def test_a_sweep_of_forks_keeps_its_step_and_outlives_their_parent():
    parent = train(f"{ECHO} max_steps=32").folder
    run(["-m", f"fork={parent}", "max_steps=64", "seed=1,2"])
    stage(f"resume={parent} max_steps=48")
    run([f"resume={(folder := sweep_folder())}", "seed=3"])
    assert {config_of(folder / job)["fork"] for job in "012"} == {f"{parent}@32"}
    shutil.rmtree(parent)
    run([f"resume={folder}", "max_steps=80"])
    assert [max(checkpoints.listed(folder / job)) for job in "012"] == [80] * 3
