"""The findings against broken tasks and sound ones, and what they cost.

python benchmarks/findings.py broken
python benchmarks/findings.py sound [cartpole] [reach-ppo] ... [--seeds 0 1 2]
python benchmarks/findings.py cost
"""

import argparse
import contextlib
import json
import os
import re
import sys
import time
from pathlib import Path
from unittest.mock import patch

import pipeline
from common import BARE, OFFLINE, PLAYER, measured, scratch, trained
from pipeline.findings.evidence import Evidence
from pipeline.runs.journal import curves
from pipeline.settings.defaults import CONF
from pipeline.training.findings import Findings
from pipeline.training.runner import Runner

TESTS = PLAYER.parent
GAMES = {"dungeon": "", "baton": "env=baton"}  # Soccer has a preset.
PRESETS = {path.stem: f"preset={path.stem}" for path in sorted(CONF.glob("preset/*.yaml"))}
SCENES = [path.stem for path in sorted(PLAYER.glob("configs/*.yaml"))]
#: These take from half an hour to many hours, so they are stopped after so many steps. Their budget
#: stays as it is, and all but `atari` pass the point from which every rule is awake.
LONG = {"atari": 30_000, "foraging_qmix": 7e5, "warehouse": 1.1e6, "wide_foraging": 1.1e6}


def broken(folder: Path) -> None:
    """With the default settings and budget, but for what breaks each."""
    sys.path[:0] = [str(TESTS), str(TESTS / "training")]
    from test_findings import BROKEN, EnoughError, record_other_game

    def say(self: Findings, kind: str, *_: str) -> None:
        raised.setdefault(kind, self._trainer.steps)
        if kind == wanted:
            raise EnoughError

    os.chdir(folder)
    record_other_game()
    for wanted, line in BROKEN.items():
        raised: dict[str, int] = {}
        with patch.object(Findings, "_say", say), contextlib.suppress(EnoughError):
            pipeline.train(*f"{BARE} {line}".split())
        print(f"* {wanted}: raised at {raised}", flush=True)


def sound(name: str, seed: int, folder: Path) -> None:
    if name in SCENES:
        trainer = f"{sys.executable} -m pipeline.learn --offline"
        race = [sys.executable, PLAYER / "race.py", name, "--trainer", trainer]
        text = measured([*race, f"--seed={seed}", f"--keep={folder}"])[0]
        run = json.loads((folder / "race" / "summary.json").read_text())
        score = float(re.findall(r'"final_score": ([^,]*)', text)[0])
    elif name in LONG:
        enough = property(lambda runner: runner.trainer.steps >= LONG[name])
        with patch.object(Runner, "finished", enough):
            line = f"{PRESETS[name]} {OFFLINE} evaluation.final_episodes=0 seed={seed}"
            result = pipeline.train(*line.split(), output_dir=folder)
        run = json.loads((result.folder / "summary.json").read_text())
        score = curves(result.folder)["Environment/Return"][-1][1]
    else:
        run = trained(f"{(GAMES | PRESETS)[name]} {OFFLINE} seed={seed}", folder)
        score = run["eval_return"]
    print(f"{name}, seed {seed}: score {score:.4g}, findings {run['findings']}", flush=True)


def cost(folder: Path) -> None:
    """The share of a run's time that gathering and judging take, the timer's own included."""
    spent = [0.0]

    def timed(owner: type, name: str) -> contextlib.AbstractContextManager:
        def call(*arguments: object, function=getattr(owner, name)) -> None:  # noqa: B008
            began = time.perf_counter()
            function(*arguments)
            spent[0] += time.perf_counter() - began

        return patch.object(owner, name, call)

    for line in ("algo=coma", "algo=ppo env=gym env.id=CartPole-v1", "preset=pendulum"):
        spent[0] = 0.0
        with (
            timed(Evidence, "see"),
            timed(Evidence, "score"),
            timed(Evidence, "note_update"),
            timed(Findings, "check"),
        ):
            result = pipeline.train(*f"{BARE} {line}".split(), output_dir=folder)
        print(f"* {line}: {spent[0] / result.train_seconds:.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["broken", "sound", "cost"])
    parser.add_argument("tasks", nargs="*", help="presets, built-in games and scenes")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    if options.what != "sound":
        with scratch() as folder:
            (broken if options.what == "broken" else cost)(folder)
        return
    for seed in options.seeds:
        for name in options.tasks or [*GAMES, *PRESETS, *SCENES]:
            with scratch() as folder:
                sound(name, seed, folder)


if __name__ == "__main__":
    main()
