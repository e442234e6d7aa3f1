"""Starting the uploader's process, and handing it runs."""

import contextlib
import json
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path

from pipeline.system import processes

#: The uploader's lines: what it is told when a run ends, and its answer if all of that arrived.
ENDED, DELIVERED = b"ended\n", b"delivered\n"
_idle: list["Uploader"] | None = None  # None while no command keeps one


class Uploader:
    """It follows one run at a time. `pipeline.tracking.uploader` is the other end."""

    def __init__(self) -> None:
        self._process = processes.start_module(
            "pipeline.tracking.uploader",
            outlives=True,  # To record that a run was killed.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )

    @classmethod
    def following(cls, folder: Path, uri: str, output_dir: Path) -> "Uploader":
        uploader = _idle.pop() if _idle else cls()
        if uploader._process.poll() is not None:  # It died while it waited.
            uploader.close()
            uploader = cls()
        # Not as arguments, since a URI can hold a password.
        run = [str(folder.absolute()), uri, str(output_dir.absolute())]
        uploader._say(json.dumps(run).encode() + b"\n")
        return uploader

    def finish(self, patience: float) -> bool:
        """Say that the run has ended. Returns whether all of it arrived in that many seconds."""
        answers: list[bytes] = []
        output = self._process.stdout
        assert output is not None
        self._say(ENDED)
        reader = threading.Thread(target=lambda: answers.append(output.readline()), daemon=True)
        reader.start()
        reader.join(patience)
        delivered = answers == [DELIVERED]
        if delivered and _idle is not None:
            _idle.append(self)
        else:
            self.close()
        return delivered

    def close(self) -> None:
        processes.stop(self._process, 0)
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            pipe.close()

    def _say(self, line: bytes) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # If it has died, `finish` gets no answer.
            self._process.stdin.write(line)


@contextlib.contextmanager
def one_uploader(start_now: bool) -> Iterator[None]:
    """The runs in this block take turns at one process, since MLflow takes seconds to load.

    With `start_now`, it loads MLflow while this process loads torch.
    """
    global _idle  # noqa: PLW0603
    _idle = idle = [Uploader()] if start_now else []
    try:
        yield
    finally:
        _idle = None
        for uploader in idle:
            uploader.close()
