"""A progress bar on a terminal, and a line in the log every few seconds elsewhere."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from pipeline.tracking.console import console, printable

log = logging.getLogger(__name__)
_PLAIN_PERIOD = 5.0


@dataclass(frozen=True)
class TrainingStatus:
    """What the progress bar shows."""

    steps: int
    budget: int
    rate: float  # steps a second
    figures: str  # such as the latest reward
    lessons: list[str]

    def __str__(self) -> str:
        left = round(max(self.budget - self.steps, 0) / self.rate) if self.rate else 0
        parts = (f"{self.steps:,}/{self.budget:,} steps", f"{self.rate:,.0f}/s")
        return "  ".join(filter(None, (*parts, f"{timedelta(seconds=left)} left", self.figures)))


@contextlib.contextmanager
def progress(status: Callable[[], TrainingStatus]) -> Iterator[Callable[[], None]]:
    """Yields a function to call often. It shows the status when that is due."""
    live = Live(console=console, auto_refresh=False, transient=True)
    drawn = console.is_terminal and not console.is_dumb_terminal
    period = 0.25 if drawn else _PLAIN_PERIOD
    due = time.monotonic() + min(period, 1.0)

    def show() -> None:
        nonlocal due
        if time.monotonic() < due:
            return
        due, now = time.monotonic() + period, status()
        if not drawn:
            log.info("%s", "  ".join([str(now), *now.lessons]))
            return
        line = Table.grid(padding=(0, 1))
        line.add_row(ProgressBar(now.budget, now.steps, width=20), Text(printable(str(now))))
        lessons = (Text(printable(lesson), style="cyan") for lesson in now.lessons)
        live.update(Group(line, *lessons), refresh=True)

    with live if drawn else contextlib.nullcontext():
        yield show
