"""Findings about the game. Each rule is named as its kind, and gives a message once it is sure."""

import numpy as np

from pipeline.algos.settings import ReinforcementSettings
from pipeline.data.teams import TeamSpec
from pipeline.findings.evidence import Evidence

_LONG_EPISODE = 1500  # decisions; the usual time limits are at most 1,000
_GLITCH = "Look for a glitch in the game, such as physics that blows up."
_ABSURD = 1000  # usual sizes, for a reading to be named
_PATIENCE = 10_000  # steps, in which a huge reward may come again before it is named


def constant_observation(e: Evidence) -> str | None:
    """One dead sensor among live ones may wake in a later lesson, or when the agent gets there."""
    sensors = e.sensors[1:] if isinstance(e.spec, TeamSpec) else e.sensors  # Not "member".
    seen = [each for each in sensors if each.first is not None]
    seen = [each for each in seen if all(each.sensor.shape) and each.sensor.name != "agent_id"]
    dead = [each for each in seen if not each.varied]
    blind = len(dead) == len(seen) and e.steps >= 5_000 and e.ticks >= 100
    if not dead or not (blind or (e.stalled and not e.has_lessons)):
        return None
    zeros = "" if any(np.any(each.first) for each in dead) else ", and is all zeros"
    return (
        f"{', '.join(each.sensor.name for each in dead)} never changed in {e.steps:,} steps"
        f"{zeros}, so the policy can learn nothing from it. Check that the "
        "game fills it in on every step."
    )


def observation_scale(e: Evidence) -> str | None:
    if e.steps < 5_000:
        return None
    for seen in e.sensors:
        sensor, size = seen.sensor, max(abs(seen.low), abs(seen.high))
        can_be = sensor.is_normalized(by_default=True)
        unsampled = seen.low > seen.high  # As bytes always are.
        if unsampled or sensor.kind == "categories" or (can_be and e.algo.network.normalize):
            continue
        if size > 1000 or (e.stalled and seen.varied and size < 1e-3):
            remedy = "Set network.normalize to true, or scale" if can_be else "Scale"
            return (
                f"{sensor.name} has values from {seen.low:.3g} to {seen.high:.3g}, and a network "
                f"learns well only from inputs of about 1. {remedy} them in the game."
            )
    return None


def observation_outlier(e: Evidence) -> str | None:
    for index, sensor in enumerate(e.spec.sensors):
        if not (guard := e.outliers.sensors.get(f"obs_{index}")):
            continue
        # While its bucket holds anything, a size may still be on its way to being usual.
        absurd = (guard.largest > _ABSURD * guard.usual) & (guard.is_settled | e.learner.finished)
        if absurd.any():
            place = int(absurd.argmax())
            return (
                f"Value {place} of {sensor.name} reached a size of {guard.largest[place]:.3g}, "
                f"where it is seldom over {guard.usual[place]:.3g}. {_GLITCH}"
            )
    return None


def reward_outlier(e: Evidence) -> str | None:
    guard = e.outliers.reward
    has_waited = e.learner.finished or guard.steps - guard.record.steps > _PATIENCE
    if not (has_waited and guard.is_outlier(guard.record.reward)):
        return None
    return (
        f"One reward was {guard.record.reward:.3g}, where no other was larger than "
        f"{guard.usual:.3g}. {_GLITCH} If it comes again, it counts in full."
    )


def no_reward(e: Evidence) -> str | None:
    if e.rewarded or e.steps < e.patience or not _only_the_reward(e):
        return None
    return (
        f"No reward has come in {e.steps:,} steps, so there is nothing to learn from. Check that "
        "the game gives one. If it is only hard to find, begin with an easier lesson, or add "
        "reward_signals.curiosity or demonstrations."
    )


def constant_reward(e: Evidence) -> str | None:
    """A trained policy may simply be perfect. With a discount, the same score sooner is better."""
    same = e.best - e.worst <= 1e-6 * abs(e.best) and e.episodes >= 100 and e.longest == e.shortest
    if not (same and e.rewarded and e.fresh and e.steps >= e.patience and _only_the_reward(e)):
        return None
    return (
        f"All {e.episodes:,} episodes scored {e.best:.4g}, whatever the agent did, so no action "
        "looks better than another. Check that actions reach the game and change the reward. If "
        "success is only rare, begin with an easier lesson, or add reward_signals.curiosity."
    )


def no_episode_end(e: Evidence) -> str | None:
    waited = e.steps >= e.patience and e.oldest >= _LONG_EPISODE
    if e.lives or not (waited or (e.learner.finished and e.fresh and e.oldest >= 300)):
        return None
    return (
        f"No episode has ended, though agents have made over {e.oldest:,} decisions, so training "
        "has no score yet and no lesson can pass. Unless episodes are meant to be longer, give "
        "the game a time limit: Max Step in Unity, or gymnasium.wrappers.TimeLimit in "
        "env.wrappers."
    )


def ignored_group_reward(e: Evidence) -> str | None:
    missed = e.paid_without_a_member
    if missed < 20 or 2 * missed < e.paid_groups:
        return None
    return (
        f"In {missed:,} of {e.paid_groups:,} rewarded episodes, a member had ended before the "
        f"group's reward came. {e.algo.name} does not credit it with that reward, so it cannot "
        "learn to help. Use coma, which is poca in a trainer file."
    )


def actions_at_bounds(e: Evidence) -> str | None:
    """Pushing as hard as possible is often right, so a bound alone is no fault."""
    if len(e.actions) < 8 or e.steps < e.patience:
        return None
    actions = np.concatenate(list(e.actions)[-16:])
    if len(actions) < 100:
        actions = np.concatenate(e.actions)
    if len(actions) < 60:
        return None
    high, low = (actions > 0.99).mean(0), (actions < -0.99).mean(0)
    assumed = np.array(e.spec.actions.assumed_bounds)  # [continuous, 2], or empty
    if assumed.size and (share := (np.stack([low, high], 1) * assumed).sum(1).max()) > 0.2:
        return (
            f"{share:.0%} of the latest actions are at a limit that the game did not set. Give "
            "its action space true bounds, or start a new run with a larger env.action_limit."
        )
    if np.maximum(high, low).min() > 0.95 and not e.spec.actions.branches:
        return (
            "Every continuous action stays at one end of its range, whatever the agent sees. "
            "Widen the range if the best action lies beyond it. Otherwise lower learning_rate, "
            "and check what the reward pays for."
        )
    return None


def _only_the_reward(e: Evidence) -> bool:
    algo = e.algo
    return (
        isinstance(algo, ReinforcementSettings)
        and set(algo.reward_signals) == {"extrinsic"}
        and not (algo.behavioral_cloning or e.reshaped)
    )


RULES = (
    *(constant_observation, observation_scale, no_reward, constant_reward, no_episode_end),
    *(ignored_group_reward, actions_at_bounds, observation_outlier, reward_outlier),
)
