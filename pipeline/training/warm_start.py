"""Starting a learner from another run: `init_from` and `continue_from`."""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.algos.base import Learner
from pipeline.algos.ppo import PPO
from pipeline.data.specs import BehaviorSpec
from pipeline.data.teams import members_of, spec_from_plain
from pipeline.nets.batch import tensor
from pipeline.nets.model_check import Examples
from pipeline.nets.policy import CLIP, Policy
from pipeline.nets.teams import policies_of
from pipeline.nets.value_scale import ValueScale
from pipeline.runs.checkpoints import Checkpoint
from pipeline.runs.game_changes import Changes, assumptions
from pipeline.runs.sources import matching
from pipeline.runs.transfer import load_weights

log = logging.getLogger(__name__)
#: The logit by which the best choice of a Q-network typically leads the next: 20 to 1.
_LEAD = 3.0
_DISAGREEMENT = "%s is %s, but %s in %s. Make them agree to keep its critics."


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
    caveats = [f"{each}. If that costs it, clone it" for each in saved.get("inexact", ())]
    if old.get("greedy", False) != policy.greedy and policy.logits is not None:
        if policy.greedy:
            caveats.append("its logits become Q-values, which learning will first overwrite")
        elif "examples" in old and not its_spec.difference(policy.spec):
            _sharpen(policy, old["examples"])
        else:
            caveats.append("its Q-values become logits, so it plays more at random. Clone it")
    old_spec = spec_from_plain(checkpoint["specs"][trained_as]) if saved else its_spec
    alike = members_of(behavior, old_spec).keys() == policies.keys()  # Or their critic is no use.
    if saved.keys() & learner.networks().keys() - {"policy"}:
        alike = alike and _has_the_same_layers(learner, saved, source)
        alike = alike and _has_the_same_scale(learner, saved, source)
    for part, network in learner.networks().items():
        if part != "policy" and behavior == next(iter(policies)):
            offered = saved.get(part, {}) if alike else {}
            layers[part] = load_weights(network, offered, old_spec, learner.table.spec, changes)
    if isinstance(learner, PPO) and layers.get("critic", {}).get("head.layer"):
        learner.critic.head.keep_units()

    loaded, fresh = (_listed(layers, wanted) for wanted in (True, False))
    if going_on:
        learner.steps += saved["steps"]
        source += f", at step {saved['steps']:,}"
        if not fresh and len(policies) == 1 and _load_adam(learner, saved.get("moments")):
            loaded.append("the optimiser")
        else:
            fresh.append("the optimiser")
    else:
        fresh.append("the optimiser")
    lines = [f"loaded: {', '.join(loaded) or 'nothing'}", f"fresh: {', '.join(fresh) or 'nothing'}"]
    lines += [f"not exact: {each} (docs/switching.md)" for each in caveats]
    log.info("%s from %s\n  %s", behavior, source, "\n  ".join(lines))
    for each in assumptions(its_spec, policy.spec, changes):
        log.warning("%s, assumed: %s.", behavior, each)
    if old.get("steady") and not policy.steady:
        log.warning(
            "%s had steady steering in %s, and may now twitch. To keep it smooth, give "
            "max_action_change again.",
            behavior,
            source,
        )
    _warn_about_other_settings(policy, old["network"], f"{behavior}: network setting", source)


def _listed(layers: dict[str, dict[str, bool]], wanted: bool) -> list[str]:
    """A network that is all one way is named, and not each of its layers."""
    names = []
    for part, own in layers.items():
        chosen = [f"{part}.{layer}" for layer, fits in own.items() if fits == wanted]
        names += [part] if len(chosen) == len(own) > 0 else chosen
    return names


def _scale_of(learner: Learner) -> ValueScale | None:
    """That of a learner whose critic does not carry its own."""
    scale = getattr(learner, "scale", None)
    return scale if isinstance(scale, ValueScale) else None


def _has_the_same_layers(learner: Learner, saved: dict[str, Any], source: str) -> bool:
    """Twins with and without batch norm can have weights of the same shapes."""
    if "critics" not in saved.keys() & learner.networks().keys():
        return True
    own = learner.networks()["critics"].state_dict()
    ours, theirs = ("twins.means" in weights for weights in (own, saved["critics"]))
    if ours != theirs:
        log.warning(_DISAGREEMENT, "critic_batch_norm", ours, theirs, source)
    return ours == theirs


def _has_the_same_scale(learner: Learner, saved: dict[str, Any], source: str) -> bool:
    """Whether the source's critics hold their values as this learner's do."""
    scale, theirs = _scale_of(learner), saved.get("scale")
    if scale is None:
        return True
    is_scaled = theirs is not None and not theirs["frozen"]
    if is_scaled == bool(scale.frozen):
        log.warning(_DISAGREEMENT, "scale_rewards", not is_scaled, is_scaled, source)
        return False
    if theirs is not None and theirs["mean"].shape == scale.mean.shape:
        scale.load_state_dict(theirs)
        scale.forget()
    return True


@torch.no_grad()
def _sharpen(policy: Policy, examples: Examples) -> None:
    """Q-values lie too close together to be logits. Spread them until the best is the usual one."""
    assert policy.logits is not None
    obs = [tensor(np.asarray(values), policy.device) for values in examples["obs"]]
    memory = torch.zeros(len(obs[0]), policy.settings.memory_size, device=policy.device)
    q = policy.step(obs, memory)[0]
    branches = [q[:, span] for span in policy.spec.actions.spans if span.stop - span.start > 1]
    gaps = torch.cat([-branch.topk(2).values.diff() for branch in branches])
    if gap := gaps.median():
        policy.logits.weight.mul_(_LEAD / gap)
        policy.logits.bias.mul_(_LEAD / gap)


def _load_adam(learner: Learner, saved: dict[str, Any] | None) -> bool:
    """All or nothing, since a weight with no second moment would take far too long a step."""
    if saved is None or not isinstance(learner, PPO):
        return False
    networks: dict[str, nn.Module] = learner.networks()
    names: dict[Tensor, tuple[str, str]] = {
        p: (part, key) for part, net in networks.items() for key, p in net.named_parameters()
    }
    if not all(p in names for p in learner.adam.parameters):  # A loss has parameters of its own.
        return False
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
