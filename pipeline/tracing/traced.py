"""When a function runs as a graph, and how that graph is held to the function."""

import logging
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pipeline.data.state import Stateful
from pipeline.tracing.arguments import Arguments
from pipeline.tracing.recording import Recording, Results
from pipeline.tracing.session import Session
from pipeline.tracing.views import UntraceableError

log = logging.getLogger(__name__)

#: The setting `fast_paths`. Like torch's count of threads, it holds for the whole process.
enabled = True
#: A gradient step's graph costs about as much to build as it saves in this many calls.
PATIENCE = 16
_MOST_GRAPHS, _MOST_SHAPES, _MOST_CHANGES = 24, 512, 16
#: A graph's first runs are compared with plain torch. Later the function is recorded this often.
_COMPARED_RUNS, _CHECK_EVERY = 2, 1024
#: The most that graph and function may differ: in a result, and in a state as a share of its move.
#: They round differently, and now and then that takes one row across a kink, such as a clip's.
_RESULT_ERROR, _STATE_ERROR, _WRONG_SHARE = 1e-2, 0.1, 0.1


class Traced(Stateful):
    """Stands in for a function that takes `Arguments`, and returns tensors or floats by name.

    The function may differentiate, draw random numbers, and change tensors in place, as an
    optimiser does. Once it has been called often enough with the same shapes, a graph does the
    same. If no graph can, the function goes on running as it is.

    The two round differently. So which one runs depends only on counts that a checkpoint holds,
    and never on the clock.
    """

    saved = ("counts", "traced", "changes", "obstacle")

    def __init__(
        self, function: Callable[..., Results], name: str | None, patience: int | None = None
    ) -> None:
        """With no `name`, it gives up without a word. `patience` is in place of `PATIENCE`."""
        self._function, self._name = function, name
        self._patience = PATIENCE if patience is None else patience
        self.counts: dict[str, int] = {}  # the plain calls with each set of shapes
        self.traced: dict[str, str] = {}  # those that have a graph, and its `Guards.digest`
        self.changes = 0  # how often a graph was built again, since a Python value had changed
        self.obstacle: str | None = None
        self._names: dict[Any, str] = {}
        self._sessions: dict[str, Session] = {}

    @property
    def is_plain(self) -> bool:
        return self.obstacle is not None or not enabled

    def __call__(self, *args: Any) -> Results:
        if self.is_plain:
            return self._function(*args)
        try:
            arguments = Arguments(args)
        except UntraceableError as error:
            self._give_up(str(error))
            return self._function(*args)
        if (shapes := self._names.get(arguments.key)) is None:
            shapes = self._names[arguments.key] = f"{zlib.crc32(repr(arguments.key).encode()):x}"

        if (session := self._sessions.get(shapes)) is None:
            is_due = self._is_due(shapes, arguments)
            return self._recorded(shapes, arguments) if is_due else self._function(*args)
        if changed := session.changed():
            del self._sessions[shapes]
            return self._recorded(shapes, arguments, changed)
        if session.runs < _COMPARED_RUNS or session.runs % _CHECK_EVERY == 0:
            return self._recorded(shapes, arguments)
        results = session.run(arguments)
        session.commit()
        return results

    def _is_due(self, shapes: str, arguments: Arguments) -> bool:
        if any(isinstance(leaf, Tensor) and not leaf.is_cpu for leaf in arguments.leaves):
            return False
        if shapes in self.traced:
            return True
        self.counts[shapes] = self.counts.get(shapes, 0) + 1
        if len(self.counts) > _MOST_SHAPES:
            self._give_up("the shapes of its batches keep changing")
            return False
        return self.counts[shapes] > self._patience and len(self.traced) < _MOST_GRAPHS

    def _recorded(self, shapes: str, arguments: Arguments, changed: str | None = None) -> Results:
        """Make the call plainly, and then in its place as a graph, if that passes the checks."""
        recording = Recording(self._function, arguments)
        digest = recording.guards.digest()
        # The digest shows a change that came while the run was stopped.
        self.changes += bool(changed) or digest != self.traced.get(shapes, digest)
        self.traced[shapes], obstacle = digest, recording.obstacle
        if self.changes > _MOST_CHANGES:
            obstacle = f"it reads '{changed or 'a value'}', which keeps changing and is no tensor"
        if obstacle is None:
            after = {number: recording.states[number].clone() for number in recording.before}
            try:
                return self._replayed(shapes, recording, arguments, after)
            except Exception as error:  # Whatever the translation or ONNX Runtime cannot do.
                log.debug("Tracing failed.", exc_info=True)
                obstacle = str(error) if isinstance(error, UntraceableError) else repr(error)
                for number, values in after.items():
                    recording.states[number].copy_(values)
        self._give_up(obstacle)
        return recording.results

    def _replayed(
        self, shapes: str, recording: Recording, arguments: Arguments, after: dict[int, Tensor]
    ) -> Results:
        """`after` is how plain torch left the states."""
        session = self._sessions[shapes] = self._sessions.get(shapes) or Session(recording)
        if recording.program != session.program:
            raise UntraceableError("it does not do the same at each call")
        recording.undo()
        results = session.run(arguments, [drawn for _, drawn in recording.draws])
        if session.runs <= _COMPARED_RUNS:
            for name, plain in recording.results.items():
                _check_result(name, torch.as_tensor(results[name]), torch.as_tensor(plain))
            for number, plain in after.items():
                _check_state(session.next_states[number], plain, recording.before[number])
        session.commit()
        return results

    def _give_up(self, obstacle: str) -> None:
        self.obstacle = obstacle
        self.forget()
        if self._name:
            log.info("%s runs as plain torch, since %s.", self._name, obstacle)

    def forget(self) -> None:
        """Trace it afresh."""
        self._sessions.clear()

    def release(self) -> None:
        """Let go of the `any_length` arguments, so that their memory can be freed."""
        for session in self._sessions.values():
            session.release()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.forget()
        if self.obstacle:
            self._give_up(self.obstacle)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has other tensors, so it builds graphs of its own."""
        return vars(self) | {"_sessions": {}}


def _check_result(name: str, traced: Tensor, plain: Tensor) -> None:
    traced, plain = traced.double(), plain.detach().double()
    if not torch.allclose(traced, plain, _RESULT_ERROR, _RESULT_ERROR, equal_nan=True):
        raise UntraceableError(f"its traced form gave another '{name}'")


def _check_state(traced: Tensor, plain: Tensor, before: Tensor) -> None:
    """Adam makes a whole step of a gradient that is only rounding error, so a few may differ."""
    traced, plain = traced.double(), plain.double()
    move = (plain - before).square().mean().sqrt()
    right = (traced - plain).abs() <= _STATE_ERROR * move + 1e-6 * plain.abs()
    is_alike = right.double().mean() >= 1 - _WRONG_SHARE and traced.isfinite().all()
    if move.isfinite() and not is_alike:
        raise UntraceableError("its traced form took another gradient step")
