"""Where weights and players come from: runs, checkpoints, ONNX files and functions."""

import logging
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pipeline.data.specs import BehaviorSpec
from pipeline.errors import PipelineError, choices
from pipeline.fast.acting import make_actor
from pipeline.nets.players import OnnxPlayer, Player, RandomPlayer, ScriptedPlayer
from pipeline.nets.policy import CLIP, Policy
from pipeline.persistence import checkpoints
from pipeline.persistence.checkpoints import Checkpoint
from pipeline.settings import locate
from pipeline.tracking.lookup import find_run

log = logging.getLogger(__name__)
_DECIDING_THE_FIT = ("hidden_units", "num_layers", "normalize")


def read_source(source: str | Path, output_dir: Path) -> Checkpoint:
    """A checkpoint file, or a run's latest. `RUN@best` and `RUN@STEP` choose another."""
    if Path(source).is_file() or Path(source).suffix == ".pt":
        return checkpoints.read(Path(source))
    run, which = split_source(str(source))
    folder = find_run(run, output_dir)
    available = {str(step): path for step, path in checkpoints.listed(folder).items()}
    if (best := folder / checkpoints.FOLDER / checkpoints.BEST).exists():
        available["best"] = best
    if which is not None and which not in available:
        raise PipelineError(f"{folder} has no checkpoint '{which}'. {choices(which, available)}")
    found = checkpoints.read(available[which]) if which else checkpoints.read_latest(folder)
    if found is None:
        raise PipelineError(f"{folder} has no checkpoint yet. Resume it first.")
    return found


def split_source(source: str) -> tuple[str, str | None]:
    marked = re.fullmatch(r"(.+)@(best|\d+)", source)
    return (marked[1], marked[2]) if marked and not Path(source).exists() else (source, None)


def matching(checkpoint: Checkpoint, behavior: str | None) -> str | None:
    """The checkpoint's behaviour of this name, or else its only one."""
    names = list(checkpoint["policies"])
    return behavior if behavior in names else names[0] if len(names) == 1 else None


def policy_in(checkpoint: Checkpoint, behavior: str | None) -> Policy:
    name = matching(checkpoint, behavior)
    if name is None:
        problem = f"has no behaviour '{behavior}'" if behavior else "has several behaviours"
        raise PipelineError(f"The run {problem}. {choices(behavior or '', checkpoint['policies'])}")
    return Policy.from_checkpoint(checkpoint["policies"][name])


def load_player(
    source: str,
    behavior: str,
    spec: BehaviorSpec,
    output_dir: Path,
    seed: int,
    deterministic: bool = False,
) -> Player:
    """`random`, a run or checkpoint, an ONNX file, or a function as `module:name`."""
    if source == "random":
        return RandomPlayer(spec, seed)
    if source.endswith(".onnx"):
        return OnnxPlayer(Path(source), spec)
    if re.fullmatch(r"[\w.]{2,}:[\w.]+", source):
        return ScriptedPlayer(locate(source), spec)
    policy = policy_in(read_source(source, output_dir), behavior)
    if difference := spec.difference(policy.spec):
        raise PipelineError(f"{source} does not fit the behaviour '{behavior}': {difference}.")
    return make_actor(policy, seed, deterministic)


def warm_start(
    networks: dict[str, nn.Module], behavior: str, source: str, output_dir: Path, team: str
) -> None:
    """Load every layer that has the same name and shape, and say what was loaded.

    `team` is the name that the behaviour's learner has, which may be its own.
    """
    checkpoint = read_source(source, output_dir)
    if (name := matching(checkpoint, behavior)) is None:
        log.warning(
            "%s starts fresh: %s has only %s.", behavior, source, ", ".join(checkpoint["policies"])
        )
        return
    source_policy, policy = checkpoint["policies"][name], networks["policy"]
    trained = checkpoint.get("trainer", {}).get("behaviors", {})
    saved = trained.get(team, trained.get(name, {})).get("learner", {})
    weights = dict(source_policy["weights"])
    if source_policy["squash"] != policy.squash:  # The same action has a third of the raw size.
        scale = CLIP if policy.squash == "clip" else 1 / CLIP
        weights |= {key: scale * value for key, value in weights.items() if key.startswith("mean.")}
    outcome: dict[bool, list[str]] = {True: [], False: []}
    for part, network in networks.items():
        offered = weights if part == "policy" else saved.get(part, {})
        for layer, fits in _load_what_fits(network, offered).items():
            outcome[fits].append(f"{part}.{layer}".rstrip("."))
    loaded, fresh = (", ".join(outcome[fits]) or "nothing" for fits in (True, False))
    log.info("%s from %s\n  loaded: %s\n  fresh: %s", behavior, source, loaded, fresh)
    own = vars(policy.settings)
    for key in _DECIDING_THE_FIT:
        if (theirs := source_policy["network"][key]) != own[key]:
            log.warning(
                "%s: network setting %s is %s, but %s in %s. Make them agree to keep its skill.",
                *(behavior, key, own[key], theirs, source),
            )


def _load_what_fits(network: nn.Module, offered: dict[str, Any]) -> dict[str, bool]:
    own: dict[str, torch.Tensor] = network.state_dict()
    layers: dict[str, bool] = {}
    for key, value in own.items():
        layer = key.rpartition(".")[0] or key
        fits = key in offered and offered[key].shape == value.shape
        layers[layer] = layers.get(layer, True) and fits
    fitting = {key: offered[key] for key in own if layers[key.rpartition(".")[0] or key]}
    network.load_state_dict(fitting, strict=False)
    return layers
