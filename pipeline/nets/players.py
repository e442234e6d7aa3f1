"""Whatever can choose actions: a policy, an ONNX file, a function, or chance."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
import torch

from pipeline.data.arrays import Array, grown, padded, required_length, round_length
from pipeline.data.specs import ActionSpec, BehaviorSpec
from pipeline.data.state import Stateful
from pipeline.data.step import Actions, Step
from pipeline.errors import PipelineError
from pipeline.nets.batch import tensor
from pipeline.nets.policy import Policy
from pipeline.tracing.recording import Results
from pipeline.tracing.traced import Traced

#: Up to this many agents, padding to a power of two costs next to nothing.
_FEW = 32
#: The calls in which a graph of the policy saves about what it costs to build.
_PATIENCE = 128


class Player(Protocol):
    """Chooses actions for a batch of agents. Its state goes into checkpoints."""

    def act(self, step: Step, age: Array) -> Actions:
        """Decide for every agent in `step`. Those of `age` 0 are new, and remember nothing."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def act_by_player(
    act: Callable[[int, Step, Array], Actions],
    numbers: Array,
    step: Step,
    age: Array,
    spec: BehaviorSpec,
) -> Actions:
    """Decide for the agents of `step` that ask, in one batch for each of the `numbers` [N]."""
    order = numbers[step.ended :].argsort(kind="stable")  # So that each one's agents are a slice.
    rows = order + step.ended
    deciding, age, actions, start = step[rows], age[rows], Actions.zeros(len(rows), spec), 0
    for number, count in Counter(numbers[rows].tolist()).items():
        own, start = slice(start, start + count), start + count
        actions[order[own]] = act(number, deciding[own], age[own])
    return actions


class _PlayerWithMemory(Stateful):
    """A player with a random generator, and a memory for each slot."""

    saved: ClassVar[tuple[str, ...]] = ("rng", "memories")

    def __init__(self, spec: BehaviorSpec, seed: int, memory_size: int = 0) -> None:
        self.spec, self.rng = spec, np.random.default_rng(seed)
        self.memories = np.zeros((0, memory_size), np.float32)

    def memory_of(self, step: Step, age: Array) -> Array:
        if not self.memories.shape[1]:
            return np.empty((len(age), 0), np.float32)
        self.memories = grown(self.memories, required_length(step.slot))
        return np.asarray(self.memories[step.slot] * (age > 0)[:, None])


def best_allowed(scores: Array, mask: Array | None, spec: ActionSpec) -> Array:
    """[N, branches] the allowed choice with the highest score."""
    scores = scores if mask is None else np.where(mask, scores, -np.inf)
    best = np.empty((len(scores), len(spec.spans)), np.int64)
    for branch, span in enumerate(spec.spans):
        best[:, branch] = scores[:, span].argmax(axis=1)
    return best


def draw_noise(rng: np.random.Generator, count: int, spec: ActionSpec) -> Array:
    """[count, continuous + choices] standard Gaussian noise, and then standard Gumbel noise."""
    parts = []
    if spec.continuous:
        parts.append(rng.standard_normal((count, spec.continuous), np.float32))
    if spec.branches:
        parts.append(-np.log(rng.standard_exponential((count, spec.choices))).astype(np.float32))
    return parts[0] if len(parts) == 1 else np.concatenate(parts, 1)


@dataclass(slots=True)
class Decision:
    """What a policy did for N agents, with all that a learner may want to store of it."""

    actions: Actions
    raw: Array  # [N, continuous] the Gaussian's sample, before it was squashed
    outputs: Array  # [N, ...] the policy's
    memory: Array  # [N, size] what the agent remembered before this decision


