"""Atari's usual preprocessing (Mnih et al. 2015), for any game of `ale_py`."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from PIL import Image

Env = gymnasium.Env[Any, Any]
PREPROCESS = f"{__name__}.preprocess"
ENTRY_POINT = "ale_py.env:AtariEnv"
#: The keys of `env.kwargs` that are for `preprocess`. They are named as in ALE's vector form.
OPTIONS = ("episodic_life", "reward_clipping", "frameskip")
_SIDE, _MOST_NOOPS = 84, 30


def preprocess(
    env: Env, episodic_life: bool = False, reward_clipping: bool = True, frameskip: int = 4
) -> Env:
    """Four grey frames of 84 by 84, each the brighter of the last two of those skipped.

    The game must have been made with `frameskip=1` and `obs_type="grayscale"`. It starts with
    random no-ops, unless sticky actions take their place (Machado et al. 2018). Gymnasium's
    `AtariPreprocessing` would do, but it needs OpenCV.
    """

    def shrunk(frame: Any) -> Any:
        return np.asarray(Image.fromarray(frame).resize((_SIDE, _SIDE), Image.Resampling.BOX))

    if not env.unwrapped.ale.getFloat("repeat_action_probability"):  # type: ignore[attr-defined]
        env = NoopStarts(env)
    env = wrappers.MaxAndSkipObservation(env, frameskip) if frameskip > 1 else env
    space = gymnasium.spaces.Box(0, 255, (_SIDE, _SIDE), np.uint8)
    env = wrappers.FrameStackObservation(wrappers.TransformObservation(env, shrunk, space), 4)
    env = wrappers.ClipReward(env, -1, 1) if reward_clipping else env
    return EpisodicLife(env) if episodic_life else env


class NoopStarts(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Without them, every game would play out alike."""

    def reset(self, **options: Any) -> Any:
        seen, info = self.env.reset(**options)
        for _ in range(self.np_random.integers(1, _MOST_NOOPS + 1)):
            seen, _, terminated, truncated, info = self.env.step(0)
            if terminated or truncated:
                seen, info = self.env.reset()
        return seen, info


class EpisodicLife(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A lost life ends the episode, and the next one goes on with the same game."""

    _lives, _paused = 0, None

    def reset(self, **options: Any) -> Any:
        first = self._paused or self.env.reset(**options)
        self._paused = None
        self._lives = first[1]["lives"]
        return first

    def step(self, action: Any) -> Any:
        seen, reward, terminated, truncated, info = self.env.step(action)
        lost, self._lives = info["lives"] < self._lives, info["lives"]
        self._paused = (seen, info) if lost and not (terminated or truncated) else None
        return seen, reward, terminated or lost, truncated, info
