"""The process that follows a run's journal, so that MLflow never takes time from training.

Its standard input closes when the run's process ends, however that happens.
"""

import contextlib
import os
import sys
import threading
import time
import traceback
from pathlib import Path

from pipeline.processes import collect_garbage_seldom
from pipeline.tracking.delivery import Delivery
from pipeline.tracking.folder import mark_if_dead, run_folders

_PERIOD = 2.0
_LAST_TRIES = 3


def follow(folder: Path, uri: str, output_dir: Path, ended: threading.Event) -> bool:
    """Deliver until the run has ended. Returns whether all of it arrived."""
    delivery, tries_left, last_error = None, _LAST_TRIES, ""
    while tries_left:
        last_round = ended.is_set()
        try:
            if last_round:
                mark_if_dead(folder)
            if delivery is None:
                delivery = Delivery(folder, uri, output_dir)
                _close_dead_runs(uri, output_dir)
            delivery.catch_up()
            if last_round:
                return True
        except Exception as error:  # Whatever it is, the journal keeps, and it may pass.
            if repr(error) != last_error:
                traceback.print_exc()
            last_error, tries_left = repr(error), tries_left - last_round
            time.sleep(_PERIOD / 2)
        ended.wait(_PERIOD)
    return False


def _close_dead_runs(uri: str, output_dir: Path) -> None:
    for folder in run_folders(output_dir):
        with contextlib.suppress(Exception):  # Another run's trouble is not this one's.
            if mark_if_dead(folder):
                Delivery(folder, uri, output_dir).catch_up()


def _main() -> None:
    ended = threading.Event()

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        ended.set()

    collect_garbage_seldom()
    if sys.platform != "win32":
        os.nice(5)
    threading.Thread(target=watch, daemon=True).start()
    folder, output_dir = map(Path, sys.argv[1:])
    delivered = follow(folder, os.environ["MLFLOW_TRACKING_URI"], output_dir, ended)
    sys.stderr.flush()
    os._exit(not delivered)  # The run is waiting, and unloading MLflow takes a second.


if __name__ == "__main__":
    _main()
