"""Reading what ML-Agents' own trainer wrote, as a checkpoint that can be played or started from."""

import logging
import pickle
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import onnx
import torch

from pipeline.data.specs import ActionSpec, BehaviorSpec, Sensor
from pipeline.errors import PipelineError
from pipeline.mlagents import pt_layers as layers
from pipeline.nets.policy import Policy
from pipeline.nets.settings import NetworkSettings
from pipeline.runs.checkpoints import Checkpoint
from pipeline.runs.journal import JOURNAL
from pipeline.runs.transfer import Weights, load_weights
from pipeline.system.files import DamagedFileError, read_json

log = logging.getLogger(__name__)
STATUS = Path("run_logs", "training_status.json")
_KINDS: dict[int, Any] = {1: "vector", 2: "entities", 3: "image"}


def is_from_mlagents(source: str | Path) -> bool:
    ours = (Path(source).expanduser() / JOURNAL).exists()
    return not ours and bool(checkpoint_files(source))


def checkpoint_files(source: str | Path) -> dict[str, Path]:
    """By behaviour, the latest `.pt` file of a results folder, or the one file that is named."""
    path = Path(source).expanduser()
    if path.suffix == ".pt" and not path.is_dir():
        numbered = re.fullmatch(r"(.+)-\d+", path.stem)
        return {numbered[1] if numbered else path.absolute().parent.name: path}
    # A later file replaces an earlier one, and checkpoint.pt is a copy of the last.
    files = sorted(path.glob("*/*.pt"), key=lambda p: (p.stem == "checkpoint", len(p.stem), p.stem))
    return {file.parent.name: file for file in files}


def read_status(results: Path) -> dict[str, dict[str, Any]]:
    """The blocks of a folder's `training_status.json`. The run can go on without them."""
    try:
        status = read_json(results / STATUS, absent={})
    except DamagedFileError as error:
        log.warning("%s Its lessons are not read.", error)
        return {}
    entries = status.items() if isinstance(status, dict) else []
    return {name: entry for name, entry in entries if isinstance(entry, dict)}


def lessons_of(source: str | Path) -> dict[str, int]:
    """By parameter, the number of the lesson that it had reached."""
    numbers = {name: entry.get("lesson_num") for name, entry in _status_of(source).items()}
    return {name: number for name, number in numbers.items() if isinstance(number, int)}


def history_of(source: str | Path) -> list[Checkpoint]:
    """All of a run's numbered checkpoints, if it has one behaviour."""
    files = sorted(Path(source).expanduser().glob("*/*-*.pt"))
    return list(map(read, files)) if len({file.parent for file in files}) == 1 else []


def _status_of(source: str | Path) -> dict[str, Any]:
    """Its `training_status.json`, which ML-Agents writes only when it ends in good order."""
    files = list(checkpoint_files(source).values())
    status = read_status(files[0].absolute().parent.parent) if files else {}
    ends = {str(entry.get("final_checkpoint", {}).get("steps")) for entry in status.values()}
    numbered = re.search(r"-(\d+)\.pt$", str(source))
    return {} if numbered and numbered[1] not in ends else status  # It tells only of the end.


def check_images(spec: BehaviorSpec, order: str) -> None:
    """Refuse to show a policy of ML-Agents its images in another order than it learnt them in."""
    for sensor in spec.sensors:
        if (
            order == "auto"
            and sensor.kind == "image"
            and sensor.channels_last
            and sensor.dtype == "float32"
            and sensor.shape[0] > 1
        ):
            raise PipelineError(
                f"ML-Agents 1.1.0 reads the uncompressed image '{sensor.name}' with its channels "
                "scrambled, and its policy has learnt it that way. To keep that skill, put "
                "float_image_order: chw under env_settings, or give env.float_image_order=chw. "
                "With hwc, the image is read rightly and must be learnt again."
            )


def read(
    source: str | Path, behavior: str | None = None, spec: BehaviorSpec | None = None
) -> Checkpoint:
    """Only `behavior`, if the run has it. Its `spec` stands in where no ONNX file gives one.

    Besides the policies, it has each learner's steps, and the critics and Adam state that fit ours.
    """
    files, status = checkpoint_files(source), _status_of(source)
    checkpoint: Checkpoint = {"steps": 0, "policies": {}, "specs": {}, "trainer": {"behaviors": {}}}
    for name in [behavior] if behavior in files else files:
        saved = _load(files[name])
        try:
            policy, learner = _convert(saved, _sensors(files[name], name, spec))
        except (KeyError, IndexError, ValueError, RuntimeError, StopIteration) as error:
            raise PipelineError(
                f"{files[name]} does not have the layers of ML-Agents 1.1.0 ({error!r}). To carry "
                "it over, clone its ONNX file with algo=bc algo.teacher=FILE."
            ) from None
        checkpoint["policies"][name] = policy.to_checkpoint()
        checkpoint["specs"][name] = asdict(policy.spec)
        learner["inexact"] = _inexact(policy, spec)
        recorded = status.get(name, {})
        checkpoint["trainer"]["behaviors"][name] = {"learner": learner, "elo": recorded.get("elo")}
        checkpoint["training_score"] = recorded.get("final_checkpoint", {}).get("reward")
        checkpoint["steps"] += learner["steps"]
    return checkpoint


def check(source: str | Path) -> None:
    """Refuse a file that cannot be read now, and not once the game has started."""
    for path in checkpoint_files(source).values():
        _load(path)


