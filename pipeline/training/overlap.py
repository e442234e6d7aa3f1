"""`rollout=overlap`: one collector on a thread of its own."""

import contextlib
import queue
import threading

from pipeline.data.seeds import derived_seed
from pipeline.envs.protocol import Environment
from pipeline.training.asynchronous import Asynchronous, Link
from pipeline.training.remote import RemoteCollector, Request, Segment
from pipeline.training.trainer import Trainer

_POLL_SECONDS = 0.1  # On Windows, Ctrl-C cannot end a wait.
_SECONDS_TO_STOP = 2.0


class Overlap(Asynchronous):
    """What each request holds does not depend on timing, so a seed repeats if the game does."""

    def __init__(self, trainer: Trainer, env: Environment) -> None:
        super().__init__(trainer, env)
        self._requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Segment | BaseException] = queue.SimpleQueue()
        self._collector: RemoteCollector | None = None
        # A daemon, so that a game that has hung cannot keep the process alive.
        self._thread = threading.Thread(target=self._serve, name="collector", daemon=True)

    def send(self, link: Link, request: Request) -> None:
        self._requests.put(request)

    def next_segment(self) -> tuple[Link, Segment]:
        if self._collector is None:
            trainer = self.trainer
            seed = derived_seed(trainer.settings.seed, "collector", trainer.steps)
            self._collector = RemoteCollector(self.env, trainer.may_team, seed)
            self.ask(self.connect(0))
            self._thread.start()
        while True:
            with contextlib.suppress(queue.Empty):
                if isinstance(answer := self._answers.get(timeout=_POLL_SECONDS), BaseException):
                    raise answer
                return self.links[0], answer

    def wait(self) -> None:
        while self._thread.is_alive() and self._answers.qsize() < len(self.links[0].offered):
            self._thread.join(0.002)

    def _start_afresh(self) -> None:
        self._changes, self._resets = self._changes + 1, self._resets + 1

    def close(self) -> None:
        if self._collector is not None and self._thread.is_alive():
            self._collector.stopping.set()
            self._requests.put(None)
            self._thread.join(_SECONDS_TO_STOP)

    def _serve(self) -> None:
        assert self._collector is not None
        try:
            while (request := self._requests.get()) is not None:
                self._answers.put(self._collector.play(request))
        except BaseException as error:
            self._answers.put(error)
