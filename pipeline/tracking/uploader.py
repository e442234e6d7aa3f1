"""The process that follows a run's journal, so that MLflow never takes time from training.

Each run is two lines of its standard input: one that names it, and one when it has ended. That
input closes when the trainer's process ends, however that happens.
"""

import contextlib
import functools
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue

from pipeline.runs.folder import (
    has_unsent_events,
    mark_if_dead,
    read_cursor,
    run_folders,
)
from pipeline.system.processes import collect_garbage_seldom
from pipeline.system.secrets import hidden
from pipeline.tracking.delivery import Delivery
from pipeline.tracking.store import load_ahead
from pipeline.tracking.uploading import DELIVERED

_PERIOD, _FILE_RETRY_PERIOD = 2.0, 60.0
#: A young run is followed more closely, or a short one would end with all its files still to send.
_FIRST_PERIOD, _SHARE_OF_ITS_AGE = 0.05, 0.1
_LAST_TRIES = 3


def follow(folder: Path, uri: str, output_dir: Path, ended: threading.Event) -> bool:
    """Deliver until the run has ended. Returns whether all of it arrived."""
    records_done = threading.Event()
    delivery = functools.cache(lambda: Delivery(folder, uri, output_dir))

    def send_records() -> None:
        if ended.is_set():  # A process that is killed may close our input before it frees its lock.
            mark_if_dead(folder, _PERIOD)
        if has_unsent_events(folder):
            delivery().send_records()
            if files.ident is None:
                files.start()

    def send_files() -> None:
        _close_dead_runs(uri, output_dir)
        _repeat(delivery().send_files, records_done, _FILE_RETRY_PERIOD)

    files = threading.Thread(target=send_files, daemon=True)
    if not _repeat(send_records, ended, _PERIOD):
        return False
    records_done.set()
    if files.is_alive():
        files.join()
    return not read_cursor(folder).get("queue")


def _repeat(send: Callable[[], None], ended: threading.Event, retry_period: float) -> bool:
    """Call `send` regularly, and again after `ended`. Returns whether that last call worked."""
    tries_left, last_error, began = _LAST_TRIES, "", time.monotonic()
    while tries_left:
        last_round = ended.is_set()
        try:
            send()
        except Exception as error:  # Whatever it is, the journal keeps, and it may pass.
            if repr(error) != last_error:
                sys.stderr.write(hidden(traceback.format_exc()))
            last_error = repr(error)
            if last_round:
                tries_left -= 1
            if tries_left:
                time.sleep(_PERIOD / 2)
            ended.wait(retry_period)
        else:
            if last_round:
                return True
            age = time.monotonic() - began
            ended.wait(min(_FIRST_PERIOD + _SHARE_OF_ITS_AGE * age, _PERIOD))
    return False


def _close_dead_runs(uri: str, output_dir: Path) -> None:
    for folder in run_folders(output_dir):
        with contextlib.suppress(Exception):  # Another run's trouble is not this one's.
            if mark_if_dead(folder) and (delivery := Delivery(folder, uri, output_dir)).is_wanted():
                delivery.catch_up()


def _listen(pipe: int, runs: "SimpleQueue[tuple[list[str], threading.Event] | None]") -> None:
    with open(pipe, "rb") as lines:
        while named := lines.readline():
            runs.put((json.loads(named), ended := threading.Event()))
            lines.readline()
            ended.set()
    runs.put(None)


def _main() -> None:
    # On Windows, loading a DLL waits behind any read of the standard input itself.
    pipe, answers = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    collect_garbage_seldom()
    if sys.platform != "win32":
        os.nice(5)
    runs: SimpleQueue[tuple[list[str], threading.Event] | None] = SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, runs), daemon=True).start()
    with contextlib.suppress(Exception):  # It comes again, where a run's log can hold it.
        load_ahead()
    while run := runs.get():
        (folder, uri, output_dir), ended = run
        os.environ["MLFLOW_TRACKING_URI"] = uri
        with Path(folder, "uploader.log").open("ab") as log:
            os.dup2(log.fileno(), 2)
        delivered = follow(Path(folder), uri, Path(output_dir), ended)
        sys.stderr.flush()
        os.dup2(1, 2)  # On Windows, a folder with an open file cannot be moved.
        with contextlib.suppress(OSError):
            os.write(answers, DELIVERED if delivered else b"\n")
    os._exit(0)  # Unloading MLflow takes a second.


if __name__ == "__main__":
    _main()
