"""An ML-Agents file with every default filled in, as ML-Agents would fill them."""

import logging
from collections.abc import Mapping
from typing import Any

from pipeline.errors import PipelineError, choices
from pipeline.settings.defaults import CONF, conf_file
from pipeline.settings.documents import block_at
from pipeline.settings.nested import Block, merged

log = logging.getLogger(__name__)
_REPLAYING = ("auto", "sac", "masac", "offline")

#: In place of a default, for a key that ML-Agents lacks: unless it is given, ours applies.
OURS = "ours"


def resolve(document: Block) -> Block:
    """The result is valid as input, here and in ML-Agents' own layout."""
    known = conf_file("mlagents")
    blocks = ("default_settings", "behaviors", "environment_parameters", *known["run"])
    resolved = _filled("", document, dict.fromkeys(blocks) | {"debug": False})
    for name, defaults in known["run"].items():
        resolved[name] = _filled(name, resolved[name], defaults, lenient=name == "torch_settings")

    given_default = resolved["default_settings"]
    default = None if given_default is None else _trainer("default_settings", given_default)
    behaviors = {}
    for name, block in block_at("behaviors", resolved["behaviors"]).items():
        where = f"behaviors.{name}"
        block = block_at(where, block)
        if "?team=" in name:
            raise PipelineError(
                f"{where}: leave out ?team=. All teams share a behaviour's settings."
            )
        if default is not None:
            kind = block.get("trainer_type", default["trainer_type"])
            inherited = default["hyperparameters"]
            if kind != default["trainer_type"]:
                own = _defaults_for(where, str(kind))["hyperparameters"][kind]
                typed = given_default.get("hyperparameters") or {}
                inherited = {key: value for key, value in typed.items() if key in own}
            block = merged(default | {"hyperparameters": inherited}, block)
        behaviors[name] = _trainer(where, block)
    if default is None and not behaviors:
        default = _trainer("default_settings", {})
    parameters = block_at("environment_parameters", resolved["environment_parameters"])
    return resolved | {
        "default_settings": default,
        "behaviors": behaviors,
        "environment_parameters": {name: _lessons(name, v) for name, v in parameters.items()},
    }


def trainers_in(resolved: Block) -> dict[str, Block]:
    """The settings of each behaviour and any default ones, by their key in the file."""
    trainers = {f"behaviors.{name}": block for name, block in resolved["behaviors"].items()}
    default = resolved["default_settings"]
    return trainers | ({"default_settings": default} if default else {})


def _filled(where: str, given: Any, defaults: Mapping[str, Any], lenient: bool = False) -> Block:
    """In a `lenient` block ML-Agents silently ignores an unknown key. Here that is a warning."""
    block = block_at(where, given)
    for key in [key for key in block if key not in defaults]:
        problem = f"{where}.{key}".lstrip(".") + ": there is no such setting"
        if not lenient and key != "framework":
            raise PipelineError(f"{problem}. {choices(key, defaults)}")
        log.warning("%s, so it has no effect, as in ML-Agents. %s", problem, choices(key, defaults))
        del block[key]
    return {key: value for key, value in defaults.items() if value != OURS} | block


def _defaults_for(where: str, kind: str, replays_demos: bool = False) -> Block:
    """ML-Agents' defaults, or in the same layout ours for what it cannot do.

    That includes `sac` with recordings, whose clone ML-Agents' temperature would wipe out.
    """
    known = conf_file("mlagents")
    if kind in known["hyperparameters"] and not (kind == "sac" and replays_demos):
        return known
    kinds = {path.stem for path in CONF.glob("algo/*.yaml")} - {"bc"}
    if kind not in kinds:
        hint = choices(kind, kinds)
        raise PipelineError(f"{where}.trainer_type: '{kind}' is not supported. {hint}")
    from pipeline.settings.load import defaults_of  # Only now, since Hydra is slow to import.

    algo = defaults_of("algo", kind)
    elsewhere = {"_target_", "name", "network", "init_from", *known["trainer"]}
    numbers = {key: algo[key] for key in algo if key not in elsewhere}
    if kind == "auto":  # It also takes the keys of the learners that it can become.
        theirs = (key for name in ("ppo", "sac") for key in defaults_of("algo", name))
        numbers = {key: OURS for key in theirs if key not in elsewhere} | numbers
    ours = {
        "trainer": {"time_horizon": None},
        "hyperparameters": {kind: numbers},
        "network_settings": {key: algo["network"][key] for key in known["network_settings"]},
        "reward_signals": {"extrinsic": algo["reward_signals"]["extrinsic"]},
    }
    return merged(known, ours)


