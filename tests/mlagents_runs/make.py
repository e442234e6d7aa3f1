"""Has ML-Agents 1.1.0 write the runs in this folder: python make.py PATH/TO/mlagents-learn

Each keeps its last checkpoint and model. Those with large encoders stop before their first update,
and share their critic, so that their files stay small.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

HERE = Path(__file__).resolve().parent
PLAYER = HERE.parent / "unity_player" / "odd_player.py"
SMALL = {"batch_size": 64, "buffer_size": 256}
MEMORY = {"memory_size": 8, "sequence_length": 4}
SIDES = {"simple": 20, "nature_cnn": 36, "resnet": 15, "match3": 5, "fully_connected": 3}


def lesson(name, value, threshold=None):
    criteria = {"measure": "progress", "behavior": "Reach", "threshold": threshold}
    return {"name": name, "value": value} | ({"completion_criteria": criteria} if threshold else {})


def trainer(kind, steps, numbers=SMALL, **network):
    return {
        "trainer_type": kind,
        "max_steps": steps,
        "summary_freq": steps // 4,
        "hyperparameters": numbers,
        "network_settings": {"hidden_units": 8, "normalize": True} | network,
    }


STEADY = SMALL | {"learning_rate": 0.003, "learning_rate_schedule": "constant"}
RUNS = {
    "reach": ("reach", "", trainer("ppo", 24000, STEADY, hidden_units=16)),
    "sac": ("reach", "", trainer("sac", 600, SMALL | {"steps_per_update": 8}, num_layers=3)),
    "poca": ("rescue", "", trainer("poca", 600, normalize=False)),
    "memory": ("recall", "", trainer("ppo", 600, memory=MEMORY)),
    "sensors": ("sensors", "", trainer("ppo", 300, SMALL | {"shared_critic": True})),
    **{
        name: ("camera", side, trainer("ppo", 40, {"shared_critic": True}, vis_encode_type=name))
        for name, side in SIDES.items()
    },
}

if __name__ == "__main__":
    os.chdir(tempfile.mkdtemp())
    Path("Game.x86_64").write_text(f'#!/bin/sh\nexec "{sys.executable}" -B "{PLAYER}" "$@"\n')
    Path("Game.x86_64").chmod(0o755)
    for name in sys.argv[2:] or RUNS:
        scene, odd, settings = RUNS[name]
        document = {"behaviors": {{"camera": "Recall"}.get(scene, scene.title()): settings}}
        if name == "reach":
            lessons = [lesson("wide", 0.4, 0.1), lesson("narrow", 0.3, 1.0), lesson("tight", 0.08)]
            document["environment_parameters"] = {"goal_radius": {"curriculum": lessons}}
        Path("config.yaml").write_text(yaml.safe_dump(document))
        command = [sys.argv[1], "config.yaml", f"--run-id={name}", "--seed=0", "--env=Game"]
        command += ["--env-args", "--scene", scene]
        subprocess.run(command, env=os.environ | {"ODD": str(odd)}, check=True)
        shutil.rmtree(HERE / name, ignore_errors=True)
        unwanted = ["*-*.pt", "*-*.onnx", "timers.json", "*.log", *["events*"] * (name != "reach")]
        shutil.copytree(f"results/{name}", HERE / name, ignore=shutil.ignore_patterns(*unwanted))
        for events in (HERE / name).glob("*/events*"):  # Its name holds the machine's.
            events.rename(events.with_name("events.out.tfevents.0"))
