"""What a run costs besides learning. Keep the machine idle. `builds` is for Linux.

python benchmarks/overheads.py [start] [tracking] [builds]
"""

import subprocess
import sys
import time
from pathlib import Path

from common import BARE, PLAYER, pipeline_command, scratch, spread, trained


def start(folder: Path) -> str:
    """Seconds from the command to the first step's metrics in the journal."""
    trained("max_steps=100 evaluation={gif:false,final_episodes:0}", folder)  # Makes the store.
    times = []
    for _ in range(5):
        earlier, began = set(folder.glob("*/journal.jsonl")), time.perf_counter()
        command = pipeline_command("+algo=coma summary_freq=1", f"output_dir={folder}")
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while not any(
                b"Environment/Ticks" in journal.read_bytes()
                for journal in set(folder.glob("*/journal.jsonl")) - earlier
            ):
                time.sleep(0.02)
            times.append(time.perf_counter() - began)
            process.terminate()
    return f"{spread(times)} s to the first step"


def tracking(folder: Path) -> str:
    """The default run, against one with no uploader, curve, evaluation or earlier checkpoint."""
    runs = [
        trained(line, folder)
        for line in ("", f"{BARE} summary_freq=1e9 checkpoint_interval=1e9 checkpoint_minutes=1e9")
    ]
    more = [runs[0][key] / runs[1][key] - 1 for key in ("train_seconds", "wall_seconds")]
    return "the defaults add {:.1%} to training, and {:.1%} to the whole command".format(*more)


def builds(folder: Path) -> str:
    """Stand-in Unity builds that each take 10 ms a tick."""
    build = folder / "Slow.x86_64"
    build.write_text(f'#!/bin/sh\nexec "{sys.executable}" -B "{PLAYER}/odd_player.py" "$@"\n')
    build.chmod(0o755)
    line = f"{BARE} algo=ppo env=unity env.path={build} env.args=['--scene',slow,'--areas','1']"
    runs = [trained(f"{line} env.num_envs={n} max_steps={n * 600}", folder) for n in (1, 8)]
    one, eight = (run["steps"] / run["train_seconds"] for run in runs)
    return f"8 make {eight:.0f} steps a second, which is {eight / one:.1f} times as many as 1"


if __name__ == "__main__":
    for name in sys.argv[1:] or ["start", "tracking", "builds"]:
        with scratch() as home:
            print(f"{name}: {globals()[name](home)}", flush=True)
