"""A path stays a path, in and out: what we print can be pasted."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import pipeline
from helpers import PLAYER, QUIET, SMALL, composed, settings, toy
from pipeline.cli import learn
from pipeline.cli.main import run
from pipeline.errors import PipelineError, StoppedError
from pipeline.runs import journal
from pipeline.settings.defaults import CONF
from pipeline.settings.overrides import Override
from pipeline.stages import ui
from pipeline.system import shell
from pipeline.system.files import read_json
from pipeline.training.rollout import Lockstep

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs sh and the stand-in build")
AWKWARD = "Zoë's OneDrive - Acme, Inc (old)"
TINY = f"{QUIET} {SMALL} max_steps=64 evaluation.final_episodes=2".split()
ECHO = "import sys; print(*sys.argv[1:], sep='\\0', end='')"


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The working folder, with a preset of the user's own in it."""
    folder = tmp_path / AWKWARD
    (folder / "conf" / "preset").mkdir(parents=True)
    (folder / "conf" / "preset" / "mine.yaml").write_text("# @package _global_\nsummary_freq: 32")
    monkeypatch.chdir(folder)
    return folder


def suggested(text):
    return re.findall(r"(?:python -m pipeline|pipeline-learn) .*", text)


def words(line, through=("sh", "-c")):
    """The arguments that a real shell makes of a line."""
    Path("echo.py").write_text(ECHO)
    variables = os.environ | {"PYTHONUTF8": "1"}
    pasted = [*through, f"{sys.executable} echo.py {line}"]
    output = subprocess.run(pasted, capture_output=True, check=True, env=variables).stdout
    return output.decode().split("\0")


def press_ctrl_c_after_a_tick(patch):
    tick = Lockstep.tick

    def interrupted(self):
        tick(self)
        if self.trainer.steps > 16:
            signal.raise_signal(signal.SIGINT)

    patch.setattr(Lockstep, "tick", interrupted)


def paste(line):
    """A shell reads the line, and this process runs it, which saves importing torch again."""
    program, *arguments = words(line)
    run(arguments[2:]) if program == "python" else learn.run(arguments)


@pytest.mark.parametrize(
    "text",
    [AWKWARD, r"\\nas\share", r"C:\Games (old)\[1]\\", "007", "a=b;c&d", "$HOME `x` 5%", '6" ${x}'],
)
@pytest.mark.parametrize("key", ["output_dir", "resume", "run", "experiment", "init_from", "demos"])
def test_a_path_or_a_name_comes_back_as_it_was_printed(key, text, home):
    (word,) = words(shell.command(program="", **{key: text}))
    assert composed(word)[key] == composed(str(Override.read(word)))[key] == text


def test_commas_still_make_lists_and_sweeps_of_paths(home):
    assert composed("players=[a@best, random,\\\\nas\\b]")["players"] == [
        "a@best",
        "random",
        r"\\nas\b",
    ]
    assert composed(f'players=["{home}/a@best",random]')["players"] == [f"{home}/a@best", "random"]
    assert [each.value for each in Override.read("init_from=null,a,b").options()] == [
        None,
        "a",
        "b",
    ]
    assert composed('output_dir="a, b"')["output_dir"] == "a, b"


@pytest.mark.parametrize("exists", [False, True])
def test_a_comma_means_the_same_whichever_files_exist(exists):
    if exists:
        Path("a,b").mkdir()
        Path("a, b").mkdir()
    assert (
        composed("players=[a,b]")["players"] == composed("players=[a, b]")["players"] == ["a", "b"]
    )
    assert composed("init_from=a, b")["init_from"] == "a, b"
    assert composed("init_from='a,b'")["init_from"] == "a,b"
    with pytest.raises(PipelineError, match="several values.*in quotes"):
        composed("init_from=a,b")


