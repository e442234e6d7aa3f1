"""Child processes that Ctrl-C does not reach, so that the trainer can end them in good order."""

import atexit
import contextlib
import gc
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any


def collect_garbage_seldom() -> None:
    """For a process of our own. Searching the large libraries for garbage takes half a second."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def start(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    if sys.platform == "win32":
        options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
    else:
        options["start_new_session"] = True
    return subprocess.Popen(command, **options)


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
    if sys.platform == "win32":
        process.kill()
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()
