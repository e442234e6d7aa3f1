"""Several processes as one environment, which outlives their faults."""

import logging
import queue
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from pipeline.data.arrays import needed
from pipeline.data.specs import BehaviorSpec
from pipeline.data.step import Actions, Step
from pipeline.envs.parameters import Parameters
from pipeline.envs.protocol import Restarts, Tick
from pipeline.errors import PipelineError

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.1


class WorkerLostError(PipelineError):
    """A worker crashed or hung. Starting it again may help."""


class Worker(Protocol):
    """One life of one process. It is made with a function that takes its messages, from any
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
"""Makes a worker from its index, the number of its earlier lives, parameters and a mailbox."""
Inbox = queue.SimpleQueue[Any]
"""Where all the workers' messages wait."""


@dataclass
class _Place:
    """What the pool knows of one worker, over all its lives."""

    index: int
    worker: Worker | None = None
    lives: int = 0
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
        self._places = [_Place(index) for index in range(count)]
        self._inbox = inbox
        self._parameters: Parameters = {}
        self._version = 0
        self._checked_at = 0.0
        self._lost: list[_Place] = []
        self.specs: dict[str, BehaviorSpec] = {}

    def set_parameters(self, parameters: Parameters) -> None:
        self._parameters, self._version = parameters, self._version + 1

    def reset(self) -> Tick:
        self._gather(everyone=True)
        for place in self._places:
            if place.worker is None:
                self._launch(place)
            else:
                self._send(place, None)
        return self._join(self._gather(everyone=True))

    def step(self, actions: Mapping[str, Actions]) -> Tick:
        taken: dict[str, int] = defaultdict(int)
        for place in self._places:
            if place.asked_at is None:
                own = {}
                for name, count in place.asking.items():
                    own[name] = actions[name][taken[name] : taken[name] + count]
                    taken[name] += count
                self._send(place, own)
        return self._join(self._gather(self._lockstep))

    def close(self) -> None:
        for place in self._places:
            if place.worker is not None:
                place.worker.close(at_once=False)
                place.worker = None

    def _launch(self, place: _Place) -> None:
        life = place.lives = place.lives + 1
        place.worker = self._start(
            place.index, life - 1, self._parameters, lambda m: self._inbox.put((place, life, m))
        )
        place.asked_at, place.version = time.monotonic(), self._version

    def _send(self, place: _Place, actions: Mapping[str, Actions] | None) -> None:
        assert place.worker is not None
        place.worker.send(actions, None if place.version == self._version else self._parameters)
        place.asked_at, place.version = time.monotonic(), self._version

    def _gather(self, everyone: bool) -> dict[int, Tick]:
        ticks: dict[int, Tick] = {}
        while any(place.asked_at is not None for place in self._places):
            enough = bool(ticks) and not everyone
            try:
                place, life, message = self._inbox.get(not enough, _POLL_SECONDS)
            except queue.Empty:
                self._watch()
                if enough:
                    break
                continue
            if life == place.lives and place.worker is not None:
                try:
                    tick = place.worker.read(message)
                except WorkerLostError as error:
                    self._restart(place, error)
                    continue
                if tick is not None:
                    ticks[place.index], place.asked_at = tick, None
                    place.has_played |= tick.ticks > 0
        return ticks

    def _watch(self) -> None:
        now = time.monotonic()
        away, self._checked_at = now - self._checked_at, now
        for place in self._places:
            if place.worker is not None and place.asked_at is not None:
                # While this process did not watch, as when a laptop sleeps, nobody was late.
                if away > 10 * _POLL_SECONDS:
                    place.asked_at = min(now, place.asked_at + away)
                try:
                    place.worker.check(now - place.asked_at)
                except WorkerLostError as error:
                    self._restart(place, error)

    def _restart(self, place: _Place, error: WorkerLostError) -> None:
        assert place.worker is not None
        limits, now = self._limits, time.monotonic()
        place.worker.close(at_once=True)
        place.worker = None
        if not place.has_played:  # It never worked, so another try would only hide the cause.
            raise error
        recent = sum(now - then < limits.restarts_rate_limit_period_s for then in place.restarted)
        for used, key in (
            (len(place.restarted), "max_lifetime_restarts"),
            (recent, "restarts_rate_limit_n"),
        ):
            if 0 <= getattr(limits, key) <= used:
                raise PipelineError(f"{error}\nIt has used up its restarts ({key}: {used}).")
        log.warning("%s\nStarting it again.", error)
        place.restarted.append(now)
        self._lost.append(place)
        self._launch(place)

    def _join(self, ticks: dict[int, Tick]) -> Tick:
        count, joined = len(self._places), Tick({}, 0, checked=True)
        while self._lost:
            place = self._lost.pop()
            for name, used in place.slots.items():
                slots = np.arange(used) * count + place.index
                joined.lost[name] = np.append(joined.lost.get(name, slots[:0]), slots)
        steps: dict[str, list[Step]] = defaultdict(list)
        behind = []
        for index, tick in sorted(ticks.items()):
            place = self._places[index]
            place.asking = {}
            self._learn_specs(place)
            for name, step in tick.steps.items():
                if len(step) > step.ended:
                    place.asking[name] = len(step) - step.ended
                place.slots[name] = max(place.slots.get(name, 0), needed(step.slot))
                steps[name].append(_interleaved(step, ("slot", "group", "arena"), index, count))
                if place.version != self._version:
                    behind.append(steps[name][-1].arena)
            joined.ticks += tick.ticks
            joined.checked &= tick.checked
            joined.statistics += [
                _interleaved(s, ("arena",), index, count) for s in tick.statistics
            ]
        joined.steps = {name: Step.join(parts) for name, parts in steps.items()}
        joined.behind = np.concatenate(behind) if behind else None
        return joined

    def _learn_specs(self, place: _Place) -> None:
        assert place.worker is not None
        for name, spec in place.worker.specs.items():
            known = self.specs.setdefault(name, spec)
            if spec is not known and spec != known:
                raise PipelineError(
                    f"{place.worker.name}, behaviour '{name}': it differs from the other workers' "
                    f"({known.difference(spec) or spec}). Run the same game in all of them."
                )


def _interleaved(record: Any, names: Sequence[str], index: int, count: int) -> Any:
    if count == 1:
        return record
    numbers = {name: getattr(record, name) for name in names}
    return replace(record, **{n: v * count + index for n, v in numbers.items() if v is not None})
