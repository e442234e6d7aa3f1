"""`stage=sync`: bringing the store up to date with the runs' journals."""

import logging
from pathlib import Path

from pipeline.errors import PipelineError
from pipeline.runs.folder import mark_if_dead, read_cursor
from pipeline.tracking.delivery import DamagedJournalError, Delivery, UploadError
from pipeline.tracking.store import store_uri

log = logging.getLogger(__name__)


def sync(folders: list[Path], output_dir: Path, quietly: bool = False) -> None:
    """Send each run to MLflow. A run that cannot be sent whole does not hold up the others.

    `quietly` is for a caller that can go on without such a run, which then gives only a warning.
    """
    uri, incomplete = store_uri(output_dir), 0
    if not folders:
        raise PipelineError(f"There is no run under {output_dir}. Check output_dir.")
    for folder in folders:
        mark_if_dead(folder)
        try:
            if not Delivery(folder, uri, output_dir).catch_up():
                log.info("%s was deleted in MLflow, and stays so unless it is resumed.", folder)
            elif not quietly:
                log.info("%s is MLflow run %s.", folder, read_cursor(folder).get("run_id"))
        except (UploadError, DamagedJournalError) as error:
            incomplete += 1
            log.warning("%s", error)
        except Exception as error:  # MLflow passes on the errors of many libraries.
            raise PipelineError(
                f"Cannot send {folder} to MLflow: {error}\nNothing is lost. Check "
                "MLFLOW_TRACKING_URI, and try again."
            ) from None
    if incomplete and not quietly:
        raise PipelineError(
            f"{incomplete} of {len(folders)} runs did not reach MLflow whole, as it says above. "
            "Their files are safe in their folders."
        )
