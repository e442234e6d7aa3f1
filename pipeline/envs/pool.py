"""Several processes as one environment, which outlives their faults."""

import logging
import queue
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from pipeline.data.arrays import Array, required_length
from pipeline.data.specs import BehaviorSpec
from pipeline.data.step import Actions, Step
from pipeline.envs.parameters import Parameters
from pipeline.envs.protocol import Restarts, Tick
from pipeline.errors import PipelineError

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.1


class WorkerLostError(PipelineError):
    """A worker crashed or hung. Starting it again may help."""


class WorkerLeftError(WorkerLostError):
    """The user stopped the worker, and may start it again. That uses up no restart."""


class Worker(Protocol):
    """One start of one process. It is made with a function that takes its messages, from any
    thread, and it begins by itself with a reset under the parameters that it was made with.
    """

    name: str
    specs: dict[str, BehaviorSpec]

    def send(self, actions: Mapping[str, Actions] | None, parameters: Parameters | None) -> None:
        """Ask for a step, or with no actions a reset, under new parameters if any are given."""

    def read(self, message: Any) -> Tick | None:
        """Decode one of its own messages. None means that the answer is still to come."""

    def check(self, silent_seconds: float) -> None:
        """Raise WorkerLostError if no answer will come."""

    def close(self, at_once: bool) -> None: ...


Starter = Callable[[int, int, Parameters, Callable[[Any], None]], Worker]
"""Makes a worker from its index, the number of its earlier starts, parameters and a mailbox."""
Inbox = queue.SimpleQueue[Any]
"""Where all the workers' messages wait."""


@dataclass
class _WorkerState:
    """What the pool knows of one worker, over all its restarts."""

    index: int
    worker: Worker | None = None
    starts: int = 0
    restarted: list[float] = field(default_factory=list)
    has_played: bool = False
    asked_at: float | None = None  # None while the worker waits for us
    version: int = 0  # of the parameters that it holds
    asking: dict[str, int] = field(default_factory=dict)  # decisions wanted, by behaviour
    slots: dict[str, int] = field(default_factory=dict)  # slots used so far, by behaviour


