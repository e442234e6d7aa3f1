"""`stage=report`: figures, a table and one page that compare an experiment's or a sweep's runs."""

import base64
import csv
import html
import logging
import math
import re
import string
from collections.abc import Sequence
from pathlib import Path

from pipeline import shell
from pipeline.errors import PipelineError, choices
from pipeline.files import read_json, safe_name, write_text
from pipeline.stages import comparison
from pipeline.stages.comparison import Estimate, Group, Row
from pipeline.stages.sync import sync
from pipeline.tracking.folder import CURSOR, SUMMARY, run_folders, saved_config
from pipeline.tracking.history import read_trials
from pipeline.tracking.pictures import literal, new_figure
from pipeline.tracking.run import Run
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)
_MOST_CURVES = 10
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
_LATEX |= {character: f"\\{character}" for character in "&%$#_{}"} | {"\n": " "}


def report(
    settings: RunSettings, sweep: Path | None, metric: str, target: float | None
) -> list[Path]:
    """Write the report of a sweep, or with none of the experiment. Returns its files."""
    parent, unrecorded = None, []
    if sweep is not None:
        record = saved_config(sweep).get("sweep")
        if record is None:
            raise PipelineError(f"{sweep} is one run. Name a sweep, or leave run out for all runs.")
        sync([sweep, *run_folders(sweep)], settings.output_dir, quietly=True)
        parent = read_json(sweep / CURSOR)["run_id"]
        for number, label in enumerate(record["jobs"]):
            if not any((sweep / str(number)).rglob(CURSOR)):
                status = read_json(sweep / str(number) / SUMMARY).get("status", "never started")
                unrecorded.append(f"{label}: {status}, and not in MLflow")
    trials = read_trials(settings.output_dir, settings.experiment, parent, metric)
    groups, absences = comparison.grouped(trials, by_name=sweep is not None)
    if not groups:
        found = {key for trial in trials for key in trial.keys}
        hint = choices(metric, found) if found and metric not in found else "\n".join(absences)
        raise PipelineError(f"No finished run has the metric '{metric}' (report.metric). {hint}")

    target = comparison.default_target(groups) if target is None else target
    rows, absences = comparison.table(groups, target), absences + unrecorded
    folder = (
        sweep / "report"
        if sweep
        else settings.output_dir / "reports" / safe_name(settings.experiment)
    )
    folder.mkdir(parents=True, exist_ok=True)
    shown = [row.group for row in rows[:_MOST_CURVES]]
    figures = [_draw(shown, axis, metric, folder) for axis in ("steps", "seconds")]
    cells = _cells(rows, target)
    title = f"{metric} in {sweep.name if sweep else settings.experiment}"
    write_text(folder / "report.html", _page(title, metric, rows, cells, figures, absences))
    write_text(folder / "table.tex", _latex(cells))
    _write_csv(folder / "table.csv", rows, target)

    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
    log.info("%s", "\n".join([*lines, comparison.verdict(rows), *absences]))
    log.info("Report: %s", folder / "report.html")
    return sorted(folder.iterdir())


def report_on_sweep(run: Run, settings: RunSettings, metric: str, target: float | None) -> None:
    """Attach the report to the sweep's own run. The sweep stands whether or not this works."""
    if settings.tracking.mode == "offline":
        log.info("For a report: %s", shell.command(stage="report", run=run.folder))
        return
    try:
        for path in report(settings, run.folder, metric, target):
            run.artifact(path)
    except PipelineError as error:
        log.warning("No report: %s", error)


def _draw(groups: Sequence[Group], axis: str, metric: str, folder: Path) -> Path:
    from matplotlib.ticker import EngFormatter

    figure, axes = new_figure(6, 3.8)
    for group in sorted(groups, key=lambda group: group.label):
        x, middle, low, high = comparison.band(group, axis)
        label = literal(f" {group.label[:60]} (n={len(group.trials)})")
        (line,) = axes.plot(x, middle, label=label, marker="o" if x[0] == x[-1] else None)
        axes.fill_between(x, low, high, color=line.get_color(), alpha=0.18, linewidth=0)
    axes.set(xlabel="seconds of training" if axis == "seconds" else axis, ylabel=literal(metric))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.legend(frameon=False, fontsize=8)
    figure.savefig(folder / f"{axis}.pdf")
    figure.savefig(folder / f"{axis}.png", dpi=160)
    return folder / f"{axis}.png"


def _cells(rows: Sequence[Row], target: float) -> list[list[str]]:
    def written(estimate: Estimate | None, form: str) -> str:
        if estimate is None:
            return ""
        interval = f" ({estimate.low:{form}} to {estimate.high:{form}})"
        return f"{estimate.value:{form}}" + ("" if math.isnan(estimate.low) else interval)

    cells = [
        ["Settings", "Seeds", "Score", f"Steps to {target:.3g}", "Reached it", "First is better"]
    ]
    for row in rows:
        steps = (
            f"{row.steps_to_target:,.0f}" if math.isfinite(row.steps_to_target) else "not reached"
        )
        seeds, score = str(len(row.group.trials)), written(row.score, ".4g")
        cells.append(
            [
                row.group.label,
                seeds,
                score,
                steps,
                str(row.reached),
                written(row.improvement, ".2f"),
            ]
        )
    return cells


def _page(
    title: str,
    metric: str,
    rows: Sequence[Row],
    cells: list[list[str]],
    figures: Sequence[Path],
    absences: Sequence[str],
) -> str:
    def tags(name: str, texts: Sequence[str]) -> str:
        return "".join(f"<{name}>{html.escape(text)}</{name}>" for text in texts)

    def image(path: Path) -> str:
        data = base64.b64encode(path.read_bytes()).decode()
        return f'<img alt="Learning curves against {path.stem}" src="data:image/png;base64,{data}">'

    template = string.Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    return template.substitute(
        title=html.escape(title),
        metric=html.escape(metric),
        verdict=html.escape(comparison.verdict(rows)),
        rows="\n".join(
            f"<tr>{tags('td' if i else 'th', line)}</tr>" for i, line in enumerate(cells)
        ),
        figures="\n".join(map(image, figures)),
        absences=tags("li", absences or ["None."]),
    )


def _latex(cells: list[list[str]]) -> str:
    head, *body = (
        " & ".join(c.translate(str.maketrans(_LATEX)) for c in line) + r" \\" for line in cells
    )
    lines = [
        r"\begin{tabular}{lrrrrr}",
        r"\hline",
        head,
        r"\hline",
        *body,
        r"\hline",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _write_csv(path: Path, rows: Sequence[Row], target: float) -> None:
    with path.open("w", newline="", encoding="utf-8-sig") as file:  # The mark is for Excel.
        writer = csv.writer(file)
        scores = ["iqm", "iqm_low", "iqm_high", "target", "steps_to_target", "reached"]
        writer.writerow(["settings", "seeds", *scores, "p_first_better", "p_low", "p_high"])
        for row in rows:
            # A spreadsheet would run a name that begins like a formula.
            label = re.sub(r"^(?=[=+\-@\t\r])", "'", row.group.label)
            improvement = row.improvement or Estimate(math.nan, math.nan, math.nan)
            numbers = [*vars(row.score).values(), target, row.steps_to_target, row.reached]
            numbers += vars(improvement).values()
            writer.writerow(
                [label, len(row.group.trials), *(n if math.isfinite(n) else "" for n in numbers)]
            )