class _PolicyStep:
    """Apart from the actor, so that no cycle of references keeps a dropped one's graphs alive."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.device = policy, policy.device

    @torch.no_grad()
    def __call__(self, obs: Sequence[Array], memory: Array) -> Results:
        seen = [tensor(values, self.device) for values in obs]
        outputs, after = self.policy.step(seen, tensor(memory, self.device))
        return {"outputs": outputs.cpu(), **({"memory": after.cpu()} if memory.size else {})}


class Actor(_PlayerWithMemory):
    """Plays a policy. It samples in NumPy, which for a few agents is far faster than torch."""

    saved = (*_PlayerWithMemory.saved, "traced")

    def __init__(
        self, policy: Policy, seed: int, deterministic: bool = False, explores: bool = False
    ) -> None:
        """Unless it `explores`, it plays as the exported model does."""
        super().__init__(policy.spec, seed, policy.settings.memory_size)
        self._has_noise = bool(policy.spec.actions.continuous) and (explores or not policy.steady)
        self.policy, self.deterministic = policy, deterministic or policy.greedy
        self._policy_step = _PolicyStep(policy)
        # A user's encoder might mix the rows, as batch norm does, and then padding would count.
        self._is_traced = policy.device.type == "cpu" and not policy.settings.encoders
        self.traced = Traced(self._policy_step.__call__, None, _PATIENCE)

    def act(self, step: Step, age: Array) -> Actions:
        return self.decide(step, age).actions

    def decide(self, step: Step, age: Array, noise: Array | None = None) -> Decision:
        """`noise` is as `draw_noise` gives it. By default it is fresh."""
        spec, memory = self.spec.actions, self.memory_of(step, age)
        (outputs, after), size = self._step(step.obs, memory), spec.continuous
        if memory.size:
            self.memories[step.slot] = after
        continuous = raw = outputs[:, :size]
        scores = outputs[:, 2 * size :]
        if not self.deterministic:
            noise = draw_noise(self.rng, len(step), spec) if noise is None else noise
            if self._has_noise:
                raw = raw + np.exp(outputs[:, size : 2 * size]) * noise[:, :size]
            scores = scores + noise[:, size:]  # The Gumbel-max trick.
        if size:
            continuous = spec.middle + spec.reach * self.policy.squashed(raw)
        return Decision(
            Actions(continuous, best_allowed(scores, step.mask, spec)), raw, outputs, memory
        )

    def _step(self, obs: Sequence[Array], memory: Array) -> tuple[Array, Array]:
        count = len(memory)
        step: Callable[..., Results] = self._policy_step
        if self._is_traced and not self.traced.is_plain:
            # The number of agents that decide may change with every tick.
            length = 1 << (count - 1).bit_length() if count <= _FEW else round_length(count)
            *obs, memory = [padded(values, length) for values in (*obs, memory)]
            step = self.traced
        results: Any = step(obs, memory)
        after = results["memory"].numpy() if "memory" in results else memory
        return results["outputs"].numpy()[:count], after[:count]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Another kind of player, which traces nothing, may have had its place."""
        super().load_state_dict({"traced": None} | state)


class RandomPlayer(_PlayerWithMemory):
    def act(self, step: Step, age: Array) -> Actions:
        spec = self.spec.actions
        unit = self.rng.uniform(-1, 1, (len(step), spec.continuous)).astype(np.float32)
        scores = self.rng.random((len(step), spec.choices))
        return Actions(spec.middle + spec.reach * unit, best_allowed(scores, step.mask, spec))


Script = Callable[[Sequence[Array], Array | None], Any]
"""Takes [N, ...] for each sensor and the mask or None. Returns `Actions`, or one array of them."""


