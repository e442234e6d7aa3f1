"""A Gymnasium environment's own vector form, which steps all its copies in one call."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from pipeline.data.arrays import Array
from pipeline.data.step import ACTIVE, TERMINATED, TRUNCATED, Actions, Step
from pipeline.envs.gym.masks import mask_in
from pipeline.envs.gym.spaces import Spaces
from pipeline.envs.parameters import Parameters
from pipeline.envs.protocol import Tick
from pipeline.errors import PipelineError


class GymVector:
    """A vector environment, under any of the three autoreset modes."""

    def __init__(
        self, vector: VectorEnv[Any, Any, Any], spaces: Spaces, behavior: str, seed: int
    ) -> None:
        self._vector, self._spaces, self._behavior = vector, spaces, behavior
        self._mode = AutoresetMode(vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._rng = np.random.default_rng(seed)
        self._slots = np.arange(vector.num_envs)
        self._asking = self._slots
        self.specs, self.teammates = {behavior: spaces.spec}, [[behavior]]

    def set_parameters(self, parameters: Parameters) -> None:
        if parameters:
            raise PipelineError("A Gymnasium vector environment cannot take parameters.")

    def reset(self) -> Tick:
        observation, info = self._vector.reset(seed=int(self._rng.integers(2**31)))
        self._asking = self._slots
        return Tick({self._behavior: self._step(observation, info)}, 0)

    def step(self, actions: Mapping[str, Actions]) -> Tick:
        ticks = len(self._asking)
        if ticks == len(self._slots):
            moves = actions[self._behavior]
        else:  # The other copies spend this call on their reset, and ignore their action.
            moves = Actions.zeros(len(self._slots), self._spaces.spec)
            if ticks:
                moves[self._asking] = actions[self._behavior]
        observation, reward, terminated, truncated, info = self._vector.step(
            self._spaces.act(moves)
        )
        status = np.where(terminated, TERMINATED, TRUNCATED * truncated)
        step = self._step(observation, info, reward, status)
        if step.ended and self._mode != AutoresetMode.NEXT_STEP:
            ended = step[: step.ended]
            if self._mode == AutoresetMode.SAME_STEP:
                ended.obs = tuple(self._spaces.stack(info["final_obs"][ended.slot]))
                ended.mask = self._final_masks(info, ended.slot)
            else:
                observation, info = self._vector.reset(options={"reset_mask": status != ACTIVE})
            step = Step.join([ended, self._step(observation, info, reward * (status == ACTIVE))])
        self._asking = step.slot[step.ended :]
        return Tick({self._behavior: step}, ticks)

    def _final_masks(self, info: Any, slots: Array) -> Array | None:
        """Where the copies reset in the same step, the usual masks are the new episodes'."""
        final = info.get("final_info", {})
        masks = [mask_in(info["final_obs"][slot], {}) for slot in slots]
        if masks[0] is None and (batched := mask_in(None, final)) is not None:
            masks = list((np.hstack(batched) if isinstance(batched, tuple) else batched)[slots])
        return None if masks[0] is None else self._spaces.masks(masks)

    def _step(
        self, observation: Any, info: Any, reward: Any = 0.0, status: Array | int = ACTIVE
    ) -> Step:
        mask = mask_in(observation, info)
        if mask is not None:
            mask = self._spaces.masks(list(np.hstack(mask) if isinstance(mask, tuple) else mask))
        return Step.of(self._slots, self._spaces.observe(observation), reward, status, mask=mask)

    def close(self) -> None:
        self._vector.close()
