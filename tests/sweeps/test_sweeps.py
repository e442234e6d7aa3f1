"""Multiruns, launchers, searches and reports."""

import importlib.util
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import QUIET, ROOT, SMALL, command, stage, start, toy, train, wait_until, weights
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

    assert "| algo=coma | 2 |" in parent.data.tags["mlflow.note.content"]

    client.delete_run(children[0].info.run_id)
    stage(f"stage=report run={sweep_folder()} report.x=ticks")
    page = Path(client.download_artifacts(parent.info.run_id, "report/report.html")).read_text(
        "utf-8"
    )
    assert "algo=ppo seed=0: FINISHED, and not in MLflow" in page
    assert all(f"runs/{each.info.run_id}" in page for each in children[1:])
    assert client.download_artifacts(parent.info.run_id, "report/ticks.pdf")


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
        with pytest.raises(SystemExit, match="1"):
            train(toy("Faulty") + "env.kwargs={tick:5,fault:preempt}")
    finally:
        signal.signal(signal.SIGUSR2, earlier)
    assert list(checkpoints.listed(next(Path("outputs").iterdir()))) == [80]
    assert "Slurm" in Groups().compose([Override("launcher", "slurm")]).hydra.launcher._target_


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
def test_slurm_is_refused_where_there_is_none():
    pytest.importorskip("submitit")
    code, output = command("-m", "launcher=slurm", "seed=0,1")
    assert code == 1 and "srun is not on the PATH" in output and "Traceback" not in output
