"""`pipeline-learn`, or `python -m pipeline.learn`, which stands in for `mlagents-learn`."""

import contextlib
import logging
import os
import sys
from collections.abc import Sequence

from pipeline.cli import main as main_command
from pipeline.errors import PipelineError
from pipeline.mlagents.invocation import Invocation
from pipeline.settings.overrides import Override
from pipeline.system.console import exit_code, show_log
from pipeline.system.files import yaml_text
from pipeline.system.processes import collect_garbage_seldom
from pipeline.tracking.uploading import one_uploader

log = logging.getLogger(__name__)


def main() -> None:
    sys.path.append(os.getcwd())  # As `python -m` does, so that a user's own classes are found.
    collect_garbage_seldom()
    show_log()
    sys.exit(exit_code(lambda: run(sys.argv[1:]), if_cancelled=0))  # As ML-Agents exits.


def run(arguments: Sequence[str]) -> None:
    invocation = Invocation(arguments)
    options = invocation.options
    keys = {each.key: each for each in map(Override.read, options.overrides)}
    stage = keys["stage"].text if "stage" in keys else "train"
    has_only_settings = len(options.overrides) == len(arguments)
    if has_only_settings and (stage != "train" or keys.keys() & {"resume", "repeat", "fork"}):
        main_command.run(arguments)
        return
    if stage != "train" or keys.keys() & {"resume", "repeat"}:
        if stage != "evaluate":
            raise PipelineError(
                "With a trainer file or flags, pipeline-learn trains or evaluates. Give anything "
                "else as settings alone, as in: pipeline-learn stage=bots run=results/RUN_ID"
            )
        from pipeline.cli.learn_evaluation import evaluate_with_flags  # It imports torch.

        evaluate_with_flags(invocation, keys)
        return
    options.overrides = [each for each in options.overrides if Override.read(each).key != "stage"]
    trains = not (options.dry_run or options.to_hydra)
    with one_uploader(start_now=trains and "--offline" not in arguments):
        _train(invocation)


def _train(invocation: Invocation) -> None:
    options = invocation.options
    # A dry run's stdout holds nothing but YAML.
    with contextlib.redirect_stdout(sys.stderr if options.dry_run else sys.stdout):
        document, resolved = invocation.read_files()

        # Only now, since they import torch, which a mistake in a flag should not wait for.
        from pipeline.mlagents.launch import Launch
        from pipeline.mlagents.results import ResultsFolder
        from pipeline.mlagents.to_hydra import write_hydra
        from pipeline.stages.inference import play_until_stopped
        from pipeline.stages.train import train
        from pipeline.stages.ui import how_to_open

        launch = Launch(invocation, resolved)
        if options.to_hydra:
            write_hydra(launch.settings, document, resolved, invocation)
    if options.dry_run:
        # As bytes, since a redirected stdout on Windows is not UTF-8.
        sys.stdout.buffer.write(yaml_text(launch.settings.plain()).encode())
    if options.dry_run or options.to_hydra:
        return

    launch.require_sources()
    if launch.where.inference:
        play_until_stopped(launch.settings, str(launch.source) if launch.resuming else None)
        return
    with (
        launch.making_room() as settings,
        contextlib.closing(ResultsFolder(launch.folder, resolved)) as results,
    ):
        again = invocation.to_resume(launch.resuming)
        train(settings, launch.identity(), launch.folder, [results], again, launch.lessons())
    log.info(how_to_open(launch.folder, settings.output_dir))
