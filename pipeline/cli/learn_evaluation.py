"""`pipeline-learn stage=evaluate`, with the game given as ML-Agents' users know it."""

from pipeline.errors import PipelineError
from pipeline.mlagents.invocation import Invocation
from pipeline.mlagents.launch import Launch
from pipeline.settings.amend import amend
from pipeline.settings.groups import Groups
from pipeline.settings.load import typed_changes
from pipeline.settings.nested import within
from pipeline.settings.overrides import Override
from pipeline.stages.command import StageSettings
from pipeline.stages.evaluate import (
    OF_THE_GAME,
    evaluate,
    for_evaluation,
    refuse_for_evaluation,
    require_a_pass,
)
from pipeline.stages.sources import Sources
from pipeline.training.settings import RunSettings


def evaluate_with_flags(invocation: Invocation, overrides: dict[str, Override]) -> None:
    """The model that `run` names, or else the run id's, in the game of the file and the flags."""
    own = [
        each for key, each in overrides.items() if key in ("stage", "run", "episodes", "teammates")
    ]
    of_the_game = [each for each in overrides.values() if within(each.key, OF_THE_GAME)]
    rest = [each for each in overrides.values() if each not in (*own, *of_the_game)]
    invocation.options.overrides = list(map(str, rest))
    resolved = invocation.read_files()[1]
    refuse_for_evaluation(typed_changes(Groups(), rest))
    launch = Launch(invocation, resolved)
    stage = StageSettings.of(Groups(), [Override("run", str(launch.folder)), *own])
    stored, source = launch.settings.plain(), str(stage.run)
    changes = for_evaluation(typed_changes(Groups(), of_the_game), stored)
    settings = amend(RunSettings, stored, changes)
    if invocation.options.dry_run or invocation.options.to_hydra:
        raise PipelineError("--dry-run and --to-hydra are for training. Leave out stage=evaluate.")
    sources = Sources.of(settings)
    origin = sources.nearby(source) if sources.stands_alone(source) else sources.folder(source)
    result = evaluate(
        settings, source, origin, stage.episode_count, stage.teammates, str(invocation)
    )
    require_a_pass([result], settings.evaluation.pass_mark)