class Pool:
    """In `lockstep` each tick waits for all workers, so that a seed repeats. Otherwise it has
    the reports of whichever are ready. Worker w's slot s is slot s * workers + w here.
    """

    def __init__(
        self, start: Starter, count: int, restarts: Restarts, inbox: Inbox, lockstep: bool
    ) -> None:
        self._start, self._limits, self._lockstep = start, restarts, lockstep
        self._states = [_WorkerState(index) for index in range(count)]
        self._inbox = inbox
        self._parameters: Parameters = {}
        self._version = 0
        self._checked_at = 0.0
        self._lost: list[_WorkerState] = []
        self.specs: dict[str, BehaviorSpec] = {}

    def set_parameters(self, parameters: Parameters) -> None:
        self._parameters, self._version = parameters, self._version + 1

    def reset(self) -> Tick:
        self._gather(everyone=True)
        for state in self._states:
            if state.worker is None:
                self._launch(state)
            else:
                self._send(state, None)
        return self._join(self._gather(everyone=True))

    def step(self, actions: Mapping[str, Actions]) -> Tick:
        taken: dict[str, int] = defaultdict(int)
        for state in self._states:
            if state.asked_at is None:
                own = {}
                for name, count in state.asking.items():
                    own[name] = actions[name][taken[name] : taken[name] + count]
                    taken[name] += count
                self._send(state, own)
        return self._join(self._gather(self._lockstep))

    def close(self) -> None:
        for state in self._states:
            if state.worker is not None:
                worker, state.worker, state.asked_at = state.worker, None, None
                worker.close(at_once=False)

    def _launch(self, state: _WorkerState) -> None:
        start = state.starts = state.starts + 1
        state.worker = self._start(
            state.index, start - 1, self._parameters, lambda m: self._inbox.put((state, start, m))
        )
        state.asked_at, state.version = time.monotonic(), self._version

    def _send(self, state: _WorkerState, actions: Mapping[str, Actions] | None) -> None:
        assert state.worker is not None
        state.worker.send(actions, None if state.version == self._version else self._parameters)
        state.asked_at, state.version = time.monotonic(), self._version

    def _gather(self, everyone: bool) -> dict[int, Tick]:
        ticks: dict[int, Tick] = {}
        while any(state.asked_at is not None for state in self._states):
            enough = bool(ticks) and not everyone
            try:
                state, start, message = self._inbox.get(not enough, _POLL_SECONDS)
            except queue.Empty:
                self._watch()
                if enough:
                    break
                continue
            if start == state.starts and state.worker is not None:
                try:
                    tick = state.worker.read(message)
                except WorkerLostError as error:
                    self._restart(state, error)
                    continue
                if tick is not None:
                    ticks[state.index], state.asked_at = tick, None
                    state.has_played |= tick.ticks > 0
        return ticks

    def _watch(self) -> None:
        now = time.monotonic()
        away, self._checked_at = now - self._checked_at, now
        for state in self._states:
            if state.worker is not None and state.asked_at is not None:
                # While this process did not watch, as when a laptop sleeps, nobody was late.
                if away > 10 * _POLL_SECONDS:
                    state.asked_at = min(now, state.asked_at + away)
                try:
                    state.worker.check(now - state.asked_at)
                except WorkerLostError as error:
                    self._restart(state, error)

    def _restart(self, state: _WorkerState, error: WorkerLostError) -> None:
        assert state.worker is not None
        state.worker.close(at_once=True)
        state.worker = None
        if isinstance(error, WorkerLeftError):
            log.info("%s", error)
        else:
            self._count_restart(state, error)
        self._lost.append(state)
        self._launch(state)

    def _count_restart(self, state: _WorkerState, error: WorkerLostError) -> None:
        limits, now = self._limits, time.monotonic()
        if not state.has_played:  # It never worked, so another try would only hide the cause.
            raise error
        recent = sum(now - then < limits.restarts_rate_limit_period_s for then in state.restarted)
        for used, key in (
            (len(state.restarted), "max_lifetime_restarts"),
            (recent, "restarts_rate_limit_n"),
        ):
            if 0 <= getattr(limits, key) <= used:
                raise PipelineError(f"{error}\nIt has used up its restarts ({key}: {used}).")
        log.warning("%s\nStarting it again.", error)
        state.restarted.append(now)

    def _join(self, ticks: dict[int, Tick]) -> Tick:
        count, joined = len(self._states), Tick({}, 0, checked=True)
        lost: dict[str, list[Array]] = defaultdict(list)
        while self._lost:
            state = self._lost.pop()
            for name, used in state.slots.items():
                lost[name].append(np.arange(used) * count + state.index)
        steps: dict[str, list[Step]] = defaultdict(list)
        behind = []
        for index, tick in sorted(ticks.items()):
            state = self._states[index]
            state.asking = {}
            self._learn_specs(state)
            for name, slots in tick.lost.items():
                lost[name].append(slots * count + index)
            for name, step in tick.steps.items():
                if len(step) > step.ended:
                    state.asking[name] = len(step) - step.ended
                state.slots[name] = max(state.slots.get(name, 0), required_length(step.slot))
                steps[name].append(_interleaved(step, ("slot", "group", "arena"), index, count))
                if state.version != self._version:
                    behind.append(steps[name][-1].arena)
            joined.ticks += tick.ticks
            joined.rounded = tick.rounded
            joined.checked &= tick.checked
            joined.statistics += [
                _interleaved(s, ("arena",), index, count) for s in tick.statistics
            ]
        joined.steps = {name: Step.join(parts) for name, parts in steps.items()}
        joined.lost = {name: np.concatenate(parts) for name, parts in lost.items()}
        joined.behind = np.concatenate(behind) if behind else None
        return joined

    def _learn_specs(self, state: _WorkerState) -> None:
        assert state.worker is not None
        for name, spec in state.worker.specs.items():
            known = self.specs.setdefault(name, spec)
            if spec is not known and spec != known:
                how = f"({known.difference(spec) or spec})"
                problem = f"it differs from the other workers' {how}. Run the same game in all"
                if len(self._states) == 1:
                    problem = (
                        f"it has changed since it last started {how}. To keep the skill, start a "
                        "new run from this one with --initialize-from or init_from"
                    )
                raise PipelineError(f"{state.worker.name}, behaviour '{name}': {problem}.")


def _interleaved(record: Any, names: Sequence[str], index: int, count: int) -> Any:
    if count == 1:
        return record
    numbers = {name: getattr(record, name) for name in names}
    return replace(record, **{n: v * count + index for n, v in numbers.items() if v is not None})
