"""Making a Gymnasium environment from its id, class or function."""

import contextlib
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium

from pipeline.envs.gym import atari
from pipeline.envs.gym.arenas import Arenas
from pipeline.envs.gym.games import OneAgent, SeveralAgents, has_several_agents
from pipeline.envs.gym.masks import mask_method
from pipeline.envs.gym.spaces import Spaces, check_names
from pipeline.envs.gym.third_party import ArenaSettings, Game, explaining_kwargs
from pipeline.envs.gym.vector import GymVector
from pipeline.envs.gym.wrappers import GymRewards, OwnRewards, Wrapper, wrapped
from pipeline.envs.protocol import EnvContext, Environment
from pipeline.errors import PipelineError
from pipeline.settings.components import locate

Env = gymnasium.Env[Any, Any]


def make(settings: ArenaSettings, context: EnvContext) -> Environment:
    create, behavior = _creator(settings.id)
    kwargs, wrappers = dict(settings.kwargs), list(settings.wrappers or ())
    # A vector form shares its attributes among its copies, so it cannot vary them by episode.
    one_by_one = any((context.parameters, settings.statistics, settings.wrappers is not None))
    one_by_one |= settings.global_state or settings.agent_id or settings.shared_reward != "none"
    usual = settings.wrappers is None and "obs_type" not in kwargs
    if usual and _is_atari(settings.id) and (settings.detect or not one_by_one):
        options = {key: kwargs.pop(key) for key in atari.OPTIONS if key in kwargs}
        preprocess: Wrapper = {"_target_": "pipeline.envs.gym.atari.preprocess", **options}
        kwargs, wrappers = kwargs | {"frameskip": 1, "obs_type": "grayscale"}, [preprocess]

    def new(**more: Any) -> tuple[Env, OwnRewards | None]:
        env = _checked(create, kwargs | more, settings.id)
        if not wrappers:
            return env, None
        return wrapped(GymRewards(env, own := OwnRewards()), wrappers), own

    first, own = new()
    one_by_one |= bool(wrappers) or context.render
    if not one_by_one and (vector := _vector_form(first, settings, behavior, context.seed)):
        return vector
    if context.render and "rgb_array" in first.metadata.get("render_modes", ()):
        first.close()
        first, own = new(render_mode="rgb_array")
    copies = [(first, own), *(new() for _ in range(settings.num_envs - 1))]
    games: list[Game] = []
    if has_several_agents(first, settings.detect):
        games += [SeveralAgents(*copy, behavior) for copy in copies]
    else:
        games += [OneAgent(*copy, behavior, whole_games=context.scoring) for copy in copies]
    notes = []
    if wrappers and not settings.wrappers:
        notes.append("It has Atari's usual preprocessing. env.wrappers=[] gives the raw frames.")
    return Arenas(games, settings, context, notes)


def _creator(name: str) -> tuple[Callable[..., Any], str]:
    """What makes one copy, and the behaviour's name. A registered id comes first."""
    if not re.search(r"/|-v\d+$", name) and _registered(name) is None:
        try:
            return locate(name), re.sub(r"^.*[:.]", "", name)
        except PipelineError as error:
            if "." in name:  # Or it was meant as an id, and Gymnasium will explain.
                raise PipelineError(f"env.id: {error}") from None
    # The checker refuses the list of rewards that several agents get.
    create = partial(gymnasium.make, name, disable_env_checker=True)
    return create, re.sub(r"^.*[:/]|-v\d+$", "", name)


def _registered(name: str) -> gymnasium.envs.registration.EnvSpec | None:
    """Its entry in the registry, of any version if it names none."""
    module, _, wanted = name.rpartition(":")
    with contextlib.suppress(PipelineError):  # `gymnasium.make` will explain.
        if module:
            locate(module)
    entries = gymnasium.registry.items()
    return next((spec for key, spec in entries if wanted in (key, key.rpartition("-v")[0])), None)


def _is_atari(name: str) -> bool:
    return (spec := _registered(name)) is not None and spec.entry_point == atari.ENTRY_POINT


def _checked(create: Callable[..., Any], kwargs: dict[str, Any], name: str) -> Env:
    if not callable(create):
        raise PipelineError(
            f"env.id: '{name}' is not an id, a class or a function. For a PettingZoo "
            "module, set env=pettingzoo."
        )
    with explaining_kwargs(kwargs):
        try:
            env = create(**kwargs)
        except (gymnasium.error.Error, ImportError) as error:
            raise PipelineError(
                f"env.id: {error} An environment from another package is named as module:Id."
            ) from None
    if not isinstance(env, gymnasium.Env):
        raise PipelineError(
            f"env.id: '{name}' gives a {type(env).__name__}, which is not a gymnasium.Env. For "
            "PettingZoo, set env=pettingzoo. For the older Gym or dm_env, name a function that "
            "wraps it with Shimmy."
        )
    return env


def _vector_form(one: Env, settings: ArenaSettings, behavior: str, seed: int) -> GymVector | None:
    """Only if it is the same game as the single form, which the GIF is made with."""
    if not (one.spec and one.spec.vector_entry_point) or mask_method(one):
        return None
    if not _registered(settings.id):  # A function may have wrapped or changed a stock game.
        return None
    with explaining_kwargs(settings.kwargs):
        vector = gymnasium.make_vec(one.spec.id, settings.num_envs, **settings.kwargs)
    both = (vector.single_observation_space, vector.single_action_space)
    if settings.detect and both != (one.observation_space, one.action_space):
        vector.close()
        return None
    spaces = Spaces(*both, settings, lambda: one.reset(seed=0)[0])
    one.close()
    check_names(settings, [spaces])
    return GymVector(vector, spaces, behavior, seed)
