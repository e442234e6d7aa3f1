"""Ways to run the product that many tests share."""

import io
import os
import signal
import subprocess
import sys
import time
import zipfile
from importlib import resources
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import pipeline
from pipeline.envs.protocol import EnvContext
from pipeline.envs.workers import make_environment
from pipeline.runs import checkpoints
from pipeline.runs.journal import curves
from pipeline.settings.groups import Groups
from pipeline.settings.load import load
from pipeline.settings.overrides import Override
from pipeline.stages.command import Command
from pipeline.stages.dispatch import run_stage
from pipeline.stages.sources import Sources
from pipeline.training.overlap import Overlap
from pipeline.training.rollout import Lockstep
from pipeline.training.trainer import Trainer

ROOT = Path(__file__).parent.parent
PLAYER = ROOT / "tests" / "unity_player" / "Player.x86_64"
WINE = "WINEPREFIX" in os.environ
QUIET = "tracking.mode=offline evaluation.gif=false evaluation.final_episodes=16 device=cpu "
SMALL = " algo.buffer_size=256 algo.batch_size=64 algo.network.hidden_units=16 "


def slow_but(cases, *quick):
    """For `parametrize`: `make test` runs only the `quick` ones."""
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


def toy(name, copies=16):
    """Overrides that choose one of `toys.py`."""
    return f" env=dungeon curriculum=none ~env.kwargs env.kwargs={{}} ~env.difficulty env.difficulty={{}} env._target_=toys.{name} env.name={name} env.num_envs={copies} "


def build(name="Game"):
    """Write the stand-in player into the working folder, as a program that this system can run."""
    script = PLAYER.with_name("odd_player.py")
    if sys.platform == "win32":  # Behind pip's kind of launcher, which starts Python as its child.
        run = f"import runpy, sys; sys.path.insert(0, {str(script.parent)!r}); runpy.run_path({str(script)!r}, run_name='__main__')"
        with zipfile.ZipFile(archive := io.BytesIO(), "w") as files:
            files.writestr("__main__.py", run)
        launcher = resources.files("distlib").joinpath("t64.exe").read_bytes()
        shebang = f'#!"{sys.executable}"\n'.encode()
        Path(f"{name}.exe").write_bytes(launcher + shebang + archive.getvalue())
    else:
        Path(name).write_text(f'#!/bin/sh\nexec "{sys.executable}" -B "{script}" "$@"\n')
        Path(name).chmod(0o755)
    return name


def command_of(line, config_dir=None):
    words = line.split() if isinstance(line, str) else line
    return Command.of(Groups(config_dir), list(map(Override.read, words)))


def composed(*words, config_dir=None):
    """Plain values, before they are checked."""
    return load(Groups(config_dir), list(map(Override.read, words)))


def settings(line="", config_dir=None):
    return command_of(QUIET + line, config_dir).settings


def trainer_of(chosen):
    return Trainer(chosen, Sources.of(chosen))


def environment(line, seed=0):
    chosen = settings(line)
    return make_environment(chosen.env, EnvContext(seed, chosen.curriculum.names))


class Training(Trainer):
    """A trainer and its rollout as one object, with no run around them."""

    def __init__(self, chosen):
        super().__init__(chosen, Sources.of(chosen))
        self.env = make_environment(chosen.env, EnvContext(chosen.seed, chosen.curriculum.names))
        self.rollout = rollout = (Overlap if chosen.rollout == "overlap" else Lockstep)(
            self, self.env
        )
        self.tick, self.checkpoint, self.restore = rollout.tick, rollout.checkpoint, rollout.restore
        self.collector = getattr(rollout, "collector", None)
        rollout.add_new_behaviors()


def trainer(line):
    return Training(settings(line))


def advance(made, steps=None):
    while not made.finished and (steps is None or made.steps < steps):
        made.tick()
    return made


def learner_of(made):
    (behavior,) = made.behaviors.values()
    return behavior.learner


def recent_score(line):
    """Train with no run around it, and give the mean of the last episodes."""
    made = advance(trainer("evaluation.final_episodes=200 " + line))
    made.rollout.close()
    made.env.close()
    return np.mean([np.mean(behavior.recent) for behavior in made.behaviors.values()])


def train(line):
    return pipeline.train(*(QUIET + line).split())


def stage(line, config_dir=None):
    return run_stage(command_of(line, config_dir), str(line))


class StopAt(pipeline.Callback):
    """Presses Ctrl-C."""

    def __init__(self, steps):
        self.steps = steps

    def on_tick(self, training):
        if training.steps >= self.steps:
            signal.raise_signal(signal.SIGINT)


class SteerAt(pipeline.Callback):
    def __init__(self, steps, *overrides):
        self.steps, self.overrides = steps, overrides

    def on_tick(self, training):
        if training.steps >= self.steps and self.overrides:
            training.steer(*self.overrides)
            self.overrides = ()


def values(result, key):
    return [value for _, value in curves(getattr(result, "folder", result))[key]]


def untimed(folder):
    return {key: points for key, points in curves(folder).items() if not key.startswith("Time/")}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def config_of(folder):
    return yaml.safe_load((folder / "config.yaml").read_bytes())


def weights(folder):
    policies = checkpoints.read_latest(folder)["policies"]
    return torch.cat(
        [w.flatten().double() for p in policies.values() for w in p["weights"].values()]
    )


def _heed_signals():
    """Under nohup, or in the background, a child would inherit that they are ignored."""
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)


def start(*arguments, module="pipeline", **options):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, **options}
    if sys.platform != "win32":
        options.setdefault("preexec_fn", _heed_signals)
    return subprocess.Popen(command, encoding="utf-8", **options)


def command(*arguments, **options):
    """The exit code and the output of `python -m pipeline`."""
    process = start(*arguments, **options)
    output = process.communicate(timeout=1200 if WINE else 300)[0]
    return process.returncode, output


def wait_until(condition, seconds=600 if WINE else 120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result
