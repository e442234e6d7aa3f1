"""`stage=report`: comparing the runs of a sweep or of a whole experiment."""

import contextlib
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pipeline.data.metrics import SCORE
from pipeline.errors import PipelineError, choices
from pipeline.report.grouping import label_runs
from pipeline.report.labels import is_chosen, require_a_match
from pipeline.report.writing import PAGE, ReportPages, ReportSettings
from pipeline.runs.folder import (
    is_run,
    read_cursor,
    read_summary,
    run_folders,
    saved_config,
)
from pipeline.runs.journal import safe_key
from pipeline.runs.run import Run
from pipeline.runs.tasks import Params
from pipeline.stages.sync import sync
from pipeline.system import shell
from pipeline.system.files import read_json, safe_name
from pipeline.tracking.history import FAILED, PRUNED, SEARCH, RunHistory, read_runs, run_page
from pipeline.training.settings import EvaluationSettings, RunSettings

log = logging.getLogger(__name__)


def report(
    settings: RunSettings, options: ReportSettings, port: int | None, sweep: Path | None
) -> None:
    """A sweep's report is also attached to its run, unless the sweep is still running."""
    if sweep is None:
        runs = read_runs(settings.output_dir, settings.experiment, None, options.metric, port)
        folder = settings.output_dir / "reports" / safe_name(settings.experiment)
        made = _report_on(runs, options)
        _write(made, folder, f"{options.metric} in the experiment {settings.experiment}")
        return
    made, files = _write_for_sweep(sweep, settings, options, port)
    with contextlib.suppress(PipelineError), contextlib.ExitStack() as stack:
        _attach(made, files, Run(sweep, saved_config(sweep), stack))
    sync([sweep], settings.output_dir, quietly=True)


def report_on_sweep(
    run: Run, settings: RunSettings, options: ReportSettings, port: int | None
) -> None:
    """The last act of a sweep, which stands whether or not this works."""
    if settings.tracking.mode == "offline":
        log.info("For a report: %s", shell.command(stage="report", run=run.folder))
        return
    try:
        _attach(*_write_for_sweep(run.folder, settings, options, port), run)
    except PipelineError as error:
        log.warning("No report: %s", error)


def _write_for_sweep(
    sweep: Path, settings: RunSettings, options: ReportSettings, port: int | None
) -> tuple[ReportPages, list[Path]]:
    record, search = saved_config(sweep).get("sweep"), read_json(sweep / SEARCH, absent={})
    if record is None:
        raise PipelineError(f"{sweep} is one run. Name a sweep, or leave run out for all runs.")
    job = next(filter(is_run, run_folders(sweep)), None)
    if job and options.metric == SCORE:  # Its jobs may be scored by one of the game's statistics.
        curve = EvaluationSettings.parse(saved_config(job)["evaluation"]).curve
        options = options.model_copy(update={"metric": safe_key(curve)})
    sync([sweep, *run_folders(sweep)], settings.output_dir, quietly=True)
    ids = {folder: read_cursor(folder).get("run_id") for folder in run_folders(sweep)}
    sent = list(filter(None, ids.values()))
    runs = read_runs(settings.output_dir, settings.experiment, sent, options.metric, port)

    def runs_of(job: int) -> set[str]:
        own = {run for folder, run in ids.items() if folder.is_relative_to(sweep / str(job))}
        return {run.run_id for run in runs if run.run_id in own}

    swept: dict[str, Params] = {}
    missing = []
    for number, label in enumerate(record["jobs"]):
        values = _values_in(label, record["varied"])
        values.pop("seed", None)
        own = runs_of(number)
        swept |= dict.fromkeys(own, values)
        if not own:
            status = read_summary(sweep / str(number)).get("status", "never started")
            missing.append(f"{label}: {status}, and not in MLflow")
    for trial in search.get("trials", ()):
        own = runs_of(trial["number"])
        swept |= {run: {"trial": str(trial["number"])} for run in own}
        if trial["outcome"] == PRUNED:
            runs = [replace(run, status=PRUNED) if run.run_id in own else run for run in runs]
    swept |= {run.run_id: {"trial": "best, on fresh seeds"} for run in runs if run.confirmation}
    made = _report_on(runs, options, swept, missing, search)
    return made, _write(made, sweep / "report", f"{options.metric} in {sweep.name}")


def _values_in(label: str, keys: Sequence[str]) -> Params:
    """Read a job's label, such as `algo=ppo seed=1`. A value may have spaces in it."""
    any_key = "|".join(map(re.escape, keys))
    return dict(re.findall(rf"(?:^| )({any_key})=(.*?)(?= (?:{any_key})=|$)", label))


def _report_on(
    runs: Sequence[RunHistory],
    options: ReportSettings,
    swept: dict[str, Params] | None = None,
    missing: Sequence[str] = (),
    search: dict[str, object] | None = None,
) -> ReportPages:
    choices_made = {"runs": options.runs, "exclude": options.exclude}
    require_a_match(runs, choices_made | {"labels": list(options.labels.values())})
    runs = [
        run
        for run in runs
        if (not options.runs or any(is_chosen(run, choice) for choice in options.runs))
        and not any(is_chosen(run, choice) for choice in options.exclude)
    ]
    labelled = label_runs(runs, swept or {}, options.labels, is_search=bool(search))
    counted = [each.run for each in labelled if not each.left_out and each.run.status != FAILED]
    if not counted:
        found, metric = {key for run in runs for key in run.metrics}, options.metric
        hint = choices(metric, found) if found and metric not in found else "Resume or repeat them."
        raise PipelineError(f"No finished run has the metric '{metric}' (report.metric). {hint}")
    if options.x == "ticks" and not all(run.x["ticks"][-1] for run in counted):
        raise PipelineError("report.x: some of these runs played no ticks. Use report.x=steps.")
    return ReportPages(labelled, options, missing, search or {})


def _write(made: ReportPages, folder: Path, title: str) -> list[Path]:
    files = made.write(folder, title)
    log.info("%s\nReport: %s", made.text(), folder / PAGE)
    return files


def _attach(made: ReportPages, files: Sequence[Path], run: Run) -> None:
    for path in files:
        run.artifact(path)
    cursor = read_cursor(run.folder)
    page = run_page(cursor["experiment_id"], cursor["run_id"], f"/artifacts/report/{PAGE}")
    run.describe(made.markdown(page))
