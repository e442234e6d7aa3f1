"""A progress bar on a terminal, and a line in the log every few seconds elsewhere."""

import logging
import time
from datetime import timedelta

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from pipeline.data.metrics import SCORE
from pipeline.system.console import console, printable
from pipeline.training.callbacks import Callback, Training

log = logging.getLogger(__name__)

_BAR_PERIOD, _PLAIN_PERIOD = 0.25, 5.0
_SHOWN = {
    "Environment/Return": "reward",
    "Self-play/ELO": "Elo",
    "Cloning/Held-out Loss": "held-out loss",
}


class Progress(Callback):
    def on_start(self, training: Training) -> None:
        self._figures: dict[str, float] = {}  # the latest, by label
        self._began = (training.steps - training.trainer.inherited_steps, training.train_seconds)
        self._bar = None
        if console.is_terminal and not console.is_dumb_terminal:
            self._bar = Live(console=console, auto_refresh=False, transient=True)
            self._bar.start()
        self._period = _BAR_PERIOD if self._bar else _PLAIN_PERIOD
        self._due = time.monotonic() + min(self._period, 1.0)

    def on_tick(self, training: Training) -> None:
        if time.monotonic() < self._due:
            return
        self._due, trainer = time.monotonic() + self._period, training.trainer
        status, lessons = self._status(training), trainer.lessons()
        if self._bar is None:
            log.info("%s", "  ".join([status, *lessons]))
            return
        line = Table.grid(padding=(0, 1))
        line.add_row(ProgressBar(trainer.budget, training.steps, width=20), Text(printable(status)))
        below = (Text(printable(lesson), style="cyan") for lesson in lessons)
        self._bar.update(Group(line, *below), refresh=True)

    def on_metrics(
        self, training: Training, behavior: str | None, values: dict[str, float], step: int
    ) -> None:
        trainer = training.trainer
        prefix = ""
        if behavior and len(trainer.team_of) > 1:
            prefix = f"{behavior} "
        self._figures |= {prefix + label: values[k] for k, label in _SHOWN.items() if k in values}
        if SCORE in values and not prefix:
            self._figures["evaluation"] = values[SCORE]

    def on_end(self, training: Training, error: BaseException | None) -> None:
        if self._bar:
            self._bar.stop()

    def _status(self, training: Training) -> str:
        trainer, (steps, seconds) = training.trainer, self._began
        played = training.steps - trainer.inherited_steps - steps
        rate = played / max(training.train_seconds - seconds, 1e-9)
        left = round(max(trainer.budget - training.steps, 0) / rate) if rate else 0
        parts = [f"{training.steps:,}/{trainer.budget:,} steps", f"{rate:,.0f}/s"]
        parts.append(f"{timedelta(seconds=left)} left")
        parts += [f"{label} {value:.4g}" for label, value in self._figures.items()]
        return "  ".join(parts)
