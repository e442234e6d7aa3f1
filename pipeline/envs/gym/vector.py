"""A Gymnasium `VectorEnv`, which steps all its copies in one call."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate

from pipeline.data.arrays import Array
from pipeline.data.step import ACTIVE, Actions, Step
from pipeline.envs.gym.copies import options_of, seeded
from pipeline.envs.gym.infos import InfoStatistics
from pipeline.envs.gym.masks import mask_in
from pipeline.envs.gym.spaces import Spaces, check_names
from pipeline.envs.gym.third_party import ArenaSettings, statuses_of
from pipeline.envs.gym.wrappers import Wrapping, wrapped
from pipeline.envs.parameters import Parameters
from pipeline.envs.protocol import Seat, Tick
from pipeline.errors import PipelineError

Vector = VectorEnv[Any, Any, Any]


class _OwnRewards(VectorWrapper):
    """Stands inside the wrappers, and keeps what the game itself paid in the latest step."""

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self.paid = np.array(result[1], np.float32)
        return result


class GymVector:
    """A vector environment, under any of the three autoreset modes."""

    def __init__(self, vector: Vector, settings: ArenaSettings, behavior: str, seed: int) -> None:
        self._own = _OwnRewards(vector) if settings.wrappers else None
        if settings.wrappers:
            vector = wrapped(self._own, settings.wrappers)
        self._vector, self._settings, self._behavior, self._seed = vector, settings, behavior, seed
        self._mode = AutoresetMode(vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._slots = self._asking = np.arange(vector.num_envs)
        self._statistics = InfoStatistics(settings.statistics)
        declared = (vector.single_observation_space, vector.single_action_space)
        self._spaces = Spaces(*declared, settings, self._first_observation)
        check_names(settings, [self._spaces])
        wrapping = Wrapping.of(vector, settings.wrappers or (), settings.normalize_in_model)
        if vector.num_envs != settings.num_envs:
            note = f"The game makes its own {vector.num_envs} copies, whatever env.num_envs is. "
            note += "It may take their number in env.kwargs."
            wrapping = replace(wrapping, notes=(*wrapping.notes, note))
        self.specs = {behavior: wrapping.spec(self._spaces.spec)}
        self.seats = [Seat(behavior, behavior, 0)]
        self.reseed()

    def reseed(self) -> None:
        self._is_seeded = False

    def set_parameters(self, parameters: Parameters) -> None:
        if parameters:
            raise PipelineError(
                "The copies of a VectorEnv begin their episodes by themselves, so no lesson can "
                "reach them. Name the class of a single copy in env.id, or set env.kwargs."
            )

    def reset(self) -> Tick:
        arguments = options_of(self._settings)
        # The copies reset by themselves, so no setting could seed each episode.
        if self._is_seeded:
            observation, info = self._vector.reset(**arguments)
        else:
            seed = first_seed(self._settings, self._seed)
            observation, info = seeded(lambda s: self._vector.reset(seed=s, **arguments), seed)
        self._asking, self._is_seeded = self._slots, True
        return Tick({self._behavior: self._step(observation, info, 0.0, ACTIVE)}, 0)

    def step(self, actions: Mapping[str, Actions]) -> Tick:
        tick = Tick({}, len(self._asking))
        if tick.ticks == len(self._slots):
            moves = actions[self._behavior]
        else:  # The other copies spend this call on their reset, and ignore their action.
            moves = Actions.zeros(len(self._slots), self._spaces.spec)
            if tick.ticks:
                moves[self._asking] = actions[self._behavior]
        observation, reward, terminated, truncated, info = self._vector.step(
            self._spaces.act(moves)
        )
        status = statuses_of(terminated, truncated)
        reward = np.array(reward, np.float32)
        step = self._step(observation, info, reward, status)
        if step.ended and self._settings.statistics:
            last = info.get("final_info", {}) if self._mode == AutoresetMode.SAME_STEP else info
            slots = step.slot[: step.ended].tolist()
            tick.statistics = self._statistics.read((i, _info_of(last, i)) for i in slots)
        if step.ended and self._mode != AutoresetMode.NEXT_STEP:
            ended = step[: step.ended]
            if self._mode == AutoresetMode.SAME_STEP:
                ended.obs = tuple(self._spaces.stack(self._final_observations(info, ended.slot)))
                ended.mask = self._final_masks(info, ended.slot)
            else:
                observation, info = self._vector.reset(options={"reset_mask": status != ACTIVE})
            # A reward on a first report is ignored, so those of the ended copies can stay.
            step = Step.join([ended, self._step(observation, info, reward, ACTIVE)])
        self._asking = step.slot[step.ended :]
        self._spaces.check_codes(step)
        tick.steps[self._behavior] = step
        return tick

    def close(self) -> None:
        self._vector.close()

    def _first_observation(self) -> Any:
        batch, _ = self._vector.reset(seed=0, **options_of(self._settings))
        return next(iterate(self._vector.observation_space, batch))

    def _final_observations(self, info: Any, slots: Array) -> list[Any]:
        if "final_obs" not in info:
            raise PipelineError(
                "The environment resets a copy in the step that ends it, so that step's info must "
                "hold its last observation, under final_obs."
            )
        return [info["final_obs"][slot] for slot in slots]

    def _final_masks(self, info: Any, slots: Array) -> Array | None:
        """Where the copies reset in the same step, the usual masks are the new episodes'."""
        final = info.get("final_info", {})
        masks = [mask_in(info["final_obs"][slot], {}) for slot in slots]
        if masks[0] is None and (batched := mask_in(None, final)) is not None:
            masks = list((np.hstack(batched) if isinstance(batched, tuple) else batched)[slots])
        return None if masks[0] is None else self._spaces.masks(masks)

    def _step(self, observation: Any, info: Any, reward: Any, status: Array | int) -> Step:
        mask, shaped = mask_in(observation, info), None
        if mask is not None:
            mask = self._spaces.masks(list(np.hstack(mask) if isinstance(mask, tuple) else mask))
        if self._own and np.ndim(reward):
            shaped, reward = np.stack([reward, np.zeros_like(reward)], 1), self._own.paid
        obs = self._spaces.observe(observation)
        return Step.of(self._slots, obs, reward, status, mask=mask, shaped=shaped, seat=0)


def first_seed(settings: ArenaSettings, seed: int) -> int:
    """Copy i adds i to it, and must stay below the limit."""
    choices = max(settings.seed_limit - settings.num_envs, 0) + 1
    return int(np.random.default_rng(seed).integers(choices))


def _info_of(batched: Any, copy: int) -> dict[str, Any]:
    """A vector's info has an array for each key, and under `_key` the copies that gave it."""
    arrays = {k: v for k, v in batched.items() if np.ndim(v) and not k.startswith("_")}
    return {
        k: v[copy] for k, v in arrays.items() if f"_{k}" not in batched or batched[f"_{k}"][copy]
    }
