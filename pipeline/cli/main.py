"""`python -m pipeline`."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path

import hydra
from hydra._internal.utils import get_args_parser
from omegaconf import DictConfig

from pipeline import shell
from pipeline.cli.composing import compose, is_multirun, plain
from pipeline.cli.config_files import checked_files
from pipeline.cli.overrides import key_of, normalised, parsed
from pipeline.processes import collect_garbage_seldom
from pipeline.settings import CONF
from pipeline.tracking.console import exit_code, show_log

log = logging.getLogger(__name__)


def main() -> None:
    collect_garbage_seldom()
    show_log()
    sys.exit(exit_code(lambda: run(sys.argv[1:])))


def run(arguments: Sequence[str]) -> None:
    options = get_args_parser().parse_intermixed_args(arguments)
    flags = [argument for argument in arguments if argument not in options.overrides]
    overrides = list(map(normalised, options.overrides))
    if (
        options.help
        or options.hydra_help
        or options.cfg
        or options.info
        or options.shell_completion
    ):
        sys.argv[1:] = [*flags, *(options.overrides if options.shell_completion else overrides)]
        with checked_files():
            hydra.main(str(CONF), "config", "1.3")(_nothing)()
        return

    # Only now, since they import torch, which --help should not wait for.
    from pipeline.cli import sweep
    from pipeline.cli.command import Command
    from pipeline.stages.ui import how_to_open

    typed = shell.command(*arguments)
    if folder := sweep.to_resume(overrides):
        sweep.resume(folder, overrides, typed)
        return
    fixed = [
        o for o, p in zip(overrides, parsed(overrides), strict=True) if not p.is_sweep_override()
    ]
    searching = any(key_of(override) in ("search", "hydra.mode") for override in overrides)
    config = compose(fixed if options.multirun or searching else overrides, options.config_dir)
    if options.multirun or is_multirun(config):
        sweep.start(overrides, options.config_dir, typed)
    else:
        command = Command.of(plain(config), overrides)
        summary = command.run(command.identity(typed))
        if "folder" in summary:
            settings = command.settings
            log.info(how_to_open(Path(summary["folder"]), settings.output_dir))


def _nothing(config: DictConfig) -> None:
    """Hydra prints what was asked for, and never calls this."""
