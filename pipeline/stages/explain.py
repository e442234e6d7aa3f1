"""`stage=explain` and `pipeline.explain`: why a run's agents act as they do."""

import contextlib
import logging
from pathlib import Path

import pandas as pd
import torch

from pipeline.data.seeds import derived_seed
from pipeline.errors import PipelineError
from pipeline.explanation.critics import learners_in
from pipeline.explanation.decisions import table_of
from pipeline.explanation.page import write_page
from pipeline.explanation.playing import Played, play
from pipeline.runs.checkpoints import Checkpoint
from pipeline.runs.folder import locked, read_summary
from pipeline.runs.journal import Journal, first_start
from pipeline.runs.sources import split_source
from pipeline.runs.tasks import Task
from pipeline.stages.sources import Sources
from pipeline.stages.sync import sync
from pipeline.stages.trained import eval_envs_of
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)


def decisions(settings: RunSettings, source: str, folder: Path, episodes: int) -> pd.DataFrame:
    checkpoint = Sources.of(settings).read(source)
    with torch.random.fork_rng(devices=[]):
        return table_of(_played(settings, checkpoint, folder, episodes, with_frames=False))


def explain(settings: RunSettings, source: str, folder: Path, episodes: int) -> None:
    """Write the page into the run's folder, and attach it to the run in MLflow."""
    checkpoint, which = Sources.of(settings).read(source), split_source(source)[1]
    played = _played(settings, checkpoint, folder, episodes, with_frames=True)
    path = folder / (f"explain-{which}.html" if which else "explain.html")
    never_samples = all(record.policy.greedy for record in played.records.values())
    acting = "greedy" if settings.evaluation.deterministic or never_samples else "sampled"
    about = (
        f"The weights of step {checkpoint['steps']:,} on {Task.of(settings.plain()).name}, with "
        f"{acting} actions. Drag across a chart to move through an episode."
    )
    findings = [each["message"] for each in read_summary(folder).get("findings", ())]
    write_page(path, played, first_start(folder).get("name", settings.name), about, findings)
    log.info("Open this in a browser: %s", path)
    try:
        with locked(folder), contextlib.closing(Journal(folder)) as journal:
            journal.write("artifact", path=path.name, name=path.name)
    except PipelineError:
        log.info("The run is still training, so the page is not attached to it in MLflow.")
        return
    if settings.tracking.mode == "live":
        sync([folder], settings.output_dir, quietly=True)


def _played(
    settings: RunSettings, checkpoint: Checkpoint, folder: Path, episodes: int, with_frames: bool
) -> Played:
    envs, seed = eval_envs_of(settings, folder), derived_seed(settings.seed, "explain")
    if checkpoint.get("endless_groups"):
        envs = envs.with_endless_groups()
    learners = learners_in(checkpoint, settings, Sources.of(settings))
    deterministic = settings.evaluation.deterministic
    return play(envs, checkpoint, learners, seed, episodes, deterministic, with_frames)
