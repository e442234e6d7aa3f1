"""`stage=ui`: opening MLflow's UI on the score curves."""

import logging
from pathlib import Path

from pipeline.errors import PipelineError, choices
from pipeline.runs import journal
from pipeline.runs.folder import (
    mark_if_dead,
    read_cursor,
    run_folders,
    saved_config,
)
from pipeline.stages.sync import sync
from pipeline.system import shell
from pipeline.tracking.delivery import Delivery
from pipeline.tracking.history import run_page
from pipeline.tracking.server import serve_ui
from pipeline.tracking.store import connect, is_server, store_file, store_uri, without_password
from pipeline.tracking.views import View

log = logging.getLogger(__name__)


def serve(output_dir: Path, experiment: str, port: int | None, run: Path | None = None) -> None:
    """Show all of an experiment's runs, or those that compare with the folder `run`."""
    uri = store_uri(output_dir)
    file, folders = store_file(uri), run_folders(output_dir)
    if file and not file.exists() and not folders:
        raise PipelineError(f"There is no store at {file}. Train first, or check output_dir.")
    # Runs may have been made offline or copied here. A server gets only those that are asked for.
    wanted = [run, *run_folders(run)] if run else []
    behind = []
    for folder in dict.fromkeys(folders + wanted):
        has_died = mark_if_dead(folder)
        if folder in wanted:
            behind.append(folder)
        elif file or has_died:
            delivery = Delivery(folder, uri, output_dir)
            if delivery.is_wanted() and delivery.is_behind():
                behind.append(folder)
    if behind:
        log.info("Bringing the store up to date.")
        sync(behind, output_dir, quietly=True)

    client = connect(uri, output_dir)
    view, experiment_id = (_view_of(run) if run else None) or (None, None)
    if experiment_id is None:
        ids = {each.name: each.experiment_id for each in client.search_experiments()}
        if ids and experiment == "pipeline" and experiment not in ids:
            experiment = next(iter(ids))  # The newest stands in for the default.
        if experiment not in ids:
            hint = choices(experiment, ids)
            raise PipelineError(f"experiment: there is no '{experiment}'. {hint}")
        experiment_id = ids[experiment]
    view = view or View.of_experiment(client, experiment_id)
    view.save(client, experiment_id)
    if is_server(uri):
        log.info("The store has a UI of its own: %s", _address(uri, view.page(experiment_id)))
    else:
        serve_ui(uri, output_dir, port, view.page(experiment_id))


def how_to_open(folder: Path, output_dir: Path) -> str:
    """The line that ends a run."""
    uri = store_uri(output_dir)
    if (found := _view_of(folder)) is None:
        return f"To send it to MLflow: {shell.command(stage='sync', run=folder)}"
    if is_server(uri):
        view, experiment_id = found
        own_page = f"/{run_page(experiment_id, read_cursor(folder)['run_id'])}"
        return f"MLflow: {_address(uri, view.page(experiment_id) if view else own_page)}"
    return f"To see it in MLflow: {shell.command(stage='ui', run=folder)}"


def _view_of(folder: Path) -> tuple[View | None, str] | None:
    """A run's view, if it has one, and its experiment's id, once the run is in a store."""
    if not (cursor := read_cursor(folder)):
        return None
    view, tasks = None, list(journal.events(folder, "task"))
    if sweep := saved_config(folder).get("sweep"):
        view = View.of_sweep(sweep)
    elif tasks and "stage" not in journal.first_start(folder).get("tags", {}):
        view = View.of_task(tasks[-1]["key"], tasks[-1]["name"])
    return view, cursor["experiment_id"]


def _address(uri: str, page: str) -> str:
    """A service such as Databricks has pages of its own."""
    server = without_password(uri)
    return server + page if uri.startswith(("http://", "https://")) else server
