"""An ONNX file as a logged MLflow model. Nothing in it is pickled."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import mlflow.onnx
import numpy as np
import onnx
from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput
from mlflow.models import Model, ModelSignature
from mlflow.types import Schema, TensorSpec

from pipeline.tracking.journal import Event

_EVENT = "pipeline.logged_at"


def log_model(client: MlflowClient, cursor: dict[str, Any], folder: Path, event: Event) -> None:
    """MLflow's model names allow few characters, so `event["name"]` is one that it takes."""
    if not (folder / event["path"]).exists():
        return
    run_id, experiment, stamp = cursor["run_id"], cursor["experiment_id"], str(event["time"])
    earlier = client.search_logged_models([experiment], f"source_run_id = '{run_id}'")
    same = [m for m in earlier if m.name == event["name"] and m.tags.get(_EVENT) == stamp]
    logged = same[0] if same else None
    logged = logged or client.create_logged_model(
        experiment, event["name"], run_id, {_EVENT: stamp}
    )

    model = onnx.load(folder / event["path"])
    with tempfile.TemporaryDirectory() as scratch:
        saved = Path(scratch, "model")
        mlflow.onnx.save_model(
            model,
            str(saved),
            mlflow_model=Model(run_id=run_id, model_id=logged.model_id),
            signature=ModelSignature(_schema(model.graph.input), _schema(model.graph.output)),
            pip_requirements=["onnx", "onnxruntime"],
            onnx_execution_providers=["CPUExecutionProvider"],
            save_as_external_data=False,
        )
        shutil.copyfile(folder / event["weights"], saved / "weights.safetensors")
        client.log_model_artifacts(logged.model_id, str(saved))
    client.finalize_logged_model(logged.model_id, "READY")
    outputs = client.get_run(run_id).outputs
    if not outputs or all(output.model_id != logged.model_id for output in outputs.model_outputs):
        client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, event["step"])])
    client.set_tag(run_id, f"model.{event['name']}", logged.model_uri)


def _schema(values: Any) -> Schema:
    specs = []
    for value in values:
        tensor = value.type.tensor_type
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        specs.append(
            TensorSpec(dtype, [dim.dim_value or -1 for dim in tensor.shape.dim], value.name)
        )
    return Schema(specs)  # type: ignore[arg-type]
