"""The scale on which every learner holds its values, so that a reward's units do not matter."""

import torch
from torch import Tensor, nn

#: The least weight of a new batch in the running moments.
_LEAST_WEIGHT = 5e-3
#: With gamma at 1 and no endings, the horizon would be infinite.
_LONGEST_HORIZON = 1e3
#: No single reward is worth more than this many deviations, as in Lee et al. 2025 (SimbaV2).
_MOST_DEVIATIONS = 5.0
#: Rewards that vary by less than this share of their size vary only by rounding.
_ROUNDING = 1e-4


class ValueScale(nn.Module):
    """A network gives a standard value v, and the value in the game's units is mean + std * v.

    That is a change of variables, and no change of the task: `standard_reward` charges for the
    mean at a termination, so unlike subtracting the mean reward it keeps the best policy.
    """

    mean: Tensor  # [streams]
    std: Tensor  # [streams]
    unit: Tensor  # the size of returns by the rewards so far, or 0 until there has been one
    moments: Tensor  # [5, streams] the means of r, e, r * r, r * e and e * e; e is 1 - discount
    peak: Tensor  # the largest surprise that one transition has held
    updates: Tensor
    frozen: Tensor  # True where `observe` is to change nothing

    def __init__(self, streams: int, frozen: bool = False) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(streams))
        self.register_buffer("std", torch.ones(streams))
        self.register_buffer("unit", torch.zeros(()))
        self.register_buffer("moments", torch.zeros(5, streams, dtype=torch.float64))
        self.register_buffer("peak", torch.zeros((), dtype=torch.float64))
        self.register_buffer("updates", torch.zeros(()))
        self.register_buffer("frozen", torch.tensor(frozen))

    def in_game_units(self, standard: Tensor) -> Tensor:
        return self.mean + self.std * standard

    def standard(self, value: Tensor) -> Tensor:
        return (value - self.mean) / self.std

    def standard_reward(self, reward: Tensor, discount: Tensor) -> Tensor:
        """The reward of a Bellman equation between standard values. Both are [N, streams]."""
        standard = (reward - self.mean * (1 - discount)) / self.std
        # Only one that `observe` has yet to see can be larger, and that by any factor.
        most = 2 * _MOST_DEVIATIONS
        return torch.where(self.frozen, standard, standard.clamp(-most, most))

    def forget(self) -> None:
        """Keep the scale only until the next rewards, which may be in other units."""
        for statistic in (self.moments, self.peak, self.updates):
            statistic.zero_()

    @torch.no_grad()
    def observe(self, reward: Tensor, discount: Tensor) -> None:
        """Fit the scale to these transitions [N, streams] and to the earlier ones.

        The mean is the one value that would leave no error on average. The deviation is what the
        errors that remain would add up to over the horizon, if they were independent. All streams
        get the largest of their deviations, so that their strengths keep their meaning.
        """
        reward, ending = reward.double(), 1 - discount.double()
        products = [reward, ending, reward * reward, reward * ending, ending * ending]
        self.updates += 1
        weight = (1 / self.updates.double()).clamp(min=_LEAST_WEIGHT)
        self.moments.lerp_(torch.stack(products).mean(1), weight)
        r, e, rr, re, ee = self.moments

        horizon = 1 / e.clamp(min=1 / _LONGEST_HORIZON)
        level = r * horizon
        spread = (rr - level * (2 * re - level * ee)).clamp(min=0).sqrt()
        # A reward that has always been the same has only its own size to go by.
        spread = torch.where(spread > _ROUNDING * r.abs(), spread, r.abs())
        # A rare reward has a tiny deviation, and dividing by that alone would blow it up.
        torch.maximum(self.peak, (reward - level * ending).abs().max(), out=self.peak)
        unit = torch.maximum((spread * horizon.sqrt()).max(), self.peak / _MOST_DEVIATIONS)

        follows = (unit > 0) & ~self.frozen
        self.unit.copy_(torch.where(follows, unit, self.unit))
        self.mean.copy_(torch.where(follows, level, self.mean))
        self.std.copy_(torch.where(follows, unit, self.std))
