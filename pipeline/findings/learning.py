"""Findings about the learner. Each rule is named as its kind, and gives a message once it is sure.

Many of these signs also show in sound runs, so they count only where the score has `stalled`.
"""

import math
from statistics import fmean, median

from pipeline.algos.off_policy import OffPolicy
from pipeline.algos.settings import ReinforcementSettings
from pipeline.findings.evidence import Evidence

_FEW_GRADIENT_STEPS = 100


def unstable_updates(e: Evidence) -> str | None:
    """A single large KL can be one rare action's, unless it is enormous."""
    latest = [each["Policy/KL"] for each in e.updates if "Policy/KL" in each]
    if not latest or (max(latest) < 100 and median(e.recent("Policy/KL", 3) or [0]) < 1):
        return None
    return (
        f"One update moved the policy by a KL divergence of {max(latest):,.3g}, where 0.01 to 0.05 "
        f"is usual. Such a step undoes what was learnt. Lower learning_rate "
        f"({e.algo.learning_rate:g}) or num_epoch."
    )


def entropy_collapse(e: Evidence) -> str | None:
    entropy, actions = e.recent("Policy/Entropy", 5), e.spec.actions
    least = -2.0 if actions.continuous else 0.01  # The first is a deviation of 0.03.
    if not (entropy and e.recent("Policy/Beta", 1) and max(entropy) < least and e.stalled):
        return None
    return (
        f"The policy's entropy has fallen to {entropy[-1]:.2g}, and {_scores(e)}. It has stopped "
        "trying other actions. Raise beta, or lower learning_rate."
    )


def uninformative_critic(e: Evidence) -> str | None:
    explained = e.recent("Policy/Explained Variance", 10)
    if not (explained and max(explained) < 0.05 and e.best > e.worst and e.stalled):
        return None
    return (
        f"The critic explains {max(fmean(explained), 0):.0%} of the variance of the returns, and "
        f"{_scores(e)}. The reward may be noise, or depend on something that the agent cannot "
        "see. Add that to its observations, or set network.memory to true."
    )


def collapse(e: Evidence) -> str | None:
    """Against rivals who learn too, a falling score is no fault."""
    if len(e.blocks) < 6 or e.has_rivals:
        return None
    first, last = e.blocks[0], e.blocks[-4:]
    best = max(e.blocks, key=lambda block: block.mean)
    lost = all(block.mean - first.mean < 0.25 * (best.mean - first.mean) for block in last)
    if not (lost and best.exceeds(first, 8) and all(best.exceeds(block, 6) for block in last)):
        return None
    return (
        f"The score rose from {first.mean:.4g} to {best.mean:.4g}, and has fallen back to "
        f"{last[-1].mean:.4g}. Unless the game has changed, lower learning_rate. RUN@best is the "
        "best policy that was evaluated."
    )


def reward_is_exploited(e: Evidence) -> str | None:
    """The return rises while the user's metric falls, or rises far while that stands still.

    An agent that finds the exploit early has never had a good metric to fall from.
    """
    if not e.metric_blocks:
        return None
    reward, metric = e.metric_blocks[-1]
    # The best of many blocks is partly luck, so more of them need a clearer difference.
    errors = 2 + math.sqrt(2 * math.log(len(e.metric_blocks)))
    has_room = e.best_metric - metric.mean > metric.std > 0  # Unlike a success rate near 1.
    for reward_then, metric_then in e.metric_blocks:
        gain = metric.mean - metric_then.mean
        fell = metric_then.exceeds(metric, errors) and -gain > 0.1 * abs(metric_then.mean)
        rose_far = reward.mean - reward_then.mean > 2 * max(reward.std, reward_then.std)
        had_time = reward.step - reward_then.step >= e.patience
        stood_still = has_room and had_time and gain < 0.1 * metric.std
        if reward.exceeds(reward_then, errors) and (fell or (rose_far and stood_still)):
            return (
                f"Since step {reward_then.step:,} the return has risen from {reward_then.mean:.3g} "
                f"to {reward.mean:.3g}, while {e.metric} has gone from {metric_then.mean:.3g} to "
                f"{metric.mean:.3g}. The reward may pay for something that you do not want. "
                "stage=explain shows where it comes from."
            )
    return None


def too_few_updates(e: Evidence) -> str | None:
    planned = e.learner.gradient_steps_in(round(e.budget))
    if planned is None or planned >= _FEW_GRADIENT_STEPS or not e.fresh:
        return None
    if e.learner.finished and not planned:  # The end of the run says that it has learnt nothing.
        return None
    cause = "steps_per_update" if e.algo.off_policy else "buffer_size and batch_size"
    return (
        f"{e.budget:,.0f} steps allow only {planned} gradient steps, and most games need "
        f"thousands. Raise the budget, or lower {cause}."
    )


def discriminator_won(e: Evidence) -> str | None:
    """Its gradient penalty keeps it near 0.08 and 0.92 even where it is never wrong."""
    ours, theirs = (e.recent(f"Policy/GAIL {who} Estimate", 5) for who in ("Policy", "Expert"))
    if not (ours and max(ours) < 0.1 and min(theirs) > 0.9 and e.stalled):
        return None
    return (
        f"GAIL's discriminator gives the demonstrations {theirs[-1]:.3f} and the policy "
        f"{ours[-1]:.3f}, so its reward is flat, and {_scores(e)}. Check that they were recorded "
        "in this version of the game. Then set use_vail, or add behavioral_cloning."
    )


def bonus_drowns_reward(e: Evidence) -> str | None:
    """It is held against the spread of the scores, since a sparse reward's mean is rightly tiny."""
    signals = e.algo.reward_signals if isinstance(e.algo, ReinforcementSettings) else {}
    if "extrinsic" not in signals or not e.best > e.worst or not e.stalled:
        return None
    at_stake = (e.best - e.worst) * abs(signals["extrinsic"].strength)
    for name in signals.keys() - {"extrinsic"}:
        bonus = e.recent(f"Policy/{name.capitalize()} Reward", 5)
        if bonus and min(bonus) > 10 * at_stake:
            return (
                f"{name} pays {bonus[-1]:.3g} an episode, while the best and the worst episodes "
                f"differ by only {at_stake:.3g}, and {_scores(e)}. Lower "
                f"reward_signals.{name}.strength."
            )
    return None


def recorded_rewards_differ(e: Evidence) -> str | None:
    if not (isinstance(e.learner, OffPolicy) and e.learner.reward_mismatch):
        return None
    return (
        f"The recordings' rewards do not look like this game's: {e.learner.reward_mismatch}. So "
        "they are no longer replayed. Record them again in the present game."
    )


def _scores(e: Evidence) -> str:
    return f"the score has not risen ({e.blocks[0].mean:.3g} at first, {e.blocks[-1].mean:.3g} now)"


RULES = (
    *(unstable_updates, entropy_collapse, uninformative_critic, collapse, too_few_updates),
    *(discriminator_won, bonus_drowns_reward, recorded_rewards_differ),
    reward_is_exploited,
)
