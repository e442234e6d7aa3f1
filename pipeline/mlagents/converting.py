"""From a resolved ML-Agents file to the settings that Hydra would have made."""

import logging
import re
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError
from pipeline.mlagents.resolving import our_defaults, trainers_in
from pipeline.nested import Block, merged
from pipeline.settings import Count, Settings, conf_file
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)


class _Intervals(Settings):
    """Each behaviour has these in ML-Agents. Here one checkpoint holds them all."""

    max_steps: Count
    summary_freq: Count
    checkpoint_interval: Count
    keep_checkpoints: int
    even_checkpoints: bool
    threaded: bool

    @property
    def interval(self) -> int:
        even = self.even_checkpoints and self.keep_checkpoints > 0
        return max(self.max_steps // self.keep_checkpoints, 1) if even else self.checkpoint_interval


class Checkpointing(Settings):
    """ML-Agents' `checkpoint_settings`."""

    run_id: str
    results_dir: Path
    resume: bool
    force: bool
    inference: bool
    initialize_from: str | None
    load_model: bool
    train_model: bool


def convert(resolved: Block, where: Checkpointing, seed: int, changes: Block) -> RunSettings:
    trainers = trainers_in(resolved)
    intervals = [
        _Intervals.parse({name: block[name] for name in _Intervals.model_fields}, key)
        for key, block in trainers.items()
    ]
    for kind in {block["trainer_type"] for block in trainers.values() if block["time_horizon"]}:
        if "time_horizon" not in our_defaults(kind)["algo"]:
            log.info("time_horizon does not apply to %s, which has its own bootstrapping.", kind)

    base = {k: v for k, v in our_defaults("ppo").items() if k in RunSettings.model_fields}
    kept = [each.keep_checkpoints for each in intervals]
    default = resolved["default_settings"]
    values = base | {
        "seed": seed,
        "max_steps": max(each.max_steps for each in intervals),
        "summary_freq": min(each.summary_freq for each in intervals),
        "checkpoint_interval": min(each.interval for each in intervals),
        "keep_checkpoints": max(kept) if min(kept) > 0 else 0,
        "rollout": "overlap" if any(each.threaded for each in intervals) else "lockstep",
        "run_name": where.run_id,
        "output_dir": where.results_dir,
        "device": _device(resolved["torch_settings"]["device"]),
        "algo": default and _algo(default),
        "behaviors": {name: _algo(block) for name, block in resolved["behaviors"].items()},
        "env": _environment(base["env"], resolved),
        "curriculum": base["curriculum"] | _curriculum(resolved["environment_parameters"]),
    }
    try:
        return RunSettings.parse(merged(values, changes))
    except PipelineError as error:
        raise PipelineError("\n".join(map(_with_mlagents_key, str(error).splitlines()))) from None


def _device(name: Any) -> Any:
    if name == "mps":
        log.warning("Apple's mps device is not supported, so the run uses the CPU.")
    return "cpu" if name == "mps" else name or "auto"


def _algo(trainer: Block) -> Block:
    kind = trainer["trainer_type"]
    algo = (
        our_defaults(kind)["algo"]
        | conf_file("mlagents")["matching"].get(kind, {})
        | trainer["hyperparameters"]
    )
    algo |= {key: trainer[key] for key in ("max_steps", "summary_freq", "self_play")}
    sizes = algo["batch_size"], algo.get("buffer_size")
    if all(isinstance(size, int | float) for size in sizes) and sizes[0] > sizes[1] > 0:
        log.warning("batch_size (%d) is above buffer_size (%d), which is raised to it.", *sizes)
        algo["buffer_size"] = sizes[0]
    if "time_horizon" in algo:
        algo["time_horizon"] = trainer["time_horizon"]
    algo["init_from"] = trainer["init_path"]
    algo["network"] = _network(trainer["network_settings"])
    algo["reward_signals"] = {}
    for name, signal in trainer["reward_signals"].items():
        own = {key: v for key, v in signal.items() if key != "network_settings" and v is not None}
        if name != "extrinsic":
            own["network"] = _network(signal["network_settings"])
            del own["network"]["memory"], own["network"]["deterministic"]
        algo["reward_signals"][name] = own
    if (cloning := trainer["behavioral_cloning"]) is not None:
        algo["behavioral_cloning"] = {key: v for key, v in cloning.items() if v is not None}
    return dict(algo)


def _network(network: Block) -> Block:
    layers = 1 if network["num_layers"] == 0 else network["num_layers"]  # It always builds one.
    return network | {"num_layers": layers, "encoders": {}}


def _environment(base: Block, resolved: Block) -> Block:
    given = {key: value for key, value in resolved["env_settings"].items() if key != "seed"}
    restarts = {key: given.pop(key) for key in base["restarts"]}
    given["path"], given["args"] = given.pop("env_path"), given.pop("env_args") or []
    if given["path"] is None and given["args"]:
        log.warning("env_args has no effect in the Editor, as in ML-Agents.")
        given["args"] = []
    if isinstance(given["args"], list):
        given["args"] = [str(word) if isinstance(word, bool) else word for word in given["args"]]
    if given["path"] is None and given["base_port"] == 5005:  # ML-Agents' default, for builds.
        given["base_port"] = None
    return base | given | {"restarts": restarts, "engine": resolved["engine_settings"]}


def _curriculum(parameters: Block) -> Block:
    fixed, schedules = {}, {}
    for name, value in parameters.items():
        if isinstance(value, dict) and "curriculum" in value:
            schedules[name] = [
                {
                    "name": lesson["name"],
                    "parameters": {name: lesson["value"]},
                    "completion_criteria": lesson["completion_criteria"],
                }
                for lesson in value["curriculum"]
            ]
        else:
            fixed[name] = value
    return {"parameters": fixed, "lessons": schedules}


def _with_mlagents_key(line: str) -> str:
    """Name an error's key as it stands in the user's file."""
    key, _, problem = line.partition(": ")
    numbers = "|".join(
        {k for keys in conf_file("mlagents")["hyperparameters"].values() for k in keys}
    )
    for ours, theirs in (
        (r"^algo\b", "default_settings"),
        (rf"^(default_settings|behaviors\.[^.]+)\.({numbers})$", r"\1.hyperparameters.\2"),
        (r"\.network\.", ".network_settings."),
        (
            r"^curriculum\.lessons\.(.+?)\.(\d+)\.parameters\.\1",
            r"environment_parameters.\1.curriculum.\2.value",
        ),
        (r"^curriculum\.lessons\.(.+?)\.(\d+)", r"environment_parameters.\1.curriculum.\2"),
        (r"^curriculum\.parameters", "environment_parameters"),
        (r"^env\.engine", "engine_settings"),
        (r"^env\.(path|args)", r"env_settings.env_\1"),
        (r"^env(\.restarts)?\.", "env_settings."),
        (r"^seed$", "env_settings.seed"),
        (r"^device$", "torch_settings.device"),
    ):
        key = re.sub(ours, theirs, key)
    return f"{key}: {problem}"
