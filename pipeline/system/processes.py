"""Child processes that Ctrl-C does not reach, so that the trainer can end them in good order.

As a module to run, this is the watchdog, which kills them if the trainer dies first.
"""

import atexit
import contextlib
import gc
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import psutil

from pipeline.system import windows

#: How long the children of a trainer that was killed get to end by themselves.
_ORPHAN_SECONDS = 2.0
_CREATE_SUSPENDED = 0x4


class _Watchdog:
    """One process for all the children. Its input closes however this process ends."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._children: set[int] = set()

    def watch(self, pid: int, watched: bool) -> None:
        self._children = self._children | {pid} if watched else self._children - {pid}
        if self._process is None and self._children:
            self._process = start_module(__name__, outlives=True, stdin=subprocess.PIPE, bufsize=0)
        if self._process is not None and self._process.stdin is not None:
            with contextlib.suppress(OSError):  # Without it, all else still works.
                self._process.stdin.write(b" ".join(b"%d" % n for n in self._children) + b"\n")
            if not self._children:
                self._process.stdin.close()
                self._process.wait()
                self._process = None


_WATCHDOG = _Watchdog()
_JOBS: dict[int, windows.JobObject] = {}  # On Windows, these do its work.


def collect_garbage_seldom() -> None:
    """For a process of our own. Searching the large libraries for garbage takes half a second."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def start(
    command: Sequence[str], outlives: bool = False, **options: Any
) -> subprocess.Popen[bytes]:
    """End it with `stop`. Unless it `outlives` this process, it dies with it."""
    if sys.platform == "win32":
        # Suspended, so that it starts nothing before it is in its job. One that outlives this
        # process gets a hidden console, since closing a console ends all that use it.
        own = subprocess.CREATE_NO_WINDOW if outlives else _CREATE_SUSPENDED
        flags = subprocess.CREATE_NEW_PROCESS_GROUP | own
        process = subprocess.Popen(command, creationflags=flags, **options)
        if not outlives:
            _JOBS[process.pid] = windows.JobObject(process.pid)
            psutil.Process(process.pid).resume()
        return process
    process = subprocess.Popen(command, start_new_session=True, **options)
    if not outlives:
        _WATCHDOG.watch(process.pid, True)
    return process


def start_module(
    module: str, *arguments: str, variables: Mapping[str, str] | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """Run a module in a Python that can import all that this one can."""
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = {**os.environ, "PYTHONPATH": path, **(variables or {})}
    return start([sys.executable, "-m", module, *arguments], env=environment, **options)


def stop(process: subprocess.Popen[bytes], patience: float) -> None:
    """Give the process `patience` seconds to end, then kill it and whatever it started."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(patience)
    _kill_tree(process.pid, alive=process.poll() is None)
    if job := _JOBS.pop(process.pid, None):
        job.close()
    process.wait()
    _WATCHDOG.watch(process.pid, False)


def _kill_tree(pid: int, alive: bool) -> None:
    if alive:
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(pid)
            for member in [*parent.children(recursive=True), parent]:
                with contextlib.suppress(psutil.Error):
                    member.kill()
    if sys.platform != "win32":  # Its group also has those whose parents have ended.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


def _main() -> None:
    """Each line of input lists the children. The last is in force when the input closes."""
    lines = sys.stdin.buffer.readlines()
    pids = [int(word) for word in lines[-1].split()] if lines else []
    children = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            children.append(psutil.Process(pid))
    alive = {child.pid for child in psutil.wait_procs(children, _ORPHAN_SECONDS)[1]}
    for pid in pids:
        _kill_tree(pid, pid in alive)


if __name__ == "__main__":
    _main()
