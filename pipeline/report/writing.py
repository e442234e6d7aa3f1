"""Putting a report together, and writing its files."""

import base64
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.report import fairness, figures, tables
from pipeline.report.comparison import (
    Comparison,
    Group,
    compare_across,
    compare_each_task,
    score_range,
)
from pipeline.report.grouping import WON, LabelledRun
from pipeline.runs.description import code, markdown_text
from pipeline.settings.base import Settings
from pipeline.system.files import write_text
from pipeline.tracking.history import AXES, FAILED, PRUNED, Axis

PAGE = "report.html"


class ReportSettings(Settings):
    """The block `report` of `conf/config.yaml`."""

    metric: str
    target: float | None
    x: Axis
    runs: tuple[str, ...]
    exclude: tuple[str, ...]
    labels: dict[str, str]


@dataclass(frozen=True)
class Section:
    """One table of the page, with its figures and the groups whose runs it links to."""

    title: str
    headline: str
    table: tables.Table
    panels: Sequence[figures.Panel]
    groups: Sequence[Group] = ()
    for_a_paper: tables.Table | None = None


class ReportPages:
    """A section for each task and one across them, or for a search one section of its trials.

    `missing` describes the jobs that have no run. `search` is the record that a search keeps.
    """

    def __init__(
        self,
        runs: Sequence[LabelledRun],
        settings: ReportSettings,
        missing: Sequence[str],
        search: dict[str, Any],
    ) -> None:
        self._runs, self._settings = runs, settings
        self._tasks = tasks = compare_each_task(runs, settings.target)
        self._across = across = compare_across(tasks)
        panels = figures.Panels([*tasks, *filter(None, [across])], settings.metric)
        axes = [x for x in AXES if x != "ticks" or x == settings.x]
        curves = {x: [panels.learning_curves(task, x) for task in tasks] for x in axes}
        shown = [x for x in axes if x in (settings.x, "seconds")]
        self._figures: dict[str, Sequence[figures.Panel]] = {str(x): curves[x] for x in curves}

        self.sections = [
            self._section(task, [curves[x][index] for x in shown], task.groups)
            for index, task in enumerate(tasks)
        ]
        if across:
            self._figures["aggregate"] = panels.aggregate(across, settings.x)
            self.sections.insert(0, self._section(across, self._figures["aggregate"], ()))
        self.headline = self.sections[0].headline
        if (trials := search.get("trials")) and trials[0]["values"]:
            scatter = [figures.score_against(key, search) for key in trials[0]["values"]]
            self._figures["search"], self.headline = scatter, _result_of(search)
            groups = [group for task in tasks for group in task.groups]
            table, plots = tables.trials(trials), [*scatter, *curves[settings.x]]
            self.sections = [Section("Trials", self.headline, table, plots, groups)]
        elif len(tasks) > 1 and not across:
            self.headline = (
                "No winner overall: these runs are on different environments, and fewer than two "
                "of those have runs of every setting."
            )
        self.command = search.get("command")
        self.notes = [(text, "") for text in (*_remarks_on(runs), *missing)] + [
            (f"{each.label} on {each.task}, seed {each.run.seed}: {each.note}", each.run.url)
            for each in runs
            if each.note not in ("", PRUNED, WON)  # The table of trials shows those.
        ]

    def _section(
        self, comparison: Comparison, panels: Sequence[figures.Panel], groups: Sequence[Group]
    ) -> Section:
        table = tables.ranking(comparison, self._settings.x)
        paper = tables.for_a_paper(comparison, self._settings.x)
        return Section(comparison.title, comparison.headline(), table, panels, groups, paper)

    def text(self) -> str:
        """For the console, where the last line is the one that is read."""
        parts = [f"{each.title}\n{tables.as_text(each.table)}" for each in reversed(self.sections)]
        lines = [*(text for text, _ in self.notes), self.headline]
        if self.command:
            lines.append(f"To train it: {self.command}")
        return "\n\n".join([*parts, "\n".join(lines)])

    def markdown(self, link: str) -> str:
        parts = [f"**{markdown_text(self.headline)}** [Open the report]({link})."]
        if self.command:
            parts.append(f"To train it: {code(self.command)}")
        for section in self.sections:
            parts += [markdown_text(section.title), tables.as_markdown(section.table)]
        return "\n\n".join(parts)

    def write(self, folder: Path, title: str) -> list[Path]:
        """Replace any earlier report in `folder`, and return the new one's files."""
        import jinja2  # Only now, since every command imports this module for its settings.

        folder.mkdir(parents=True, exist_ok=True)
        for name in (*AXES, "aggregate", "search"):
            for suffix in ("png", "pdf", "csv"):
                (folder / f"{name}.{suffix}").unlink(missing_ok=True)
        for name, panels in self._figures.items():
            figures.draw(panels, folder / f"{name}.png", folder / f"{name}.pdf")
        groups = [record for task in self._tasks for record in tables.group_records(task)]
        tables.write_csv(folder / "table.csv", groups)
        tables.write_csv(folder / "runs.csv", tables.run_records(self._runs, self._tasks))
        tables.write_csv(folder / "curves.csv", tables.curve_records(self._runs))
        if self._across:
            tables.write_csv(folder / "aggregate.csv", tables.group_records(self._across))
        latex = (tables.as_latex(s.title, s.for_a_paper or s.table) for s in self.sections)
        write_text(folder / "table.tex", "\n".join(latex))

        template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
        page = jinja2.Template(template, autoescape=True, trim_blocks=True).render(
            vars(self),
            title=title,
            metric=self._settings.metric,
            ranges=self._across and {task.title: score_range(task.groups) for task in self._tasks},
            png=_png,
        )
        write_text(folder / PAGE, page)
        return sorted(path for path in folder.iterdir() if path.is_file())


def _remarks_on(runs: Sequence[LabelledRun]) -> Iterator[str]:
    """What the scores of a whole task are of, where that is not plain."""
    counted = [each for each in runs if not each.left_out and each.run.status != FAILED]
    for task in dict.fromkeys(each.task for each in counted):
        own = [each for each in counted if each.task == task]
        if (step := fairness.shared_step([each.run for each in own])) is not None:
            late = sum(each.counted.x["steps"][-1] > step for each in own)
            but = f", but for {late} whose first score is later" if late else ""
            yield f"{task}: runs are compared at step {step:,.0f}, where one was stopped{but}."
        if count := sum(each.run.from_training for each in own):
            yield f"{task}: {count} of the {len(own)} scores are those of training episodes."


def _png(panel: figures.Panel) -> str:
    figures.draw([panel], image := io.BytesIO())
    return base64.b64encode(image.getvalue()).decode()


def _result_of(search: dict[str, Any]) -> str:
    if "winner" not in search:
        return f"The search has no winner yet, after {len(search['trials'])} trials."
    (winner,) = (trial for trial in search["trials"] if trial["number"] == search["winner"])
    values = " ".join(f"{key}={value}" for key, value in winner["values"].items())
    return (
        f"Trial {winner['number']} wins, with {values}. It scored {winner['score']:.4g} in the "
        f"search, and {search['confirmed']:.4g} on fresh seeds."
    )
