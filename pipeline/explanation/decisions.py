"""The decisions of the episodes that were played, as a table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from pipeline.data.arrays import Array, chain_ends, in_chunks
from pipeline.data.specs import ActionSpec, BehaviorSpec
from pipeline.data.step import Actions
from pipeline.data.teams import TeamSpec, members_of
from pipeline.explanation.critics import values_of
from pipeline.explanation.playing import Played, Record
from pipeline.nets.action_distribution import probability_of
from pipeline.nets.policy import Policy
from pipeline.nets.teams import policies_of

_FIRST = ["behavior", "episode", "time", "agent", "name"]


@dataclass(frozen=True)
class MemberDecisions:
    """The N decisions of one behaviour's agents, as its own policy saw them."""

    name: str
    spec: BehaviorSpec
    policy: Policy
    rows: Array  # [N] of the record's table
    obs: Sequence[Array]
    mask: Array | None
    memory: Array
    actions: Actions


@dataclass(frozen=True)
class Decisions:
    """Of one behaviour or team."""

    name: str
    record: Record
    members: list[MemberDecisions]
    episodes: list[int]  # the record's number of each one
    frame: pd.DataFrame  # indexed by the rows of the record's table


def table_of(played: Played) -> pd.DataFrame:
    frames = [decisions_of(*each).frame for each in played.records.items()]
    return pd.concat(frames, ignore_index=True)


def decisions_of(name: str, record: Record) -> Decisions:
    table, episodes = record.table, sorted(record.scores)
    life = chain_ends(table["previous"])  # [R] its first row
    episode = table["episode"][chain_ends(table["next"])]  # [R] the one that the life ends in
    rows = table.transitions()
    rows = rows[np.isin(episode[rows], episodes)]
    earned = table["earned"][table["next"][rows]]
    frame = pd.DataFrame({"episode": np.searchsorted(episodes, episode[rows])}, index=rows)
    for column, values in (("time", table["tick"]), ("agent", life)):
        ranks = pd.Series(values[rows], rows).groupby(frame["episode"]).rank(method="dense")
        frame[column] = ranks.astype(int) - 1
    frame["name"] = pd.Series(table["seat"][rows, 0].astype(int), rows).map(
        dict(enumerate(record.names))
    )
    frame["reward"], frame["group_reward"] = earned.T
    frame["episode_return"] = [record.scores[each] for each in episode[rows].tolist()]
    frame["value"] = frame["advantage"] = np.nan
    if record.learner:
        for column, values in values_of(record.learner)._asdict().items():
            if values is not None:
                frame[column] = values[rows]

    members = list(_members(name, record, rows))
    frame = pd.concat(map(_seen_and_done, members)).join(frame)
    frame = frame[_FIRST + [column for column in frame if column not in _FIRST]]
    return Decisions(
        name, record, members, episodes, frame.sort_values(["episode", "time", "agent"])
    )


def action_columns(spec: ActionSpec) -> list[str]:
    """For the continuous values, and then the branches."""
    count = spec.continuous + len(spec.branches)
    if count == 1:
        return ["action"]
    names = [name.removeprefix("action").strip(".") for name in spec.names]
    is_named = len(set(names)) == count and all(names)
    return [f"action.{name}" for name in (names if is_named else range(count))]


@torch.no_grad()
def outputs_of(policy: Policy, obs: Sequence[Array], memory: Array) -> Array:
    parts = []
    for rows in in_chunks(np.arange(len(memory)), sum(values[0].nbytes for values in obs)):
        seen = [torch.from_numpy(values[rows]) for values in obs]
        parts.append(policy.step(seen, torch.from_numpy(memory[rows]))[0].numpy())
    return np.concatenate(parts)


def _members(name: str, record: Record, rows: Array) -> Iterator[MemberDecisions]:
    table, spec = record.table, record.table.spec
    specs, policies = members_of(name, spec), policies_of(name, record.policy)
    for index, own in table.by_member(rows):
        member, step = list(specs)[index], table.seen_by(index, own)
        actions = Actions(table["continuous"][own], table["discrete"][own])
        if isinstance(spec, TeamSpec):
            actions = spec.unpad_actions(index, actions)
        seen, memory = specs[member].for_policy, table["memory"][own]
        obs = step.obs[: len(seen.sensors)]
        yield MemberDecisions(member, seen, policies[member], own, obs, step.mask, memory, actions)


def _seen_and_done(member: MemberDecisions) -> pd.DataFrame:
    columns: dict[str, Any] = {"behavior": member.name}
    for sensor, values in zip(member.spec.sensors, member.obs, strict=True):
        columns[f"obs.{sensor.name}"] = list(values)
    actions = member.actions.as_exported(member.spec.actions)
    parts = (*actions.continuous.T, *actions.discrete.T)
    columns |= zip(action_columns(member.spec.actions), parts, strict=True)
    outputs = outputs_of(member.policy, member.obs, member.memory)
    columns["probability"] = probability_of(member.actions, member.policy, outputs, member.mask)
    return pd.DataFrame(columns, index=member.rows)