def _load(path: Path) -> dict[str, Any]:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise PipelineError(f"There is no {path}. Check the path.") from None
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, IndexError):
        saved = None
    if not isinstance(saved, dict) or not isinstance(saved.get("Policy"), dict):
        raise PipelineError(
            f"{path} is damaged, or is not a checkpoint of ML-Agents. Only plain tensors are read "
            "from it. Name another of the run's .pt files, or move this one away."
        )
    return saved


def _sensors(path: Path, name: str, spec: BehaviorSpec | None) -> tuple[Sensor, ...]:
    """A `.pt` file does not give its sensors' shapes, but the run's models do."""
    folder = path.absolute().parent
    newest = sorted(folder.glob("*.onnx"), key=lambda p: (len(p.stem), p.stem))[-1:]
    for model in (path.with_suffix(".onnx"), *newest, folder.parent / f"{name}.onnx"):
        if model.is_file():
            try:
                return _inputs_of(onnx.load(model, load_external_data=False).graph)
            except Exception as error:  # Protobuf's errors share no other base class.
                log.warning("%s cannot be read (%s), so it is passed over.", model, error)
    if spec is None:
        raise PipelineError(
            f"{path} does not give its sensors' shapes, and there is no ONNX file beside it. Put "
            "the run's model there, or train from it with init_from, which asks the game."
        )
    return spec.for_policy.sensors


def _inputs_of(graph: onnx.GraphProto) -> tuple[Sensor, ...]:
    """The goals are the inputs that lead to the hypernetwork's first layer."""
    goals: set[str] = set()
    for node in reversed(graph.node):
        if goals.intersection(node.output) or any(".hypernet.0." in name for name in node.input):
            goals.update(node.input)
    shapes = {each.name: each.type.tensor_type.shape.dim[1:] for each in graph.input}
    return tuple(
        Sensor(
            name, tuple(size.dim_value for size in shape), _KINDS[len(shape)], goal=name in goals
        )
        for name, shape in shapes.items()
        if name.startswith("obs_")
    )


def _convert(saved: dict[str, Any], sensors: tuple[Sensor, ...]) -> tuple[Policy, dict[str, Any]]:
    theirs: Weights = saved["Policy"]
    weights = layers.policy(theirs, sensors)
    if "body.hyper.bias" not in weights:
        sensors = tuple(replace(sensor, goal=False) for sensor in sensors)
    branches = tuple(theirs["discrete_act_size_vector"].int().flatten().tolist())
    spec = BehaviorSpec(sensors, ActionSpec(int(theirs["continuous_act_size_vector"]), branches))
    with torch.random.fork_rng(devices=[]):
        sac = "Optimizer:q_network" in saved
        policy = Policy(spec, _network(weights, sensors), "tanh" if sac else "clip")
    if unfit := [k for k, fits in load_weights(policy, weights, spec, spec).items() if not fits]:
        raise ValueError(f"{unfit[0]} does not fit the sensors {', '.join(map(str, sensors))}")

    steps = int(next(iter(saved["global_step"].values())))
    learner: dict[str, Any] = {"steps": steps}
    if sac:
        learner["critics"] = learner["targets"] = layers.q_critics(
            saved["Optimizer:q_network"], sensors
        )
    elif "Optimizer:value_optimizer" in saved:  # PPO. POCA's critic is unlike ours.
        learner["critic"] = layers.critic(saved["Optimizer:critic"], sensors)
        learner["moments"] = layers.adam(saved, sensors)
    return policy, learner


def _network(weights: Weights, sensors: tuple[Sensor, ...]) -> NetworkSettings:
    """The settings that these weights were made under."""
    biases = [
        weights[key] for key in weights if re.fullmatch(r"body.(mlp.layers.\d+|hyper).bias", key)
    ]
    kernels = [
        value.shape[0] for key, value in weights.items() if key.endswith("convolutions.0.weight")
    ]
    encoder = {35: "match3", 16: "simple", 32: "nature_cnn"}[kernels[0]] if kernels else "simple"
    if any(key.endswith(".slope") for key in weights):
        encoder = "resnet"
    elif not kernels and any(sensor.kind == "image" for sensor in sensors):
        encoder = "fully_connected"
    lstm = weights.get("memory.lstm.weight_hh_l0")
    return NetworkSettings.parse(
        {
            "hidden_units": len(biases[0]),
            "num_layers": len(biases),
            "normalize": any(key.startswith("inputs.") for key in weights),
            "vis_encode_type": encoder,
            "goal_conditioning_type": "hyper",
            "encoders": {},
            "memory": None if lstm is None else {"memory_size": 2 * lstm.shape[1]},
            "deterministic": False,
        }
    )


def _inexact(policy: Policy, game: BehaviorSpec | None) -> list[str]:
    """How the policy differs from the one that ML-Agents trained."""
    encoder, notes = policy.body.encoder, []
    if len(encoder.lists) > 1 and encoder.others:
        notes.append(
            "its entity lists now read the other sensors through one layer, the mean of theirs"
        )
    if encoder.goals and policy.settings.normalize:
        exact = "clipped at 5 deviations, unless they are 0 or 1"
        notes.append(f"its goals are no longer {exact if policy.body.mlp.layers else 'centred'}")
    if game:
        for sensor in game.for_policy.sensors:
            if sensor.name.endswith("-OneHot") and (sensor.dtype, sensor.shape[0]) == ("uint8", 1):
                notes.append(f"{sensor} has three times the value that ML-Agents trained it on")
    return notes
