"""Whether an exported model acts as its policy does."""

import copy
from pathlib import Path
from typing import TypedDict

import numpy as np

from pipeline.data.arrays import Array
from pipeline.data.specs import BehaviorSpec
from pipeline.data.step import Actions, Step
from pipeline.errors import PipelineError
from pipeline.nets.players import Actor, Decision, OnnxPlayer, best_allowed
from pipeline.nets.policy import Policy

#: Of an action's reach, or of a logit. Rounding gives about a ten-thousandth of this.
_TOLERANCE = 1e-2
_DECISIONS_WITH_MEMORY = 3


class Examples(TypedDict):
    """N observations from training, which a checkpoint keeps with each policy."""

    obs: list[Array]  # [N, ...] for each of the policy's sensors
    mask: Array  # [N, choices]


def check_model(model: bytes, policy: Policy, examples: Examples | None) -> None:
    """Random observations stand in where there are no examples, as in an imported run."""
    spec, examples = policy.spec, examples or _random_examples(policy.spec)
    mask = examples["mask"] if spec.actions.branches else None
    rows = np.arange(len(examples["mask"]))
    seen = Step.of(rows, examples["obs"], mask=mask)
    ours = Actor(copy.deepcopy(policy).cpu().eval(), 0, deterministic=True)
    theirs = OnnxPlayer(Path("The exported model"), spec, model)
    for age in range(_DECISIONS_WITH_MEMORY if policy.memory else 1):
        step, ages = seen[np.roll(rows, age)], np.full(len(rows), age)
        step.slot = rows
        wrong = _differs(ours.decide(step, ages), theirs.act(step, ages), step, spec)
        if policy.memory:
            alike = np.isclose(theirs.memories, ours.memories, _TOLERANCE, _TOLERANCE)
            wrong |= ~alike[rows].all(axis=1)
            theirs.memories[:] = ours.memories
        if wrong.any():
            raise PipelineError(
                f"The exported model acts unlike its policy on {wrong.sum()} of {len(rows)} "
                "observations, so it was not written. The checkpoints are whole. ONNX records one "
                "pass, so an encoder of your own must not branch on its input or go through NumPy."
            )


def _differs(wanted: Decision, found: Actions, step: Step, spec: BehaviorSpec) -> Array:
    """[N]"""
    actions = spec.actions
    slack = _TOLERANCE * actions.reach + 1e-5 * abs(actions.middle)
    slack = slack + 0.5 * np.array(actions.whole or 0)
    wrong = ~(abs(found.continuous - wanted.actions.continuous) <= slack).all(axis=1)
    if actions.branches:  # A near tie may go either way, so the model's choice gets a start.
        logits = wanted.outputs[:, 2 * actions.continuous :].copy()
        start = _TOLERANCE * abs(logits).max(axis=1, keepdims=True).clip(1e-3)
        chosen = found.discrete + [span.start for span in actions.spans]
        logits[np.arange(len(step))[:, None], chosen] += start
        wrong |= (best_allowed(logits, step.mask, actions) != found.discrete).any(axis=1)
    return np.asarray(wrong)


def _random_examples(spec: BehaviorSpec, count: int = 8) -> Examples:
    rng, obs = np.random.default_rng(0), []
    for sensor in spec.sensors:
        shape = (count, *sensor.shape)
        if sensor.kind == "categories":
            first, stop = np.transpose(sensor.choices)
            values: Array = rng.integers(first, stop, shape)
        elif sensor.kind == "image":
            values = rng.random(shape) * (255 if sensor.dtype == "uint8" else 1)
        else:
            values = rng.standard_normal(shape)
        obs.append(values.astype(sensor.dtype))
    return {"obs": obs, "mask": np.ones((count, spec.actions.choices), bool)}