def _refuse_misplaced(where: str, given: Block, outer: Block, inner: Block) -> None:
    for key in given.keys() & (inner.keys() - outer.keys()):
        raise PipelineError(f"{where}.{key}: put it under hyperparameters.")
    numbers = block_at(f"{where}.hyperparameters", given.get("hyperparameters"))
    for key in numbers.keys() & (outer.keys() - inner.keys()):
        raise PipelineError(f"{where}.hyperparameters.{key}: move it out, beside trainer_type.")


def _trainer(where: str, given: Any) -> Block:
    kind = str(block_at(where, given).get("trainer_type", "ppo"))
    known = _defaults_for(where, kind, bool(block_at(where, given).get("demo_path")))
    _refuse_misplaced(
        where, block_at(where, given), known["trainer"], known["hyperparameters"][kind]
    )
    trainer = _filled(where, given, known["trainer"])
    if "demo_path" in trainer and kind not in _REPLAYING:
        raise PipelineError(
            f"{where}.demo_path: only the trainer types {', '.join(_REPLAYING)} read this. For "
            f"{kind}, put it under behavioral_cloning or reward_signals.gail."
        )
    numbers = _filled(
        f"{where}.hyperparameters", trainer["hyperparameters"], known["hyperparameters"][kind]
    )
    for key in numbers.keys() & {"beta_schedule", "epsilon_schedule"}:
        numbers[key] = numbers[key] or numbers["learning_rate_schedule"]
    trainer["hyperparameters"] = numbers
    at = f"{where}.network_settings"
    network = known["network_settings"] | block_at(at, trainer["network_settings"])
    trainer["network_settings"] = _network(at, network)
    signals = block_at(f"{where}.reward_signals", trainer["reward_signals"])
    if signals.get("extrinsic", False) is not False:
        given_reward = block_at(f"{where}.reward_signals.extrinsic", signals["extrinsic"])
        signals["extrinsic"] = known["reward_signals"]["extrinsic"] | given_reward
    trainer["reward_signals"] = {
        name: _signal(f"{where}.reward_signals.{name}", name, signal)
        for name, signal in signals.items()
        if signal is not False
    }
    for key in ("behavioral_cloning", "self_play"):
        if trainer[key] is not None:
            trainer[key] = _filled(f"{where}.{key}", trainer[key], known[key], lenient=True)
    return trainer


def _network(where: str, given: Any) -> Block:
    known = conf_file("mlagents")
    network = _filled(where, given, known["network_settings"], lenient=True)
    if network["memory"] is not None:
        network["memory"] = _filled(f"{where}.memory", network["memory"], known["memory"], True)
    return network


def _signal(where: str, name: str, given: Any) -> Block:
    known = conf_file("mlagents")
    if name not in known["reward_signals"]:
        raise PipelineError(
            f"{where}: there is no such signal. {choices(name, known['reward_signals'])}"
        )
    signal = _filled(where, given, known["reward_signals"][name])
    size, network = signal.pop("encoding_size", None), signal["network_settings"]
    if size is not None and network is not None:
        log.warning(
            "%s.encoding_size has no effect beside network_settings, as in ML-Agents.", where
        )
    elif size is not None:
        network = {"hidden_units": size}
    network = signal["network_settings"] = _network(f"{where}.network_settings", network)
    for key in network if name == "extrinsic" else ("memory", "deterministic"):
        if network[key] != known["network_settings"][key]:
            log.warning("%s.network_settings.%s has no effect, as in ML-Agents.", where, key)
            network[key] = known["network_settings"][key]
    return signal


def _lessons(name: str, given: Any) -> Any:
    if not (isinstance(given, dict) and "curriculum" in given):
        return given
    where = f"environment_parameters.{name}"
    listed = _filled(where, given, {"curriculum": None})["curriculum"]
    if not isinstance(listed, list) or not listed:
        raise PipelineError(f"{where}.curriculum: should be a list of lessons, each after a '-'.")
    lessons = []
    for index, entry in enumerate(listed):
        at = f"{where}.curriculum.{index}"
        lesson = _filled(at, entry, dict.fromkeys(("name", "value", "completion_criteria")))
        if (criteria := lesson["completion_criteria"]) is not None:
            defaults = conf_file("mlagents")["completion_criteria"]
            criteria = _filled(f"{at}.completion_criteria", criteria, defaults, lenient=True)
            if index + 1 == len(listed):
                log.warning("%s.completion_criteria has no effect on the last lesson.", at)
                criteria = None
        lessons.append(lesson | {"completion_criteria": criteria})
    return {"curriculum": lessons}
