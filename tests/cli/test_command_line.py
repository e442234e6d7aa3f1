"""Hydra's side: composing, checking, and what the user reads."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from helpers import QUIET, ROOT, command, settings, train
from pipeline.cli.main import run
from pipeline.errors import PipelineError
from pipeline.settings.defaults import CONF
from pipeline.system.files import safe_name

NEEDS = {
    "algo=bc": "demos=some.demo",
    "algo=offline": "demos=some.demo",
    "env=none": "algo=bc demos=some.demo",
    "env=gym": "env.id=CartPole-v1",
    "env=pettingzoo": "env.id=mpe2.simple_spread_v4",
}
SHIPPED = [
    f"{group}={path.stem}"
    for group in ("algo", "env", "curriculum", "preset")
    for path in sorted((CONF / group).glob("*.yaml"))
]


@pytest.mark.parametrize("choice", SHIPPED)
def test_every_shipped_config_is_valid_and_reads_back(choice):
    chosen = settings(f"{choice} {NEEDS.get(choice, '')}")
    assert type(chosen).parse(json.loads(json.dumps(chosen.plain()))) == chosen


def test_a_plus_is_optional_and_coma_is_the_default():
    assert settings("+algo=coma") == settings("algo=coma") == settings("algo=poca") == settings()
    assert settings("max_steps=1e6 +seed=1_000").max_steps == 1_000_000
    assert settings("algo.network.memory.memory_size=8").algo.network.sequence_length == 16
    assert settings("preset=soccer algo.batch_size=64").algo.batch_size == 64


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "algo.learning_rat=1",
            "algo.learning_rat: there is no such setting. Did you mean 'learning_rate'",
        ),
        ("+algo.typo=1", "algo.typo: .*Valid choices: .*batch_size"),
        ("++algo.network.memory.size=1", "algo.network.memory.size: .*memory_size"),
        ("+maxsteps=1", "maxsteps: .*Did you mean 'max_steps'"),
        ("+algo=pp0", "algo: there is no 'pp0'. Did you mean 'ppo'"),
        ("curriculum=dungon", "curriculum: there is no 'dungon'"),
        ("preset=socer", "preset: there is no 'socer'"),
        ("algo=sac algo.epsilon=0.1", "algo.epsilon: there is no such setting"),
        (
            "algo.learning_rate=-1",
            "algo.learning_rate: should be greater than or equal to 0, not -1",
        ),
        ("algo.learning_rate=nan", "algo.learning_rate: should be a finite number"),
        ("env.agent_count=1", "no such setting. Valid choices"),
        ("env.state=1", "no such setting. Valid choices"),
        ("algo=ppoo", "Did you mean 'ppo'"),
        ("--config-dir nowhere", "there is no folder 'nowhere'"),
        pytest.param("seed=" + "[" * 500 + "]" * 500, "too many brackets", id="deep"),
        ("algo.lambd=2", "algo.lambd: should be less than or equal to 1"),
        ("max_steps=1.5", "max_steps: should be a valid integer"),
        ("algo.batch_size=1e5", "algo.batch_size: should be at most buffer_size"),
        ("algo.beta_schedule=cosine", "algo.beta_schedule: should be 'linear' or 'constant'"),
        ("algo.network.memory.memory_size=7", "memory_size: should be a multiple of 2"),
        ("algo.reward_signals.curiousity.strength=1", "Did you mean 'curiosity'"),
        (
            "algo.reward_signals.gail=true",
            "algo.reward_signals.gail.demo_path: this setting is required",
        ),
        ("algo.reward_signals.extrinsic=null", "at least one signal"),
        ("algo.shared_critic=true", "can share the policy's body"),
        ("algo._target_=my.Algo", "algo._target_: cannot import 'my.Algo'"),
        ("output_dir=a%20b", "output_dir: name a folder with no"),
        ("env=gym", "env.id: name the environment"),
        ("env.id=CartPole-v1", "env.id: there is no such setting"),
        ("env=gym env.id=FrozenLake-v1 env.kwargs.map_name=9x9", "env.kwargs: .*9x9"),
        ("curriculum.lessons.dungeon.2.parameters.size=1000", "dungeon.2.parameters: .*3 to 40"),
        ("device=gpu", "device: should be auto, cpu, cuda"),
        ("device=auto:1", "device: should be auto, cpu, cuda"),
        ("device=cpu:", "device: should be auto, cpu, cuda"),
        ("curriculum.lessons.dungeon.easy.name=x", "'easy'.* by its number"),
        ("device=cuda:99", "there is no 'cuda:99'"),
        ("stage=evalute", "stage: should be 'train', 'steer', 'evaluate'"),
        ("stage=evaluate", "needs run=RUN"),
        ("run=somewhere", "run: only these stages read this: steer, evaluate"),
        ("resume=nowhere", "neither a run's folder"),
        ("demos=some.demo", "demos: only auto, sac, masac, offline and bc read this"),
        ("algo=bc", "bc needs demos=PATH"),
        ("seed=0,1", "Add -m to sweep"),
        ("seed=[0", "Cannot read 'seed=\\[0'"),
        ("seed=${nothing}", "seed: Interpolation key 'nothing' not found"),
        ("coma", "'coma' is not a setting"),
        ("behaviors.Dungon.beta=0", "no behaviour 'Dungon'. Did you mean 'Dungeon'"),
        ("algo=sac algo.buffer_size=1e12", "buffer_size: .* needs .* GiB"),
        ("-m algo=ppo,sac algo.epsilon=0.1", "No job was started, since `algo=sac"),
    ],
)
def test_a_mistake_is_named_before_anything_is_made(line, message):
    with pytest.raises(PipelineError, match=message):
        run(line.split())
    assert not list(Path().glob("outputs/*"))


@pytest.mark.slow
def test_a_mistake_gives_one_message_and_no_traceback():
    code, output = command("+algo=coma", "+algo.typo=1")
    assert code == 1 and output.startswith("Error: algo.typo") and output.count("\n") == 1


@pytest.mark.slow
def test_help_shows_the_groups_and_examples():
    code, output = command("+algo=ppo", "--help")
    assert code == 0
    assert (
        "algo: auto, bc, coma, coma_2018, mappo, masac, offline, poca, ppo, qmix, sac, vdn"
        in output
        and "-m +algo=ppo,coma" in output
    )


def test_a_long_name_is_cut_by_bytes():
    name = "走" * 82
    result = train(f"max_steps=16 evaluation.final_episodes=0 run_name={name}")
    assert result.folder.name[20:].startswith("走" * 60)
    assert safe_name(name) != safe_name(name + "走") and safe_name(name[:70]) == name[:70]


@pytest.mark.slow
def test_it_runs_from_a_wheel_in_another_folder(tmp_path):
    source = tmp_path / "source"
    for name in ("pipeline", "conf"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
    wanted = {p.relative_to(source) for p in (source / "pipeline").rglob("*") if p.is_file()}
    wanted |= {"pipeline" / p.relative_to(source) for p in (source / "conf").rglob("*.yaml")}
    assert all(("site" / path).exists() for path in wanted) and not Path("site/conf").exists()

    # A default that only the wheel has shows which copy ran.
    config = Path("site/pipeline/conf/config.yaml")
    config.write_text(config.read_text().replace("output_dir: outputs", "output_dir: wheeled"))
    variables = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    # A fast machine would finish before the first line of progress is due.
    Path("pause.py").write_text(
        "import time, pipeline\n"
        "class Pause(pipeline.Callback):\n"
        "    def on_tick(self, training): time.sleep(1 if training.steps < 300 else 0)\n"
    )
    line = f"+algo=coma max_steps=3e4 callbacks=[pause.Pause] {QUIET}"
    code, output = command(*line.split(), env=variables)
    assert code == 0 and list(Path("wheeled").glob("*/Dungeon.onnx"))
    assert re.search(
        r"/30,000 steps  [\d,]+/s  .* left .*lesson 0 .* waits for group_reward", output
    )
    assert "Score: " in output and "\x1b" not in output


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar():
    variables = os.environ | {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "120"}
    code, output = command("max_steps=2e4", *QUIET.split(), env=variables)
    bar = "━" in output or (sys.platform == "win32" and "---" in output)  # An old console's.
    assert code == 0 and bar and "left" in output and "waits for" in output
