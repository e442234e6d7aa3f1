"""Any environment in worker processes. As a module to run, this is also the worker's side.

Workers are plain subprocesses that talk over their standard streams. Unlike multiprocessing,
that works the same on every system, from a notebook, and inside another launcher's workers.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import IO, Any

import numpy as np

from pipeline.data.specs import BehaviorSpec
from pipeline.data.step import Actions
from pipeline.envs.building import build_environment
from pipeline.envs.parameters import Parameters
from pipeline.envs.pool import Inbox, Pool, WorkerLostError
from pipeline.envs.protocol import EnvContext, Environment, EnvSettings, Scorable, Tick
from pipeline.envs.wrappers import find
from pipeline.errors import PipelineError
from pipeline.system.processes import start_module, stop


def make_environment(settings: EnvSettings, context: EnvContext) -> Environment:
    """The environment, in this process or shared out among `num_workers` others."""
    settings = settings.revealed()
    if workers := min(settings.num_workers, settings.num_envs):
        return WorkerPool(settings, context, workers)
    return build_environment(settings, context)


class WorkerPool(Pool):
    def __init__(self, settings: EnvSettings, context: EnvContext, count: int) -> None:
        super().__init__(self._start_worker, count, settings.restarts, Inbox(), lockstep=True)
        self._settings, self._context = settings, context
        self._workers: dict[int, ProcessWorker] = {}

    def set_scoring(self, scoring: bool) -> None:
        self._context = replace(self._context, scoring=scoring)
        for worker in self._workers.values():
            worker.scoring = scoring

    def _start_worker(
        self, index: int, restarts: int, parameters: Parameters, deliver: Callable[[Any], None]
    ) -> "ProcessWorker":
        settings, context = self._settings, self._context
        copies = len(range(index, settings.num_envs, len(self._states)))
        seed = int(np.random.SeedSequence([context.seed, index, restarts]).generate_state(1)[0])
        share = settings.model_copy(update={"num_envs": copies})
        worker = ProcessWorker(index, share, replace(context, seed=seed), deliver)
        worker.send(None, parameters)
        self._workers[index] = worker
        return worker


class ProcessWorker:
    def __init__(
        self, index: int, settings: EnvSettings, context: EnvContext, deliver: Callable[[Any], None]
    ) -> None:
        self.name = f"Environment worker {index}"
        self.specs: dict[str, BehaviorSpec] = {}
        self.scoring = context.scoring
        self._timeout = settings.restarts.timeout_wait
        self._process = start_module(__name__, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._write((settings, context))
        threading.Thread(target=self._listen, args=(deliver,), daemon=True).start()

    def send(self, actions: Mapping[str, Actions] | None, parameters: Parameters | None) -> None:
        self._write((actions, parameters, self.scoring))

    def read(self, message: Any) -> Tick:
        if message is None:
            raise WorkerLostError(f"{self.name} exited with code {self._process.wait()}.")
        if isinstance(message, PipelineError):
            raise type(message)(f"{self.name}: {message}")
        if isinstance(message, str):
            raise WorkerLostError(f"{self.name} failed:\n{message}")
        tick: Tick = message[0]
        self.specs |= message[1]
        return tick

    def check(self, silent_seconds: float) -> None:
        if silent_seconds > self._timeout:
            raise WorkerLostError(
                f"{self.name} gave no answer for {self._timeout:g} s. If it is only slow, "
                "raise env.restarts.timeout_wait."
            )

    def close(self, at_once: bool) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        stop(self._process, patience=0 if at_once else 5)

    def _write(self, message: Any) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # The listener reports a worker that is gone.
            _send(self._process.stdin, message)

    def _listen(self, deliver: Callable[[Any], None]) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as answers, contextlib.suppress(EOFError, pickle.PickleError):
            while True:
                deliver(pickle.load(answers))
        deliver(None)


def _send(pipe: IO[bytes], message: Any) -> None:
    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def _serve(requests: IO[bytes], answers: IO[bytes]) -> None:
    settings, context = pickle.load(requests)
    with contextlib.closing(build_environment(settings, context)) as environment:
        told: set[str] = set()
        while requests.peek(1):  # type: ignore[attr-defined]
            actions, parameters, scoring = pickle.load(requests)
            if actions is None and (scorable := find(environment, Scorable)):
                scorable.set_scoring(scoring)
            if parameters is not None:
                environment.set_parameters(parameters)
            tick = environment.reset() if actions is None else environment.step(actions)
            new = {name: environment.specs[name] for name in environment.specs.keys() - told}
            told.update(new)
            _send(answers, (tick, new))


def _main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The trainer decides when to stop.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What the game prints is not an answer.
    with contextlib.suppress(BrokenPipeError):
        try:
            _serve(sys.stdin.buffer, answers)
        except PipelineError as error:
            _send(answers, error)
        except Exception:
            _send(answers, traceback.format_exc())


if __name__ == "__main__":
    _main()
