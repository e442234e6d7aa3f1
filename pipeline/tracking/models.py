"""An ONNX file as a logged MLflow model. Nothing in it is pickled."""

import contextlib
import shutil
import tempfile
import zlib
from pathlib import Path
from typing import Any

import mlflow.onnx
import numpy as np
import onnx
from mlflow import MlflowClient
from mlflow.entities import LoggedModelInput, LoggedModelOutput, Metric
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types import Schema, TensorSpec

from pipeline.runs.journal import Event, events, safe_key
from pipeline.tracking.registry import WEIGHTS
from pipeline.tracking.relocation import bypass_proxy
from pipeline.tracking.store import LONGEST_VALUE, UID, store_file

_LOGGED_AT, _CONTENTS = "pipeline.logged_at", "pipeline.contents"
#: How a service answers that has none, as Azure ML's.
_NO_LOGGED_MODELS = (404, 501)


def log_model(client: MlflowClient, run_id: str, folder: Path, event: Event) -> None:
    """Log it with its score, step and settings. Doing that twice makes only one model."""
    if not (path := folder / event["path"]).exists():
        return
    run, name, step = client.get_run(run_id), event["name"], event["step"]
    tags = {_LOGGED_AT: str(event["time"]), _CONTENTS: f"{step}-{zlib.crc32(path.read_bytes())}"}
    try:
        found = client.search_logged_models([run.info.experiment_id], f"source_run_id = '{run_id}'")
    except MlflowException as error:
        if error.get_http_status_code() not in _NO_LOGGED_MODELS:
            raise
        return  # The run's artifacts have the file.
    namesakes = [model for model in found if model.name == name]
    logged = next((model for model in namesakes if model.tags.items() & tags.items()), None)
    if logged is None:
        starts = [each["params"] for each in events(folder, "start")]
        latest = starts[-1] if starts else run.data.params  # A resume may have changed some.
        settings = {safe_key(key): str(value)[:LONGEST_VALUE] for key, value in latest.items()}
        logged = client.create_logged_model(run.info.experiment_id, name, run_id, tags, settings)
    if logged.status != "READY":
        if file := store_file(client.tracking_uri):
            bypass_proxy(file, logged.artifact_location)
        _upload(client, run_id, logged.model_id, path, folder / event["weights"])
    values = {"Score": event.get("score"), "Step": step}
    metrics = [
        Metric(key, value, event["time"], step, logged.model_id)
        for key, value in values.items()
        if value is not None
    ]
    client.log_batch(run_id, metrics)
    if not run.outputs or all(out.model_id != logged.model_id for out in run.outputs.model_outputs):
        client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, step)])
    client.set_tag(run_id, f"model.{name}", logged.model_uri)
    for older in {model.model_id for model in namesakes} - {logged.model_id}:
        with contextlib.suppress(MlflowException):  # A store may have no registry to ask.
            if not client.search_model_versions(f"source_path LIKE '%{older}%'"):
                client.delete_logged_model(older)


def link_evaluation(client: MlflowClient, run_id: str, event: Event) -> None:
    """Show an evaluation's score on the pages of the logged models that have its weights."""
    experiment = client.get_run(run_id).info.experiment_id
    ids = [event["model_id"]] if event["model_id"] else []
    try:
        for source in client.search_runs([experiment], f"tags.`{UID}` = '{event['uid']}'"):
            found = client.search_logged_models(
                [experiment], f"source_run_id = '{source.info.run_id}'"
            )
            prefix = f"{event['step']}-"
            ids += [m.model_id for m in found if m.tags.get(_CONTENTS, "").startswith(prefix)]
    except MlflowException as error:
        if error.get_http_status_code() not in _NO_LOGGED_MODELS:
            raise
    task, when = event["task"], (event["time"], event["step"])
    for model_id in dict.fromkeys(ids):
        client.log_inputs(run_id, models=[LoggedModelInput(model_id)])
        score = Metric(event["name"], event["score"], *when, model_id, task["name"], task["key"])
        client.log_batch(run_id, [score])


def _upload(client: MlflowClient, run_id: str, model_id: str, path: Path, weights: Path) -> None:
    model = onnx.load(path)
    with tempfile.TemporaryDirectory() as scratch:
        saved = Path(scratch, "model")
        mlflow.onnx.save_model(
            model,
            str(saved),
            mlflow_model=Model(run_id=run_id, model_id=model_id),
            signature=ModelSignature(_schema(model.graph.input), _schema(model.graph.output)),
            pip_requirements=["onnx", "onnxruntime"],
            onnx_execution_providers=["CPUExecutionProvider"],
            save_as_external_data=False,
        )
        shutil.copyfile(weights, saved / WEIGHTS)
        client.log_model_artifacts(model_id, str(saved))
    client.finalize_logged_model(model_id, "READY")


def _schema(values: Any) -> Schema:
    specs = []
    for value in values:
        tensor = value.type.tensor_type
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        specs.append(
            TensorSpec(dtype, [dim.dim_value or -1 for dim in tensor.shape.dim], value.name)
        )
    return Schema(specs)  # type: ignore[arg-type]
