"""Making a Gymnasium environment from its id, class or function."""

import inspect
import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from pipeline.envs.gym import atari
from pipeline.envs.gym.arenas import Arenas
from pipeline.envs.gym.copies import options_of
from pipeline.envs.gym.games import OneAgent, SeveralAgents, has_several_agents
from pipeline.envs.gym.masks import mask_method
from pipeline.envs.gym.third_party import ArenaSettings, Game, explaining_kwargs
from pipeline.envs.gym.vector import GymVector, Vector, first_seed
from pipeline.envs.gym.wrappers import GymRewards, OwnRewards, Wrapping, wrapped
from pipeline.envs.protocol import EnvContext, Environment
from pipeline.errors import PipelineError
from pipeline.settings.names import checked_maker, locate

Env = gymnasium.Env[Any, Any]


def make(settings: ArenaSettings, context: EnvContext) -> Environment:
    create, behavior = _creator(settings.id)
    # A vector form shares its attributes among its copies, so it cannot vary them by episode.
    one_by_one = any((context.parameters, settings.statistics, settings.wrappers is not None))
    one_by_one |= settings.global_state or settings.agent_id or settings.shared_reward != "none"
    notes: tuple[str, ...] = ()
    usual = settings.wrappers is None and "obs_type" not in settings.kwargs
    if usual and _is_atari(settings.id) and (settings.detect or not one_by_one):
        settings, one_by_one = _with_atari_preprocessing(settings), True
        notes = ("It has Atari's usual preprocessing. env.wrappers=[] gives the raw frames.",)

    kwargs = settings.kwargs
    if _takes_a_number_of_copies(create):
        kwargs = {"num_envs": settings.num_envs} | kwargs
        if "seed" in inspect.signature(create).parameters:  # EnvPool takes it at no other time.
            kwargs = {"seed": first_seed(settings, context.seed)} | kwargs
    env = _checked(create, kwargs, settings.id)
    if isinstance(env, VectorEnv):
        return GymVector(env, settings, behavior, context.seed)
    if not (one_by_one or context.render or settings.options) and _has_a_vector_form(env, settings):
        env.close()  # First, so that no more copies are open than were asked for.
        if vector := _vector_form(env, settings):
            return GymVector(vector, settings, behavior, context.seed)
        env = _checked(create, kwargs, settings.id)
    if context.render and "rgb_array" in env.metadata.get("render_modes", ()):
        env.close()
        kwargs = kwargs | {"render_mode": "rgb_array"}
        env = _checked(create, kwargs, settings.id)

    first, own, wrapping = _dressed(env, settings)
    several = has_several_agents(first, settings.detect, **options_of(settings))
    kind = SeveralAgents if several else OneAgent

    def new(**more: Any) -> Game:
        env, own, _ = _dressed(_checked(create, kwargs | more, settings.id), settings)
        return kind(env, own, behavior)

    wrapping = replace(wrapping, notes=(*notes, *wrapping.notes))
    return Arenas(kind(first, own, behavior), new, create, settings, context, wrapping)


def _dressed(env: Any, settings: ArenaSettings) -> tuple[Env, OwnRewards | None, Wrapping]:
    own = None
    if settings.wrappers:
        own = OwnRewards()
        env = wrapped(GymRewards(env, own), settings.wrappers)
    return env, own, Wrapping.of(env, settings.wrappers or (), settings.normalize_in_model)


def _with_atari_preprocessing(settings: ArenaSettings) -> ArenaSettings:
    kwargs = dict(settings.kwargs)
    options = {key: kwargs.pop(key) for key in atari.OPTIONS if key in kwargs}
    preprocess = {"_target_": atari.PREPROCESS, **options}
    kwargs |= {"frameskip": 1, "obs_type": "grayscale"}
    return settings.model_copy(update={"kwargs": kwargs, "wrappers": (preprocess,)})


def _takes_a_number_of_copies(create: Callable[..., Any]) -> bool:
    if not callable(create) or (isinstance(create, type) and issubclass(create, gymnasium.Env)):
        return False
    return "num_envs" in inspect.signature(create).parameters


def _creator(name: str) -> tuple[Callable[..., Any], str]:
    """What makes one copy, and the behaviour's name. A registered id comes first."""
    if not re.search(r"/|-v\d+$", name) and _registered(name) is None:
        try:
            found = locate(name)
            if callable(found):
                checked_maker(name, found, "an environment", "reset", "step")
            return found, re.sub(r"^.*[:.]", "", name)
        except PipelineError as error:
            if "." in name:  # Or it was meant as an id, and Gymnasium will explain.
                raise PipelineError(f"env.id: {error}") from None
    # The checker refuses the list of rewards that several agents get.
    create: Callable[..., Any] = partial(gymnasium.make, name, disable_env_checker=True)
    if (spec := _registered(name)) and spec.entry_point is None:
        create = partial(gymnasium.make_vec, spec)
    return create, re.sub(r"^.*[:/]|-v\d+$", "", name)


def _registered(name: str) -> gymnasium.envs.registration.EnvSpec | None:
    """Its entry in the registry, of any version if it names none."""
    module, _, wanted = name.rpartition(":")
    if module:
        try:
            locate(module)  # Which registers its environments.
        except PipelineError as error:
            raise PipelineError(f"env.id: {error}") from None
    entries = gymnasium.registry.items()
    return next((spec for key, spec in entries if wanted in (key, key.rpartition("-v")[0])), None)


def _is_atari(name: str) -> bool:
    return (spec := _registered(name)) is not None and spec.entry_point == atari.ENTRY_POINT


def _checked(create: Callable[..., Any], kwargs: dict[str, Any], name: str) -> Env | Vector:
    if not callable(create):
        raise PipelineError(
            f"env.id: '{name}' is not an id, a class or a function. For a PettingZoo "
            "module, set env=pettingzoo."
        )
    with explaining_kwargs(kwargs):
        try:
            env = create(**deepcopy(kwargs))
        except (gymnasium.error.Error, ImportError) as error:
            hint = "" if ":" in name else "\nAn id from another package is written module:Id."
            raise PipelineError(f"env.id: {error}{hint}") from None
    if not isinstance(env, gymnasium.Env | VectorEnv):
        raise PipelineError(
            f"env.id: '{name}' gives a {type(env).__name__}, which is not a gymnasium.Env. For "
            "PettingZoo, set env=pettingzoo. For the older Gym or dm_env, name a function that "
            "wraps it with Shimmy."
        )
    return env


def _has_a_vector_form(one: Env, settings: ArenaSettings) -> bool:
    """A function may have wrapped or changed a stock game, so only an id has one."""
    return bool(
        one.spec
        and one.spec.vector_entry_point
        and _registered(settings.id)
        and not mask_method(one)
    )


def _vector_form(one: Env, settings: ArenaSettings) -> Vector | None:
    """Only if it is the same game as the single form, which the GIF is made with."""
    assert one.spec is not None
    with explaining_kwargs(settings.kwargs):
        vector = gymnasium.make_vec(one.spec.id, settings.num_envs, **deepcopy(settings.kwargs))
    both = (vector.single_observation_space, vector.single_action_space)
    # In Gymnasium 1.4, when a copy of this kind resets, the others stand still and are paid.
    is_faulty = any(kind.__name__ == "FunctionalJaxVectorEnv" for kind in type(vector).__mro__)
    if is_faulty or (settings.detect and both != (one.observation_space, one.action_space)):
        vector.close()
        return None
    return vector
