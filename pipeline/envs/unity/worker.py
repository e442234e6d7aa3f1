"""One Unity process, or the Editor, as a worker of the pool."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from google.protobuf.message import DecodeError

from pipeline.data.specs import BehaviorSpec
from pipeline.data.step import Actions, Step
from pipeline.envs.parameters import Parameters
from pipeline.envs.pool import Pool, WorkerLeftError, WorkerLostError
from pipeline.envs.protocol import EnvContext, Environment, Tick
from pipeline.envs.unity import side_channels
from pipeline.envs.unity.agents import AgentList, AgentRegistry, split_key
from pipeline.envs.unity.builds import Build, find_build
from pipeline.envs.unity.messages import UnityMessage
from pipeline.envs.unity.server import RequestQueue, Server
from pipeline.envs.unity.settings import UnitySettings
from pipeline.errors import CancelledError, PipelineError
from pipeline.settings.names import locate_maker
from pipeline.system import processes

log = logging.getLogger(__name__)

PROTOCOL, EDITOR_PORT = "1.5.0", 5004
_ANY_FREE_PORT = 0
_OK, _RESET = 200, 1
_REFUSING_PACKAGES = ("1.0.6", "1.0.7", "1.0.8")
_CAPABILITIES = dict.fromkeys(
    (
        "base",
        "concatenated_png_observations",
        "compressed_channel_mapping",
        "hybrid_actions",
        "variable_length_observation",
        "multi_agent_groups",
    ),
    True,
)


def make(settings: UnitySettings, context: EnvContext) -> Environment:
    if settings.path is not None:
        find_build(settings.path)
    requests = RequestQueue()

    def start(
        index: int, restarts: int, parameters: Parameters, deliver: Callable[[Any], None]
    ) -> UnityWorker:
        if settings.base_port:
            port = settings.base_port + index
        else:
            port = _ANY_FREE_PORT if settings.path else EDITOR_PORT
        server = Server(settings.host, port, requests, deliver)
        return UnityWorker(settings, context, index, restarts, parameters, server)

    return Pool(start, settings.num_envs, settings.restarts, requests, lockstep=False)


class UnityWorker:
    def __init__(
        self,
        settings: UnitySettings,
        context: EnvContext,
        index: int,
        restarts: int,
        parameters: Parameters,
        server: Server,
    ) -> None:
        self.name = f"Unity worker {index}" if settings.path else "The Unity Editor (worker 0)"
        self.specs: dict[str, BehaviorSpec] = {}
        self._settings, self._index, self._restarts = settings, index, restarts
        self._seed = (context.seed + index + restarts * settings.num_envs) % 2**31
        self._first_parameters = parameters
        self._channels: list[side_channels.SideChannel] = [
            locate_maker(target, "a side channel", "receive", "outgoing")(index)
            for target in settings.side_channels
        ]
        self._calls = self._parameters_sent = 0
        self._versions = ("", "")
        self._brains: dict[str, Any] = {}
        self._lists: dict[str, AgentList] = {}
        self._asking: list[tuple[str, AgentList]] = []
        self._registry = AgentRegistry()

        self._server, self._build = server, None
        if settings.path is None:
            log.info("Listening on port %d. Press Play in the Unity Editor.", self._server.port)
            return
        try:
            self._build = Build(settings, index, self._server.port, context.log_dir)
        except BaseException:
            self._server.close()
            raise

    def send(self, actions: Mapping[str, Actions] | None, parameters: Parameters | None) -> None:
        message = UnityMessage()
        message.header.status = _OK
        rl_input = message.unity_input.rl_input
        rl_input.SetInParent()
        side = side_channels.engine_frames(self._settings.engine) if self._calls == 2 else b""
        if parameters is not None:
            # Sending a sampler restarts its sequence, so it must not get the same seed again.
            seed = self._seed + 7919 * self._parameters_sent
            side += side_channels.parameter_frames(parameters, seed, self._index)
            self._parameters_sent += 1
        for channel in self._channels:
            side += b"".join(side_channels.frame(channel.channel_id, p) for p in channel.outgoing())
        rl_input.side_channel = side
        if actions is None:
            rl_input.command, self._registry = _RESET, AgentRegistry()
        else:
            taken: dict[str, int] = defaultdict(int)
            for name, agents in self._asking:
                own = actions[name][taken[name] : taken[name] + agents.asking]
                rl_input.agent_actions[agents.key] = agents.encoder.encode(own)
                taken[name] += agents.asking
        self._server.reply(message.SerializeToString())

    def read(self, message: bytes) -> Tick | None:
        if len(message) > self._settings.max_message_mb * 2**20:
            raise PipelineError(
                f"{self.name} sent a message of {len(message) / 2**20:.1f} MB. Use fewer agents or "
                f"smaller sensors, or raise env.max_message_mb ({self._settings.max_message_mb:g})."
            )
        try:
            parsed = UnityMessage.FromString(message)
        except DecodeError:
            raise PipelineError(
                f"{self.name} sent a malformed message. Check that it is an ML-Agents game."
            ) from None
        self._calls += 1
        if parsed.header.status != _OK:
            if self._build is None:
                raise WorkerLeftError(
                    "Play was stopped in the Unity Editor. The run goes on if you press Play "
                    f"within {self._settings.restarts.timeout_wait:g} s (timeout_wait). Ctrl-C "
                    "ends it now, and saves the model."
                )
            raise WorkerLostError(f"{self.name} quit.{self._build.log_tail()}")
        introduction = parsed.unity_output.rl_initialization_output
        for brain in introduction.brain_parameters:
            self._brains[brain.brain_name] = brain
        if self._calls == 1:
            self._handshake(introduction)
        elif self._calls == 2:
            self.send(None, self._first_parameters)
        else:
            return self._tick(parsed.unity_output.rl_output)
        return None

    def check(self, silent_seconds: float) -> None:
        build, timeout = self._build, self._settings.restarts.timeout_wait
        if build is not None and (code := build.process.poll()) is not None:
            raise WorkerLostError(f"{self.name} exited with code {code}.{build.log_tail()}")
        if build is None and self._server.disconnected:
            raise PipelineError(f"{self.name} closed its connection. See Editor.log for a crash.")
        if silent_seconds <= timeout:
            return
        if build is None and self._restarts and not self._calls:
            raise CancelledError("Play was not pressed again, so the run ends.")
        problem = "gave no answer" if self._calls else "did not connect"
        advice = (
            "Check that the scene has an agent whose Behavior Type is Default and that asks for "
            "decisions, and that a build without a display gets no_graphics."
        )
        silence = f"{self.name} {problem} within {timeout:g} s (timeout_wait). {advice}"
        if build is None:
            raise PipelineError(silence)
        raise WorkerLostError(silence + build.log_tail())

    def close(self, at_once: bool) -> None:
        timeout = min(self._settings.restarts.timeout_wait, 10 if self._build else 1)
        patience = 0 if at_once or not self._calls else timeout
        self._server.request_quit(patience)
        if self._build is not None:
            processes.stop(self._build.process, patience)
        self._server.close()

    def _handshake(self, hello: Any) -> None:
        self._versions = (hello.communication_version, hello.package_version)
        if hello.communication_version.split(".")[0] != PROTOCOL.split(".", maxsplit=1)[0]:
            raise PipelineError(
                f"{self.name} speaks protocol version '{hello.communication_version:.40}', and "
                f"this trainer speaks {PROTOCOL}. Use com.unity.ml-agents 2.0 or later."
            )
        if hello.package_version in _REFUSING_PACKAGES:
            raise PipelineError(
                f"{self.name} has package {hello.package_version}, which refuses a trainer whose "
                "models it cannot load. Use com.unity.ml-agents 2.0 or later."
            )
        if hello.package_version.startswith("1.") and not (self._index or self._restarts):
            log.warning(
                "Package %s can train, but it takes 2.0 or later to load the model.",
                hello.package_version,
            )
        protocol, package = self._versions
        log.info("%s connected: package %s, protocol %s.", self.name, package, protocol)
        welcome = {
            "seed": self._seed,
            "communication_version": PROTOCOL,
            "package_version": "1.1.0",  # The ML-Agents trainer that this one stands in for.
            "capabilities": _CAPABILITIES,
            "num_areas": self._settings.num_areas,
        }
        message = UnityMessage(
            header={"status": _OK}, unity_input={"rl_initialization_input": welcome}
        )
        self._server.reply(message.SerializeToString())

    def _tick(self, output: Any) -> Tick:
        steps: dict[str, list[Step]] = defaultdict(list)
        self._asking = []
        for key, data in sorted(output.agent_infos.items()):
            if not data:
                continue
            name, team = split_key(key)
            who = f"{self.name}, behaviour '{name}'"
            try:
                agents = self._lists.get(key) or self._add_agent_list(key, name, data)
                step = agents.step(data, team, self._registry)
            except PipelineError as error:
                raise PipelineError(f"{who}: {error}") from None
            except (DecodeError, IndexError, ValueError):
                raise PipelineError(f"{who}: its agents' records are malformed.") from None
            if step is not None:
                steps[name].append(step)
            if agents.asking:
                self._asking.append((name, agents))
        self._registry.free_empty_groups()
        tick = Tick({name: Step.join(parts) for name, parts in steps.items()}, 1, checked=True)
        for name, step in tick.steps.items():  # Here, so that the message can name the worker.
            step.check(self.specs[name], f"{self.name}, behaviour '{name}'")
        if output.side_channel:
            try:
                self._read_side_channels(output.side_channel, tick)
            except PipelineError as error:
                raise PipelineError(f"{self.name}: {error}") from None
        return tick

    def _add_agent_list(self, key: str, name: str, data: bytes) -> AgentList:
        if key not in self._brains:
            raise PipelineError("its agents reported before its parameters came.")
        order, for_critics = self._settings.float_image_order, self._settings.critic_sensors
        agents = AgentList(self._brains[key], data, self._versions, order, for_critics)
        if difference := self.specs.setdefault(name, agents.spec).difference(agents.spec):
            raise PipelineError(f"its teams differ ({difference}). Give each its own name.")
        self._lists[key] = agents
        return agents

    def _read_side_channels(self, data: bytes, tick: Tick) -> None:
        for channel_id, payload in side_channels.frames(data):
            if channel_id == side_channels.STATISTICS:
                tick.statistics.append(side_channels.read_statistic(payload))
            for channel in self._channels:
                if channel.channel_id == channel_id:
                    channel.receive(payload)
