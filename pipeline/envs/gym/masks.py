"""Action masks, from the places and in the forms that environments give them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from pipeline.data.arrays import Array
from pipeline.envs.gym.observations import Space, leaves, ranges_of
from pipeline.envs.gym.wrappers import layers_of
from pipeline.errors import PipelineError, choices

MASK = "action_mask"
_KEYS = (MASK, "action_masks", "avail_actions")
#: As sb3-contrib and SMAC name it.
_METHODS = ("action_masks", "get_avail_actions")


def mask_in(observation: Any, info: Any) -> Any:
    for holder in (observation, info):
        if isinstance(holder, dict):
            for key in _KEYS:
                if key in holder:
                    return holder[key]
    return None


def mask_space(observations: Space) -> Any:
    return mask_in(getattr(observations, "spaces", None), None)


def mask_method(env: Any) -> Callable[..., Any] | None:
    """The outermost one, since Gymnasium's wrappers do not pass methods on."""
    for layer in layers_of(env):
        for name in _METHODS:
            if callable(method := getattr(layer, name, None)):
                return method  # type: ignore[no-any-return]
    return None


def is_nested(mask: Any) -> bool:
    """Whether it is a list of masks, and not of truth values."""
    if isinstance(mask, np.ndarray):
        return mask.ndim > 1 or mask.dtype == object
    return isinstance(mask, list | tuple) and not all(map(np.isscalar, mask))


def flat_mask(mask: Any, space: Space) -> Array:
    """[choices] True where allowed. A mask is flat, or nested as the action space is."""
    if mask is None:
        return np.ones(_width(space), bool)
    if isinstance(mask, Mapping) and isinstance(space, spaces.Dict):
        for key in mask.keys() - space.keys():
            raise PipelineError(f"An action mask names '{key}'. {choices(key, space.keys())}")
        return np.concatenate([flat_mask(mask.get(key), part) for key, part in space.items()])
    if is_nested(mask) and not isinstance(space, spaces.MultiBinary):
        for parts in (_children(space), _branches(space)):
            if len(parts) == len(mask) and parts != [space]:
                return np.concatenate(list(map(flat_mask, mask, parts)))
    try:
        flat = np.concatenate(mask, axis=None) if is_nested(mask) else np.ravel(mask)
        valid = flat.dtype == bool or bool((flat >= 0).all())
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise PipelineError(
            f"The action mask {mask!r:.80} does not fit {space}. Give 1 for each choice that is "
            "allowed and 0 for the others, in one array or nested as the space is."
        )
    if isinstance(space, spaces.MultiBinary) and 2 * flat.size == _width(space):
        # Truth values say which switches may be on. Numbers are Gymnasium's: 0, 1, or 2 for either.
        return np.stack([(flat != 1) | (flat.dtype == bool), flat != 0], 1).ravel()
    if flat.size != _width(space):
        raise PipelineError(
            f"An action mask has {flat.size} entries, but there are {_width(space)} discrete "
            "choices. Give one for each, with 1 where it is allowed."
        )
    return np.asarray(flat != 0)


def _children(space: Space) -> list[Space]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return list(space.values() if isinstance(space, spaces.Dict) else space)
    return []


def _sizes(space: Space) -> list[int]:
    discrete = (leaf for _, leaf in leaves(space) if not isinstance(leaf, spaces.Box))
    return [count for leaf in discrete for _, count in ranges_of(leaf)]


def _branches(space: Space) -> list[Space]:
    return [spaces.Discrete(size) for size in _sizes(space)]


def _width(space: Space) -> int:
    return sum(_sizes(space))