@pytest.mark.parametrize(
    ("argument", "printed"),
    [
        (r"resume=C:\runs\a", r"resume=C:\runs\a"),
        (rf"resume=C:\{AWKWARD}", rf'"resume=C:\{AWKWARD}"'),
        (r"run=\\nas\c$\a&b", r'"run=\\nas\c$\a&b"'),
        ("seed=0,1", '"seed=0,1"'),
        ("output_dir=D:\\my runs\\", '"output_dir=D:\\my runs\\\\"'),
        ("run_name=Zoë's $5", "'run_name=Zoë''s $5'"),
    ],
)
def test_windows_gets_the_quotes_that_cmd_and_powershell_share(argument, printed, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        assert shell.command(argument, program="x") == f"x {printed}"
    if shutil.which("pwsh") and not argument.endswith("\\"):
        assert words(printed, ("pwsh", "-NoProfile", "-Command")) == [argument]


@pytest.mark.slow
def test_a_sweeps_suggestions_run(home, said):
    faulty = f"{toy('Faulty')} env.kwargs.fault=raise env.kwargs.tick=2,999".split()
    where = ["--config-dir", str(home / "conf"), f"output_dir={home}/runs", f"experiment={AWKWARD}"]
    with pytest.raises(PipelineError, match="1 of 2 jobs failed") as failure:
        run(["-m", *TINY, *faulty, "preset=mine", *where])
    (folder,) = home.glob("runs/*")
    for model in folder.rglob("*.onnx"):  # They only make this slow.
        model.unlink()
    paste(suggested(said.text)[-1])
    assert (folder / "report" / "report.html").exists()
    with pytest.raises(PipelineError, match="1 of 2 jobs failed"):
        paste(*suggested(str(failure.value)))
    assert "has finished already" in said.text

    paste(next(journal.read(folder / "1"))[0]["tags"]["command"])
    (alone,) = set(home.glob("runs/*/summary.json")) - {folder / "summary.json"}
    assert (
        read_json(alone)["eval_return"] == read_json(folder / "1" / "summary.json")["eval_return"]
    )


@pytest.mark.slow
def test_a_stopped_runs_suggestions_run(home, said, monkeypatch):
    faulty = f"{toy('Faulty')} env.kwargs={{tick:2,fault:raise}}".split()
    with pytest.raises(Exception, match="the game broke"):
        run([*TINY, *faulty, f"output_dir={home}/runs", f"experiment={AWKWARD}"])
    paste(suggested(said.text)[-1] + " env.kwargs.tick=999")
    (folder,) = home.glob("runs/*")
    for model in folder.rglob("*.onnx"):
        model.unlink()
    paste(suggested(said.text)[-1])
    assert (
        read_json(folder / "summary.json")["status"] == "FINISHED" and "is MLflow run" in said.text
    )

    served = []  # A real server takes 15 seconds to start, and has a test of its own.
    monkeypatch.setattr(ui, "serve", lambda *arguments: served.append(arguments[::3]))
    paste(*suggested(ui.how_to_open(folder, home / "runs")))
    assert served == [(home / "runs", folder)]


@pytest.mark.parametrize("kind", ["-m", "search=optuna hydra.sweeper.n_trials=1 confirmations=1"])
@pytest.mark.slow
def test_an_interrupted_sweep_or_search_goes_on_as_it_says(kind, home, said, monkeypatch):
    line = [*TINY, *f"{toy('Echo')} {kind} algo.beta=0.1,0.2 preset=mine --config-dir=conf".split()]
    with monkeypatch.context() as patch, pytest.raises(StoppedError) as stop:
        press_ctrl_c_after_a_tick(patch)
        run(line)
    paste(*suggested(str(stop.value)))
    assert "FINISHED" in [read_json(path)["status"] for path in home.glob("outputs/*/summary.json")]


def test_the_examples_in_the_help_are_valid_settings():
    text = (CONF / "hydra" / "help" / "pipeline.yaml").read_text()
    examples = [
        line.split()[3:] for line in suggested(text) if not re.search("RUN|-m .*,|yaml", line)
    ]
    assert len(examples) >= 6
    for example in examples:
        settings(" ".join(example))


@pytest.mark.slow
def test_a_searchs_and_a_scripts_commands_repeat_them(home, said):
    search = "search=optuna hydra.sweeper.n_trials=1 confirmations=1 algo.beta=interval(0,0.1)"
    run([*TINY, *toy("Echo").split(), *search.split(), "preset=mine", "--config-dir=conf"])
    paste(*suggested(said.text.partition("To repeat it")[2].splitlines()[1]))
    first = pipeline.train(*TINY, preset="mine", config_dir="conf", run_name=AWKWARD)
    paste(next(journal.read(first.folder))[0]["tags"]["command"])
    assert len(list(home.glob("outputs/*/*.onnx"))) == 3


@pytest.mark.slow
def test_pipeline_learns_suggestions_run(home, said, monkeypatch):
    Path("my game.yaml").write_text("behaviors: {Reach: {max_steps: 64}, 3D Ball: }")
    arguments = [str(home / "my game.yaml"), f"--env={PLAYER}", "--offline", f"--run-id={AWKWARD}"]
    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, StoppedError)):
        press_ctrl_c_after_a_tick(patch)
        learn.run([*arguments, "--env-args", "--unused"])
    paste(suggested(said.text)[-1])
    assert "Resuming from step" in said.text

    Path("my game.yaml").write_text("behaviors: {3D Ball: , Reach: {max_steps: 16}}")
    learn.run([*arguments, "--to-hydra", "groups"])
    paste(f"{suggested(said.text)[-1]} {QUIET}")
    assert len(list(home.glob("outputs/*/*/Reach.onnx"))) == 2
