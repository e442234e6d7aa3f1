"""Games of the suite that need more than an id."""

from typing import Any

import gymnasium


class Held(gymnasium.Wrapper):
    """Each action lasts two frames, as in the published results."""

    def step(self, action: Any) -> tuple:
        _, first, terminated, truncated, _ = result = self.env.step(action)
        if terminated or truncated:
            return result
        observation, second, *rest = self.env.step(action)
        return observation, first + second, *rest


def dm_control(task: str) -> gymnasium.Env:
    game = gymnasium.make(f"shimmy:dm_control/{task}-v0")
    return Held(gymnasium.wrappers.FlattenObservation(game))


def minatar(game: str) -> gymnasium.Env:
    """As `MinAtar/GAME-v0`, which importing the package does not register."""
    from minatar.gym import BaseEnv

    return BaseEnv(game=game, use_minimal_action_set=False)
