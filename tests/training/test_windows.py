"""What goes wrong on Windows: open files, process trees and live curves. Most holds anywhere."""

import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from helpers import QUIET, SMALL, stage, start, toy, train, wait_until
from pipeline.errors import CancelledError
from pipeline.runs import checkpoints
from pipeline.system import processes, windows
from pipeline.system.files import read_json
from pipeline.system.interrupts import Interrupts
from pipeline.tracking.store import connect, store_uri

READER = """
import contextlib, pathlib
print(flush=True)
while True:
    with contextlib.suppress(OSError):
        for path in pathlib.Path("outputs").rglob("*.*"):
            with contextlib.suppress(OSError):
                path.read_bytes()
"""


@pytest.mark.slow
def test_200_checkpoints_survive_a_process_that_keeps_reading_the_files():
    with subprocess.Popen([sys.executable, "-c", READER], stdout=subprocess.PIPE) as reader:
        try:
            reader.stdout.readline()
            result = train(f"{toy('Echo')} {SMALL} algo=ppo checkpoint_interval=16 max_steps=3200")
        finally:
            reader.kill()
    assert read_json(result.folder / "summary.json")["status"] == "FINISHED"
    assert list(checkpoints.listed(result.folder))[-5:] == list(range(3136, 3201, 16))
    assert checkpoints.read_latest(result.folder)["steps"] == 3200


def test_files_that_stay_open_are_written_all_the_same():
    folder = train(f"{toy('Echo')} {SMALL} algo=ppo max_steps=64 keep_checkpoints=1").folder
    with ExitStack() as stack:
        for path in (
            folder / "summary.json",
            folder / "Toy.onnx",
            *checkpoints.listed(folder).values(),
        ):
            stack.enter_context(path.open("rb"))
        stage(f"resume={folder} max_steps=128")
    assert read_json(folder / "summary.json")["steps"] == 128


@pytest.mark.slow
def test_curves_reach_mlflow_while_the_run_trains():
    line = (
        f"{QUIET} {toy('Slow')} {SMALL} algo=ppo tracking.mode=live summary_freq=256 max_steps=1e9"
    )
    process, home = start(*line.split(), stdout=subprocess.DEVNULL), Path("outputs").absolute()
    try:
        cursor = wait_until(lambda: [*home.glob("*/tracking.json")], 240)[0]
        client, run_id = (
            connect(store_uri(home), home),
            wait_until(lambda: read_json(cursor, absent={}).get("run_id")),
        )
        wait_until(lambda: len(client.get_metric_history(run_id, "Environment/Return")) > 2)
        assert process.poll() is None
    finally:
        process.kill()
        process.wait()
    wait_until(lambda: client.get_run(run_id).info.status == "KILLED")


def test_a_program_whose_launcher_has_ended_is_stopped_too():
    game = "import os, time; print(os.getpid(), flush=True); time.sleep(300)"
    launcher = f"import subprocess, sys; subprocess.Popen([sys.executable, '-c', {game!r}], stdout=sys.stdout)"
    process = processes.start([sys.executable, "-c", launcher], stdout=subprocess.PIPE)
    child = psutil.Process(int(process.stdout.readline()))
    process.wait()
    processes.stop(process, 0)
    wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, 20)


@pytest.mark.skipif(sys.platform != "win32", reason="elsewhere it is SIGHUP")
def test_closing_the_console_stops_a_run_as_ctrl_c_does():
    with pytest.raises(CancelledError), Interrupts():
        threading.Thread(target=windows.treat_closing_as_a_signal(), args=[2], daemon=True).start()
        wait_until(lambda: False, 4)
