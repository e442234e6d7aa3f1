"""The formats from before ML-Agents 0.19, converted to the present one."""

import logging
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError
from pipeline.settings.defaults import conf_file
from pipeline.settings.documents import block_at
from pipeline.settings.nested import Block

log = logging.getLogger(__name__)
_MODERN = {"behaviors", "default_settings", "environment_parameters", "debug"}
_OLDER_BLOCKS = ("curriculum", "parameter_randomization")


def modernised(path: Path, document: Block) -> Block:
    """The document in the present format. Its own format is recognised by its keys."""
    blocks = [value for value in document.values() if isinstance(value, dict)]
    if document.keys() & {*_MODERN, *_OLDER_BLOCKS, *conf_file("mlagents")["run"]}:
        curriculum, samplers = (block_at(key, document.pop(key, None)) for key in _OLDER_BLOCKS)
        if curriculum or samplers:
            own = block_at("environment_parameters", document.get("environment_parameters"))
            older = _curricula(path, curriculum) | _samplers(path, samplers)
            document["environment_parameters"] = older | own
        return document
    if "thresholds" in document:
        return {"environment_parameters": _curricula(path, {path.stem: document})}
    if any("thresholds" in block for block in blocks):
        return {"environment_parameters": _curricula(path, document)}
    if any("sampler-type" in block for block in blocks):
        return {"environment_parameters": _samplers(path, document)}
    if "default" in document or any(block.keys() & {"trainer", "batch_size"} for block in blocks):
        return _per_brain(path, document)
    return document


def _per_brain(path: Path, document: Block) -> Block:
    default, mapped = block_at("default", document.get("default")), set[str]()
    brains = {
        name: _brain(name, default | block_at(name, block), mapped)
        for name, block in document.items()
    }
    log.info(
        "%s is an older per-brain file. Mapped: %s. If it is from before ML-Agents 0.14, multiply "
        "max_steps and summary_freq by the number of agents.",
        *(path, "; ".join(sorted(mapped))),
    )
    return {"default_settings": brains.pop("default", None), "behaviors": brains}


def _brain(name: str, flat: Block, mapped: set[str]) -> Block:
    known = conf_file("mlagents")

    def take(old: str, new: str, default: Any = None) -> Any:
        if old in flat:
            mapped.add(f"{old} to {new}")
        return flat.pop(old, default)

    kind = take("trainer", "trainer_type", "ppo")
    if kind in ("offline_bc", "online_bc"):
        raise PipelineError(
            f"{name}.trainer: {kind} is not supported here. docs/imitation.md shows how to "
            "clone with algo=bc."
        )
    if "train_interval" in flat or "num_update" in flat:
        # The old rate also depended on the number of agents, which the file does not give.
        interval = take("train_interval", "steps_per_update (multiply it by the agents)", 1)
        updates = take("num_update", "steps_per_update", 1)
        for key, value in (("train_interval", interval), ("num_update", updates)):
            if not isinstance(value, int | float) or value <= 0:
                raise PipelineError(f"{name}.{key}: should be a number above 0, not {value!r:.80}.")
        flat.setdefault("steps_per_update", interval / updates)
    known_keys = {key for keys in known["hyperparameters"].values() for key in keys} & flat.keys()
    given = {key: flat.pop(key) for key in sorted(known_keys)}
    of_this_trainer = known["hyperparameters"].get(str(kind), given)
    own = {key: value for key, value in given.items() if key in of_this_trainer}
    network = {key: flat.pop(key) for key in known["network_settings"] if key in flat}
    memory = {key: flat.pop(key) for key in known["memory"] if key in flat}
    network["memory"] = memory if take("use_recurrent", "memory", False) else None
    mapped.add("flat keys to hyperparameters and network_settings")

    signals = block_at(f"{name}.reward_signals", flat.pop("reward_signals", {"extrinsic": {}}))
    gamma = {"gamma": take("gamma", "reward_signals.extrinsic")} if "gamma" in flat else {}
    if gamma:
        signals["extrinsic"] = block_at(f"{name}.extrinsic", signals.get("extrinsic")) | gamma
    curiosity = {
        "strength": flat.pop("curiosity_strength", 0.01),
        "encoding_size": flat.pop("curiosity_enc_size", None),
    }
    if take("use_curiosity", "reward_signals.curiosity", False):
        signals["curiosity"] = curiosity | gamma
    if "pretraining" in flat:
        flat["behavioral_cloning"] = take("pretraining", "behavioral_cloning")
    if self_play := block_at(f"{name}.self_play", flat.get("self_play")):
        old, new = "play_against_current_self_ratio", "play_against_latest_model_ratio"
        if old in self_play:
            self_play[new] = self_play.pop(old)
            mapped.add(f"{old} to {new}")
        flat["self_play"] = self_play
    # The old merge over `default` was shallow. These undo what the present one would inherit.
    signals = dict.fromkeys(known["reward_signals"], False) | signals
    return flat | {
        "trainer_type": kind,
        "hyperparameters": own,
        "network_settings": network,
        "reward_signals": signals,
    }


def _curricula(path: Path, by_behavior: Block) -> Block:
    parameters = {}
    for behavior, given in by_behavior.items():
        block = {"min_lesson_length": 1, "signal_smoothing": False} | block_at(behavior, given)
        thresholds: Any = block.pop("thresholds", None)
        by_parameter = block_at(f"{behavior}.parameters", block.pop("parameters", None))
        for name, values in by_parameter.items():
            lists = isinstance(values, list) and isinstance(thresholds, list)
            if not lists or len(values) != len(thresholds) + 1:
                raise PipelineError(
                    f"{path}: {behavior}.parameters.{name} should be a list with one more value "
                    "than the list of thresholds."
                )
            lessons = [{"name": f"Lesson{i}", "value": value} for i, value in enumerate(values)]
            for lesson, threshold in zip(lessons, thresholds, strict=False):
                lesson["completion_criteria"] = block | {
                    "behavior": behavior,
                    "threshold": threshold,
                }
            parameters[name] = {"curriculum": lessons}
    if by_behavior:
        log.info(
            "%s has an older curriculum, for %s. Mapped to lessons: %s.",
            *(path, ", ".join(by_behavior), ", ".join(parameters)),
        )
    return parameters


def _samplers(path: Path, by_name: Block) -> Block:
    parameters = {}
    for name, given in by_name.items():
        if name != "resampling-interval":
            block = block_at(name, given)
            kind = str(block.pop("sampler-type", None)).replace("multirange_", "multirange")
            parameters[name] = {"sampler_type": kind, "sampler_parameters": block}
    if by_name:
        log.info(
            "%s has older samplers. Mapped to environment_parameters: %s. resampling-interval is "
            "dropped, since Unity draws at every read.",
            *(path, ", ".join(parameters)),
        )
    return parameters
