"""Which inputs a policy relies on, by permutation importance (Breiman 2001)."""

from collections import defaultdict

import numpy as np

from pipeline.data.arrays import Array
from pipeline.data.specs import Sensor
from pipeline.explanation.decisions import MemberDecisions, outputs_of
from pipeline.nets.action_distribution import ActionDistribution

_DECISIONS, _MOST_PARTS = 512, 64


def reliance(member: MemberDecisions, rng: np.random.Generator) -> dict[str, float]:
    """By input, from 0 to 1: how far the actions move once it comes from another decision.

    For a branch that is the total variation distance, and for a continuous action the change of
    its mean as a share of its range. The parts of an action are averaged.
    """
    rows = rng.permutation(len(member.rows))[:_DECISIONS]
    obs, memory = [values[rows] for values in member.obs], member.memory[rows]
    mask = None if member.mask is None else member.mask[rows]
    width = np.maximum(2 * member.spec.actions.reach, 1e-9)

    def distribution(obs: list[Array], memory: Array) -> ActionDistribution:
        return ActionDistribution.of(member.policy, outputs_of(member.policy, obs, memory), mask)

    def distance(other: ActionDistribution) -> float:
        pairs = zip(usual.probabilities, other.probabilities, strict=True)
        branches = [abs(ours - theirs).sum(1).mean() / 2 for ours, theirs in pairs]
        return float(np.mean([*(abs(usual.mean - other.mean) / width).mean(0), *branches]))

    usual, found = distribution(obs, memory), {}
    for index, sensor in enumerate(member.spec.sensors):
        others = np.roll(obs[index], 1, 0)  # The rows are in a random order already.
        for name, part in _parts(sensor, alone=len(obs) == 1).items():
            changed = obs[index].copy()
            changed[:, part] = others[:, part]
            found[name] = distance(distribution([*obs[:index], changed, *obs[index + 1 :]], memory))
    if memory.size:
        found["its memory"] = distance(distribution(obs, np.roll(memory, 1, 0)))
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def _parts(sensor: Sensor, alone: bool) -> dict[str, list[int] | slice]:
    """The whole sensor, and a vector's values: by their labels, one by one, or in ranges."""
    size = sensor.shape[0]
    if len(sensor.shape) > 1 or size == 1:
        return {sensor.name: slice(None)}
    values: dict[str, list[int]] = defaultdict(list)
    if len(sensor.labels) == size and len(set(sensor.labels)) <= _MOST_PARTS:
        for index, label in enumerate(sensor.labels):
            values[f"{sensor.name}: {label}"].append(index)
    else:
        for part in np.array_split(np.arange(size), min(size, _MOST_PARTS)):
            span = f"{part[0]}:{part[-1] + 1}" if len(part) > 1 else part[0]
            values[f"{sensor.name}[{span}]"] = part.tolist()
    return {**values} if alone else {f"{sensor.name}, all of it": slice(None), **values}
