"""The journal: all that a run tells the tracker, as lines of JSON in the run's folder.

Training only appends to it. Another process carries it to MLflow, now or later.
"""

import json
import math
import shutil
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pipeline.system.files import safe_name

JOURNAL = "journal.jsonl"
Event = dict[str, Any]


@cache
def safe_key(key: str) -> str:
    """`key` as MLflow accepts it. Different keys stay different."""
    if len(key) < 150 and key.count("/") < 9:
        return "/".join(map(safe_name, key.split("/")))
    return safe_name(key)


def read(folder: Path, offset: int = 0) -> Iterator[tuple[Event, int]]:
    """Each whole event from `offset` on, with the offset after it."""
    if not (folder / JOURNAL).exists():
        return
    with (folder / JOURNAL).open("rb") as file:
        file.seek(offset)
        for line in file:
            if not line.endswith(b"\n"):
                return
            offset += len(line)
            try:
                yield json.loads(line), offset
            except ValueError:  # Torn by a kill, and ended by the writer that came next.
                continue


def events(folder: Path, kind: str) -> Iterator[Event]:
    """The events of one kind, such as `start` or `metrics`, oldest first."""
    return (event for event, _ in read(folder) if event["event"] == kind)


def first_start(folder: Path) -> Event:
    """The event that names the run. It is empty if the journal has none."""
    return next(events(folder, "start"), {})


def checksum(folder: Path, offset: int) -> int | None:
    """Of the lines just before `offset`. It changes if the journal is cut and grows again."""
    if not (folder / JOURNAL).exists():
        return None
    with (folder / JOURNAL).open("rb") as file:
        start = file.seek(max(offset - 4096, 0))
        return zlib.crc32(file.read(offset - start))


def curves(folder: Path) -> dict[str, list[tuple[int, float]]]:
    """Every metric's points, as (step, value)."""
    points = defaultdict(list)
    for event in events(folder, "metrics"):
        for key, value in event["values"].items():
            points[key].append((event["step"], value))
    return dict(points)


class Journal:
    """A journal that is open for appending."""

    def __init__(self, folder: Path) -> None:
        self.starts: list[Event] = []
        self._reached: dict[str, int] = {}  # each metric's latest step
        self._latest: dict[str, float] = {}  # and its value there
        whole = 0
        for event, whole in read(folder):  # noqa: B007
            if event["event"] == "start":
                self.starts.append(event)
            elif event["event"] == "metrics":
                self._reached |= dict.fromkeys(event["values"], event["step"])
                self._latest |= event["values"]
        self.path = folder / JOURNAL
        self._file = self.path.open("a+b", buffering=0)
        if self._file.tell() > whole:
            self._file.write(b"\n")

    def write(self, event: str, **fields: Any) -> None:
        record = {"event": event, "time": int(1000 * time.time()), **fields}
        self._file.write(json.dumps(record).encode() + b"\n")
        if event == "start":
            self.starts.append(record)

    def metrics(self, values: Mapping[str, float], step: int, anew: bool = False) -> None:
        """A resumed run goes over some steps again. Those keep the values that they had.

        With `anew`, another value at the latest step is added too, as a final score must be.
        """

        def is_new(key: str, value: float) -> bool:
            reached = self._reached.get(key, -1)
            return step > reached or (anew and step == reached and value != self._latest[key])

        named = {safe_key(key): float(value) for key, value in values.items()}
        new = {k: v for k, v in named.items() if is_new(k, v) and math.isfinite(v)}
        if new:
            self.write("metrics", step=int(step), values=new)
            self._reached |= dict.fromkeys(new, step)
            self._latest |= new

    def recreate(self) -> None:
        """Write a deleted journal again. The system keeps its contents while it is open."""
        with self._file as deleted:
            deleted.seek(0)
            self._file = self.path.open("a+b", buffering=0)
            shutil.copyfileobj(deleted, self._file)

    def close(self) -> None:
        self._file.close()
