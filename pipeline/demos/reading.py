"""A file or a folder of demonstrations, as one table."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.data.arrays import Array
from pipeline.data.specs import BehaviorSpec, Sensor
from pipeline.data.step import ACTIVE
from pipeline.data.table import Table
from pipeline.demos.parsing import Demonstration, parse
from pipeline.envs.unity.observations import Order
from pipeline.errors import PipelineError


def demo_files(given: str | Path) -> list[Path]:
    path = Path(given).expanduser()
    if not path.exists():
        raise PipelineError(f"There are no demonstrations at {path.absolute()}. Check the path.")
    files = sorted(path.glob("*.demo")) if path.is_dir() else [path]
    if not files:
        raise PipelineError(f"{path} holds no .demo file. Folders inside it are not searched.")
    return files


def behavior_of(given: str | Path, order: Order = "auto") -> tuple[str, BehaviorSpec]:
    """The name and spec that the demonstrations imply, for learning with no environment."""
    demos = [parse(file, order) for file in demo_files(given)]
    spec = demos[0].spec
    if spec.actions.continuous and not spec.actions.low:
        same = [demo for demo in demos if not spec.difference(demo.spec)]
        reach = np.concatenate([abs(demo.actions.continuous) for demo in same]).max(0).clip(1)
        low, high = tuple((-reach).tolist()), tuple(reach.tolist())
        spec = replace(spec, actions=replace(spec.actions, low=low, high=high))
    return demos[0].behavior or "Behavior", spec


def load_demonstrations(given: str | Path, spec: BehaviorSpec) -> Table:
    """Their images are taken to be written as the behaviour's own game writes them."""
    table, last = Table(spec), {s.channels_last for s in spec.sensors if s.kind == "image"}
    order: Order = "hwc" if True in last else "chw" if False in last else "auto"
    for demo in (parse(file, order) for file in demo_files(given)):
        if difference := spec.difference(demo.spec):
            raise PipelineError(
                f"{demo.path} does not fit the behaviour. {difference[0].upper()}{difference[1:]}. "
                "Record it again with the present sensors and actions."
            )
        append(table, demo)
    if not len(table.transitions()):
        raise PipelineError(f"{given} holds no whole transition. Record for longer.")
    return table


def append(table: Table, demo: Demonstration) -> None:
    obs = [_as(sensor, values) for sensor, values in zip(table.spec.sensors, demo.obs, strict=True)]
    mask = None if demo.mask is None else demo.mask | (demo.status != ACTIVE)[:, None]
    table.add_stream(obs, mask, demo.actions, demo.reward, demo.status)


def _as(sensor: Sensor, values: Array) -> Array:
    """An image may have been recorded compressed and be played uncompressed, or the reverse."""
    if values.dtype == sensor.dtype:
        return values
    return values / 255 if values.dtype == np.uint8 else (values.clip(0, 1) * 255).round()
