"""GAIL (Ho and Ermon 2016), and its variational form (Peng et al. 2018)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.data.arrays import Array
from pipeline.data.step import TERMINATED
from pipeline.data.table import Table
from pipeline.demos.reading import load_demonstrations
from pipeline.nets.batch import tensor
from pipeline.nets.encoders import Encoder
from pipeline.nets.layers import MLP, linear
from pipeline.rewards.signal import LearntSettings, LearntSignal, Metrics, Surroundings

_PENALTY, _CODE, _INFORMATION, _BETA_RATE = 10.0, 128, 0.5, 0.0005


class GAILSettings(LearntSettings):
    demo_path: str
    use_actions: bool
    use_vail: bool


class Discriminator(nn.Module):
    beta: Tensor

    def __init__(self, settings: GAILSettings, surroundings: Surroundings) -> None:
        super().__init__()
        network, actions = settings.network, surroundings.spec.actions
        self.encoder = Encoder(surroundings.spec.sensors, network)
        extra = actions.continuous + actions.choices + 1 if settings.use_actions else 0
        self.mlp = MLP(self.encoder.width + extra, network.hidden_units, network.num_layers)
        self.code = linear(network.hidden_units, _CODE, 0.1) if settings.use_vail else None
        self.sigma = nn.Parameter(torch.ones(_CODE), requires_grad=settings.use_vail)
        self.out = linear(_CODE if settings.use_vail else network.hidden_units, 1, 0.2)
        self.register_buffer("beta", torch.zeros(()))

    def forward(self, parts: Sequence[Tensor], noisy: bool) -> tuple[Tensor, Tensor]:
        """The logit [N] of its being the expert, and the code. The last part is the action."""
        mean = self.mlp(torch.cat([self.encoder(parts[:-1]), parts[-1]], 1))
        if self.code is None:
            return self.out(mean)[:, 0], mean
        mean = self.code(mean)
        return self.out(mean + self.sigma * torch.randn_like(mean) if noisy else mean)[:, 0], mean


class GAIL(LearntSignal):
    saved = (*LearntSignal.saved, "rng")

    def __init__(self, settings: GAILSettings, surroundings: Surroundings) -> None:
        self.judge = Discriminator(settings, surroundings)
        super().__init__(settings, surroundings, judge=self.judge)
        self.settings, self.rng = settings, np.random.default_rng(surroundings.seed)
        self.expert = load_demonstrations(settings.demo_path, surroundings.spec)
        self.expert_rows = self.expert.transitions()
        self.inputs.learn(self.expert.obs, self.expert_rows)

    def notice(self, table: Table, rows: Array) -> None:
        """The normaliser knows the expert only."""

    def _parts(self, table: Table, rows: Array) -> list[Tensor]:
        parts = [x / 255.0 if x.dtype == torch.uint8 else x for x in self.seen(table, rows)]
        if not self.settings.use_actions:
            return [*parts, torch.zeros(len(rows), 0, device=self.device)]
        ended = tensor(table["status"][table["next"][rows], None] == TERMINATED, self.device)
        return [*parts, torch.cat([self.done(table, rows), ended], 1)]

    @torch.no_grad()
    def reward(self, table: Table, rows: Array) -> Tensor:
        belief = self.judge.forward(self._parts(table, rows), noisy=False)[0].sigmoid()
        return -self.strength * (1 - belief * (1 - 1e-7)).log()

    def update(self, table: Table, rows: Array) -> Metrics:
        judge = self.judge
        ours = self._parts(table, rows)
        theirs = self._parts(self.expert, self.rng.choice(self.expert_rows, len(rows)))
        (policy, policy_code), (expert, expert_code) = judge(ours, True), judge(theirs, True)
        loss = (functional.softplus(-expert) + functional.softplus(policy)).mean()
        penalty = self._gradient_penalty(ours, theirs)
        metrics: Metrics = {
            "Losses/GAIL Loss": loss.detach(),
            "Policy/GAIL Policy Estimate": policy.detach().sigmoid().mean(),
            "Policy/GAIL Expert Estimate": expert.detach().sigmoid().mean(),
            "Policy/GAIL Grad Mag Loss": penalty.detach(),
        }
        if judge.code is not None:
            variance = judge.sigma.square()
            codes = (policy_code.square() + expert_code.square()) / 2
            divergence = (variance + codes - 1 - variance.log()).sum(1).mean()
            loss = loss + judge.beta * (divergence - _INFORMATION)
            judge.beta = (judge.beta + _BETA_RATE * (divergence.detach() - _INFORMATION)).relu()
            metrics |= {"Losses/GAIL KL Loss": divergence.detach(), "Policy/GAIL Beta": judge.beta}
        self.adam.minimise(loss + penalty, self.learning_rate)
        return metrics

    def _gradient_penalty(self, ours: list[Tensor], theirs: list[Tensor]) -> Tensor:
        """Keeps the belief's slope near 1 between the two, over every input."""
        pairs = zip(ours, theirs, strict=True)
        mixed = [a.lerp(b, torch.rand_like(a)).requires_grad_() for a, b in pairs]
        belief = self.judge.forward(mixed, noisy=True)[0].sigmoid().sum()
        slopes = torch.autograd.grad(belief, mixed, create_graph=True, materialize_grads=True)
        squares = torch.cat([slope.flatten(1) for slope in slopes], 1).square().sum(1)
        return _PENALTY * ((squares + 1e-7).sqrt() - 1).square().mean()
