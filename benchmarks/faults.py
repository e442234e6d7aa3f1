"""Kill runs at random moments and resume them, or watch a long run's memory. POSIX only.

python benchmarks/faults.py kills [--count 50]
python benchmarks/faults.py memory [--minutes 20]
"""

import argparse
import random
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from common import measured, pipeline_command, resident_mb, scratch, trained
from pipeline.runs import checkpoints
from pipeline.runs.journal import curves
from pipeline.system.files import read_json
from pipeline.tracking.store import connect, store_uri

SHARED = "evaluation.gif=false evaluation={final_episodes:4,episodes:4} summary_freq=500"
SMALL = "algo.buffer_size=1024 algo.batch_size=256 algo.num_epoch=2 checkpoint_interval=1000"
RUNS = {
    "ppo": f"algo=ppo env.num_envs=16 {SMALL} max_steps=16000 evaluation.interval=8000",
    "coma with self-play": f"algo=coma env=soccer env.num_envs=16 {SMALL} max_steps=8000 "
    "env.kwargs.ticks=30 algo.self_play={save_steps:1000,swap_steps:700,team_change:2500,window:3}",
    "sac": "algo=sac env=baton env.num_envs=16 algo.network.hidden_units=32 algo.batch_size=64 "
    "algo.steps_per_update=32 algo.buffer_size=4000 checkpoint_interval=500 max_steps=7000",
}


def weights_of(folder: Path) -> list[bytes]:
    checkpoint = checkpoints.read_latest(folder)
    assert checkpoint is not None
    return [
        w.numpy().tobytes() for p in checkpoint["policies"].values() for w in p["weights"].values()
    ]


def kill_when(command: list[str], moment: Callable[[], object]) -> bool:
    """SIGKILL the run and its uploader, as a power cut would. False if it finished first."""
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while not moment():
        if process.poll() is not None:
            return False
        time.sleep(0.0005)
    process.suspend()
    for each in (*process.children(recursive=True), process):
        with suppress(psutil.Error):
            each.kill()
    process.wait()
    return True


def moment_for(kind: str, home: Path, seconds: float, rng: random.Random) -> Callable[[], object]:
    """When to strike, counted from when the run opens."""
    delay, opened = rng.uniform(0, seconds), []

    def due() -> object:
        if not opened and any(home.glob("*/journal.jsonl")):
            opened.append(time.monotonic())
        if kind == "in the store's creation":
            return any(home.glob("mlflow.db.partial*"))
        if not opened or time.monotonic() < opened[0] + delay:
            return False
        return kind == "at random" or any(home.glob("*/checkpoints/*.partial"))

    return due


def kills(count: int) -> None:
    rng, metrics, wanted = random.Random(0), Counter[str](), {}
    with scratch() as home:
        for name, line in RUNS.items():
            run = trained(f"{SHARED} {line} tracking.mode=offline", home / "whole")
            wanted[name] = weights_of(run["folder"]), run["train_seconds"]
        while (done := metrics.total()) < count:
            name, place = list(RUNS)[done % len(RUNS)], home / str(rng.random())
            kind = (
                "in the store's creation"
                if done % 10 == 9
                else "in a checkpoint"
                if done % 10 < 3
                else "at random"
            )
            mode = f"tracking.mode={'live' if 'store' in kind else 'offline'}"
            command = pipeline_command(f"{SHARED} {RUNS[name]} {mode}", f"output_dir={place}")
            if not kill_when(command, moment_for(kind, place, wanted[name][1], rng)):
                continue
            folder = next(place.glob("*/config.yaml")).parent
            measured(pipeline_command("", f"resume={folder}", f"output_dir={place}"))
            same = weights_of(folder) == wanted[name][0] and (
                "store" not in kind or arrived(folder)
            )
            metrics[f"{name}, killed {kind}: {'the same' if same else 'DIFFERENT'}"] += 1
    for outcome, times in sorted(metrics.items()):
        print(f"{times:3} x {outcome}")
    if any("DIFFERENT" in outcome for outcome in metrics):
        raise SystemExit(1)


def arrived(folder: Path) -> bool:
    """Whether MLflow has the run as finished, with every point once."""
    client = connect(store_uri(folder.parent), folder.parent)
    run_id = read_json(folder / "summary.json")["run_id"]
    return client.get_run(run_id).info.status == "FINISHED" and all(
        sorted((m.step, m.value) for m in client.get_metric_history(run_id, key)) == points
        for key, points in curves(folder).items()
    )


def memory(minutes: float) -> None:
    """`baton`, where agents spawn and leave all the time, with tracking and checkpoints on."""
    with scratch() as home:
        process = psutil.Popen(
            pipeline_command("env=baton max_steps=1e12", f"output_dir={home}"),
            stdout=subprocess.DEVNULL,
        )
        for tenth in range(1, 11):
            time.sleep(6 * minutes)
            trainer = process.memory_info().rss / 2**20
            print(
                f"minute {tenth * minutes / 10:4.1f}: trainer {trainer:.0f} MB, "
                f"with its uploader {resident_mb(process):.0f} MB",
                flush=True,
            )
        process.terminate()
        process.wait()
        print(f"{read_json(next(home.glob('*/summary.json')))['steps']:,} steps")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["kills", "memory"])
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--minutes", type=float, default=20)
    options = parser.parse_args()
    if options.what == "kills":
        kills(options.count)
    else:
        memory(options.minutes)
