"""Fetching a logged or registered model by its MLflow address."""

import re
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from pipeline.errors import PipelineError
from pipeline.runs import trust
from pipeline.tracking.store import connect, store_file, store_uri

if TYPE_CHECKING:
    from mlflow import MlflowClient

WEIGHTS = "weights.safetensors"


@dataclass(frozen=True)
class FetchedModel:
    weights: Path
    run_id: str | None
    model_id: str | None


def is_address(source: str) -> bool:
    return source.startswith(("models:/", "runs:/"))


def fetch_model(address: str, output_dir: Path) -> FetchedModel:
    """It is kept under `output_dir`. The address is looked up each time: an alias can move."""
    output_dir = output_dir.expanduser().absolute()
    uri = store_uri(output_dir)
    remedy = "Check output_dir and MLFLOW_TRACKING_URI."
    if (file := store_file(uri)) and not file.exists():
        raise PipelineError(f"{address} cannot be fetched, since there is no store. {remedy}")
    client = connect(uri, output_dir)
    from mlflow.artifacts import download_artifacts
    from mlflow.exceptions import MlflowException

    try:
        location = _location(client, address)
        folder = output_dir / "fetched" / f"{zlib.crc32(location.encode()):08x}"
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                target = str(Path(scratch, "model"))
                whole = Path(download_artifacts(location, dst_path=target, tracking_uri=uri))
                if not (whole / WEIGHTS).is_file():
                    raise PipelineError(
                        f"{address} is not a model of pipeline's. It has no weights."
                    )
                if not file:
                    trust.withhold(whole)
                whole.rename(folder)
        about = yaml.safe_load((folder / "MLmodel").read_bytes())
    except (MlflowException, OSError, yaml.YAMLError) as error:
        raise PipelineError(f"{address} cannot be fetched ({error}). {remedy}") from None
    return FetchedModel(folder / WEIGHTS, about.get("run_id"), about.get("model_id"))


def _location(client: "MlflowClient", address: str) -> str:
    """Where its files are. MLflow's own functions would ask whichever store is the global one."""
    if found := re.fullmatch(r"runs:/([^/]+)/(.+?)/?", address):
        tags = client.get_run(found[1]).data.tags
        if f"model.{found[2]}" not in tags:
            names = [tag.removeprefix("model.") for tag in tags if tag.startswith("model.")]
            raise PipelineError(f"{address}: the run's models are {', '.join(names) or 'none'}.")
        address = tags[f"model.{found[2]}"]
    elif found := re.fullmatch(r"models:/([^/]+)@([^/]+)", address):
        address = str(client.get_model_version_by_alias(found[1], found[2]).source)
    elif found := re.fullmatch(r"models:/([^/]+)/latest", address):
        versions = client.get_registered_model(found[1]).latest_versions
        if not versions:
            raise PipelineError(f"{address}: that model has no version yet.")
        address = max(versions, key=lambda version: int(version.version)).source
    elif found := re.fullmatch(r"models:/([^/]+)/([^/]+)", address):
        address = str(client.get_model_version(found[1], found[2]).source)
    if found := re.fullmatch(r"models:/([^/]+)", address):
        return str(client.get_logged_model(found[1]).artifact_location)
    return address
