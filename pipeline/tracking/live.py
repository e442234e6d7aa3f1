"""A run whose journal is carried to MLflow as it is written."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Self

from pipeline.runs.folder import CURSOR, read_cursor, update_summary
from pipeline.runs.run import Identity, Run, open_run
from pipeline.settings.base import Positive, Settings
from pipeline.settings.nested import Block
from pipeline.system import shell
from pipeline.tracking.store import store_uri
from pipeline.tracking.uploading import Uploader

log = logging.getLogger(__name__)


class TrackingSettings(Settings):
    """The `tracking` block: when the journal is sent, and how long the run waits for that."""

    mode: Literal["live", "offline"]
    patience: Positive

    def offline_if(self, offline: bool) -> Self:
        return self.model_copy(update={"mode": "offline"}) if offline else self


def tracked_run(
    folder: Path, identity: Identity, config: Block, output_dir: Path, settings: TrackingSettings
) -> contextlib.AbstractContextManager[Run]:
    """`open_run`, with an uploader beside it unless the run is offline."""
    if settings.mode == "offline":
        return open_run(folder, identity, config, contextlib.nullcontext())
    return open_run(folder, identity, config, _uploader(folder, output_dir, settings.patience))


@contextlib.contextmanager
def _uploader(folder: Path, output_dir: Path, patience: float) -> Iterator[None]:
    earlier = read_cursor(folder).get("run_id")
    uploader = Uploader.following(folder, store_uri(output_dir), output_dir)
    try:
        yield
    finally:
        if not uploader.finish(patience):
            log.warning(
                "Not all of this run has reached MLflow (see %s). Nothing is lost. To send the "
                "rest: %s",
                folder / "uploader.log",
                shell.command(stage="sync", run=folder),
            )
        now = read_cursor(folder).get("run_id")
        if earlier is not None and earlier != now:
            log.info("This folder is now MLflow run %s, and no longer %s.", now, earlier)
        if (folder / CURSOR).exists():
            with contextlib.suppress(OSError):
                update_summary(folder)
