"""Starting a learner from another run: `init_from` and `continue_from`."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.algos.base import Learner
from pipeline.algos.ppo import PPO
from pipeline.algos.sac import SAC
from pipeline.data.specs import BehaviorSpec
from pipeline.data.teams import members_of, spec_from_plain
from pipeline.nets.policy import CLIP, Policy
from pipeline.nets.teams import policies_of
from pipeline.runs.checkpoints import Checkpoint
from pipeline.runs.game_changes import Changes, assumptions
from pipeline.runs.sources import matching
from pipeline.runs.transfer import load_weights

log = logging.getLogger(__name__)


def warm_start(
    learner: Learner,
    team: str,
    behavior: str,
    checkpoint: Checkpoint,
    source: str,
    going_on: bool,
    changes: Changes,
) -> None:
    """Load one behaviour's policy, and say what was loaded. `team` is its learner's name.

    The learner's other networks come with its first policy. If it is `going_on` from the source,
    so do the steps and the optimiser.
    """
    policies = policies_of(team, learner.policy)
    policy = policies[behavior]
    name = behavior if going_on else matching(checkpoint, behavior)
    if name not in checkpoint["policies"]:
        names = ", ".join(checkpoint["policies"])
        log.warning("%s starts fresh: %s has only %s.", behavior, source, names)
        return
    old = checkpoint["policies"][name]
    trained = checkpoint.get("trainer", {}).get("behaviors", {})
    trained_as = team if team in trained else name
    saved = trained.get(trained_as, {}).get("learner", {})

    weights = dict(old["weights"])
    if old["squash"] != policy.squash:  # The same action has a third of the raw size.
        scale = CLIP if policy.squash == "clip" else 1 / CLIP
        weights |= {key: scale * value for key, value in weights.items() if key.startswith("mean.")}
    its_spec = BehaviorSpec.from_plain(old["spec"])
    layers = {"policy": load_weights(policy, weights, its_spec, policy.spec, changes)}
    old_spec = spec_from_plain(checkpoint["specs"][trained_as]) if saved else its_spec
    alike = members_of(behavior, old_spec).keys() == policies.keys()  # Or their critic is no use.
    if isinstance(learner, SAC) and "critics" in saved:
        alike &= _load_reward_scale(learner, saved.get("reward_scale"), source)
    for part, network in learner.networks().items():
        if part != "policy" and behavior == next(iter(policies)):
            offered = saved.get(part, {}) if alike else {}
            layers[part] = load_weights(network, offered, old_spec, learner.table.spec, changes)

    loaded, fresh = (_listed(layers, wanted) for wanted in (True, False))
    if going_on:
        learner.steps += saved["steps"]
        source += f", at step {saved['steps']:,}"
        if not fresh and len(policies) == 1 and _load_adam(learner, saved.get("moments")):
            loaded.append("the optimiser")
        else:
            fresh.append("the optimiser")
    lines = [f"loaded: {', '.join(loaded) or 'nothing'}", f"fresh: {', '.join(fresh) or 'nothing'}"]
    for each in saved.get("inexact", ()):
        lines.append(f"not exact: {each}. If that costs it, clone it (docs/switching.md)")
    log.info("%s from %s\n  %s", behavior, source, "\n  ".join(lines))
    for each in assumptions(its_spec, policy.spec, changes):
        log.warning("%s, assumed: %s.", behavior, each)
    _warn_about_other_settings(policy, old["network"], f"{behavior}: network setting", source)


def _listed(layers: dict[str, dict[str, bool]], wanted: bool) -> list[str]:
    """A network that is all one way is named, and not each of its layers."""
    names = []
    for part, own in layers.items():
        chosen = [f"{part}.{layer}" for layer, fits in own.items() if fits == wanted]
        names += [part] if len(chosen) == len(own) > 0 else chosen
    return names


def _load_reward_scale(learner: SAC, saved: dict[str, Any] | None, source: str) -> bool:
    """Whether the source's critics are in this run's units."""
    if saved and learner.settings.scale_rewards:
        learner.reward_scale.load_state_dict(saved)
    elif saved or learner.settings.scale_rewards:
        log.warning(
            "scale_rewards is %s, but %s in %s. Make them agree to keep its critics.",
            *(not saved, bool(saved), source),
        )
        return False
    return True


def _load_adam(learner: Learner, saved: dict[str, Any] | None) -> bool:
    """All or nothing, since a weight with no second moment would take far too long a step."""
    if saved is None or not isinstance(learner, PPO):
        return False
    networks: dict[str, nn.Module] = learner.networks()
    names: dict[Tensor, tuple[str, str]] = {
        p: (part, key) for part, net in networks.items() for key, p in net.named_parameters()
    }
    rows = []
    for moment in saved["moments"]:
        found = [moment[names[p][0]].get(names[p][1]) for p in learner.adam.parameters]
        pairs = zip(found, learner.adam.parameters, strict=True)
        if any(value is None or value.shape != parameter.shape for value, parameter in pairs):
            return False
        rows.append(torch.cat([value.flatten() for value in found]))
    learner.adam.load_state_dict({"moments": torch.stack(rows), "steps": saved["steps"]})
    return True


def _warn_about_other_settings(policy: Policy, old: dict[str, Any], who: str, source: str) -> None:
    own = policy.settings.plain()
    keys = ["hidden_units", "num_layers", "normalize"]
    if any(sensor.kind == "image" for sensor in policy.spec.sensors):
        keys.append("vis_encode_type")
    for key in keys:
        if old[key] != own[key]:
            log.warning(
                "%s %s is %s, but %s in %s. Make them agree to keep its skill.",
                *(who, key, own[key], old[key], source),
            )
