"""An advantage estimator of your own: `algo.advantage=my_project.advantage.NStep`."""

import numpy as np

from pipeline.algos.advantages import AdvantageEstimator, Estimates


class NStep(AdvantageEstimator):
    """The n-step return minus the baseline, as in A2C. With one step, that is the TD error."""

    def __init__(self, steps: int = 3) -> None:
        self.steps = steps  # From algo.advantage_kwargs.steps.

    def __call__(self, estimates: Estimates) -> np.ndarray:
        value, following = estimates.value, estimates.next
        returns = value  # [R, streams]; each pass looks one step further ahead
        for _ in range(self.steps):
            later = np.where(estimates.linked[:, None], returns[following], value[following])
            returns = estimates.reward + estimates.discount * later
        return returns - estimates.baseline
