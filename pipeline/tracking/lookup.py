"""Finding a run's folder from its path or its MLflow id."""

import contextlib
import logging
import re
import shutil
import tempfile
from pathlib import Path

from pipeline.errors import PipelineError
from pipeline.runs import trust
from pipeline.runs.folder import (
    CONFIG,
    CURSOR,
    LATEST,
    checkpoint_header,
    is_run,
    new_folder,
    read_cursor,
    run_folders,
    saved_config,
)
from pipeline.runs.journal import JOURNAL, Journal, checksum, first_start
from pipeline.system.files import write_json
from pipeline.tracking.store import DELIVERED, STORE, UID, connect, store_file, store_uri

log = logging.getLogger(__name__)


def is_run_id(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{32}", text))


def find_run(run: str, output_dir: Path) -> Path:
    """A run that is only in MLflow is downloaded into a new folder."""
    output_dir = output_dir.expanduser().absolute()
    for folder in (Path(run).expanduser(), output_dir / run):
        if is_run(folder):
            return folder.absolute()
    if not is_run_id(run):
        raise PipelineError(
            f"'{run}' is neither a run's folder (one with {CONFIG} in it) nor an MLflow run id."
        )
    return find_nearby(run, output_dir) or _download(run, output_dir)


def find_nearby(run_id: str, output_dir: Path) -> Path | None:
    """By its MLflow id, or by the id of its own that its exported models carry."""
    folders = run_folders(output_dir)
    by_mlflows = (folder for folder in folders if read_cursor(folder).get("run_id") == run_id)
    by_its_own = (folder for folder in folders if first_start(folder).get("uid") == run_id)
    return next(by_mlflows, None) or next(by_its_own, None)


def home_of(folder: Path, otherwise: Path) -> Path:
    """The output folder whose store a run belongs to, even after either has been moved."""
    nearby = list(folder.parents[:3])
    if stored := saved_config(folder).get("output_dir"):
        nearby.append(Path(stored))
        otherwise = Path(stored) if Path(stored) in folder.parents else otherwise
    return next((place for place in nearby if (place / STORE).exists()), otherwise)


def _download(run_id: str, output_dir: Path) -> Path:
    uri = store_uri(output_dir)
    missing = (
        f"Run {run_id} is not under {output_dir}, and cannot be fetched from MLflow (%s). "
        "Check output_dir and MLFLOW_TRACKING_URI."
    )
    if (file := store_file(uri)) and not file.exists():
        raise PipelineError(missing % "there is no store")
    client = connect(uri, output_dir)
    from mlflow.exceptions import MlflowException

    from pipeline.tracking.writer import Writer

    try:
        run = Writer(client).find_run(run_id) or Writer(client).find_run_by_uid(run_id)
        if run is None:
            raise PipelineError(missing % "the store has no such run")
        run_id = run.info.run_id
        history = {key: client.get_metric_history(run_id, key) for key in run.data.metrics}
        # A folder with only some of the files could be resumed, and lose the best model.
        with tempfile.TemporaryDirectory() as scratch:
            client.download_artifacts(run_id, "", scratch)
            if UID not in run.data.tags or not Path(scratch, CONFIG).exists():
                raise PipelineError(missing % "it has no config.yaml")
            Path(scratch, JOURNAL).unlink(missing_ok=True)
            if not file:
                trust.withhold(Path(scratch))
            folder = new_folder(output_dir, run.info.run_name)
            for path in sorted(Path(scratch).iterdir(), key=lambda p: p.name != trust.UNTRUSTED):
                shutil.move(path, folder)
    except (MlflowException, OSError) as error:
        raise PipelineError(missing % error) from None
    if (latest := folder / LATEST).exists():
        steps = checkpoint_header(latest).get("steps", 0)
        latest.replace(latest.with_name(f"step-{steps:012d}.safetensors"))

    # The journal is made again, so that the run goes on as itself and repeats no point.
    resumes = sum(bool(re.fullmatch(r"resume\.\d+\.command", tag)) for tag in run.data.tags)
    with contextlib.closing(Journal(folder)) as journal:
        journal.write(
            "start",
            uid=run.data.tags[UID],
            name=run.info.run_name,
            experiment=client.get_experiment(run.info.experiment_id).name,
            parent=None,
            resumes=resumes,
            params={},
            tags={key: run.data.tags[key] for key in ["command"] if key in run.data.tags},
        )
        for key, points in history.items():
            for point in sorted(points, key=lambda point: point.step):
                journal.write(
                    "metrics", time=point.timestamp, step=point.step, values={key: point.value}
                )
    offset = journal.path.stat().st_size
    cursor = {"run_id": run_id, "experiment_id": run.info.experiment_id, "offset": offset}
    cursor |= {"checksum": checksum(folder, offset), "time": int(run.data.tags.get(DELIVERED, 0))}
    write_json(folder / CURSOR, cursor)
    log.info("Fetched run %s from MLflow into %s.", run_id, folder)
    return folder