class ScriptedPlayer(Stateful):
    def __init__(self, script: Script, spec: BehaviorSpec) -> None:
        self._script, self.spec = script, spec

    def act(self, step: Step, age: Array) -> Actions:
        given = self._script(step.obs[: len(self.spec.sensors)], step.mask)
        actions = Actions.zeros(len(step), self.spec)
        try:
            if not isinstance(given, Actions):
                flat, size = np.reshape(given, (len(step), -1)), self.spec.actions.continuous
                given = Actions(flat[:, :size], flat[:, size:])
            actions.continuous[:] = np.reshape(given.continuous, actions.continuous.shape)
            actions.discrete[:] = np.reshape(given.discrete, actions.discrete.shape)
            if ((actions.discrete < 0) | (actions.discrete >= self.spec.actions.branches)).any():
                raise ValueError("a choice is outside its branch")
        except (ValueError, TypeError) as error:
            raise PipelineError(
                f"{self._script!r} must return one action ({self.spec.actions}) for each of the "
                f"{len(step)} agents that it is given: {error}"
            ) from None
        return actions


class OnnxPlayer(_PlayerWithMemory):
    """Plays a model that follows Unity's contract, ours or ML-Agents'.

    It takes the deterministic outputs, since the noise inside a model cannot be saved. With a
    `noise_seed` it takes the sampled ones, as Unity does by default.
    """

    def __init__(
        self,
        path: Path,
        spec: BehaviorSpec,
        model: bytes | None = None,
        noise_seed: int | None = None,
    ) -> None:
        import onnxruntime

        self._prefix = "deterministic_" if noise_seed is None else ""
        if noise_seed is not None:
            onnxruntime.set_seed(noise_seed % 2**31)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        try:
            self._session = onnxruntime.InferenceSession(model or str(path), options)
        except Exception as error:  # Its errors share no other base class.
            raise PipelineError(f"{path} cannot be read as an ONNX model: {error}") from None
        self._arguments = (path, spec, model or path.read_bytes(), noise_seed)
        shapes = {entry.name: entry.shape[1:] for entry in self._session.get_inputs()}
        super().__init__(spec, 0, shapes.get("recurrent_in", [0])[-1])
        wanted = {f"obs_{i}": list(sensor.shape) for i, sensor in enumerate(spec.sensors)}
        wanted |= {"action_masks": [spec.actions.choices]} if spec.actions.branches else {}
        shapes.pop("recurrent_in", None)
        self._outputs = [entry.name for entry in self._session.get_outputs()]
        sizes = {"continuous": spec.actions.continuous, "discrete": spec.actions.choices}
        needed = {f"{self._prefix}{kind}_actions" for kind, size in sizes.items() if size}
        if shapes != wanted or not needed.issubset(self._outputs):
            raise PipelineError(
                f"{path} does not fit this behaviour: expected the inputs {wanted} and "
                f"outputs {sorted(needed)}, and found {shapes} and {self._outputs}."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        """A session cannot be copied, and a collector's machine may lack the file."""
        return type(self), self._arguments

    def act(self, step: Step, age: Array) -> Actions:
        spec, memory = self.spec.actions, self.memory_of(step, age)
        feed = {
            f"obs_{i}": values / np.float32(255) if values.dtype == np.uint8 else values
            for i, values in enumerate(step.obs[: len(self.spec.sensors)])
        }
        for i, sensor in enumerate(self.spec.sensors):
            if sensor.for_barracuda:  # Fed as that engine would feed it.
                feed[f"obs_{i}"] = step.obs[i].reshape(-1, *sensor.shape[::-1]).swapaxes(1, 2)
        if spec.branches:
            allowed = np.ones((len(step), spec.choices)) if step.mask is None else step.mask
            feed["action_masks"] = allowed.astype(np.float32)
        if memory.size:
            feed["recurrent_in"] = memory[:, None]
        result = dict(zip(self._outputs, self._session.run(None, feed), strict=True))
        if memory.size:
            self.memories[step.slot] = result["recurrent_out"][:, 0]
        actions = Actions.zeros(len(step), self.spec)
        if spec.continuous:
            actions.continuous[:] = result[f"{self._prefix}continuous_actions"]
        if spec.branches:
            actions.discrete[:] = result[f"{self._prefix}discrete_actions"] - (spec.first or 0)
        return actions
