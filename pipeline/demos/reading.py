"""Recordings, wherever they are kept, as one table."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.data.action_change import action_changes
from pipeline.data.arrays import Array
from pipeline.data.specs import BehaviorSpec, Sensor
from pipeline.data.step import ACTIVE, Step
from pipeline.data.table import Table
from pipeline.data.teams import TeamSpec
from pipeline.demos.minari import is_dataset, read_dataset
from pipeline.demos.parsing import Demonstration, parse
from pipeline.envs.unity.observations import Order
from pipeline.errors import PipelineError


def demo_files(given: str | Path) -> list[Path]:
    """A Minari dataset's folder counts as one file."""
    path = Path(given).expanduser()
    if not path.exists():
        raise PipelineError(
            f"There are no demonstrations at {path.absolute()}. Name a .demo file, a folder of "
            "them, or a Minari dataset's folder."
        )
    files = sorted(path.glob("*.demo")) if path.is_dir() and not is_dataset(path) else [path]
    if not files:
        raise PipelineError(f"{path} holds no .demo file. Folders inside it are not searched.")
    return files


def read(file: Path, order: Order = "auto") -> Demonstration:
    return read_dataset(file) if is_dataset(file) else parse(file, order)


def behavior_of(given: str | Path, order: Order = "auto") -> tuple[str, BehaviorSpec]:
    """The name and spec that the demonstrations imply, for learning with no environment."""
    demos = [read(file, order) for file in demo_files(given)]
    spec = demos[0].spec
    if spec.actions.continuous and not spec.actions.low:
        same = [demo for demo in demos if not spec.difference(demo.spec)]
        reach = np.concatenate([abs(demo.actions.continuous) for demo in same]).max(0).clip(1)
        low, high = tuple((-reach).tolist()), tuple(reach.tolist())
        spec = replace(spec, actions=replace(spec.actions, low=low, high=high))
    return demos[0].behavior or "Behavior", spec


def load_demonstrations(given: str | Path, spec: BehaviorSpec) -> Table:
    add_demonstrations(table := Table(spec), given)
    return table


def add_demonstrations(
    table: Table, given: str | Path, member: int = 0, others: Collection[str] = ()
) -> None:
    """To a behaviour's table, or to a team's as that `member`'s. The `others`' files are left out.

    Their images are taken to be written as the behaviour's own game writes them.
    """
    spec = table.spec.members[member] if isinstance(table.spec, TeamSpec) else table.spec
    last = {sensor.channels_last for sensor in spec.sensors if sensor.kind == "image"}
    order: Order = "hwc" if True in last else "chw" if False in last else "auto"
    before = len(table)
    for demo in (read(file, order) for file in demo_files(given)):
        if demo.behavior in others:
            continue
        if difference := spec.difference(demo.spec):
            raise PipelineError(
                f"{demo.path} does not fit the behaviour. {difference[0].upper()}{difference[1:]}. "
                "Record it again with the present sensors and actions."
            )
        append(table, demo, member)
    if len(table) > before and not table["age"][before:].any():
        raise PipelineError(f"{given} holds no whole transition. Record for longer.")


def append(table: Table, demo: Demonstration, member: int = 0) -> None:
    team = table.spec if isinstance(table.spec, TeamSpec) else None
    spec, rows = team.members[member] if team else table.spec, np.arange(len(demo.status))
    obs = [_as(sensor, values) for sensor, values in zip(spec.sensors, demo.obs, strict=True)]
    mask, actions = None, demo.actions
    if demo.mask is not None:
        mask = demo.mask | (demo.status != ACTIVE)[:, None]
        # A recorded mask can be stale. Whatever the player did was evidently allowed.
        mask[rows[:, None], actions.discrete + [span.start for span in spec.actions.spans]] = True
    seen = Step.of(rows, obs, mask=mask)
    if team:
        seen, actions = team.pad(member, seen), team.pad_actions(member, actions)
    table.add_stream(seen.obs, seen.mask, actions, demo.reward, demo.status)


def returns_in(table: Table) -> Array:
    """Of the recorded episodes that have ended."""
    acted = table["age"] > 0
    earned = np.bincount(table["episode"], table["reward"] * acted)
    return np.asarray(earned[table["episode"][acted & (table["status"] != ACTIVE)]])


def figures_of(recordings: Table) -> dict[str, float]:
    """By the names that they are logged under."""
    changes = action_changes(recordings, recordings.transitions())
    samples = {"Recordings/Return": returns_in(recordings), "Recordings/Action Change": changes}
    return {name: float(values.mean()) for name, values in samples.items() if len(values)}


def _as(sensor: Sensor, values: Array) -> Array:
    """An image may have been recorded compressed and be played uncompressed, or the reverse."""
    if values.dtype == sensor.dtype:
        return values
    return values / 255 if values.dtype == np.uint8 else (values.clip(0, 1) * 255).round()
