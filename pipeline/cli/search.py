"""A search: Optuna proposes the trials, and Hydra's launcher runs each as a job of a sweep.

The study is kept in the search's folder, so a search that was stopped goes on where it was. Hydra's
own Optuna sweeper is not used, since it can neither store a study nor stop a trial early.
"""

import importlib.metadata
import json
import logging
import random
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from omegaconf import DictConfig, OmegaConf

from pipeline.cli.command import Command
from pipeline.cli.composing import plain
from pipeline.cli.jobs import FAILED_SCORE, THRESHOLDS, launch
from pipeline.cli.overrides import key_of, literal, overridden, parsed
from pipeline.cli.pruning import PrunerSettings, evaluations
from pipeline.cli.spaces import is_logarithmic, ready_space, suggest
from pipeline.cli.trainer_file import TrainerFile
from pipeline.cli.winner import confirm
from pipeline.errors import PipelineError
from pipeline.files import patiently, read_json, write_json
from pipeline.seeds import derived_seed
from pipeline.settings import Component, Count, locate
from pipeline.tracking.folder import SUMMARY, run_folders
from pipeline.tracking.history import PRUNED, SEARCH
from pipeline.tracking.run import Identity, Run

if TYPE_CHECKING:
    from optuna import Study
    from optuna.trial import FrozenTrial

log = logging.getLogger(__name__)

STUDY = "optuna.log"
#: The pruner needs evaluations to judge a trial by.
_FEWEST_EVALUATIONS = 5


class SearchSettings(Component):
    """The block `hydra.sweeper` of a search. `conf/hydra/sweeper/optuna.yaml` explains it."""

    n_trials: Count
    n_jobs: Count
    direction: Literal["maximize"]
    params: None  # They have become overrides by now.
    sampler: dict[str, Any]
    pruner: PrunerSettings | None


def is_search(config: DictConfig) -> bool:
    return bool(config.hydra.sweeper._target_ == f"{__name__}.{Search.__name__}")


