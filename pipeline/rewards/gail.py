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
from pipeline.rewards.signal import LearnedSettings, LearnedSignal, Metrics, SignalContext
from pipeline.settings.base import Fixed

_PENALTY, _CODE, _INFORMATION, _BETA_RATE = 10.0, 128, 0.5, 0.0005


class GAILSettings(LearnedSettings):
    demo_path: str
    use_actions: Fixed[bool]
    use_vail: Fixed[bool]


class Discriminator(nn.Module):
    beta: Tensor

    def __init__(self, settings: GAILSettings, context: SignalContext) -> None:
        super().__init__()
        network, actions = settings.network, context.spec.actions
        self.encoder = Encoder(context.spec.sensors, network)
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


class GAIL(LearnedSignal):
    """Pays -log(1 - D), where the discriminator D tells demonstrations from the policy's play.

    As in ML-Agents, D has a gradient penalty, and sees no actions unless `use_actions` is set.
    """

    saved = (*LearnedSignal.saved, "rng")

    def __init__(self, settings: GAILSettings, context: SignalContext) -> None:
        self.discriminator = Discriminator(settings, context)
        super().__init__(settings, context, discriminator=self.discriminator)
        self.settings, self.rng = settings, np.random.default_rng(context.seed)
        self.expert = load_demonstrations(settings.demo_path, context.spec)
        self.expert_rows = self.expert.transitions()
        self.inputs.update(self.expert.obs, self.expert_rows)

    def update_normalizers(self, table: Table, rows: Array) -> None:
        """The normaliser knows the expert only."""

    def _inputs(self, table: Table, rows: Array) -> list[Tensor]:
        parts = [x / 255.0 if x.dtype == torch.uint8 else x for x in self.encode_obs(table, rows)]
        if not self.settings.use_actions:
            return [*parts, torch.zeros(len(rows), 0, device=self.device)]
        ended = tensor(table["status"][table["next"][rows], None] == TERMINATED, self.device)
        return [*parts, torch.cat([self.encode_actions(table, rows), ended], 1)]

    @torch.no_grad()
    def reward(self, table: Table, rows: Array) -> Tensor:
        logit, _ = self.discriminator(self._inputs(table, rows), noisy=False)
        return -self.strength * torch.log(1 - logit.sigmoid() * (1 - 1e-7))

    def update(self, table: Table, rows: Array) -> Metrics:
        discriminator = self.discriminator
        ours = self._inputs(table, rows)
        theirs = self._inputs(self.expert, self.rng.choice(self.expert_rows, len(rows)))
        policy, policy_code = discriminator(ours, noisy=True)
        expert, expert_code = discriminator(theirs, noisy=True)
        loss = (functional.softplus(-expert) + functional.softplus(policy)).mean()
        penalty = self._gradient_penalty(ours, theirs)
        metrics: Metrics = {
            "Losses/GAIL Loss": loss.detach(),
            "Policy/GAIL Policy Estimate": policy.detach().sigmoid().mean(),
            "Policy/GAIL Expert Estimate": expert.detach().sigmoid().mean(),
            "Policy/GAIL Grad Mag Loss": penalty.detach(),
        }
        if discriminator.code is not None:
            variance = discriminator.sigma.square()
            codes = (policy_code.square() + expert_code.square()) / 2
            divergence = (variance + codes - 1 - variance.log()).sum(1).mean()
            loss = loss + discriminator.beta * (divergence - _INFORMATION)
            excess = divergence.detach() - _INFORMATION
            discriminator.beta = (discriminator.beta + _BETA_RATE * excess).relu()
            metrics["Losses/GAIL KL Loss"] = divergence.detach()
            metrics["Policy/GAIL Beta"] = discriminator.beta
        self.adam.minimise(loss + penalty, self.learning_rate)
        return metrics

    def _gradient_penalty(self, ours: list[Tensor], theirs: list[Tensor]) -> Tensor:
        """Keeps the output's gradient norm near 1 between the two, over every input."""
        pairs = zip(ours, theirs, strict=True)
        mixed = [a.lerp(b, torch.rand_like(a)).requires_grad_() for a, b in pairs]
        probability = self.discriminator(mixed, noisy=True)[0].sigmoid().sum()
        gradients = torch.autograd.grad(
            probability, mixed, create_graph=True, materialize_grads=True
        )
        squares = torch.cat([gradient.flatten(1) for gradient in gradients], 1).square().sum(1)
        return _PENALTY * ((squares + 1e-7).sqrt() - 1).square().mean()
