"""`rollout=ray`: collectors as Ray's actors, on any machine of a cluster.

Ray places them, carries their segments, and starts them again where there is room.
"""

import logging
import os
import signal
import sys
import time
from collections import deque
from pathlib import Path
from typing import Any

from pipeline.data.seeds import derived_seed
from pipeline.envs.protocol import EnvContext, Environment
from pipeline.envs.workers import make_environment
from pipeline.errors import PipelineError
from pipeline.nets.threads import choose_threads
from pipeline.system.console import show_log
from pipeline.tracing import traced
from pipeline.training.asynchronous import Asynchronous, Link
from pipeline.training.remote import RemoteCollector, Request, Segment
from pipeline.training.settings import TeamRule
from pipeline.training.trainer import Trainer

try:
    import ray
except ImportError:
    raise PipelineError('rollout=ray needs pip install ".[ray]".') from None

log = logging.getLogger(__name__)
_POLL_SECONDS, _SECONDS_BETWEEN_COUNTS, _SECONDS_BEFORE_A_WARNING = 0.1, 2.0, 60.0


class RayCollector:
    """After a restart it has no game. It then answers None, and is started again."""

    def __init__(self, folder: str, paths: list[str]) -> None:
        """Where this machine has the trainer's folders too, the same names work on it."""
        if os.path.isdir(folder):
            os.chdir(folder)
        sys.path += [path for path in paths if path not in sys.path]
        show_log(logging.WARNING)
        self._env: Environment | None = None
        self._collector: RemoteCollector | None = None

    def host(self) -> str:
        return str(ray.util.get_node_ip_address())

    def start(self, may_team: TeamRule, seed: int, logs: Path, fast_paths: bool) -> None:
        settings, traced.enabled = may_team.settings, fast_paths
        assert settings.env is not None
        choose_threads(max(int(settings.ray.cpus), 1))
        self.close()
        logs_here = logs if logs.parent.parent.is_dir() else None
        context = EnvContext(seed % 2**31, settings.curriculum.names, logs_here)
        self._env = make_environment(settings.env, context)
        self._collector = RemoteCollector(self._env, may_team, seed)

    def play(self, request: Request) -> Segment | None:
        return None if self._collector is None else self._collector.play(request)

    def close(self) -> None:
        if self._env is not None:
            self._env.close()


class Cluster(Asynchronous):
    """Segments are taken as they come, so a slow machine holds up no other."""

    least_steps = 64  # A call costs about a millisecond.

    def __init__(self, trainer: Trainer, env: Environment, logs: Path) -> None:
        super().__init__(trainer, env)
        self._logs, self._ours = logs, False
        self._actors: list[Any] = []
        self._calls: list[deque[tuple[str, Any]]] = []  # each actor's open ones, by method
        self._counted_at, self._turn = 0.0, 0

    def send(self, link: Link, request: Request) -> None:
        self._call(link.index, "play", request)

    def next_segment(self) -> tuple[Link, Segment]:
        if not self._actors and not ray.is_initialized():
            self._join_cluster()
        since = time.monotonic()
        while True:
            self._add_actors()
            count = len(self._calls)
            order = [(self._turn + each) % count for each in range(count)]  # So that none starves.
            heads = {self._calls[index][0][1]: index for index in order}
            if ready := ray.wait([*heads], timeout=_POLL_SECONDS)[0]:
                self._turn = (index := heads[ready[0]]) + 1
                if segment := self._answer(index):
                    return next(link for link in self.links if link.index == index), segment
            elif time.monotonic() - since > _SECONDS_BEFORE_A_WARNING:
                since = float("inf")
                log.warning(
                    "No collector has answered for a minute. The run waits. `ray status` shows "
                    "whether any node has %g CPUs free (ray.cpus).",
                    self.trainer.settings.ray.cpus,
                )

    def close(self) -> None:
        if self._actors and ray.is_initialized():
            playing = [self._actors[link.index].close.remote() for link in self.links]
            ray.wait(playing, num_returns=len(playing), timeout=10)
            for actor in self._actors:
                ray.kill(actor)
        self._actors = []
        if self._ours:
            ray.shutdown()

    def _join_cluster(self) -> None:
        address = self.trainer.settings.ray.address or os.environ.get("RAY_ADDRESS")
        local = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address or "local", logging_level="warning", **({} if address else local))
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise PipelineError(
                f"ray.address: cannot join the cluster at {address}: {error}\nThis machine must "
                "be one of its nodes, and have its token (docs/speed.md)."
            ) from None
        self._ours = True
        if signal.getsignal(signal.SIGTERM) is not on_sigterm:
            # Ray's own handler exits at once, which in mid-update would leave half a checkpoint.
            signal.signal(signal.SIGTERM, on_sigterm)

    def _add_actors(self) -> None:
        """Those that Ray has no room for wait until a node joins."""
        settings, now = self.trainer.settings, time.monotonic()
        if self._actors and now - self._counted_at < _SECONDS_BETWEEN_COUNTS:
            return
        assert settings.env is not None
        self._counted_at, spare = now, ray.cluster_resources().get("CPU", 0) - 1  # One learns.
        kind = ray.remote(
            num_cpus=settings.ray.cpus,
            max_restarts=settings.env.restarts.max_lifetime_restarts,
            max_task_retries=-1,
            scheduling_strategy="SPREAD",
        )
        while len(self._actors) < (settings.ray.collectors or max(spare // settings.ray.cpus, 1)):
            self._actors.append(
                kind(RayCollector).remote(os.getcwd(), [*map(os.path.abspath, sys.path)])
            )
            self._calls.append(deque())
            self._call(len(self._actors) - 1, "host")

    def _call(self, index: int, method: str, *arguments: Any) -> None:
        reference = getattr(self._actors[index], method).remote(*arguments)
        self._calls[index].append((method, reference))

    def _answer(self, index: int) -> Segment | None:
        """An actor is asked for its host, then to start, and from then on to play."""
        trainer, (method, reference) = self.trainer, self._calls[index].popleft()
        try:
            answer = ray.get(reference)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, PipelineError):
                raise type(error.cause)(f"Collector {index}: {error.cause}") from None
            raise PipelineError(f"Collector {index} failed:\n{error}") from None
        except ray.exceptions.ObjectLostError:  # Its node went down with the segment.
            method, answer = "play", None
        except ray.exceptions.RayActorError as error:
            raise PipelineError(
                f"Collector {index} cannot start, or has used up env.restarts."
                f"max_lifetime_restarts:\n{error}"
            ) from None
        if method == "host":
            log.info("Collector %d plays on %s.", index, answer)
            seed = derived_seed(trainer.settings.seed, "collector", index, trainer.steps)
            logs = self._logs / f"collector-{index}"
            self._call(index, "start", trainer.may_team, seed, logs, traced.enabled)
        elif method == "start":
            self.ask(self.connect(index))
        elif answer is None:
            log.warning("Collector %d was lost. Its unfinished episodes are not scored.", index)
            self._calls[index].clear()
            self._call(index, "host")
        return answer if method == "play" else None