class Search:
    """A hyperparameter search, whose trials run in batches of `n_jobs`.

    `overrides` hold the search space. With no sweep among them, the ready space is added.
    """

    def __init__(
        self, config: DictConfig, overrides: Sequence[str], config_dir: str | None
    ) -> None:
        _require_optuna()
        block = OmegaConf.to_container(config.hydra.sweeper, resolve=True)
        self._settings = SearchSettings.parse(block, "hydra.sweeper")
        self._config_dir = config_dir
        self.overrides = list(overrides)
        if not any(override.is_sweep_override() for override in parsed(overrides)):
            file = TrainerFile.of_preset(config_dir, config.hydra.runtime.choices.preset)
            self.overrides += ready_space(config, overrides, file)
        self._space = [each for each in parsed(self.overrides) if each.is_sweep_override()]
        self._evaluate_often_enough(config)
        self._sampler(0)  # So that a mistake in it is found before a folder is made.

    def _evaluate_often_enough(self, config: DictConfig) -> None:
        """Shorten `evaluation.interval` for the pruner, unless the user has chosen it."""
        if self._settings.pruner and "evaluation.interval" not in map(key_of, self.overrides):
            settings = Command.of(plain(config), self.overrides).settings
            interval = (settings.max_ticks or settings.max_steps) // _FEWEST_EVALUATIONS
            if 0 < interval < settings.evaluation.interval:
                self.overrides.append(f"++evaluation.interval={interval}")

    def run(self, run: Run, parent: Identity, placement: Sequence[str]) -> None:
        """Run the trials that remain. `placement` are the overrides that tie a job to `run`."""
        study = _open_study(run.folder)
        while True:
            done = [trial for trial in study.trials if trial.state.is_finished()]
            self._write_record(run.folder, done)
            if len(done) >= self._settings.n_trials:
                break
            if done:
                log.info("%d of %d trials are done.", len(done), self._settings.n_trials)
            self._run_batch(study, done, run.folder, placement)
        complete = [trial for trial in done if _outcome(trial) == "finished"]
        if not complete:
            raise PipelineError("Every trial of the search failed.")
        winner = max(complete, key=lambda trial: trial.values[0])
        self._set_aside_earlier_winner(study, winner, run.folder)
        values, best = winner.user_attrs["values"], winner.values[0]
        confirmed = confirm(run, parent, self._fixed(), values, best, self._config_dir)
        run.metrics({"Search/Best Score": best, "Search/Confirmed Score": confirmed}, len(done))
        self._write_record(run.folder, done, winner=winner.number, confirmed=confirmed)

    def _run_batch(
        self, study: "Study", done: Sequence["FrozenTrial"], folder: Path, placement: Sequence[str]
    ) -> None:
        from optuna.trial import Trial, TrialState

        # Trials that were running when the search stopped come first, with the values they had.
        waiting = study.get_trials(states=[TrialState.RUNNING])
        size = len(waiting) or min(self._settings.n_jobs, self._settings.n_trials - len(done))
        batch, jobs = [], []
        for index in range(size):
            study.sampler = self._sampler(len(done) + index)
            trial = Trial(study, waiting[index]._trial_id) if waiting else study.ask()
            values = {each.get_key_element(): suggest(trial, each) for each in self._space}
            trial.set_user_attr("values", values)
            batch.append(trial)
            jobs.append([f"{key}={value}" for key, value in values.items()])
        thresholds = literal(json.dumps(self._thresholds(done, folder)))
        shared = overridden(self._fixed(), placement)
        shared.append(f"++hydra.job.env_set.{THRESHOLDS}={thresholds}")
        scores = launch([[*shared, *job] for job in jobs], batch[0].number, self._config_dir)
        for trial, value in zip(batch, scores, strict=True):
            if step := read_json(folder / str(trial.number) / SUMMARY).get("pruned_at"):
                trial.report(value, step)
                study.tell(trial, state=TrialState.PRUNED)
            else:
                study.tell(trial, value)

    def _sampler(self, number: int) -> Any:
        """Each trial has a seed of its own, so a resumed search proposes what it would have."""
        arguments = dict(self._settings.sampler)
        seed = arguments.pop("seed", None)
        seed = random.randrange(2**31) if seed is None else seed
        try:
            sampler = locate(arguments.pop("_target_"))
            return sampler(seed=derived_seed(seed, number), **arguments)
        except (TypeError, ValueError) as error:
            raise PipelineError(f"hydra.sweeper.sampler: {error}") from None

    def _thresholds(self, done: Sequence["FrozenTrial"], folder: Path) -> dict[int, float]:
        finished = [folder / str(trial.number) for trial in done if _outcome(trial) == "finished"]
        pruner = self._settings.pruner
        if pruner is None or len(finished) < pruner.n_startup_trials:
            return {}
        runs = [run for trial in finished for run in run_folders(trial) or [trial]]
        return pruner.thresholds([evaluations(run) for run in runs])

    def _fixed(self) -> list[str]:
        searched = {override.key_or_group for override in self._space}
        return [override for override in self.overrides if key_of(override) not in searched]

    def _write_record(self, folder: Path, done: Sequence["FrozenTrial"], **result: float) -> None:
        """The trials so far, in a form that the report can read without Optuna."""
        trials = [
            {
                "number": trial.number,
                "values": {key_of(key): v for key, v in trial.user_attrs["values"].items()},
                "outcome": _outcome(trial),
                "score": None if _outcome(trial) == "failed" else trial.value,
            }
            for trial in done
        ]
        logarithmic = [each.key_or_group for each in self._space if is_logarithmic(each)]
        write_json(folder / SEARCH, {"logarithmic": logarithmic, "trials": trials, **result})

    @staticmethod
    def _set_aside_earlier_winner(study: "Study", winner: "FrozenTrial", folder: Path) -> None:
        """A search that is given more trials can find a new winner, which needs `best` empty."""
        earlier = study.user_attrs.get("winner", winner.number)
        if earlier != winner.number and (folder / "best").exists():
            patiently(lambda: (folder / "best").rename(folder / f"best-was-trial-{earlier}"))
        study.set_user_attr("winner", winner.number)


def _outcome(trial: "FrozenTrial") -> str:
    if trial.state.name == "PRUNED":
        return PRUNED
    return "failed" if trial.values[0] == FAILED_SCORE else "finished"


def _require_optuna() -> None:
    try:
        major = int(importlib.metadata.version("optuna").partition(".")[0])
    except importlib.metadata.PackageNotFoundError:
        major = 0
    if major < 4:
        raise PipelineError('A search needs Optuna 4 or later: pip install ".[optuna]".')


def _open_study(folder: Path) -> "Study":
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    # This process holds the folder. Optuna's own lock is a file, which a kill would leave behind.
    backend = JournalFileBackend(str(folder / STUDY), threading.Lock())  # type: ignore[arg-type]
    return optuna.create_study(
        storage=JournalStorage(backend),
        study_name="search",
        direction="maximize",
        load_if_exists=True,
    )
