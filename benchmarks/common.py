"""What the benchmarks share."""

import io
import json
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import psutil

from pipeline.nets.players import RandomPlayer
from pipeline.settings.groups import Groups
from pipeline.settings.overrides import Override
from pipeline.stages.command import Command
from pipeline.stages.sources import Sources
from pipeline.stages.trained import eval_envs_of
from pipeline.training.settings import RunSettings
from pipeline.training.trainer import Trainer

HERE = Path(__file__).resolve().parent
PLAYER = HERE.parent / "tests" / "unity_player"
OFFLINE = "tracking.mode=offline evaluation.gif=false"
#: `sac` as the paper has it, which is the work that the peers and the earlier commits do.
PLAIN_SAC = (
    "algo.batch_size=256 algo.policy_delay=1 algo.policy_q=first algo.critic_batch_norm=false "
    "algo.critic_layers=null"
)
#: `mappo`'s sizes, for timing `ppo` on the same work in any commit.
FEW_UPDATES = "algo.buffer_size=4096 algo.batch_size=512 algo.num_epoch=4"
BARE = f"{OFFLINE} evaluation={{interval:0,final_episodes:0}}"
_TURN = 0.05  # seconds
_side = ContextVar[int | None]("side", default=None)  # of `taking_turns`


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@contextmanager
def checked_out(commit: str) -> Iterator[Path]:
    """A folder with that commit's files."""
    archive = subprocess.check_output(["git", "archive", commit], cwd=HERE.parent)
    with scratch() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
        yield folder


def pipeline_command(line: str, *more: str) -> list[str]:
    return [sys.executable, "-m", "pipeline", *line.split(), *more]


def settings_of(line: str) -> RunSettings:
    return Command.of(Groups(), list(map(Override.read, line.split()))).settings


def trainer_of(settings: RunSettings) -> Trainer:
    return Trainer(settings, Sources.of(settings))


def random_score(line: str, episodes: int = 100) -> float:
    eval_envs = eval_envs_of(settings_of(line))
    scores = eval_envs.play(lambda _, spec: RandomPlayer(spec, 0), 0, episodes).scores
    return statistics.fmean(statistics.fmean(each.score) for each in scores.values())


def resident_mb(process: psutil.Process) -> float:
    """Of a process and all that it started."""
    total = 0
    with suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            total += each.memory_info().rss
    return total / 2**20


def taking_turns(first: Callable[[], float], second: Callable[[], float]) -> list[float]:
    """The time that each would give alone, by way of `measured`.

    A shared machine's speed drifts by half within a minute. So they run at once, and each one's
    processes are suspended for the other's turns. Then both meet the same drift.
    A sleep goes on while it is suspended, and so counts half.
    """

    def timed(side: int) -> float:
        _side.set(side)
        return (first, second)[side]() / 2

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(timed, range(2)))


def _wait_for_a_turn(process: psutil.Process) -> float:
    """With the process and all that it started suspended. Returns the seconds of the turn."""

    def into_the_round() -> float:
        return (time.monotonic() - _side.get() * _TURN) % (2 * _TURN)

    if into_the_round() > _TURN:
        suspended = [process]
        with suppress(psutil.Error):
            suspended += process.children(recursive=True)
        for each in suspended:
            with suppress(psutil.Error):
                each.suspend()
        while into_the_round() > _TURN:
            time.sleep(min(2 * _TURN - into_the_round(), _TURN))
        for each in suspended:
            with suppress(psutil.Error):
                each.resume()
    return max(_TURN - into_the_round(), 0)


def measured(command: Sequence[Any], **options: Any) -> tuple[str, float, float]:
    """A command's output, its wall seconds and its peak memory in MB."""
    with tempfile.TemporaryFile("w+") as output:
        began, peak = time.perf_counter(), 0.0
        process = psutil.Popen(
            list(map(str, command)), stdout=output, stderr=subprocess.STDOUT, **options
        )
        while process.poll() is None:
            peak = max(peak, resident_mb(process))
            if _side.get() is not None:
                time.sleep(_wait_for_a_turn(process))
                continue
            with suppress(psutil.TimeoutExpired):
                process.wait(0.2)
        seconds = time.perf_counter() - began
        output.seek(0)
        text = output.read()
    if process.returncode:
        raise SystemExit(f"{command} failed:\n{text[-3000:]}")
    return text, seconds, peak


def trained(line: str, output_dir: Path, **options: Any) -> dict[str, Any]:
    """The summary of one run of `python -m pipeline`, with its folder, wall time and memory."""
    text, seconds, peak = measured(pipeline_command(line, f"output_dir={output_dir}"), **options)
    folder = Path(text.partition("Run folder: ")[2].splitlines()[0])
    summary = json.loads((folder / "summary.json").read_text())
    return summary | {"folder": folder, "wall_seconds": seconds, "peak_mb": peak}


def spread(values: Sequence[float], form: str = ".3g") -> str:
    """The median, and the range if there are several."""
    ends = f" ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else ""
    return f"{statistics.median(values):{form}}{ends}"
