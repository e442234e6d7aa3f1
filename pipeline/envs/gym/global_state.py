"""A third-party game's global state, as critic-only sensors."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from pipeline.envs.gym.spaces import Spaces
from pipeline.envs.gym.third_party import Game, Report
from pipeline.errors import PipelineError


class GlobalState:
    """Reads the game's `state()` or `get_state()`, or else the `state` in its infos."""

    def __init__(self, game: Game, reports: Sequence[Report]) -> None:
        """`reports` are those of its latest reset."""
        self._in_infos = False
        try:
            state = self.read(game, reports)
        except NotImplementedError:  # As PettingZoo's base class raises.
            self._in_infos = True
            state = self.read(game, reports)
        if state is None:
            raise PipelineError(
                "env.global_state: the environment has no state(), and no 'state' in the info "
                "that its reset returns. Add either. Without one, a group critic still sees what "
                "all the members see."
            )
        space = getattr(game.env.unwrapped, "state_space", None)
        self.spaces = Spaces(space or _space_of(state), spaces.Discrete(1))
        self.sensors = tuple(
            replace(each, name=f"state.{each.name}".removesuffix(".observation"), role="critic")
            for each in self.spaces.spec.sensors
        )

    def read(self, game: Game, reports: Sequence[Report]) -> Any:
        """A copy, since the game may reset before it is stored. None if the infos hold none."""
        if self._in_infos:
            states = (each.info["state"] for each in reports if "state" in (each.info or ()))
            return deepcopy(next(states, None))
        return deepcopy(_state_function(game)())


def _state_function(game: Game) -> Any:
    """Gymnasium's wrappers do not pass it on, and its classic games have an array of that name."""
    for name in ("state", "get_state"):  # SMAC has the second.
        if callable(found := getattr(game.env, name, getattr(game.env.unwrapped, name, None))):
            return found
    raise NotImplementedError


def _space_of(state: Any) -> spaces.Space[Any]:
    if isinstance(state, dict):
        return spaces.Dict({key: _space_of(part) for key, part in state.items()})
    if np.asarray(state).dtype == np.uint8:  # Which may be an image.
        return spaces.Box(0, 255, np.shape(state), np.uint8)
    return spaces.Box(-np.inf, np.inf, np.shape(state))
