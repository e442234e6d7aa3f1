"""Running the stage that a command names."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pipeline.data.seeds import derived_seed
from pipeline.errors import PipelineError
from pipeline.evaluation.players import players_in
from pipeline.runs.folder import new_folder, run_folders
from pipeline.runs.run import Identity
from pipeline.settings.changes import Change
from pipeline.settings.nested import within
from pipeline.stages import inspection, storage, trained, ui
from pipeline.stages.bots import export_bots
from pipeline.stages.command import IMPORT_KEYS, Command
from pipeline.stages.evaluate import Evaluated, evaluate, require_a_pass
from pipeline.stages.importing import import_run
from pipeline.stages.repeat import repeat
from pipeline.stages.report import report
from pipeline.stages.sources import Sources
from pipeline.stages.sync import sync
from pipeline.stages.tournament import play_round_robin, players_of, publish_ratings
from pipeline.stages.train import train
from pipeline.tracking.live import tracked_run
from pipeline.training.callbacks import Callback
from pipeline.training.steering import SteeringRequest
from pipeline.training.steering_requests import ask

_OF_A_SWEEP = ("launcher", "confirmations", "report", "port")


def run_stage(command: Command, typed: str, callbacks: Sequence[Callback] = ()) -> dict[str, Any]:
    """Returns a summary, which has `eval_return` where the stage scores a policy.

    `typed` is the command line, for the record.
    """
    settings, stage, folder = command.settings, command.stage, command.folder
    if stage.repeats > 1:
        raise PipelineError("repeats: only a sweep's jobs repeat. Use -m seed=0,1,2.")
    match stage.stage:
        case "train":
            for each in command.overrides:
                if within(each.key, _OF_A_SWEEP) and each.value is not None:
                    raise PipelineError(f"{each.key}: a single run does not read this. Add -m.")
            identity = command.identity(typed)
            if stage.repeat and folder:
                home = Change(("output_dir",), str(settings.output_dir))
                identity = replace(identity, name=f"repeat of {settings.name}"[:250])
                return repeat(folder, [*command.changes, home], identity, callbacks)
            return train(settings, identity, folder, callbacks, lessons=stage.lesson)
        case "import":
            kept = settings.model_dump(mode="json", include=set(IMPORT_KEYS))
            return import_run(str(stage.run), kept, typed)
        case "evaluate":
            result = evaluation_of(command, typed)
            require_a_pass([result], settings.evaluation.pass_mark)
            return {"eval_return": result.eval_return, "score": result.score}
        case "explain":
            from pipeline.stages.explain import explain  # Only this stage waits for pandas.

            assert folder is not None and stage.run is not None
            explain(settings, stage.run, folder, stage.episode_count)
        case "inspect" if stage.run:
            inspection.inspect_model(stage.run, Sources.of(settings))
        case "inspect":
            inspection.inspect(str(command.demos))
        case "ui":
            ui.serve(settings.output_dir, settings.experiment, stage.port, folder)
        case "sync":
            folders = [folder, *run_folders(folder)] if folder else run_folders(settings.output_dir)
            sync(folders, settings.output_dir)
        case "runs":
            storage.list_runs(settings.output_dir, folder)
        case "prune":
            storage.prune(settings.output_dir, folder, stage.delete)
        case "report":
            report(settings, stage.report, stage.port, folder)
        case "tournament":
            return _tournament(command, command.identity(typed))
        case _:
            return _use_checkpoint(command, typed)
    return {}


def evaluation_of(command: Command, typed: str) -> Evaluated:
    stage = command.stage
    assert stage.run is not None
    return evaluate(
        command.settings, stage.run, command.folder, stage.episode_count, stage.teammates, typed
    )


def _use_checkpoint(command: Command, typed: str) -> dict[str, Any]:
    settings, stage, folder = command.settings, command.stage, command.folder
    assert folder is not None and stage.run is not None
    if stage.stage == "bots":
        export_bots(settings, folder, stage.levels, stage.episode_count)
        return {}
    if stage.stage == "steer":
        ask(folder, SteeringRequest(command.changes, stage.lesson, typed))
    checkpoint = Sources.of(settings).read(stage.run)
    if stage.stage in ("export", "steer"):
        trained.export_run(checkpoint, folder, settings.steady_steering)
        return {}
    seed = derived_seed(settings.seed, "record")
    players = players_in(checkpoint, seed, settings.evaluation.deterministic)
    eval_envs = trained.eval_envs_of(settings, folder)
    trained.record(eval_envs, players, seed, stage.episode_count, folder / "demos")
    return {}


def _tournament(command: Command, identity: Identity) -> dict[str, Any]:
    settings, stage = command.settings, command.stage
    players = players_of(command.folder) if command.folder else {}
    players |= {player: player for player in stage.players}
    identity = replace(identity, name=f"tournament-{settings.name}", tags={"stage": "tournament"})
    folder = new_folder(settings.output_dir, identity.name)
    try:  # Before the run opens, so that a mistake leaves nothing in the store.
        results = play_round_robin(settings, players, stage.episode_count, folder)
    except BaseException:
        if not any(folder.iterdir()):
            folder.rmdir()
        raise
    config = {"players": players, "games": stage.episode_count, "env": settings.plain()["env"]}
    with tracked_run(folder, identity, config, settings.output_dir, settings.tracking) as run:
        publish_ratings(list(players), results, settings.seed, run)
    return {"folder": str(folder)}
