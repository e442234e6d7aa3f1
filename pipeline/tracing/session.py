"""Running a translated program in ONNX Runtime."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.data.arrays import Array
from pipeline.tracing.arguments import Arguments
from pipeline.tracing.recording import Recording, Results
from pipeline.tracing.translation import serialized, translate
from pipeline.tracing.values import DTYPES, Value
from pipeline.tracing.views import ANY_LENGTH, TensorView


class Session:
    """It reads the weights and the other states where they lie, so it follows any change to them.

    A run leaves their next values aside, and `commit` puts those in place.
    """

    def __init__(self, recording: Recording) -> None:
        import onnxruntime  # Only now, since it is slow to import.

        self.program, self._guards, self.runs = recording.program, recording.guards, 0
        self._owners, self._draw = recording.owners, [draw for draw, _ in recording.draws]
        self._addresses = self._where_states_lie()
        translation = translate(recording, torch.get_num_threads())
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = translation.graph.threads
        options.log_severity_level = 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        # Idle threads must not spin on the cores that the game needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(
            serialized(translation), options, ["CPUExecutionProvider"]
        )
        self._binding = self._session.io_binding()

        used = {each.name for each in self._session.get_inputs()}
        self._copied: list[tuple[int, Array]] = []  # a leaf's place, and where it is copied to
        self._bound: dict[int, tuple[str, Any]] = {}  # large leaves, which are read where they lie
        for place, value in enumerate(translation.inputs):
            if value.name in used and ANY_LENGTH in value.shape:
                self._bound[place] = (value.name, None)
            elif value.name in used:
                self._copied.append((place, self._feed(value, _empty(value), used).numpy()))
        self._draws = [self._feed(value, _empty(value), used) for value in translation.draws]
        for number, value in translation.states.items():
            self._feed(value, recording.states[number], used)
        self.next_states = {n: self._fetch(value) for n, value in translation.next_states.items()}
        self._changed = [recording.states[number] for number in self.next_states]
        self._results = {k: self._fetch(value).numpy() for k, value in translation.results.items()}
        self._fixed = {
            k: v for k, v in self.program.results.items() if not isinstance(v, TensorView)
        }

    def _feed(self, value: Value, tensor: Tensor, used: set[str]) -> Tensor:
        if value.name in used:
            self._binding.bind_input(*_located(value, tensor))
        return tensor

    def _fetch(self, value: Value) -> Tensor:
        tensor = _empty(value)
        if value.size:
            self._binding.bind_output(*_located(value, tensor))
        return tensor

    def _where_states_lie(self) -> list[int]:
        return [tensor.data_ptr() for tensor in self._owners]

    def changed(self) -> str | None:
        """The name of something that the graph was built on, and that is no longer so."""
        if self._where_states_lie() != self._addresses:  # As when a module is cast.
            return "data"
        return self._guards.changed()

    def run(self, arguments: Arguments, draws: list[Tensor] | None = None) -> Results:
        """By default, any random numbers are drawn afresh."""
        leaves, self.runs = arguments.leaves, self.runs + 1
        for place, buffer in self._copied:
            leaf = leaves[place]
            buffer[...] = leaf.numpy() if isinstance(leaf, Tensor) else leaf
        for place, (name, latest) in self._bound.items():
            if leaves[place] is not latest:
                self._binding.bind_cpu_input(name, np.asarray(leaves[place]))
                self._bound[place] = (name, leaves[place])
        for noise, drawn in zip(self._draws, draws or [f() for f in self._draw], strict=True):
            noise.copy_(drawn)
        self._session.run_with_iobinding(self._binding)
        return self._fixed | {
            name: torch.from_numpy(values.copy()) if values.shape else float(values)
            for name, values in self._results.items()
        }

    def commit(self) -> None:
        if self._changed:
            torch._foreach_copy_(self._changed, list(self.next_states.values()))

    def release(self) -> None:
        """Let go of the large arguments, which are bound again at the next run."""
        for place, (name, latest) in self._bound.items():
            if latest is not None:
                self._binding.bind_cpu_input(name, np.asarray(latest[:0]).copy())
                self._bound[place] = (name, None)


def _empty(value: Value) -> Tensor:
    return torch.empty(value.shape, dtype=value.dtype)


def _located(value: Value, tensor: Tensor) -> tuple[Any, ...]:
    return value.name, "cpu", 0, DTYPES[value.dtype][0], value.shape, tensor.data_ptr()
