"""`python -m pipeline`."""

import logging
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from hydra._internal.utils import get_args_parser

from pipeline.cli.hydra_flags import answer_hydras_flags
from pipeline.settings.groups import Groups
from pipeline.settings.overrides import Override
from pipeline.system import shell
from pipeline.system.console import exit_code, show_log
from pipeline.system.processes import collect_garbage_seldom
from pipeline.tracking.uploading import one_uploader

log = logging.getLogger(__name__)


def main() -> None:
    collect_garbage_seldom()
    show_log()
    sys.exit(exit_code(lambda: run(sys.argv[1:])))


def run(arguments: Sequence[str]) -> None:
    options = get_args_parser().parse_intermixed_args(arguments)
    groups = Groups(options.config_dir)
    if answer_hydras_flags(options, groups):
        return
    with one_uploader(start_now=will_upload(options.overrides)):
        _dispatch(options, groups, shell.command(*arguments))


def will_upload(overrides: Sequence[str]) -> bool:
    """A guess from the command line alone. A wrong one costs only a little time."""
    others = [each for each in overrides if each.startswith("stage=") and each != "stage=train"]
    return not others and "tracking.mode=offline" not in overrides


def _dispatch(options: Namespace, groups: Groups, typed: str) -> None:
    # Only now, since they import torch, which --help should not wait for.
    from pipeline.stages.command import Command
    from pipeline.stages.dispatch import run_stage
    from pipeline.stages.ui import how_to_open
    from pipeline.sweeps import sweep
    from pipeline.sweeps.evaluations import evaluate_all

    overrides = list(map(Override.read, options.overrides))
    if folder := sweep.to_resume(groups, overrides):
        sweep.resume(folder, overrides, groups.config_dir, typed)
    elif options.multirun and ("stage", "evaluate") in [(o.key, o.text) for o in overrides]:
        evaluate_all(groups, overrides)
    elif options.multirun or sweep.is_asked_for(groups, overrides):
        sweep.start(groups, overrides, typed)
    else:
        command = Command.of(groups, overrides)
        summary = run_stage(command, typed)
        if "folder" in summary:
            log.info(how_to_open(Path(summary["folder"]), command.settings.output_dir))
