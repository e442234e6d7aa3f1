"""Putting fast paths in place of a learner's methods."""

import logging
from functools import partial

from torch import nn

from pipeline.algos.base import Learner
from pipeline.algos.ppo import PPO
from pipeline.algos.sac import SAC
from pipeline.fast import switch
from pipeline.fast.goals import one_hot_forward
from pipeline.fast.networks import is_plain
from pipeline.fast.ppo import FastPPO
from pipeline.fast.precision import lower_precision
from pipeline.fast.sac import FastSAC
from pipeline.nets.layers import HyperLayer

log = logging.getLogger(__name__)


def accelerate(learner: Learner) -> bool:
    """Returns whether the learner now has work for the helper thread."""
    policy, spec = learner.policy, learner.table.spec
    lower_precision(nn.ModuleList(learner.networks().values()))
    if not isinstance(learner, PPO | SAC):
        return False
    loss = [learner.loss] if isinstance(learner, PPO) else []
    parts = [learner, *loss, *learner.networks().values()]
    own = [type(part).__name__ for part in parts if not part.__module__.startswith("pipeline.")]
    if own and switch.enabled:
        log.info(
            "The fast paths are off, so that %s runs as it is written. For an ablation, give the "
            "other runs fast_paths=false.",
            own[0],
        )
    # All or none, so that acting cannot differ from the code that a changed loss differentiates.
    switch.enabled = switch.applies_to(*parts)
    if policy.device.type != "cpu" or not switch.enabled:
        return False
    for layer in nn.ModuleList(learner.networks().values()).modules():
        if isinstance(layer, HyperLayer):  # Not a bound method, which could not be sent to Ray.
            vars(layer).update(forward=partial(one_hot_forward, layer))
    if isinstance(learner, SAC):
        by_hand = learner.settings.policy_q == "first" and not learner.settings.critic_batch_norm
        by_hand &= is_plain(policy, spec.sensors) and not (spec.actions.branches or policy.memory)
        if by_hand:
            sac = FastSAC(learner)
            vars(learner).update(
                critic_gradients=sac.critic_gradients, policy_gradients=sac.policy_gradients
            )
        return False
    if learner.settings.shared_critic:
        return False
    ppo = FastPPO(learner)
    vars(learner).update(compute_gradients=ppo.compute_gradients, map_chunks=ppo.map_chunks)
    if ppo.group_critic is not None:
        vars(learner.critic).update(features=ppo.group_critic.features)
    return True
