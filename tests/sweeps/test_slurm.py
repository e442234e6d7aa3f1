"""Slurm's commands are stand-ins here, which answer as its manual says that they do."""

import os
import signal
import sys
from pathlib import Path

import pytest

from helpers import SMALL, start, toy, wait_until
from pipeline.system.files import read_json

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Slurm does not run on Windows")
TINY = f"{toy('Echo')} algo=ppo {SMALL} max_steps=640"


@pytest.mark.slow
def test_ctrl_c_cancels_the_array_and_no_node_was_to_write_the_store(monkeypatch):
    pytest.importorskip("submitit")
    answers = {
        "sbatch": "echo Submitted batch job 4711",
        "scancel": 'echo "$@" > cancelled',
        "srun": "",
        "sacct": "",
    }
    for name, answer in answers.items():
        Path(name).write_text(f"#!/bin/sh\n{answer}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    process = start("-m", "launcher=slurm", *TINY.split(), "seed=0,1")
    wait_until(lambda: list(Path().rglob("4711_1_submitted.pkl")) or process.poll() is not None)
    process.send_signal(signal.SIGINT)
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 130, output
    assert Path("cancelled").read_text() == "4711\n"
    assert [read_json(path)["offline"] for path in Path().glob("outputs/*/jobs/*.json")] == [
        True
    ] * 2
