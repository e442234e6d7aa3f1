"""The flags that every Hydra program has, such as `--help` and `--cfg`."""

import argparse

from hydra._internal.utils import get_args_parser

from pipeline.settings.groups import Groups
from pipeline.settings.overrides import Override


def answer_hydras_flags(options: argparse.Namespace, groups: Groups) -> bool:
    """Print what one of them asks for. Returns whether there was one."""
    if options.shell_completion:
        groups.hydra.shell_completion("config", options.overrides)
        return True
    if not (options.help or options.hydra_help or options.cfg or options.info):
        return False
    overrides, parser = list(map(Override.read, options.overrides)), get_args_parser()
    arguments = groups.arguments(overrides)
    for each in overrides:
        if not (each.is_hydras or groups.is_choice(each)):
            arguments.append(each.label if each.prefix == "~" else f"++{each.key}={each.quoted}")
    options = argparse.Namespace(**vars(options) | {"overrides": arguments})
    if options.help:
        groups.hydra.app_help("config", parser, options)
    elif options.hydra_help:
        groups.hydra.hydra_help("config", parser, options)
    elif options.cfg:
        groups.hydra.show_cfg("config", arguments, options.cfg, options.package, options.resolve)
    else:
        groups.hydra.show_info(options.info, "config", arguments)
    return True
