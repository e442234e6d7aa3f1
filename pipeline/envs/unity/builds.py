"""Finding and launching a Unity build."""

import os
import subprocess
import sys
from pathlib import Path

from pipeline.envs.unity.settings import UnitySettings
from pipeline.errors import PipelineError
from pipeline.system import processes

_ENDINGS = (".x86_64", ".x86", ".app", ".exe")


def find_build(given: str, platform: str = sys.platform) -> Path:
    """The program to run. As in ML-Agents, the path may leave out its ending."""
    path = Path(given).expanduser().absolute()
    stem = path.with_suffix("") if path.suffix in _ENDINGS else path
    if platform == "win32":
        inside = sorted(p for p in stem.glob("*.exe") if not p.name.startswith("UnityCrashHandler"))
        candidates = [Path(f"{stem}.exe"), *inside]
    elif platform == "darwin":
        folder = Path(f"{stem}.app", "Contents", "MacOS")
        candidates = [folder / stem.name, *sorted(folder.glob("*")), path]
    else:
        candidates = [Path(f"{stem}.x86_64"), Path(f"{stem}.x86"), path]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    raise PipelineError(
        f"There is no Unity build at '{given}' (looked for {candidates[0]}). Give the path of a "
        "build for this system, or none to train in the Editor."
    )


def files_of_build(given: str) -> list[Path]:
    """Those that make the game what it is: its program, its scripts and its scenes."""
    program = find_build(given)
    if program.parent.name == "MacOS":
        folders = [program.parent.with_name("Resources"), program.parent.with_name("Frameworks")]
    else:
        folders = [program.with_name(f"{program.stem}_Data")]
    inside = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    # The game itself writes its timers and recordings there as it plays.
    written = {"ML-Agents", "Demonstrations"}
    kept = [p for p in inside if written.isdisjoint(p.relative_to(program.parent.parent).parts[1:])]
    return [program, *sorted([*program.parent.glob("GameAssembly.*"), *kept], key=Path.as_posix)]


class Build:
    """One running copy."""

    def __init__(
        self, settings: UnitySettings, index: int, port: int, log_dir: Path | None
    ) -> None:
        assert settings.path is not None
        program, engine = find_build(settings.path), settings.engine
        command = [str(program)]
        if engine.no_graphics or (engine.no_graphics_monitor and index > 0):
            command += ["-nographics", "-batchmode"]
        command += ["--mlagents-port", str(port)]
        self._logs: list[Path] = []
        if log_dir is not None:
            log_dir.mkdir(parents=True, exist_ok=True)
            self._logs = [log_dir.absolute() / f"Player-{index}.{end}" for end in ("log", "out")]
            if "-logfile" not in map(str.lower, settings.args):
                command += ["-logFile", str(self._logs[0])]
        command += settings.args
        with open(self._logs[1] if self._logs else os.devnull, "wb") as output:
            try:
                self.process = processes.start(
                    command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT
                )
            except OSError as error:
                raise PipelineError(
                    f"Cannot run {command[0]}: {error.strerror}. It must be built for this system, "
                    "and be executable (chmod +x)."
                ) from None

    def log_tail(self) -> str:
        """The end of its log and of its own output."""
        text = ""
        for path in self._logs:
            if path.exists() and (size := path.stat().st_size):
                with path.open("rb") as file:
                    file.seek(max(size - 4000, 0))
                    lines = file.read().decode(errors="replace").splitlines()[-15:]
                text += f"\nThe end of {path}:" + "".join(f"\n  {line}" for line in lines)
        return text
